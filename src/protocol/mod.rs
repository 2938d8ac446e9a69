//! The wire format and the state machines of one engine. docs/protocol.md describes them.
//!
//! Nothing here does I/O, reads a clock or is `unsafe`. Inputs are the caller's requests and
//! the `handle_*` methods. After any of them, the engine drains the outputs:
//! [`Protocol::poll_order`] for writes, then [`Protocol::poll_transmit`] for each link that
//! [`Protocol::ready_link`] lists.

#![forbid(unsafe_code)]

mod channels;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod handle;
mod handshake;
mod ledger;
mod limits;
mod link;
mod links;
mod liveness;
mod outbox;
mod reason;
mod receiver;
mod sender;
mod table;
mod window;
mod wire;

use std::collections::HashMap;
use std::time::Duration;

use arrayvec::ArrayVec;

pub(crate) use channels::Started;
pub(crate) use frame::Target;
pub use handle::Handle;
pub(crate) use handshake::ListenerId;
pub(crate) use ledger::{Host, RequestId, SlotId, Span, Status, WriteEnd, WriteOrder};
pub(crate) use limits::{CONTROL_PACKET_SIZE, HEARTBEAT_INTERVAL, MAX_GROUP, MAX_RAILS};
pub(crate) use link::{Link, LinkId};
pub(crate) use receiver::ReceiverId;
pub(crate) use sender::SenderId;
pub(crate) use table::{Id, Table};
pub(crate) use wire::{Address, Identity, WriteData};

use crate::error::{Error, Result};
use crate::stats::{EngineStats, Profile};

/// What an engine offers its peers.
pub(crate) struct Local {
    /// Random. Only those who were given a handle know it.
    pub engine: u64,
    /// Random. The engine's nonces count up from here.
    pub first_nonce: u64,
    pub identity: Identity,
    pub provider: String,
    /// One for each rail.
    pub addresses: ArrayVec<Address, MAX_RAILS>,
    pub eager_max_size: usize,
    pub packet_size: usize,
    pub write_data: bool,
    pub peer_timeout: Option<Duration>,
}

pub(crate) struct Protocol {
    local: Local,
    last_nonce: u64,
    links: Table<Link>,
    /// The usable link to each peer engine. Only handshakes look here.
    link_to: HashMap<u64, LinkId>,
    /// Links that may have a packet to send.
    ready: Vec<LinkId>,
    listeners: Table<handshake::Listener>,
    senders: Table<sender::Sender>,
    receivers: Table<receiver::Receiver>,
    ledger: ledger::Ledger,
    /// Packet counters, and the totals of channels that are gone.
    stats: EngineStats,
    /// Why no new channel can be made.
    closed: Option<Error>,
    /// See [`Protocol::expect_polling`].
    attentive: bool,
}

impl Protocol {
    pub fn new(local: Local, profile: bool) -> Self {
        let mut ledger = ledger::Ledger::default();
        ledger.profile = profile.then(Box::default);
        Self {
            // Halved so that nonces never wrap, nor reach 0.
            last_nonce: local.first_nonce / 2,
            local,
            links: Table::default(),
            link_to: HashMap::new(),
            ready: Vec::new(),
            listeners: Table::default(),
            senders: Table::default(),
            receivers: Table::default(),
            ledger,
            stats: EngineStats::default(),
            closed: None,
            attentive: false,
        }
    }

    pub fn local(&self) -> &Local {
        &self.local
    }

    /// Declares that the caller polls soon after every request, as NCCL does, so that even a
    /// lone request may wait for company.
    pub fn expect_polling(&mut self) {
        self.attentive = true;
    }

    /// Fails once the engine is closing.
    pub fn check_open(&self) -> Result<()> {
        self.closed.clone().map_or(Ok(()), Err)
    }

    pub fn profile(&self) -> Option<&Profile> {
        self.ledger.profile.as_deref()
    }

    /// Tells the profile the time. Nothing else needs it between ticks.
    pub fn set_time(&mut self, now: Duration) {
        self.ledger.now = now;
    }

    pub fn stats(&self) -> EngineStats {
        let mut stats = self.stats;
        self.senders.values().for_each(|s| stats.sent += s.stats);
        (self.receivers.values()).for_each(|r| stats.received += r.stats);
        stats.eager_pool_bytes = stats.received.eager_pool_bytes + self.ledger.pooled_bytes as u64;
        stats.channels = (self.senders.len() + self.receivers.len()) as u64;
        stats
    }

    /// Counts something from the wire that could not be used.
    pub fn count_dropped(&mut self) {
        self.stats.packets_dropped += 1;
    }
}
