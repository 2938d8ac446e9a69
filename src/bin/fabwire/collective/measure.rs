//! Times a collective on all ranks, and checks its results outside the timed part.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fabwire::Engine;
use serde::{Deserialize, Serialize};

use super::link::Watch;
use super::operation::{Collective, Communicator, Data};
use crate::bench::method::Method;
use crate::launch::Team;

/// A round grows by no more than this, so that one fluke cannot make the next one endless.
const MOST_GROWTH: f64 = 100.0;

/// Messages sent, by the engines' counters.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Messages {
    pub eager_messages: u64,
    pub rendezvous_messages: u64,
    /// Each of these also counts under its path.
    pub empty_messages: u64,
}

impl Messages {
    fn add(&mut self, other: Self) {
        self.eager_messages += other.eager_messages;
        self.rendezvous_messages += other.rendezvous_messages;
        self.empty_messages += other.empty_messages;
    }
}

/// The rounds of one contender at one size. All ranks hold the same.
pub struct Case {
    pub size: usize,
    /// For the next round, once a first run has shown how many fit.
    iterations: Option<u64>,
    /// The time of one operation on the slowest rank, round by round.
    pub micros: Vec<f64>,
    pub operations: u64,
    /// Of all ranks, in all timed operations.
    pub messages: Messages,
}

impl Case {
    pub fn new(size: usize) -> Self {
        Self {
            size,
            iterations: None,
            micros: Vec::new(),
            operations: 0,
            messages: Messages::default(),
        }
    }
}

/// One contender on this rank.
pub struct Runner<'a> {
    collective: Collective,
    team: &'a Team,
    engine: &'a Engine,
    communicator: Communicator<'a>,
    /// Changes with every run, so that bytes left in a buffer cannot pass for a result.
    seed: u64,
}

impl<'a> Runner<'a> {
    pub fn new(collective: Collective, watch: Watch<'a>, engine: &'a Engine) -> Result<Self> {
        Ok(Self {
            collective,
            team: watch.team,
            engine,
            communicator: Communicator::new(collective, watch, engine)?,
            seed: 0,
        })
    }

    pub fn add_round(&mut self, case: &mut Case, method: &Method) -> Result<()> {
        let fitting = |iterations: u64, elapsed| {
            let scale = method.duration.div_duration_f64(elapsed).min(MOST_GROWTH);
            ((iterations as f64 * scale) as u64).max(1)
        };
        let iterations = match method.iterations.or(case.iterations) {
            Some(iterations) => iterations,
            None => fitting(1, self.run(case.size, 1)?.0),
        };
        let (elapsed, messages) = self.run(case.size, iterations)?;
        case.iterations = Some(fitting(iterations, elapsed));
        (case.micros).push(elapsed.as_secs_f64() * 1e6 / iterations as f64);
        case.operations += iterations;
        case.messages.add(messages);
        Ok(())
    }

    /// Runs one operation to warm up, then `iterations` on the clock, and checks the first and
    /// the last. Returns the slowest rank's time and the messages of all ranks.
    fn run(&mut self, size: usize, iterations: u64) -> Result<(Duration, Messages)> {
        self.seed += 1;
        let (rank, ranks) = (self.team.rank(), self.team.size());
        let mut data = Data::new(self.collective, size, rank, ranks, self.seed);
        self.communicator.run(&mut data)?;
        data.check()?;

        let before = self.engine.stats().sent;
        self.team.barrier()?;
        let started = Instant::now();
        (0..iterations).try_for_each(|_| self.communicator.run(&mut data))?;
        let elapsed = started.elapsed();
        // A rank that checked at once would take CPU time from one that is still timed.
        self.team.barrier()?;
        data.check()?;

        let after = self.engine.stats().sent;
        let ours = Messages {
            eager_messages: after.eager_messages - before.eager_messages,
            rendezvous_messages: after.rendezvous_messages - before.rendezvous_messages,
            empty_messages: after.empty_messages - before.empty_messages,
        };
        ensure!(
            ours.eager_messages == 0 || self.engine.eager_max_size() > 0,
            "eager is off, but the counters show {} eager messages",
            ours.eager_messages
        );
        let mut total = (Duration::ZERO, Messages::default());
        for theirs in (self.team).all_gather(&serde_json::to_vec(&(elapsed, ours))?)? {
            let theirs = serde_json::from_slice(&theirs);
            let (elapsed, messages) = theirs.context("another rank runs a different command")?;
            total.0 = total.0.max(elapsed);
            total.1.add(messages);
        }
        Ok(total)
    }
}
