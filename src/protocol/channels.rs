//! The channels between us and one peer. Routes frames and completions to them, and frees those
//! that have ended.

use super::common::Common;
use super::frame::{Frame, Reason, Violation, kind};
use super::ids::{PeerId, ReceiverId, ReceiverKey, SenderId, SenderKey};
use super::outbox::Outbox;
use super::recv_channel::{Delivery, RecvChannel};
use super::regions::RegionIndex;
use super::requests::RequestIndex;
use super::send_channel::{PostedWrite, SendChannel};
use super::table::{Id, Table};
use crate::error::Error;
use crate::stats::Traffic;

/// An eager message whose last fragment has come, with its receiver and its buffer.
pub(crate) type Whole = (Id<ReceiverKey>, Delivery, Vec<u8>);

/// How many channels of each kind give back memory in one call of [`Channels::shrink`].
const SHRUNK_AT_ONCE: u32 = 8;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Goodbye {
    #[default]
    NotPlanned,
    WhenSettled,
    Said,
}

#[derive(Default)]
pub(crate) struct Channels {
    pub senders: Table<SendChannel, SenderKey>,
    pub receivers: Table<RecvChannel, ReceiverKey>,
    /// The totals of the channels that have been freed: what they sent, and what they received.
    pub ended: (Traffic, Traffic),
    /// How many channels have not settled. A channel has settled once it has ended, and has no
    /// closing handshake, write or advertised buffer outstanding.
    unsettled: usize,
    goodbye: Goodbye,
    next_to_shrink: u32,
    /// Whether the log has said that sends to the peer may be lost.
    pub(super) was_warned_of: bool,
}

impl Channels {
    pub fn len(&self) -> usize {
        self.senders.len() + self.receivers.len()
    }

    pub fn are_settled(&self) -> bool {
        self.unsettled == 0
    }

    pub(super) fn add_sender(&mut self, peer: PeerId, limit: usize) -> SenderId {
        self.unsettled += 1;
        let make = |entry| SendChannel::new(SenderId { peer, entry }, limit);
        let entry = self.senders.insert_with(make);
        SenderId { peer, entry }
    }

    pub(super) fn add_receiver(
        &mut self,
        (peer, sender): (PeerId, u64),
        limit: usize,
        common: &Common,
    ) -> ReceiverId {
        self.unsettled += 1;
        let make = |entry| RecvChannel::new(ReceiverId { peer, entry }, sender, limit, common);
        let entry = self.receivers.insert_with(make);
        ReceiverId { peer, entry }
    }

    /// Runs `change` on a sender. If the sender has settled after that, it is counted so, and is
    /// freed unless the caller still holds it.
    #[inline]
    pub(super) fn change_sender<T>(
        &mut self,
        entry: Id<SenderKey>,
        outbox: &mut Outbox,
        common: &mut Common,
        change: impl FnOnce(&mut SendChannel, &mut Outbox, &mut Common) -> T,
    ) -> T {
        let sender = &mut self.senders[entry];
        let result = change(sender, outbox, common);
        sender.tell_followers(common);
        if !sender.is_open() {
            self.review_sender(entry, outbox, common);
        }
        result
    }

    #[cold]
    fn review_sender(&mut self, entry: Id<SenderKey>, outbox: &mut Outbox, common: &mut Common) {
        let sender = &mut self.senders[entry];
        if sender.is_settled() {
            self.unsettled -= usize::from(!std::mem::replace(&mut sender.life.has_settled, true));
            if sender.life.is_forgotten {
                common.stats.sent += sender.stats();
                self.ended.0 += sender.stats().into();
                self.senders.remove(entry);
            }
            self.say_goodbye_if_due(outbox);
        }
    }

    /// Like [`Channels::change_sender`], for a receiver.
    #[inline]
    pub fn change_receiver<T>(
        &mut self,
        entry: Id<ReceiverKey>,
        outbox: &mut Outbox,
        common: &mut Common,
        change: impl FnOnce(&mut RecvChannel, &mut Outbox, &mut Common) -> T,
    ) -> T {
        let receiver = &mut self.receivers[entry];
        let result = change(receiver, outbox, common);
        receiver.tell_followers(common);
        if !receiver.is_open() {
            self.review_receiver(entry, outbox, common);
        }
        result
    }

    #[cold]
    fn review_receiver(
        &mut self,
        entry: Id<ReceiverKey>,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        let receiver = &mut self.receivers[entry];
        if receiver.is_settled() {
            self.unsettled -= usize::from(!std::mem::replace(&mut receiver.life.has_settled, true));
            // A copy into device memory may still be under way.
            if receiver.life.is_forgotten && receiver.requests.are_finished() {
                common.stats.received += receiver.stats();
                self.ended.1 += receiver.stats().into();
                self.receivers.remove(entry);
            }
            self.say_goodbye_if_due(outbox);
        }
    }

    /// Ends the part of a request that a [`Payload`](super::Payload) is. Call this once the
    /// payload's bytes are copied or sent, or never will be.
    #[inline]
    pub fn finish_payload(
        &mut self,
        (entry, request): (Id<SenderKey>, RequestIndex),
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        self.change_sender(entry, outbox, common, |sender, outbox, common| {
            sender.finish(request, outbox, common);
        });
    }

