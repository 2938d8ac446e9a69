//! The protocol's fixed bounds. docs/protocol.md lists them for users.

pub(crate) use crate::config::MAX_RAILS;

/// The most buffers of one grouped receive.
pub(crate) const MAX_GROUP: usize = 8;

/// For one channel, the most sends that wait for a buffer or for their writes to be posted, and the
/// most posted buffers.
pub(crate) const MAX_OPEN: usize = 1024;

/// The most connections that wait at one listener.
pub(crate) const MAX_BACKLOG: usize = 1024;

/// The most peers of one engine.
pub(crate) const MAX_PEERS: usize = 1 << 16;

/// The bounds of a window: how many packets to one peer may be sent and not acknowledged.
pub(crate) const MIN_WINDOW: u32 = 4;
pub(crate) const MAX_WINDOW: u32 = 256;

/// The size of a packet buffer with eager off. That holds a hello, or the advertisements of a full
/// group with a target on every rail.
pub(crate) const CONTROL_PACKET_SIZE: usize = 1024;

/// A line of NCCL's LL128 protocol. No piece of a write and no copy to a device splits one.
pub(crate) const LINE: usize = 128;

/// The most credits of one channel.
pub(crate) const MAX_CREDITS: u32 = 256;

/// How many eager messages a channel's receiver agrees to hold: 2 MiB of them, but 8 to
/// [`MAX_CREDITS`]. None with eager off.
pub(crate) fn credits_for(limit: usize) -> u32 {
    (2_usize << 20)
        .checked_div(limit)
        .map_or(0, |credits| credits.clamp(8, MAX_CREDITS as usize) as u32)
}

/// The length of the shortest message that is not eager. At limit 0 that is the empty message.
pub(super) fn eager_bound(limit: usize) -> usize {
    limit + usize::from(limit > 0)
}
