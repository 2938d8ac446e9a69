//! An RDMA transport on libfabric, with exact control of the eager protocol.

pub mod bootstrap;

mod config;

mod error;

mod fabric;

#[cfg(feature = "nccl")]
mod nccl;

mod stats;

pub use config::Config;

pub use error::{Error, ErrorKind, Result};

pub use fabric::{Access, Device, MemoryKind, libfabric_version};

pub use stats::{ChannelStats, EngineStats};

/// What the `fabwire` command shares with the library. This is not API: it may change in any
/// release.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod internal {
    pub use crate::config::{
        MAX_EAGER_SIZE, Source, Values, config_values, parse_eager_max_size, parse_size, settings,
    };

    pub use crate::nccl::abi;
    pub use crate::nccl::stats_file::{SizeRange, StatsFile};

    pub use crate::fabric::{Bare, PassedOver, passed_over};

    pub use crate::stats::SizeClass;
}