    /// Reports that a write has ended. If the write failed, the caller must lose the peer first.
    #[inline]
    pub fn handle_write_end(
        &mut self,
        (entry, write): (Id<SenderKey>, &PostedWrite),
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        self.change_sender(entry, outbox, common, |sender, outbox, common| {
            sender.handle_write_end(write, outbox, common);
        });
    }

    /// Reports that the copy of a [`Delivery`] into device memory has ended. A failure ends the
    /// channel.
    pub fn finish_delivery(
        &mut self,
        (entry, delivery): (Id<ReceiverKey>, Delivery),
        failure: Option<&Error>,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        self.change_receiver(entry, outbox, common, |receiver, outbox, common| {
            if let Some(error) = failure {
                let request = receiver.requests.get(delivery.request);
                request.set_no_message(delivery.part);
                request.fail(error);
                receiver.revoke(Reason::plain(Reason::CLOSED), error, outbox, common);
            }
            receiver.finish(delivery.request, delivery.target.region, common);
        });
    }

    /// Handles a channel's frame, other than `Eager`. Returns the eager message whose last fragment
    /// that frame was, if the message has a buffer.
    pub(super) fn handle_frame(
        &mut self,
        frame: Frame<'_>,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<Option<Whole>, Violation> {
        let (sender, receiver) = (Id::from_bits(frame.to), Id::from_bits(frame.to));
        if frame.kind >= kind::ADVERT && self.senders.get(sender).is_some() {
            self.change_sender(sender, outbox, common, |sender, outbox, common| {
                sender.handle_frame(frame, outbox, common)
            })?;
        } else if frame.kind < kind::ADVERT && self.receivers.get(receiver).is_some() {
            let whole =
                self.change_receiver(receiver, outbox, common, |receiver, outbox, common| {
                    receiver.handle_frame(frame, outbox, common)
                })?;
            return Ok(whole.map(|(delivery, payload)| (receiver, delivery, payload)));
        } else {
            common.count_dropped();
        }
        Ok(None)
    }

    /// Whether any channel has not failed.
    pub(super) fn any_is_active(&self) -> bool {
        self.senders.values().any(|sender| !sender.has_failed())
            || self
                .receivers
                .values()
                .any(|receiver| !receiver.has_failed())
    }

    /// Fails every request, and starts every closing handshake. Our goodbye is queued once all
    /// channels have settled.
    pub(super) fn close_all(&mut self, error: &Error, outbox: &mut Outbox, common: &mut Common) {
        for entry in self.senders.ids() {
            self.change_sender(entry, outbox, common, |sender, outbox, common| {
                sender.requests.fail_all(error);
                sender.close(error, outbox, common);
            });
        }
        for entry in self.receivers.ids() {
            self.change_receiver(entry, outbox, common, |receiver, outbox, common| {
                receiver.requests.fail_all(error);
                receiver.revoke(Reason::plain(Reason::CLOSED), error, outbox, common);
            });
        }
        self.goodbye = Goodbye::WhenSettled;
        self.say_goodbye_if_due(outbox);
    }

    fn say_goodbye_if_due(&mut self, outbox: &mut Outbox) {
        if self.goodbye == Goodbye::WhenSettled && self.are_settled() {
            self.say_goodbye(outbox);
        }
    }

    /// Queues our goodbye, unless it was queued before.
    pub(super) fn say_goodbye(&mut self, outbox: &mut Outbox) {
        if std::mem::replace(&mut self.goodbye, Goodbye::Said) != Goodbye::Said {
            outbox.push(kind::GOODBYE, 0, &());
        }
    }

    /// Ends every channel, because no more frames will come. Advertised buffers stay held until
    /// [`Channels::fence`].
    pub(super) fn end_all(&mut self, error: &Error, outbox: &mut Outbox, common: &mut Common) {
        for entry in self.senders.ids() {
            self.change_sender(entry, outbox, common, |sender, outbox, common| {
                sender.end(error, outbox, common);
            });
        }
        for entry in self.receivers.ids() {
            self.change_receiver(entry, outbox, common, |receiver, _, common| {
                receiver.end(error, common);
            });
        }
    }

    /// Whether the peer may still write into a buffer of an ended channel.
    pub(super) fn are_exposed(&self) -> bool {
        self.receivers
            .values()
            .any(|receiver| !receiver.is_settled())
    }

    /// Lets go of advertised buffers that the peer cannot reach any more: those that the receivers
    /// in `entries` have in `region`, or all their buffers if `region` is `None`.
    pub(super) fn fence(
        &mut self,
        (entries, region): (&[Id<ReceiverKey>], Option<RegionIndex>),
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        for &entry in entries {
            if self.receivers.get(entry).is_some() {
                self.change_receiver(entry, outbox, common, |it, _, common| {
                    it.fence(region, common)
                });
            }
        }
    }

    /// Frees the spare memory that a burst has left, for a few channels at a time.
    pub(super) fn shrink(&mut self) {
        let span = self.senders.span().max(self.receivers.span());
        let first = if self.next_to_shrink < span {
            self.next_to_shrink
        } else {
            0
        };
        self.next_to_shrink = first + SHRUNK_AT_ONCE;
        for index in first..self.next_to_shrink {
            self.senders.at(index).map(SendChannel::shrink);
            self.receivers.at(index).map(RecvChannel::shrink);
        }
    }
}
