//! What is sent, and when its receive is posted.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How many messages a stream keeps in flight.
pub const WINDOW: usize = 8;

/// NCCL posts at least this much, however short the message.
const MIN_RECEIVE: usize = 128 << 10;

/// The small half of mixed traffic.
pub const MIXED_SMALL: usize = 64;

const MIXED_CYCLE: usize = 128;

/// Every contender, and both of its ends, must see the same order of sizes.
const SHUFFLE_SEED: u64 = 0x0fab_317e;

/// How the two ends take turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shape {
    /// Each message is answered by one of the same size.
    PingPong,
    /// One end sends and the other receives, [`WINDOW`] messages at a time.
    Stream,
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
}

/// One message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub len: usize,
    /// How long the receiving end computes, after its own send, before it posts the receive.
    /// Zero posts it ahead of that send. Streams ignore it.
    pub lateness: Duration,
}

impl Step {
    pub const fn on_time(len: usize) -> Self {
        let lateness = Duration::ZERO;
        Self { len, lateness }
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
        Self::uniform(Shape::PingPong, Metric::SendTime, Step { len, lateness })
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

    pub fn mean_len(&self) -> f64 {
        let bytes = self.mix.iter().map(|(step, count)| step.len * count);
        bytes.sum::<usize>() as f64 / self.cycle() as f64
    }

    /// How many messages `iterations` come to, in both directions together.
    pub fn messages(&self, iterations: u64) -> u64 {
        match self.shape {
            Shape::PingPong => 2 * iterations,
            Shape::Stream => iterations,
        }
    }

    /// How many of the first `iterations` messages are allowed to go eagerly under `limit`.
    pub fn within(&self, limit: usize, iterations: u64) -> u64 {
        let steps = self.steps();
        let count = |steps: &[Step]| {
            let fits = |step: &&Step| limit > 0 && step.len <= limit;
            steps.iter().filter(fits).count() as u64
        };
        let rest = (iterations % self.cycle()) as usize;
        iterations / self.cycle() * count(&steps) + count(&steps[..rest])
    }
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
    fn only_messages_within_a_limit_above_zero_may_be_eager() {
        assert_eq!(Workload::stream(8192).within(8192, 10), 10);
        assert_eq!(Workload::stream(8193).within(8192, 10), 0);
        assert_eq!(Workload::stream(0).within(0, 10), 0);
        assert_eq!(Workload::mixed(Shape::Stream, 9000).within(8192, 256), 128);
    }
}
