//! Routes requests and events to their channels, and frees channels that have ended.

use std::collections::HashSet;

use super::Protocol;
use super::frame::{ToReceiver, ToSender, Violation};
use super::ledger::{Context, Host, Owner, RequestId, SlotId, Span, Status, WriteEnd, WriteOrder};
use super::link::LinkId;
use super::receiver::{Receiver, ReceiverId};
use super::sender::{Sender, SenderId};
use super::wire::WriteData;
use crate::error::{Error, ErrorKind, Result};

/// A request that has just been made.
pub(crate) struct Started {
    pub request: RequestId,
    /// Whether its output should go now. Otherwise the caller is about to poll, and what it
    /// posts until then can share a packet.
    pub urgent: bool,
}

fn closed_here() -> Error {
    Error::new(ErrorKind::Closed, "the channel was closed on this side")
}

impl Protocol {
    /// Runs `act` on a live sender, then lists its link and frees it if it has ended.
    #[inline(always)]
    pub(super) fn with_sender<H: Host, T>(
        &mut self,
        host: &mut H,
        id: SenderId,
        act: impl FnOnce(&mut Sender, &mut Context<'_, H>) -> T,
    ) -> T {
        let sender = &mut self.senders[id];
        let (link, ledger) = (&mut self.links[sender.link], &mut self.ledger);
        let result = act(sender, &mut Context { link, ledger, host });
        link.enlist(&mut self.ready);
        if sender.released && sender.is_settled() {
            self.free_sender(id);
        }
        result
    }

    #[cold]
    fn free_sender(&mut self, id: SenderId) {
        let sender = &self.senders[id];
        self.links[sender.link].channels -= 1;
        self.stats.sent += sender.stats;
        self.senders.discard(id);
    }

    /// Like [`Protocol::with_sender`].
    #[inline(always)]
    pub(super) fn with_receiver<H: Host, T>(
        &mut self,
        host: &mut H,
        id: ReceiverId,
        act: impl FnOnce(&mut Receiver, &mut Context<'_, H>) -> T,
    ) -> T {
        let receiver = &mut self.receivers[id];
        let (link, ledger) = (&mut self.links[receiver.link], &mut self.ledger);
        let result = act(receiver, &mut Context { link, ledger, host });
        link.enlist(&mut self.ready);
        if receiver.released && receiver.is_settled() {
            self.free_receiver(id);
        }
        result
    }

    #[cold]
    fn free_receiver(&mut self, id: ReceiverId) {
        let receiver = &self.receivers[id];
        self.links[receiver.link].channels -= 1;
        self.stats.received += receiver.stats;
        self.receivers.discard(id);
    }

    /// A sender that the caller has not closed, or that has a write order out.
    pub fn sender(&mut self, id: SenderId) -> &mut Sender {
        &mut self.senders[id]
    }

    /// A receiver that the caller has not closed.
    pub fn receiver(&self, id: ReceiverId) -> &Receiver {
        &self.receivers[id]
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        host: &mut impl Host,
        id: SenderId,
        source: Span,
        tag: u32,
    ) -> Result<Started> {
        let attentive = self.attentive;
        self.with_sender(host, id, |sender, cx| {
            let alone = sender.held_requests == 0;
            let burst_expected = std::mem::replace(&mut sender.in_burst, !alone);
            let urgent = alone && !(attentive && burst_expected);
            let request = sender.send(cx, source, tag)?;
            Ok(Started { request, urgent })
        })
    }

    /// Posts from 1 to `MAX_GROUP` buffers, each with its tag.
    #[inline(always)]
    pub fn recv(
        &mut self,
        host: &mut impl Host,
        id: ReceiverId,
        buffers: &[(Span, u32)],
    ) -> Result<Started> {
        let attentive = self.attentive;
        self.with_receiver(host, id, |receiver, cx| {
            // An advertisement that waits goes behind the data that provokes its message.
            // A caller that finds its messages waiting never polls, yet owes their credits.
            let alone = receiver.held_requests == 0;
            let urgent = (alone && !attentive) || receiver.has_early_messages();
            let request = receiver.recv(cx, buffers)?;
            Ok(Started { request, urgent })
        })
    }

    /// Opens a request that the engine carries out itself, and ends with `handle_local_end`.
    pub fn start_local(&mut self) -> RequestId {
        self.ledger.open(Owner::Engine, None, 1)
    }

    pub fn handle_local_end(&mut self, request: RequestId, failure: Option<&Error>) {
        if let Some(error) = failure {
            self.ledger.fail(request, error);
        }
        self.ledger.finish(request);
    }

    #[inline(always)]
    pub fn status(&self, request: RequestId) -> Status<'_> {
        self.ledger.requests[request].status()
    }

    /// Lets go of a request. One that has not finished goes on, and holds its memory.
    #[inline(always)]
    pub fn release(&mut self, request: RequestId) {
        let held = match self.ledger.release(request) {
            Owner::Sender(id) => self.senders.get_mut(id).map(|s| &mut s.held_requests),
            Owner::Receiver(id) => self.receivers.get_mut(id).map(|r| &mut r.held_requests),
            Owner::Engine => None,
        };
        if let Some(held) = held {
            *held -= 1;
        }
    }

    pub fn close_sender(&mut self, host: &mut impl Host, id: SenderId) {
        self.with_sender(host, id, |sender, cx| {
            sender.released = true;
            sender.close(cx, &closed_here());
        });
    }

    /// The link of a closed sender whose completed sends are not yet known to have arrived.
    pub fn unconfirmed(&self, id: SenderId) -> Option<LinkId> {
        let sender = self.senders.get(id)?;
        sender.awaits_confirmation().then_some(sender.link)
    }

    pub fn close_receiver(&mut self, host: &mut impl Host, id: ReceiverId) {
        self.with_receiver(host, id, |receiver, cx| {
            receiver.released = true;
            receiver.close(cx, &closed_here());
        });
    }

    /// Closes the channels with a request on `memory`. The engine knows which are `writing`
    /// from it. Returns their links.
    pub fn abort_users(
        &mut self,
        host: &mut impl Host,
        memory: u64,
        writing: &[SenderId],
    ) -> Vec<LinkId> {
        let message = "memory was deregistered while a request of the channel used it";
        let error = Error::new(ErrorKind::Closed, message);
        let mut links = Vec::new();
        let waiting = self.senders.select(|sender| sender.waits_with(memory));
        for &id in waiting.iter().chain(writing) {
            if let Some(sender) = self.senders.get(id) {
                links.push(sender.link);
                self.with_sender(host, id, |sender, cx| sender.close(cx, &error));
            }
        }
        // Closing walks all of a receiver's buffers, so each is closed once.
        let (slots, mut seen) = (self.ledger.slots.values(), HashSet::new());
        let using =
            slots.filter(|slot| slot.span.memory == memory && seen.insert(slot.receiver.to_bits()));
        for id in using.map(|slot| slot.receiver).collect::<Vec<_>>() {
            if let Some(receiver) = self.receivers.get(id) {
                links.push(receiver.link);
                self.with_receiver(host, id, |receiver, cx| receiver.close(cx, &error));
            }
        }
        links
    }

    #[inline(always)]
    pub fn has_orders(&self) -> bool {
        !self.ledger.orders.is_empty()
    }

    #[inline(always)]
    pub fn poll_order(&mut self) -> Option<WriteOrder> {
        self.ledger.orders.pop_front()
    }

    #[inline(always)]
    pub fn handle_write_end(&mut self, host: &mut impl Host, order: &WriteOrder, end: WriteEnd) {
        self.with_sender(host, order.sender, |sender, cx| {
            sender.handle_write_end(cx, order, end);
        });
    }

    /// A peer's write has landed, with `len` bytes and this CQ data.
    #[inline(always)]
    pub fn handle_write(&mut self, host: &mut impl Host, data: u32, len: usize) {
        let data = WriteData::from_bits(data);
        let slot = self.ledger.slot_of(data.token);
        let id = slot.map(|slot| self.ledger.slots[slot].receiver);
        let Some((id, link)) = id.and_then(|id| Some((id, self.receivers.get(id)?.link))) else {
            return self.count_dropped();
        };
        let outcome = self.with_receiver(host, id, |r, cx| r.handle_write(cx, data, len));
        if let Err(violation) = outcome {
            self.handle_violation(host, link, violation);
        }
    }

    /// The engine has finished what [`Host::place`] put off.
    pub fn handle_placed(&mut self, host: &mut impl Host, id: SlotId, failure: Option<&Error>) {
        let slot = &self.ledger.slots[id];
        let (request, receiver) = (slot.request, slot.receiver);
        if let Some(error) = failure {
            self.ledger.fail(request, error);
            if self.receivers.get(receiver).is_some() {
                self.with_receiver(host, receiver, |receiver, cx| receiver.close(cx, error));
            }
        }
        self.ledger.finish_slot(id, host);
    }

    #[inline(always)]
    pub(super) fn handle_sender_frame(
        &mut self,
        host: &mut impl Host,
        link: LinkId,
        id: SenderId,
        frame: ToSender<'_>,
    ) -> Result<(), Violation> {
        if self.senders.get(id).is_some_and(|s| s.link == link) {
            return self.with_sender(host, id, |sender, cx| sender.handle_frame(cx, frame));
        }
        self.count_dropped();
        Ok(())
    }

    #[inline(always)]
    pub(super) fn handle_receiver_frame(
        &mut self,
        host: &mut impl Host,
        link: LinkId,
        id: ReceiverId,
        frame: ToReceiver<'_>,
    ) -> Result<(), Violation> {
        if self.receivers.get(id).is_some_and(|r| r.link == link) {
            return self.with_receiver(host, id, |receiver, cx| receiver.handle_frame(cx, frame));
        }
        self.count_dropped();
        Ok(())
    }
}
