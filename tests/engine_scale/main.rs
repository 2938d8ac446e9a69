//! The slow and the large cases of the public Rust API, which need not run for every provider.

#[path = "../support/processes.rs"]
mod processes;
#[path = "../support/traffic.rs"]
mod traffic;

mod closing;
mod exhaustion;
mod fairness;
mod heap;
mod liveness;
mod logging;
mod resources;
mod sizes;
