//! What is sent, and when its receive is posted.

use std::time::Duration;

use fabwire::internal::parse_size;
use serde::{Deserialize, Serialize};

use super::memory::stride;
use super::report::units;

/// Each rank maps nine times the largest size.
const MAX_SIZE: usize = 256 << 20;

/// How many messages a stream keeps in flight.
pub const WINDOW: usize = 8;

/// NCCL posts at least this much, however short the message.
const MIN_RECEIVE: usize = 128 << 10;

/// The small half of mixed traffic.
pub const MIXED_SMALL: usize = 64;

const MIXED_CYCLE: usize = 128;

/// Every contender, and both of its ends, must see the same order of sizes.
const SHUFFLE_SEED: u64 = 0x0fab_317e;

/// How the ranks take turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shape {
    /// Each message is answered by one of the same size.
    PingPong,
    /// One end sends and the other receives, [`WINDOW`] messages at a time.
    Stream,
    /// All ranks take part, and the workload's one length is that of each rank's input.
    Collective(Collective),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Collective {
    AllReduce,
    AllToAll,
}

impl Collective {
    /// The bytes that each rank must send for each byte of input. Bus bandwidth counts these,
    /// as nccl-tests does, so that it can be held against a link's speed.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::AllToAll => others,
        }
    }
}

/// The links and the memory that each rank needs for a set of workloads.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Needs {
    pub is_collective: bool,
    /// It has a link to each of this many ranks after it.
    pub reach: usize,
    /// The longest message.
    pub largest: usize,
    /// The bytes that its slots take.
    pub room: usize,
}

impl Needs {
    /// For messages of up to `largest` bytes between two ranks.
    pub fn of_pair(largest: usize) -> Self {
        Self {
            is_collective: false,
            reach: 1,
            largest,
            room: WINDOW * stride(receive_capacity(largest)),
        }
    }

    /// Enough for either.
    pub fn max(self, other: Self) -> Self {
        Self {
            is_collective: self.is_collective,
            reach: self.reach.max(other.reach),
            largest: self.largest.max(other.largest),
            room: self.room.max(other.room),
        }
    }
}

/// The figure by which contenders are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    /// The median of half a round trip.
    Latency,
    /// The median time from a send's post to its completion.
    SendTime,
    /// Messages per second.
    Rate,
    /// The time of one collective operation, on the slowest rank.
    OperationTime,
}

/// One message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub len: usize,
    /// How long the receiving end computes, after its own send, before it posts the receive.
    /// Zero posts it ahead of that send. Streams ignore it.
    pub lateness: Duration,
    /// Whether a ping-pong sends it by rendezvous whatever the limit.
    pub is_never_eager: bool,
}

impl Step {
    pub const fn on_time(len: usize) -> Self {
        Self::late(len, Duration::ZERO)
    }

    pub const fn late(len: usize, lateness: Duration) -> Self {
        Self {
            len,
            lateness,
            is_never_eager: false,
        }
    }

    pub const fn never_eager(len: usize) -> Self {
        Self {
            is_never_eager: true,
            ..Self::on_time(len)
        }
    }
}

/// Traffic that repeats in cycles.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Workload {
    pub shape: Shape,
    pub metric: Metric,
    /// Each kind of message, and how often it occurs in a cycle. Never empty.
    pub mix: Vec<(Step, usize)>,
    /// How many receives each end of a ping-pong keeps posted, from 1 to [`WINDOW`].
    pub receives_ahead: usize,
}

impl Workload {
    pub fn ping_pong(len: usize) -> Self {
        Self::uniform(Shape::PingPong, Metric::Latency, Step::on_time(len))
    }

    pub fn stream(len: usize) -> Self {
        Self::uniform(Shape::Stream, Metric::Rate, Step::on_time(len))
    }

    pub fn late(len: usize, lateness: Duration) -> Self {
        Self::uniform(Shape::PingPong, Metric::SendTime, Step::late(len, lateness))
    }

    pub fn collective(collective: Collective, len: usize) -> Self {
        let shape = Shape::Collective(collective);
        Self::uniform(shape, Metric::OperationTime, Step::on_time(len))
    }

