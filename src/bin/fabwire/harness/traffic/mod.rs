//! The timed loops, written once for every kind of [`Link`](super::link::Link). They check every
//! length, and the bytes while the clock is stopped.

mod collective;
mod pair;
mod slicing;
mod spin;
mod staging;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::link::Counters;
use super::workload::Workload;
pub use collective::Communicator;
pub use pair::{Pair, Side};
pub use spin::Spin;

/// One timed run of a workload. All its ranks get the same.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub workload: Workload,
    pub warm_up: u64,
    pub iterations: u64,
    /// Check every payload, and not only those that are left in the buffers at the end.
    pub checks_each: bool,
}

/// What one rank saw of the timed part of a job.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub elapsed: Duration,
    /// Of the initiator's single messages, where they can be timed.
    pub times: Option<Times>,
    pub counters: Option<Counters>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Times {
    pub least: Duration,
    pub median: Duration,
    pub p99: Duration,
}
