//! An RDMA transport on libfabric, with exact control of the eager protocol.
//!
//! Two processes, one message. The program starts a copy of itself as the sender:
//!
//! ```
//! use std::{env, process::Command, time::Duration};
//!
//! use fabwire::{Config, Engine};
//!
//! fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let timeout = Duration::from_secs(30);
//!     // A limit of 0 turns eager off. Without `devices`, fabwire picks the best NIC.
//!     let config = Config::from_env()?.eager_max_size(4096).devices("lo");
//!     let engine = Engine::open(&config)?;
//!     let mut buffer = engine.alloc(1024)?;
//!
//!     if let Ok(handle) = env::var("HANDLE") {
//!         let sender = engine.connect(&handle.parse()?)?.wait(timeout)?;
//!         buffer[..5].copy_from_slice(b"hello");
//!         sender.send(buffer, 5, 0)?.wait(timeout)?;
//!         return Ok(());
//!     }
//!
//!     let listener = engine.listen()?;
//!     let mut child = Command::new(env::current_exe()?)
//!         .env("HANDLE", listener.handle().to_string())
//!         .spawn()?;
//!     let receiver = listener.wait(timeout)?;
//!     let message = receiver.recv(buffer, 0)?.wait(timeout)?;
//!     assert_eq!(&message.buffer[..message.len], b"hello");
//!     assert_eq!(receiver.stats().eager_messages, 1);
//!     assert!(child.wait()?.success());
//!     Ok(())
//! }
//! ```
//!
//! An [`Engine`] owns the endpoints. A [`Listener`]'s [`Handle`] lets a peer connect, which makes
//! a one-way channel from a [`Sender`] to a [`Receiver`]. They take a [`Buffer`] by value and
//! give a [`Request`], which gives the buffer back. Memory that someone else owns, a GPU's too,
//! comes in as a [`Region`].
//!
//! A message goes *eagerly*, at once and through a copy, if the limit is above 0 and the message
//! is no longer than it. Any other goes by *rendezvous*: the receiver advertises its buffer and
//! the sender writes into it. Warnings go to the [`log`] crate.
//!
//! A request can be polled, waited for, watched in a [`WaitSet`] with many others, or awaited under
//! any runtime. [`Receiver::probe`] tells the tag and the length of a message before it has a
//! buffer, and [`Request::cancel`] takes a buffer back with no message lost.

mod api;
pub mod bootstrap;
mod config;
mod engine;
mod error;
mod fabric;
#[cfg(feature = "nccl")]
mod nccl;
mod per_process;
mod protocol;
mod stats;
mod thread;

pub use api::{
    Buffer, Cancelled, Connecting, Engine, Envelope, Frozen, Listener, Message, Peer, Receiver,
    RecvBuffer, Refused, Region, RegionSlice, Request, RequestFuture, SendBuffer, Sender, WaitSet,
    Watchable,
};
pub use config::Config;
pub use error::{Error, ErrorKind, Result};
pub use fabric::{Access, Device, MemoryKind, libfabric_version};
pub use protocol::Handle;
#[cfg(fuzzing)]
pub use protocol::fuzz_packets;
pub use stats::{ChannelStats, EngineStats};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod internal;
