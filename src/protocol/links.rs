//! Packets in and out of links, and the ways in which links end.

use std::time::Duration;

use zerocopy::FromBytes;

use super::Protocol;
use super::frame::{Frame, Violation};
use super::ledger::Host;
use super::link::{Link, LinkId, State, Transmit};
use super::table::{Id, Table};
use super::wire::{Header, WIRE_VERSION, kind};
use crate::error::{Error, ErrorKind};

impl Link {
    /// Puts the link on the `ready` list if it has a packet.
    #[inline(always)]
    pub(super) fn enlist(&mut self, ready: &mut Vec<LinkId>) {
        if !self.listed && self.has_packet() {
            self.listed = true;
            ready.push(self.id);
        }
    }
}

impl Protocol {
    pub fn links(&self) -> &Table<Link> {
        &self.links
    }

    /// The link at `position` in the list of those with something to send.
    #[inline(always)]
    pub fn ready_link(&self, position: usize) -> Option<LinkId> {
        self.ready.get(position).copied()
    }

    /// Takes the link at `position` off the list if it has nothing more to send. Another
    /// link then has that position.
    #[inline(always)]
    pub fn unlist_if_drained(&mut self, position: usize) -> bool {
        let link = &mut self.links[self.ready[position]];
        link.listed = link.has_packet();
        if !link.listed {
            self.ready.swap_remove(position);
        }
        !link.listed
    }