    /// Small messages and those of `large` bytes, half and half.
    pub fn mixed(shape: Shape, large: usize) -> Self {
        let half = |len| (Step::on_time(len), MIXED_CYCLE / 2);
        let mix = vec![half(MIXED_SMALL.min(large)), half(large)];
        Self::new(shape, Metric::Rate, mix)
    }

    pub fn new(shape: Shape, metric: Metric, mix: Vec<(Step, usize)>) -> Self {
        Self {
            shape,
            metric,
            mix,
            receives_ahead: 1,
        }
    }

    /// The same ping-pong, with this many receives posted at each end.
    pub fn ahead(self, receives_ahead: usize) -> Self {
        Self {
            receives_ahead,
            ..self
        }
    }

    fn uniform(shape: Shape, metric: Metric, step: Step) -> Self {
        Self::new(shape, metric, vec![(step, 1)])
    }

    /// The messages of one cycle, in order.
    pub fn steps(&self) -> Vec<Step> {
        let repeat = |&(step, count)| std::iter::repeat_n(step, count);
        let mut steps: Vec<Step> = self.mix.iter().flat_map(repeat).collect();
        fastrand::Rng::with_seed(SHUFFLE_SEED).shuffle(&mut steps);
        steps
    }

    pub fn cycle(&self) -> u64 {
        self.mix.iter().map(|&(_, count)| count as u64).sum()
    }

    pub fn largest(&self) -> usize {
        self.mix.iter().map(|(step, _)| step.len).max().unwrap_or(0)
    }

    pub fn needs(&self, ranks: usize) -> Needs {
        match self.shape {
            Shape::Collective(collective) => collective.needs(ranks),
            Shape::PingPong | Shape::Stream => Needs::of_pair(self.largest()),
        }
    }

    pub fn mean_len(&self) -> f64 {
        let bytes = self.mix.iter().map(|(step, count)| step.len * count);
        bytes.sum::<usize>() as f64 / self.cycle() as f64
    }

    /// How many messages `iterations` come to, in both directions together.
    pub fn messages(&self, iterations: u64) -> u64 {
        match self.shape {
            Shape::PingPong => 2 * iterations,
            Shape::Stream | Shape::Collective(_) => iterations,
        }
    }

    /// How many of the first `iterations` messages are allowed to go eagerly under `limit`.
    pub fn within(&self, limit: usize, iterations: u64) -> u64 {
        let steps = self.steps();
        let count = |steps: &[Step]| {
            let fits = |step: &&Step| limit > 0 && step.len <= limit && !step.is_never_eager;
            steps.iter().filter(fits).count() as u64
        };
        let rest = (iterations % self.cycle()) as usize;
        iterations / self.cycle() * count(&steps) + count(&steps[..rest])
    }
}

/// Reads a size that an option gives.
pub fn parse_message_size(text: &str) -> anyhow::Result<usize> {
    let size = parse_size(text)?;
    anyhow::ensure!(size <= MAX_SIZE, "the most is {}", units::size(MAX_SIZE));
    Ok(size)
}

/// The size of the receives posted for messages of up to `largest` bytes.
pub fn receive_capacity(largest: usize) -> usize {
    largest.max(MIN_RECEIVE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mixed_traffic_is_shuffled_the_same_way_each_time() {
        let steps = || Workload::mixed(Shape::Stream, 1 << 20).steps();
        assert_eq!(steps(), steps());
        let changes = steps().windows(2).filter(|w| w[0] != w[1]).count();
        assert!((40..90).contains(&changes), "{changes} changes of size");
    }

    #[test]
    fn bus_bandwidth_counts_what_crosses_each_link() {
        assert_eq!(Collective::AllReduce.bus_factor(8), 1.75);
        assert_eq!(Collective::AllToAll.bus_factor(8), 0.875);
    }

    #[test]
    fn only_messages_within_a_limit_above_zero_may_be_eager() {
        assert_eq!(Workload::stream(8192).within(8192, 10), 10);
        assert_eq!(Workload::stream(8193).within(8192, 10), 0);
        assert_eq!(Workload::stream(0).within(0, 10), 0);
        assert_eq!(Workload::mixed(Shape::Stream, 9000).within(8192, 256), 128);
    }
}
