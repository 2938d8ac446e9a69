//! The public API: safe types over the engine's raw layer.

mod buffer;
mod channel;
mod connection;
mod engine;
mod region;
mod request;
#[cfg(test)]
mod tests;

pub use buffer::{Buffer, Frozen, RecvBuffer, SendBuffer};
pub use channel::{Message, Receiver, Sender};
pub use connection::{Connecting, Listener};
pub use engine::Engine;
pub use region::{Region, RegionSlice};
pub use request::{Refused, Request};