    #[inline(always)]
    pub fn poll_transmit(&mut self, link: LinkId) -> Option<Transmit<'_>> {
        self.links[link].poll_transmit()
    }

    /// The provider has taken the packet that `poll_transmit` gave.
    #[inline(always)]
    pub fn handle_sent(&mut self, link: LinkId) {
        let link = &mut self.links[link];
        link.handle_sent();
        self.stats.packets_sent += 1;
        while let Some(send) = link.outbox.poll_taken() {
            self.ledger.finish(send);
        }
    }

    /// Takes any bytes at all.
    #[inline(always)]
    pub fn handle_packet(&mut self, host: &mut impl Host, packet: &[u8]) {
        let Some(id) = self.route_packet(host, packet) else {
            return self.count_dropped();
        };
        while self.links[id].is_open()
            && let Some(body) = self.links[id].window.poll_held()
        {
            self.handle_stream(host, id, &body);
            self.links[id].window.recycle(body);
        }
        self.links[id].enlist(&mut self.ready);
    }

    /// Returns the link that took the packet.
    #[inline(always)]
    fn route_packet(&mut self, host: &mut impl Host, packet: &[u8]) -> Option<LinkId> {
        let (header, body) = Header::ref_from_prefix(packet).ok()?;
        if header.version != WIRE_VERSION {
            return None;
        }
        if header.kind == kind::HELLO {
            return self.handle_hello(host, header, body);
        }
        let id = self.links.id_at(header.link.get())?;
        let link = &mut self.links[id];
        if header.nonce != link.nonce {
            return None;
        }
        let sequence = header.sequence.get();
        match header.kind {
            kind::STREAM | kind::ACK if matches!(link.state, State::Answering) => {
                link.window.handle_ack(header.ack.get());
            }
            _ if !link.is_usable() => return None,
            kind::STREAM if sequence == link.window.expected() && link.is_open() => {
                link.window.handle_ack(header.ack.get());
                link.window.advance();
                self.handle_stream(host, id, body);
            }
            // It has overtaken an earlier packet, or the hello.
            kind::STREAM => {
                link.window.hold(sequence, body).then_some(())?;
                link.window.handle_ack(header.ack.get());
            }
            kind::ACK => link.window.handle_ack(header.ack.get()),
            kind::ABORT => {
                let error = link.lost("it has given up on us; its own log says why");
                self.fail_link(host, id, &error);
            }
            _ => return None,
        }
        Some(id)
    }

    #[inline(always)]
    fn handle_stream(&mut self, host: &mut impl Host, id: LinkId, bytes: &[u8]) {
        let link = &mut self.links[id];
        link.liveness.handle_packet();
        let mut reassembler = std::mem::take(&mut link.reassembler);
        match reassembler.feed(bytes, |frame| self.handle_frame(host, id, frame)) {
            Ok(()) => self.links[id].reassembler = reassembler,
            Err(violation) => self.handle_violation(host, id, violation),
        }
    }

    #[inline(always)]
    fn handle_frame(
        &mut self,
        host: &mut impl Host,
        link: LinkId,
        frame: Frame<'_>,
    ) -> Result<(), Violation> {
        match frame {
            _ if !self.links[link].is_open() => {}
            Frame::Receiver(to, frame) => {
                return self.handle_receiver_frame(host, link, Id::from_bits(to), frame);
            }
            Frame::Sender(to, frame) => {
                return self.handle_sender_frame(host, link, Id::from_bits(to), frame);
            }
            Frame::Connect(to, connect) => self.handle_connect(link, Id::from_bits(to), connect),
            Frame::Heartbeat(writes) => self.links[link].liveness.handle_heartbeat(writes.get()),
            Frame::Goodbye => self.handle_goodbye(host, link),
        }
        Ok(())
    }

    /// The stream cannot be trusted after this, so the link ends.
    pub(super) fn handle_violation(&mut self, host: &mut impl Host, id: LinkId, what: Violation) {
        self.count_dropped();
        let advice = "check that every host runs the same fabwire, and the network";
        self.lose_link(host, id, format_args!("it sent {}; {advice}", what.0));
    }

    fn handle_goodbye(&mut self, host: &mut impl Host, id: LinkId) {
        let link = &self.links[id];
        let answered = matches!(link.state, State::Leaving);
        let message = format!("peer {} has closed its engine", link.name);
        self.end_link(host, id, &Error::new(ErrorKind::PeerClosed, message));
        let exposed = (self.receivers.values()).any(|r| r.link == id && !r.is_settled());
        let link = &mut self.links[id];
        if exposed {
            // It left without confirming that its writes have ended.
            link.give_up(true);
        } else {
            if !answered {
                link.outbox.push(Frame::Goodbye);
            }
            link.state = match link.outbox.len() {
                0 => State::Ended,
                _ => State::Answering,
            };
        }
        self.release_unsent(id);
    }

    /// Fails a link with an error that names its peer and the `cause`.
    pub fn lose_link(&mut self, host: &mut impl Host, id: LinkId, cause: impl std::fmt::Display) {
        let error = self.links[id].lost(cause);
        self.fail_link(host, id, &error);
    }

    /// Fails a link and its channels. Advertised buffers stay held: see [`Protocol::fence`].
    pub fn fail_link(&mut self, host: &mut impl Host, id: LinkId, error: &Error) {
        match self.links[id].state {
            State::Failed { .. } | State::Ended => return,
            State::Answering => self.links[id].give_up(false),
            State::Opening | State::Open | State::Leaving => {
                if (self.senders.values()).any(|s| s.link == id && s.is_active())
                    || (self.receivers.values()).any(|r| r.link == id && r.is_active())
                {
                    log::warn!("{error}");
                }
                self.end_link(host, id, error);
                self.links[id].give_up(true);
            }
        }
        self.release_unsent(id);
    }

    /// The peer's endpoint, or ours, is closed for certain, so no write can be under way.
    pub fn fence(&mut self, host: &mut impl Host, id: LinkId, error: &Error) {
        self.fail_link(host, id, error);
        let link = &mut self.links[id];
        link.fenced = true;
        link.give_up(false);
        self.end_link(host, id, error);
    }

    /// The fabric has found the peer's endpoint closed.
    pub fn handle_gone(&mut self, host: &mut impl Host, id: LinkId) {
        let link = &self.links[id];
        let error = link.lost(match link.state {
            State::Opening => {
                "nothing listens there; the process has ended, so the handle is stale"
            }
            _ => "its process has ended or was killed; see that process's log",
        });
        self.fence(host, id, &error);
    }

    fn end_link(&mut self, host: &mut impl Host, id: LinkId, error: &Error) {
        let link = &self.links[id];
        let fenced = link.fenced;
        if self.link_to.get(&link.peer_engine) == Some(&id) {
            self.link_to.remove(&link.peer_engine);
        }
        self.ledger.fail_all(Some(id), error);
        for sender in self.senders.select(|sender| sender.link == id) {
            self.with_sender(host, sender, |sender, cx| sender.end(cx, error));
        }
        for receiver in self.receivers.select(|receiver| receiver.link == id) {
            self.with_receiver(host, receiver, |r, cx| r.end(cx, error, fenced));
        }
    }

    /// Finishes the failed sends whose frames were thrown away.
    fn release_unsent(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        while let Some(send) = link.outbox.poll_taken() {
            self.ledger.finish(send);
        }
        link.enlist(&mut self.ready);
    }

    /// Tells a link how much time has passed since its last tick.
    pub fn handle_tick(&mut self, host: &mut impl Host, id: LinkId, elapsed: Duration) {
        if let Some(error) = self.links[id].handle_tick(&self.local, elapsed) {
            self.fail_link(host, id, &error);
        }
        self.links[id].enlist(&mut self.ready);
    }

    /// Frees a link that [is finished](Link::is_finished).
    pub fn remove_link(&mut self, id: LinkId) {
        if self.links.remove(id).is_some_and(|link| link.listed) {
            self.ready.retain(|&other| other != id);
        }
    }

    /// Refuses new work and starts to close every channel.
    pub fn begin_shutdown(&mut self, host: &mut impl Host, error: &Error) {
        self.closed = Some(error.clone());
        self.ledger.fail_all(None, error);
        for id in self.senders.select(|_| true) {
            self.with_sender(host, id, |sender, cx| sender.close(cx, error));
        }
        for id in self.receivers.select(|_| true) {
            self.with_receiver(host, id, |receiver, cx| receiver.close(cx, error));
        }
    }

    /// Says goodbye on each link whose channels have closed, or on all if `now`.
    pub fn say_goodbyes(&mut self, now: bool) {
        let mut busy = vec![false; self.links.span() as usize];
        let senders = self.senders.values().filter(|s| !s.is_settled());
        let receivers = self.receivers.values().filter(|r| !r.is_settled());
        for link in senders.map(|s| s.link).chain(receivers.map(|r| r.link)) {
            busy[link.index() as usize] = !now;
        }
        for link in self.links.values_mut() {
            if matches!(link.state, State::Open) && !busy[link.id.index() as usize] {
                link.outbox.push(Frame::Goodbye);
                link.state = State::Leaving;
                link.enlist(&mut self.ready);
            }
        }
    }
}
