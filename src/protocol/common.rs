//! What all peers and channels of one engine share.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use super::handle::Handle;
use super::ids::{PeerId, Place, ReceiverId};
use super::listeners::{ListenerId, Listeners};
use super::local::Local;
use super::regions::Regions;
use super::spares::Spares;
use super::tokens::Tokens;
use crate::error::Error;
use crate::stats::{EngineStats, Profile};

/// A close that follows an error this soon is taken to be the error's result, and so an abort. A
/// server that lost a client long ago still closes in order.
const ABORT_MEMORY: Duration = Duration::from_secs(60);

/// What the engine deals with at the end of a call: a line for the log, or a change that callers
/// may be waiting for.
pub(crate) enum Notice {
    Warning(Error),
    Detail(Error),
    Changed(Place),
}

pub(crate) struct Common {
    pub local: Local,
    pub regions: Regions,
    /// Spare vectors, for eager messages that come before their buffer, or in fragments.
    pub spare_payloads: Spares,
    /// Spare vectors, for packets that come out of order.
    pub spare_packets: Spares,
    /// Packet counters, and the totals of channels that are gone.
    pub stats: EngineStats,
    /// What the engine must log, or wake callers for, at the end of the call.
    pub notices: Vec<Notice>,
    /// The engine's coarse clock: the sum of all ticks. Pauses of our own process are left out.
    pub now: Duration,
    pub profile: Option<Box<Profile>>,
    /// A finer time than `now`, which only the profile needs.
    pub profile_time: Duration,
    /// When a channel last ended with requests open, or in an error.
    pub(super) last_abort: Option<Duration>,
    /// `Some` once the engine is closing, with the error that refuses new channels.
    pub(super) closed: Option<Error>,
    /// A resource limit that this process is at just now. The error for a lost peer mentions the
    /// limit, which may be the real cause.
    pub local_fault: Option<Error>,
    pub listeners: Listeners,
    /// How many peers the engine has.
    pub(super) peers: usize,
    pub(super) tokens: Tokens,
    /// Receive buffers that have no message yet.
    pub(super) posted_buffers: usize,
    /// When each peer's timers are due, with the bits of its id. Stale entries are skipped.
    pub(super) timers: BinaryHeap<Reverse<(Duration, u64)>>,
    /// The peers that were sent messages since a closing sender last asked them for confirmation.
    pub(super) unconfirmed: Vec<PeerId>,
    /// The receivers that have put off an advertisement, the oldest first.
    pub put_off: VecDeque<ReceiverId>,
}

impl Common {
    pub fn new(local: Local, profile: bool) -> Self {
        Self {
            tokens: Tokens::new((local.seed >> 32) as u32),
            local,
            regions: Regions::default(),
            spare_payloads: Spares::default(),
            spare_packets: Spares::default(),
            stats: EngineStats::default(),
            notices: Vec::new(),
            now: Duration::ZERO,
            profile: profile.then(Box::default),
            profile_time: Duration::ZERO,
            last_abort: None,
            closed: None,
            local_fault: None,
            listeners: Listeners::default(),
            peers: 0,
            posted_buffers: 0,
            timers: BinaryHeap::new(),
            unconfirmed: Vec::new(),
            put_off: VecDeque::new(),
        }
    }

    /// Refuses new channels from now on. Returns the error of the first call, which is the one
    /// kept.
    pub fn close(&mut self, error: &Error) -> Error {
        self.note_change(Place::Engine);
        self.closed.get_or_insert_with(|| error.clone()).clone()
    }

    /// Fails once the engine is closing.
    pub fn check_open(&self) -> crate::Result<()> {
        self.closed.clone().map_or(Ok(()), Err)
    }

    /// Opens a listener. `nonce` must be random, so that the holder of one handle cannot connect to
    /// other listeners.
    pub fn listen(&mut self, nonce: u64) -> crate::Result<(ListenerId, Handle)> {
        self.check_open()?;
        let id = self.listeners.open(nonce);
        Ok((id, Handle::new(&self.local, id.to_bits(), nonce)))
    }

    /// Whether a close that begins now is part of an abort, and must not wait for a silent peer.
    pub fn is_aborting(&self) -> bool {
        (self.last_abort).is_some_and(|time| self.now - time < ABORT_MEMORY)
    }

    /// Whether the usual send, in `at_once.rs`, may poll for an advertisement. It may not where a
    /// poll is a system call, nor with a profile, which needs the time of each poll.
    #[inline]
    pub fn polls_at_once(&self) -> bool {
        !self.local.gathers && self.profile.is_none()
    }

    pub fn has_due_timer(&self) -> bool {
        (self.timers.peek()).is_some_and(|&Reverse((time, _))| time <= self.now)
    }

    /// Counts a send in the profile, if there is one.
    #[inline(always)]
    pub fn count_send(&mut self, len: usize) {
        if let Some(profile) = &mut self.profile {
            profile.sizes.count_send(len);
        }
    }

    /// Counts a packet that the provider has taken in the profile, if there is one.
    #[inline(always)]
    pub fn count_packet(&mut self, rail: usize, len: usize) {
        if let Some(profile) = &mut self.profile {
            profile.count_packet(rail, len);
        }
    }

    /// Counts a write that the provider has taken in the profile, if there is one.
    #[inline(always)]
    pub fn count_write(&mut self, rail: usize, len: usize) {
        if let Some(profile) = &mut self.profile {
            profile.count_write(rail, len);
        }
    }

    #[cold]
    pub(super) fn note_put_off(&mut self, id: ReceiverId) {
        self.put_off.push_back(id);
    }

    #[cold]
    pub fn note_change(&mut self, place: Place) {
        if !matches!(self.notices.last(), Some(&Notice::Changed(last)) if last == place) {
            self.notices.push(Notice::Changed(place));
        }
    }

    pub fn warn(&mut self, error: &Error) {
        self.notices.push(Notice::Warning(error.clone()));
    }

    /// Counts a packet, frame or write from the wire that could not be used.
    pub fn count_dropped(&mut self) {
        self.stats.packets_dropped += 1;
    }
}
