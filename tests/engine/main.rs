//! The public Rust API between real processes, on whichever provider, eager limit and libfabric
//! the environment names. `data`, `empty` and `close` stay light enough for an emulated host.

#[path = "../support/processes.rs"]
mod processes;
#[path = "../support/traffic.rs"]
mod traffic;

mod close;
mod data;
mod empty;
mod failure;
mod futures;
mod limits;
mod serving;
mod sharing;
