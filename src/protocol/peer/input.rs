//! Packets, frames and writes from a peer.

use std::time::Duration;

use super::{Arrival, Peer, State};
use crate::protocol::channels::Whole;
use crate::protocol::common::Common;
use crate::protocol::frame::{self, Accept, Connect, Frame, MALFORMED, Reason, Violation};
use crate::protocol::ids::Place;
use crate::protocol::limits::credits_for;
use crate::protocol::loss::Loss;
use crate::protocol::regions::Span;
use crate::protocol::table::Id;
use crate::protocol::tokens::Advertised;
use crate::protocol::wire::{Header, Hello, WIRE_VERSION, WriteData, kind};

impl<R> Peer<R> {
    pub(in crate::protocol) fn handle_hello(&mut self, hello: &Hello, common: &mut Common) {
        let terms = &mut self.outbox.terms;
        terms.agree(&common.local, hello);
        (self.addresses).extend(hello.addresses[1..terms.rails].iter().copied());
        (self.header.peer, self.header.nonce) = (hello.peer, hello.nonce);
        self.window.resize(hello.window.get().into());
        let timeout = Duration::from_millis(hello.timeout_millis.get().into());
        let timeout = (!timeout.is_zero()).then_some(timeout);
        self.liveness.restart(terms.rails, timeout, common.now);
        self.state = State::Open;
        self.outbox.mark_urgent();
        self.schedule(common.now + self.liveness.interval(), common);
    }

    /// Accepts the packet if it is the next packet of frames, and no later one is known to have
    /// been sent. Returns true then, and the caller handles the frames.
    #[inline(always)]
    pub(in crate::protocol) fn accept_in_order(
        &mut self,
        header: &Header,
        rail: usize,
        common: &Common,
    ) -> bool {
        let is_next = [header.version, header.kind] == [WIRE_VERSION, kind::FRAMES]
            && header.nonce == self.nonce
            && header.sequence == self.window.expected()
            && self.is_open()
            && !self.window.has_gap();
        if is_next {
            self.window.handle_ack(header.ack.get());
            self.window.advance();
            self.liveness.handle_heard(rail, common.now);
        }
        is_next
    }

    /// Handles a packet that [`Peer::accept_in_order`] did not accept. Returns false if the packet
    /// is dropped.
    pub(in crate::protocol) fn handle_other_packet(
        &mut self,
        (header, body): (&Header, &[u8]),
        rail: usize,
        common: &mut Common,
    ) -> bool {
        let sequence = header.sequence.get();
        match header.kind {
            _ if header.nonce != self.nonce || self.is_over() => return false,
            kind::FRAMES if self.state == State::Answering => {}
            // The packet has overtaken an earlier packet or the hello, or fills a gap.
            kind::FRAMES if self.window.hold(sequence, body, &mut common.spare_packets) => {}
            kind::HEARTBEAT => {
                self.window.expect_up_to(sequence);
                let interval = Duration::from_millis(header.interval_millis.get().into());
                self.liveness.agree_on_interval(interval);
            }
            kind::ABORT => self.lose(Loss::GaveUpOnUs, common),
            _ => return false,
        }
        self.window.handle_ack(header.ack.get());
        if !self.is_opening() {
            self.liveness.handle_heard(rail, common.now);
        }
        true
    }

    /// The frames of the next packet in sequence, if that packet came out of order and was held.
    pub fn poll_held(&mut self) -> Option<Vec<u8>> {
        self.is_open().then(|| self.window.poll_held())?
    }

