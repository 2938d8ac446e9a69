//! The slow and the large cases of the public Rust API, which need not run for every provider.

#[path = "../support/processes.rs"]
mod processes;
#[path = "../support/traffic.rs"]
mod traffic;

mod exhaustion;
mod heap;
mod liveness;
mod resources;
mod sizes;
