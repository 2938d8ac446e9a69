//! Moves packets, writes and reads: late, piece by piece and in any order.
//!
//! Each piece is first read from its source, and at some later time written to its target. So
//! a buffer that is released too early, on either side, spoils the bytes.

use std::ops::Range;

use super::State;
use super::memory::{load, store};
use super::profile::DeadPeer;
use crate::fabric::Signal;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Packet,
    Write(Signal),
    Read,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Arrives,
    /// The transfer completes well at its origin, and its target sees nothing.
    Lost,
    /// The transfer ends in an error as soon as it moves.
    Fails,
    /// The transfer has failed, or its origin has closed. What was read may still land, with no
    /// completion at the target.
    Broken,
}

pub(super) struct Piece {
    pub source: usize,
    /// A packet has none until it meets a receive.
    pub target: Option<usize>,
    pub len: usize,
}

pub(super) struct Transfer {
    pub from: usize,
    pub to: usize,
    pub kind: Kind,
    pub fate: Fate,
    pub len: usize,
    /// `Some` until the transfer's completion is queued.
    pub context: Option<usize>,
    pub unread: Vec<Piece>,
    /// Pieces on the wire, with their targets.
    pub loaded: Vec<(Option<usize>, Vec<u8>)>,
    /// The step before which the transfer does not move.
    pub due: u64,
}

impl Transfer {
    pub fn touches(&self, range: &Range<usize>) -> bool {
        let overlaps =
            |start: usize, len: usize| start.max(range.start) < range.end.min(start + len);
        let lands = |target: Option<usize>, len| target.is_some_and(|start| overlaps(start, len));
        let mut unread = self.unread.iter();
        unread.any(|piece| overlaps(piece.source, piece.len) || lands(piece.target, piece.len))
            || (self.loaded.iter()).any(|(target, bytes)| lands(*target, bytes.len()))
    }

    /// Nothing more is read. Pieces of a write that have left the endpoint go on.
    fn break_off(&mut self) {
        self.unread.clear();
        self.fate = Fate::Broken;
        if !matches!(self.kind, Kind::Write(_)) || self.from == self.to {
            self.loaded.clear();
        }
    }

    /// Nothing more of the transfer moves, and it ends in an error.
    pub fn refuse(&mut self) {
        self.unread.clear();
        self.loaded.clear();
        self.fate = Fate::Fails;
    }

    /// Whether the transfer's completion waits for the bytes to land.
    fn awaits_delivery(&self) -> bool {
        matches!(self.kind, Kind::Read | Kind::Write(Signal::Delivery))
    }
}

impl State {
    pub(super) fn next_due(&mut self) -> u64 {
        let delay = self.rng.u64(..=self.weather.max_delay);
        // A rare straggler is overtaken by much that follows it.
        self.step + delay * if self.rng.u8(..32) == 0 { 8 } else { 1 }
    }

    /// Moves the transfers that `port` takes part in.
    pub(super) fn advance(&mut self, port: usize) {
        self.step += 1;
        let mut transfers = std::mem::take(&mut self.transfers);
        transfers.retain_mut(|transfer| {
            if (transfer.from != port && transfer.to != port) || self.is_stuck(transfer) {
                return true;
            }
            self.changes += u64::from(transfer.due > self.step);
            while transfer.due <= self.step && self.advance_transfer(transfer, port) {
                self.changes += 1;
                transfer.due = self.next_due();
            }
            transfer.context.is_some() || !transfer.loaded.is_empty()
        });
        self.transfers = transfers;
    }

    fn is_stuck(&self, transfer: &Transfer) -> bool {
        let (from, to) = (transfer.from, transfer.to);
        self.cuts.contains(&(from.min(to), from.max(to)))
            || (self.ports[to].closed && self.profile.dead_peer == DeadPeer::Swallows)
    }

    fn has_room(&self, port: usize) -> bool {
        self.ports[port].completions.len() < self.weather.queue_capacity
    }

    /// Takes one step, if one can be taken while `polled` is being polled.
    fn advance_transfer(&mut self, transfer: &mut Transfer, polled: usize) -> bool {
        let (from, to) = (transfer.from, transfer.to);
        let driven = |port| self.profile.hardware || port == polled;
        let (at_origin, at_target) = (driven(from) && self.has_room(from), driven(to));
        let ends = transfer.unread.is_empty()
            && (transfer.loaded.is_empty() || !transfer.awaits_delivery());
        let can_end = at_origin && transfer.context.is_some();
        if can_end && (self.ports[to].closed || transfer.fate == Fate::Fails) {
            if !self.ports[to].closed && !transfer.unread.is_empty() && self.rng.bool() {
                self.read_piece(transfer);
            }
            transfer.break_off();
            let is_gone = self.ports[to].closed && self.profile.dead_peer == DeadPeer::IsReported;
            self.ports[from].fail_for(transfer.context.take(), "a transfer", is_gone);
        } else if can_end && ends && (transfer.loaded.is_empty() || self.rng.bool()) {
            let context = transfer.context.take().expect("it was checked");
            // The length of such a completion means nothing.
            self.ports[from].complete(context, self.rng.usize(..));
        } else if at_target && self.rng.bool() && self.land_piece(transfer) {
        } else if can_end && !transfer.unread.is_empty() {
            self.read_piece(transfer);
        } else if can_end && ends {
            // Nothing moves in this step. The next step chooses at random again.
        } else {
            return at_target && self.land_piece(transfer);
        }
        true
    }

