//! An RDMA transport on libfabric, with exact control of the eager protocol.

mod error;

mod fabric;

mod stats;

pub use error::{Error, ErrorKind, Result};

pub use fabric::{Access, MemoryKind};

pub use stats::{ChannelStats, EngineStats};

/// What the `fabwire` command shares with the library. This is not API: it may change in any
/// release.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod internal {
    pub use crate::stats::SizeClass;
}
