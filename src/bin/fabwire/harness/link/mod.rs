//! One interface over everything that carries messages, so that all run the same loops.

mod bare;
mod engine;
mod plugin;

use std::ops::Range;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

pub use bare::BareLink;
pub use engine::EngineLink;
pub use plugin::PluginLink;

/// Publishes a new link's address, and gives that of the rank to which the link will send.
pub type Exchange<'a> = &'a dyn Fn(&[u8]) -> Result<Vec<u8>>;

/// A channel to one rank and a channel from one, over ranges of a
/// [`Memory`](super::memory::Memory). Between two ranks those are the same rank.
///
/// No call blocks. Each direction has [`WINDOW`](super::workload::WINDOW) slots of one open
/// request each, and requests are tested in the order of their posts.
pub trait Link {
    /// Whether messages that are in flight together arrive in the order of their sends.
    const KEEPS_ORDER: bool = true;

    /// What the link is, for the head of the report.
    fn description(&self) -> String;

    /// The longest message that it can carry.
    fn longest_message(&self) -> usize {
        usize::MAX
    }

    /// `false` means that nothing was posted: try again.
    fn post_send(&mut self, slot: usize, payload: Range<usize>) -> Result<bool>;

    /// `false` means that nothing was posted: try again.
    fn post_receive(&mut self, slot: usize, buffer: Range<usize>) -> Result<bool>;

    fn test_send(&mut self, slot: usize) -> Result<bool>;

    /// The message's length, once it has arrived.
    fn test_receive(&mut self, slot: usize) -> Result<Option<usize>>;

    /// Turns eager off for the sends that follow, or back to the limit that the link started with.
    fn allow_eager(&mut self, _is_allowed: bool) -> Result<()> {
        bail!("only the Rust API can choose the path of one message")
    }

    /// What this process has sent so far over all its links, if it can tell.
    fn counters(&self) -> Option<Counters> {
        None
    }
}

/// What an engine has sent.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    pub eager: u64,
    pub rendezvous: u64,
    /// Each of these also counts under its path.
    pub empty: u64,
    pub packets: u64,
    pub writes: u64,
}

impl Counters {
    pub fn since(self, before: Self) -> Self {
        self.combine(before, |after, before| after - before)
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, |ours, theirs| ours + theirs)
    }

    fn combine(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            eager: combine(self.eager, other.eager),
            rendezvous: combine(self.rendezvous, other.rendezvous),
            empty: combine(self.empty, other.empty),
            packets: combine(self.packets, other.packets),
            writes: combine(self.writes, other.writes),
        }
    }
}