    fn read_piece(&mut self, transfer: &mut Transfer) {
        if transfer.kind == Kind::Packet {
            // SAFETY: `post` requires the sources to stay valid until the completion, which follows.
            let read = |piece: Piece| unsafe { load(piece.source, piece.len) };
            let bytes = transfer.unread.drain(..).flat_map(read).collect();
            return self.put_on_wire(transfer, None, bytes);
        }
        let piece = (transfer.unread).swap_remove(self.rng.usize(..transfer.unread.len()));
        // SAFETY: `post` requires the source to stay valid until the completion, which follows.
        let bytes = unsafe { load(piece.source, piece.len) };
        self.put_on_wire(transfer, piece.target, bytes);
    }

    pub(super) fn put_on_wire(
        &mut self,
        transfer: &mut Transfer,
        target: Option<usize>,
        mut bytes: Vec<u8>,
    ) {
        if let (Kind::Packet, Some(tamper)) = (transfer.kind, &mut self.tamper) {
            tamper(self.ports[transfer.from].host, &mut bytes);
        }
        if transfer.fate != Fate::Lost && !self.ports[transfer.to].closed {
            transfer.loaded.push((target, bytes));
        }
    }

    fn land_piece(&mut self, transfer: &mut Transfer) -> bool {
        if transfer.loaded.is_empty() || !self.has_room(transfer.to) {
            return false;
        }
        let last = transfer.unread.is_empty() && transfer.loaded.len() == 1;
        let data = match transfer.kind {
            Kind::Write(Signal::Data(data)) if last && transfer.fate != Fate::Broken => Some(data),
            _ => None,
        };
        let port = &mut self.ports[transfer.to];
        let mut receive = None;
        if transfer.kind == Kind::Packet || (data.is_some() && self.profile.write_takes_receive) {
            receive = port.receives.pop_front();
            if receive.is_none() {
                return false;
            }
        }
        let (target, bytes) =
            (transfer.loaded).swap_remove(self.rng.usize(..transfer.loaded.len()));
        if let Some(target) = target {
            // SAFETY: the target was registered at the post. Whoever advertised it must keep it
            // until the write has ended, and `Memory` checks that before it frees anything.
            unsafe { store(target, &bytes) };
            if let Some(data) = data {
                port.announce_write(data, transfer.len, receive);
            }
        } else if let Some(receive) = receive {
            if bytes.len() > receive.len {
                assert!(self.forged, "a packet is longer than its receive");
                port.fail(Some(receive.context), "a truncated receive");
            } else {
                // SAFETY: `post` requires the buffer to stay valid until its completion.
                unsafe { store(receive.address, &bytes) };
                port.complete(receive.context, bytes.len());
            }
        }
        true
    }

    /// Lets go of the memory of all that `port` has posted to a dead host.
    pub(super) fn write_off(&mut self, port: usize, host: usize) {
        for peer in self.ports_of(host) {
            self.ports[port].write_off(peer);
            let doomed = self
                .transfers
                .iter_mut()
                .filter(|t| (t.from, t.to) == (port, peer));
            doomed.for_each(Transfer::break_off);
        }
    }

    /// Closes a port. As on tcp, what has completed there may still be lost.
    pub(super) fn close(&mut self, port: usize) {
        self.ports[port].close();
        self.changes += 1;
        let capabilities = &self.profile.capabilities;
        self.transfers.retain_mut(|transfer| {
            if transfer.to == port {
                transfer.loaded.clear();
                transfer.unread.iter_mut().for_each(|p| p.target = None);
            }
            if transfer.from == port {
                if capabilities.target_fetches
                    && transfer.len > capabilities.inject_size
                    && !self.ports[transfer.to].closed
                {
                    // The target goes on to fetch from memory that is in other use by now.
                    let stale = |piece: Piece| (piece.target, vec![0xee; piece.len]);
                    transfer.loaded.extend(transfer.unread.drain(..).map(stale));
                }
                if !transfer.unread.is_empty() || transfer.kind == Kind::Read {
                    transfer.break_off();
                }
                transfer.context = None;
                // A NIC that will say that the endpoint is gone has stopped sending for it.
                if self.rng.bool() || self.profile.dead_peer == DeadPeer::IsReported {
                    return false;
                }
            }
            transfer.context.is_some() || !transfer.loaded.is_empty()
        });
    }
}
