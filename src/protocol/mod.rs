//! The wire format and the state machines of one engine. docs/protocol.md describes them.
//!
//! Nothing here does I/O, reads a clock, logs, calls back or is `unsafe`. The state is
//! [`Peers`], where each [`Peer`] owns its channels, and [`Common`], which they all share.
//!
//! The engine calls the protocol in this order:
//! 1. It gives input: a request to a channel, a packet or a write to [`Peers`], the end of an
//!    operation to a peer's [`Channels`](channels::Channels), or [`Peer::handle_timer`].
//! 2. It copies each [`Delivery`] that the input returned.
//! 3. If that peer [has output](Peer::has_output), the engine posts the writes of the senders in
//!    `outbox.writing`, then packets of control frames and of the senders in `outbox.packing`, then
//!    the hellos, heartbeats and aborts that [are due](Peer::signals_due). It reports each post
//!    that the provider takes.
//! 4. It takes [`Common::notices`]: outside its lock, it logs them and wakes the callers that wait
//!    for a change.

#![forbid(unsafe_code)]

mod channels;
mod checkpoints;
pub(crate) mod close;
mod common;
mod frame;
#[cfg(any(test, fuzzing))]
mod fuzzing;
mod handle;
mod ids;
pub(crate) mod inspection;
pub(crate) mod limits;
mod listeners;
mod liveness;
mod local;
mod loss;
mod matching;
mod outbox;
mod peer;
mod peers;
mod posted;
mod queue;
mod reason;
mod recv_channel;
mod regions;
mod requests;
mod send_channel;
mod spares;
mod table;
mod terms;
mod tokens;
mod transfer;
mod window;
mod wire;

pub(crate) use common::{Common, Notice};
pub(crate) use frame::{Frame, Target, Violation};
#[cfg(fuzzing)]
pub use fuzzing::fuzz_packets;
pub use handle::Handle;
pub(crate) use ids::{Life, PeerId, Place, ReceiverId, SenderId, SenderKey};
pub(crate) use listeners::ListenerId;
pub(crate) use local::{Caller, Local, WriteLimits};
pub(crate) use loss::Loss;
pub(crate) use outbox::Outbox;
pub(crate) use peer::{Arrival, Peer};
pub(crate) use peers::Peers;
pub(crate) use recv_channel::{Delivery, Lifetime, RecvChannel};
pub(crate) use regions::{Keys, Range, Region, RegionId, RegionIndex, Span};
pub(crate) use requests::{Request, RequestIndex, Requests};
pub(crate) use send_channel::{EAGER_OVERHEAD, Payload, PostedWrite, SendChannel};
pub(crate) use table::Id;
pub(crate) use transfer::{LONGEST_GATHERED, Write};
pub(crate) use wire::{Address, HEADER_LEN, Header, Identity};
