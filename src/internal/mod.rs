//! What the `fabwire` command needs beyond the API. It may change in any release.

mod environment;
mod host;

// Options and variables are read as the settings are.
pub use crate::config::{config_values, variable};
pub use crate::config::{parse_duration, parse_eager_max_size, parse_size, parse_timeout};
// What this host offers, and the variables that it needs.
pub use crate::config::misread_variables;
pub use crate::fabric::{chooses_rdma, wanted_variables};
pub use environment::prepare_libfabric;
pub use host::Host;
// The benchmark's baseline, and the plugin's ABI.
pub use crate::fabric::Bare;
pub use crate::nccl::abi;
pub use crate::nccl::tables::linked_table;
// The stats file's format.
pub use crate::stats::Traffic;
pub use crate::stats::file::{State, StatsFile, now_millis};
pub use crate::stats::open::{OpenRequest, PeerName, rounded};
