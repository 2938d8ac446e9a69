//! One contender's figures in one workload, from its rounds.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::harness::link::Counters;
use crate::harness::statistics::median;
use crate::harness::traffic::{Outcome, Times};
use crate::harness::workload::{Metric, Shape, Workload};

/// One timed run of a workload.
pub struct Round {
    pub iterations: u64,
    /// Of each rank that took part.
    pub outcomes: Vec<Outcome>,
}

/// Each figure is the median over the rounds. For a collective, a "message" is one operation.
#[derive(Debug, Serialize, Deserialize)]
pub struct Measurement {
    pub contender: String,
    pub median_us: Option<f64>,
    pub p99_us: Option<f64>,
    pub messages_per_second: f64,
    pub bytes_per_second: f64,
    /// Between two ranks. Only the Rust API shows its counters.
    pub traffic: Option<Traffic>,
    #[serde(flatten)]
    pub collective: Option<Operations>,
    /// The workload's metric, round by round.
    pub rounds: Vec<f64>,
}

/// What the engines counted in the timed parts of all rounds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Traffic {
    /// Of those that the first rank sent.
    pub eager_messages: u64,
    pub rendezvous_messages: u64,
    /// Of both ends together, so advertisements and credits count too.
    pub packets_per_message: f64,
    pub writes_per_message: f64,
}

/// The timed operations of a collective.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Operations {
    pub bus_bytes_per_second: f64,
    pub operations: u64,
    /// What all ranks sent in them. Only the Rust API shows its counters.
    pub eager_messages: Option<u64>,
    pub rendezvous_messages: Option<u64>,
    /// Each of these also counts under its path.
    pub empty_messages: Option<u64>,
}

impl Round {
    /// Between two ranks the initiator keeps the time. A collective waits for its slowest rank.
    pub fn elapsed(&self, workload: &Workload) -> Duration {
        let times = self.outcomes.iter().map(|outcome| outcome.elapsed);
        match workload.shape {
            Shape::Collective(_) => times.max().unwrap_or_default(),
            Shape::PingPong | Shape::Stream => self.outcomes[0].elapsed,
        }
    }
}

impl Measurement {
    pub fn new(contender: &str, workload: &Workload, rounds: &[Round]) -> Self {
        let rate = |round: &Round| {
            workload.messages(round.iterations) as f64 / round.elapsed(workload).as_secs_f64()
        };
        let micros = |pick: fn(Times) -> Duration| {
            let times = rounds.iter().filter_map(|round| round.outcomes[0].times);
            Vec::from_iter(times.map(|times| pick(times).as_nanos() as f64 / 1e3))
        };
        let typical = |values: &[f64]| (!values.is_empty()).then(|| median(values.to_vec()));
        let rates: Vec<f64> = rounds.iter().map(rate).collect();
        let times = match workload.metric {
            Metric::OperationTime => rates.iter().map(|rate| 1e6 / rate).collect(),
            _ => micros(|times| times.median),
        };
        let (rate, median_us) = (median(rates.clone()), typical(&times));
        let (traffic, collective) = match (workload.shape, median_us) {
            (Shape::Collective(collective), Some(micros)) => {
                let factor = collective.bus_factor(rounds[0].outcomes.len());
                let bus_rate = workload.mean_len() * factor / micros * 1e6;
                (None, Some(Operations::new(rounds, bus_rate)))
            }
            _ => (Traffic::new(workload, rounds), None),
        };
        Self {
            contender: contender.to_owned(),
            median_us,
            p99_us: typical(&micros(|times| times.p99)),
            messages_per_second: rate,
            bytes_per_second: rate * workload.mean_len(),
            traffic,
            collective,
            rounds: match workload.metric {
                Metric::Rate => rates,
                _ => times,
            },
        }
    }
}

/// What the first `ranks` ranks counted in all rounds.
fn total(rounds: &[Round], ranks: usize) -> Option<Counters> {
    let mut outcomes = rounds.iter().flat_map(|it| it.outcomes.iter().take(ranks));
    outcomes.try_fold(Counters::default(), |sum, it| Some(sum.plus(it.counters?)))
}

fn iterations(rounds: &[Round]) -> u64 {
    rounds.iter().map(|round| round.iterations).sum()
}

impl Operations {
    fn new(rounds: &[Round], bus_bytes_per_second: f64) -> Self {
        let sent = total(rounds, usize::MAX);
        Self {
            bus_bytes_per_second,
            operations: iterations(rounds),
            eager_messages: sent.map(|sent| sent.eager),
            rendezvous_messages: sent.map(|sent| sent.rendezvous),
            empty_messages: sent.map(|sent| sent.empty),
        }
    }
}

impl Traffic {
    fn new(workload: &Workload, rounds: &[Round]) -> Option<Self> {
        let (first, both) = (total(rounds, 1)?, total(rounds, 2)?);
        let messages = workload.messages(iterations(rounds)) as f64;
        Some(Self {
            eager_messages: first.eager,
            rendezvous_messages: first.rendezvous,
            packets_per_message: both.packets as f64 / messages,
            writes_per_message: both.writes as f64 / messages,
        })
    }

    /// Which way the messages went.
    pub fn path(self) -> String {
        match (self.eager_messages, self.rendezvous_messages) {
            (_, 0) => "eager".to_owned(),
            (0, _) => "rendezvous".to_owned(),
            (eager, rendezvous) => {
                let percent = (100 * eager / (eager + rendezvous)).max(1);
                format!("{percent}% eager")
            }
        }
    }
}
