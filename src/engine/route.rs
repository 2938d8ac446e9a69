//! What the engine keeps for each peer: its addresses, its operations at the provider, and the
//! packets that wait to be posted.

use std::collections::VecDeque;
use std::time::Duration;

use super::operations::SendPart;
use super::packet_pool::Packet;
use crate::fabric::PeerAddress;
use crate::protocol::limits::MAX_RAILS;
use crate::protocol::{self, Span};

pub(crate) type Peer = protocol::Peer<Route>;
pub(crate) type Peers = protocol::Peers<Route>;

/// A packet whose frames are in place. Its header is written when it is posted.
#[derive(Clone, Copy)]
pub(super) struct Built {
    pub packet: Packet,
    pub len: usize,
    /// The payload of the packet's last frame, if that payload is sent from its own region.
    pub payload: Option<(SendPart, Span)>,
}

/// A packet into which a payload is read from device memory.
pub(super) struct Staged {
    pub built: Built,
    pub part: SendPart,
    pub is_read: bool,
}

#[derive(Default)]
pub(crate) struct Route {
    pub(super) addresses: arrayvec::ArrayVec<PeerAddress, MAX_RAILS>,
    /// Sends and writes in the provider's hands, and the bytes of those writes.
    pub(super) in_flight: usize,
    pub(super) write_bytes: usize,
    /// Bytes written without CQ data, which the peer does not notice, since a heartbeat last
    /// followed such writes.
    pub(super) unnoticed_bytes: usize,
    pub(super) packet_rail: usize,
    pub(super) write_rail: usize,
    /// A packet that the provider did not take. It goes before any other.
    pub(super) refused: Option<Built>,
    /// The packets with a payload from device memory, in the order of their frames. No other data
    /// is packed until these have gone.
    pub(super) staged: VecDeque<Staged>,
    /// Whether the peer is in the transmitter's queue.
    pub(super) is_listed: bool,
    pub(super) refusals: Option<Refusals>,
    /// A bit for each rail on which the peer's endpoint seems closed, and since when all of them
    /// have.
    pub(super) gone: u8,
    pub(super) all_gone_at: Option<Duration>,
    pub(super) verdict: Verdict,
    /// Whether the provider may hold operations for the peer that will never end.
    pub(super) has_orphans: bool,
}

/// Attempts in a row that the provider did not take.
#[derive(Clone, Copy)]
pub(super) struct Refusals {
    pub since: Duration,
    pub count: u32,
    /// How many of the peer's turns to skip before the next attempt.
    pub skip: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Verdict {
    #[default]
    None,
    /// The peer's host refuses connections on every rail. The peer may still live, behind a firewall.
    CutOff,
    /// The peer's endpoints are closed for certain.
    Gone,
}

impl Route {
    #[inline]
    pub(super) fn holds_packets(&self) -> bool {
        usize::from(self.refused.is_some()) | self.staged.len() != 0
    }

    /// The oldest staged packet, if its read has ended.
    pub(super) fn pop_read(&mut self) -> Option<Staged> {
        (self.staged.front()?.is_read).then(|| self.staged.pop_front())?
    }

    /// The rail whose turn follows that of `rail`. Only the rails whose addresses the provider has
    /// been given take turns.
    #[inline(always)]
    pub(super) fn rail_after(&self, rail: usize) -> usize {
        if rail + 1 < self.addresses.len() {
            rail + 1
        } else {
            0
        }
    }
}
