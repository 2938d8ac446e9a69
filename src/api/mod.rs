//! The public API: safe types over the engine's raw layer.

mod buffer;
mod cancel;
mod channel;
mod connection;
mod engine;
mod future;
mod peer;
mod region;
mod request;
#[cfg(test)]
mod tests;
mod wait_set;

pub use buffer::{Buffer, Frozen, RecvBuffer, SendBuffer};
pub use cancel::Cancelled;
pub use channel::{Envelope, Message, Receiver, Sender};
pub use connection::{Connecting, Listener};
pub use engine::Engine;
pub use future::RequestFuture;
pub use peer::Peer;
pub use region::{Region, RegionSlice};
pub use request::{Refused, Request};
pub use wait_set::{WaitSet, Watchable};
