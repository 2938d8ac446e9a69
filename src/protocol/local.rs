//! What this engine is, and what its provider can do, as far as the protocol must know.

use std::time::Duration;

use arrayvec::ArrayVec;

use super::limits::MAX_RAILS;
use super::wire::{Address, Identity};

/// Who uses an engine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Program,
    Nccl,
}

impl Caller {
    /// Whether the caller tests every request soon after making it, so that even a lone request may
    /// be gathered.
    #[inline(always)]
    pub fn tests_soon(self) -> bool {
        self == Self::Nccl
    }

    /// Whether the caller closes a channel only when it is closing them all.
    pub fn closes_all(self) -> bool {
        self == Self::Nccl
    }
}

pub(crate) struct Local {
    /// The engine's id. It is random, so only those who were given a handle know it.
    pub engine: u64,
    /// Random. The engine's nonces and tokens start from here, so they differ from those of an
    /// engine that had its address before.
    pub seed: u64,
    pub identity: Identity,
    pub provider: String,
    /// One for each rail.
    pub addresses: ArrayVec<Address, MAX_RAILS>,
    /// The device of each rail, for error messages.
    pub device_names: Vec<String>,
    pub eager_max_size: usize,
    pub peer_timeout: Option<Duration>,
    pub packet_size: usize,
    /// How many unacknowledged packets one peer may have on the way here.
    pub window: u32,
    /// Whether a post costs so much, as a system call does, that frames should be gathered into one
    /// packet, and buffers advertised only on demand. True on tcp and shm, and false on a NIC.
    pub gathers: bool,
    pub caller: Caller,
    pub writes: WriteLimits,
}

impl Local {
    /// Whether an advertisement should wait for the application's next call. If that call is a
    /// send, the advertisement shares its system call.
    #[inline(always)]
    pub fn holds_adverts(&self, in_burst: bool) -> bool {
        self.gathers && (self.caller.tests_soon() || in_burst)
    }

    /// Whether a channel with this eager `limit` advertises buffers only while its sender asks.
    #[inline]
    pub(super) fn advertises_on_demand(&self, limit: usize) -> bool {
        self.gathers && limit > 0
    }
}

/// What decides how a rendezvous message is cut into writes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WriteLimits {
    /// The longest write.
    pub longest: usize,
    /// The longest write that may carry remote CQ data. 0 if the provider has no usable CQ data.
    pub longest_with_cq_data: usize,
    /// How many messages may share a write.
    pub messages: usize,
}
