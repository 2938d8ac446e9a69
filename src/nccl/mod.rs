//! The NCCL net plugin: thin tables, versions 6 to 12, over one implementation.

pub mod abi;
pub mod stats_file;
