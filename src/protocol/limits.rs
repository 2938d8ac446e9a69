//! The protocol's fixed bounds. docs/protocol.md lists them for users.

use std::time::Duration;

pub(crate) use crate::config::{MAX_EAGER_SIZE, MAX_RAILS};

/// The most buffers of one grouped receive.
pub(crate) const MAX_GROUP: usize = 8;

/// The most unfinished rendezvous sends, or unfilled receive buffers, of one channel.
pub(crate) const MAX_OPEN: usize = 1024;

/// The most connections that wait at one listener.
pub(crate) const MAX_BACKLOG: usize = 1024;

/// The most peers of one engine.
pub(crate) const MAX_LINKS: usize = 1 << 16;

/// The most packets of one link that are sent and not acknowledged.
pub(crate) const WINDOW: u32 = 256;

/// A packet buffer with eager off. It holds the largest control packet, a hello, and a full
/// group's advertisements on every rail.
pub(crate) const CONTROL_PACKET_SIZE: usize = 1024;

/// The longest gap between heartbeats.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);

/// How many eager messages a channel's receiver agrees to hold: 2 MiB of them, within reason.
pub(crate) fn credits_for(limit: usize) -> u32 {
    (2_usize << 20)
        .checked_div(limit)
        .map_or(0, |credits| credits.clamp(8, MAX_CREDITS as usize) as u32)
}

/// The most credits of one channel.
pub(crate) const MAX_CREDITS: u32 = 256;