    /// Handles the first of `frames` if it is a whole eager message that
    /// [`RecvChannel::meet_at_once`] takes, and returns the other frames. After `None`, nothing has
    /// changed.
    #[inline(always)]
    pub fn meet_at_once<'a>(
        &mut self,
        frames: &'a [u8],
        copy: impl FnOnce(&[u8], Span),
        common: &mut Common,
    ) -> Option<&'a [u8]> {
        let (to, message, rest) = frame::take_whole_eager(frames)?;
        let receiver = self.channels.receivers.get_mut(Id::from_bits(to))?;
        (receiver.meet_at_once(message, copy, &mut self.outbox, common)).then_some(rest)
    }

    /// Handles a frame for which [`Frame::is_eager`] holds. Returns the message if it has met its
    /// buffer.
    pub fn handle_eager<'a>(
        &'a mut self,
        frame: Frame<'a>,
        common: &mut Common,
    ) -> Result<Option<Arrival<'a>>, Violation> {
        let Some(receiver) = self.channels.receivers.get_mut(Id::from_bits(frame.to)) else {
            common.count_dropped();
            return Ok(None);
        };
        receiver.tell_followers(common);
        let met = receiver.handle_eager(frame, &mut self.outbox, common)?;
        Ok(met.map(|(delivery, payload)| Arrival {
            receiver,
            delivery,
            payload,
        }))
    }

    /// Handles an advertisement for an open channel, which is the commonest frame after `Eager`.
    /// Gives `None` for any other frame.
    #[inline(always)]
    pub fn handle_advert(
        &mut self,
        frame: Frame<'_>,
        common: &mut Common,
    ) -> Option<Result<(), Violation>> {
        (frame.kind == frame::kind::ADVERT).then_some(())?;
        let sender = self.channels.senders.get_mut(Id::from_bits(frame.to))?;
        sender.is_open().then_some(())?;
        Some(sender.handle_advert(frame, &mut self.outbox, common))
    }

    /// Handles any other frame. If the frame was the last fragment of an eager message that has a
    /// buffer, returns that message with its receiver and its buffer.
    pub fn handle_frame(
        &mut self,
        frame: Frame<'_>,
        common: &mut Common,
    ) -> Result<Option<Whole>, Violation> {
        match frame.kind {
            frame::kind::FRAGMENT..=frame::kind::FINISHED => {
                self.channels.handle_frame(frame, &mut self.outbox, common)
            }
            _ => self.handle_own_frame(frame, common).map(|()| None),
        }
    }

    #[cold]
    fn handle_own_frame(&mut self, frame: Frame<'_>, common: &mut Common) -> Result<(), Violation> {
        use frame::kind::*;
        match frame.kind {
            CONNECT => self.handle_connect(frame.to, frame.parse()?, common),
            CHECKPOINT => {
                if self
                    .incoming
                    .handle_checkpoint(frame.parse()?, common.now)?
                {
                    self.outbox.push(CONFIRM, 0, &());
                }
            }
            CONFIRM => {
                self.outbox.checkpoints.handle_confirm()?;
                self.outbox.push_due_checkpoint();
            }
            GOODBYE => self.handle_goodbye(common),
            _ => return Err(MALFORMED),
        }
        Ok(())
    }

    fn handle_connect(&mut self, listener: u64, connect: Connect, common: &mut Common) {
        let (listener, sender) = (Id::from_bits(listener), connect.sender.get());
        let admitted = match common.closed {
            Some(_) => Err(Reason::NO_LISTENER),
            None => common.listeners.admit(listener, connect.nonce.get()),
        };
        if let Err(code) = admitted {
            common.stats.packets_dropped += u64::from(code == Reason::NO_LISTENER);
            return (self.outbox).push(frame::kind::REJECT, sender, &Reason::plain(code));
        }
        let limit = (common.local.eager_max_size).min(connect.limit.get() as usize);
        let id = self.channels.add_receiver((self.id, sender), limit, common);
        common.listeners.enqueue(listener, id);
        common.note_change(Place::Listener(listener));
        let accept = Accept {
            receiver: id.entry.to_bits().into(),
            limit: (limit as u32).into(),
            credits: credits_for(limit).into(),
        };
        self.outbox.push(frame::kind::ACCEPT, sender, &accept);
    }

    /// A write with CQ data has landed in `buffer`.
    #[inline(always)]
    pub(in crate::protocol) fn handle_write(
        &mut self,
        buffer: Advertised,
        write @ (data, _): (WriteData, usize),
        rail: usize,
        common: &mut Common,
    ) {
        self.liveness.handle_heard(rail, common.now);
        if self.incoming.handle_write(data.epoch_parity(), common.now) {
            self.outbox.push(frame::kind::CONFIRM, 0, &());
        }
        let receiver = &mut self.channels.receivers[buffer.receiver.entry];
        if !receiver.fill_at_once(buffer.number, write, &mut self.outbox, common) {
            self.handle_other_write(buffer, write, common);
        }
    }

    #[cold]
    #[inline(never)]
    fn handle_other_write(
        &mut self,
        buffer: Advertised,
        write: (WriteData, usize),
        common: &mut Common,
    ) {
        let (entry, outbox) = (buffer.receiver.entry, &mut self.outbox);
        let outcome =
            (self.channels).change_receiver(entry, outbox, common, |it, outbox, common| {
                it.handle_write(buffer.number, write, outbox, common)
            });
        if let Err(violation) = outcome {
            self.lose(Loss::Violation(violation), common);
        }
    }
}
