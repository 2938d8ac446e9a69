//! How contenders are measured: checked, warmed up, and timed in interleaved rounds.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::contender::Contender;
use super::lineup::Lineup;
use super::report::measurement::{Measurement, Round};
use super::report::{Entry, Setup};
use super::session::{Scope, Session};
use super::statistics::MIN_ROUNDS;
use super::team::{self, LaunchArgs};
use super::traffic::{Job, Outcome};
use super::workload::{Needs, Shape, WINDOW, Workload};

pub const MAX_ROUNDS: u16 = 1000;

/// Enough for a small input to leave some ranks with nothing.
const DEFAULT_COLLECTIVE_RANKS: usize = 4;

/// The warm-up under `--iterations`. It is fixed, so that it cancels between two runs.
const FIXED_WARM_UP: u64 = 64;

/// The options that `bench` and `tune` share.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Method", about = None, long_about = None)]
pub struct Method {
    /// The libfabric provider, such as tcp or shm [default: FABWIRE_PROVIDER, or the best]
    #[arg(long, value_name = "NAME")]
    pub provider: Option<String>,

    /// How often everything is measured, in turns. A confidence interval takes at least 6
    #[arg(long, value_name = "N", default_value_t = 9)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_ROUNDS)))]
    pub rounds: u16,

    /// How long each contender runs each workload in a round
    #[arg(long, value_name = "TIME", default_value = "20ms")]
    #[arg(value_parser = fabwire::internal::parse_duration)]
    pub duration: Duration,

    /// Run exactly this many messages or round trips instead, for strace or callgrind
    #[arg(long, value_name = "N", conflicts_with = "duration")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1 << 40))]
    pub iterations: Option<u64>,

    /// Give up when one step takes this much longer than --duration
    #[arg(long, value_name = "TIME", default_value = "30s")]
    #[arg(value_parser = fabwire::internal::parse_timeout)]
    pub timeout: Duration,
}

/// A workload, and what to call it in messages.
pub struct Case {
    pub label: String,
    pub workload: Workload,
}

/// Contenders that are started and checked, with their rounds so far.
pub struct Race<'a> {
    pub setup: Setup,
    pub contenders: Vec<Entry>,
    method: &'a Method,
    /// For each case, the series of each contender. Bare, which is last, may lack one.
    series: Vec<Vec<Series<'a>>>,
}

impl Method {
    /// For commands that draw conclusions.
    pub fn require_intervals(&self) -> Result<()> {
        ensure!(
            usize::from(self.rounds) >= MIN_ROUNDS,
            "--rounds must be at least {MIN_ROUNDS} to tell a difference from noise"
        );
        Ok(())
    }

    /// Meets the other ranks and has rank 0 do `work`, which is all that reads or writes files.
    /// The ranks must agree on `options`.
    pub fn conduct(
        &self,
        launch: &LaunchArgs,
        scope: Scope,
        options: &str,
        work: impl FnOnce(&mut Session<'_>) -> Result<()>,
    ) -> Result<ExitCode> {
        let (local_ranks, too_few) = match scope {
            Scope::Pair => (2, "measuring takes two ranks, and there is one"),
            Scope::All => (
                DEFAULT_COLLECTIVE_RANKS,
                "a collective takes at least two ranks",
            ),
        };
        let team = team::join(launch, local_ranks)?;
        ensure!(team.size() >= 2, too_few);
        team.require_agreement(options)?;
        let session = Session::new(&team, scope, self.timeout.saturating_add(self.duration));
        team.conclude(session.conduct(work).map(|()| ExitCode::SUCCESS))
    }

    /// Starts the contenders, checks each in each of the `cases`, and runs `--rounds` rounds.
    pub fn measure<'a>(
        &'a self,
        session: &mut Session<'_>,
        contenders: &[Contender],
        cases: &'a [Case],
    ) -> Result<Race<'a>> {
        let rounds = usize::from(self.rounds);
        let progress = progress_bar(contenders.len() * cases.len() * (rounds + 1))?;
        let needs = cases
            .iter()
            .map(|it| it.workload.needs(session.members.len()));
        let lineup = Lineup {
            contenders,
            needs: needs.reduce(Needs::max).context("nothing to measure")?,
            progress: &progress,
        };
        let (setup, entries) = lineup.start(session, self.provider.clone())?;

        let mut series = Vec::new();
        for case in cases {
            progress.set_message(format!("checking {}", case.label));
            let mut row = Vec::new();
            for (worker, entry) in entries.iter().enumerate() {
                if case.workload.largest() <= entry.longest_message.unwrap_or(usize::MAX) {
                    row.push(Series::start(self, session, worker, entry, case)?);
                }
                progress.inc(1);
            }
            series.push(row);
        }
        let mut race = Race {
            setup,
            contenders: entries,
            method: self,
            series,
        };
        race.run_until(rounds, session, &progress)?;
        Ok(race)
    }
}

impl Race<'_> {
    /// For each case, a measurement of each contender that takes part in it.
    pub fn measurements(&self) -> Vec<Vec<Measurement>> {
        let measure = |it: &Series| Measurement::new(&it.name, &it.case.workload, &it.rounds);
        let row = |row: &Vec<Series>| row.iter().map(measure).collect();
        self.series.iter().map(row).collect()
    }

    /// Goes on until there are `rounds` rounds in all.
    pub fn extend(&mut self, rounds: usize, session: &mut Session<'_>) -> Result<()> {
        let steps = self.contenders.len() * self.series.len() * (rounds - self.setup.rounds);
        self.run_until(rounds, session, &progress_bar(steps)?)
    }

    /// Rounds are the outer loop, so that a disturbance spoils one round of many cases and not all
    /// rounds of one. Each contender takes its turn at going first.
    fn run_until(
        &mut self,
        rounds: usize,
        session: &mut Session<'_>,
        progress: &ProgressBar,
    ) -> Result<()> {
        let contenders = self.contenders.len();
        for round in self.setup.rounds..rounds {
            for row in &mut self.series {
                let label = &row[0].case.label;
                progress.set_message(format!("round {}/{rounds}, {label}", round + 1));
                for turn in 0..contenders {
                    if let Some(series) = row.get_mut((round + turn) % contenders) {
                        let round = series.run(self.method, session, false)?;
                        series.rounds.push(round);
                    }
                    progress.inc(1);
                }
            }
        }
        self.setup.rounds = rounds;
        Ok(())
    }
}

/// It shows only on a terminal.
pub fn progress_bar(steps: usize) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:30} {percent:>3}% {elapsed:>3}  {wide_msg}")?;
    let bar = ProgressBar::new(steps as u64).with_style(style);
    Ok(bar.with_finish(ProgressFinish::AndClear))
}

/// The rounds of one contender in one case.
struct Series<'a> {
    worker: usize,
    name: String,
    /// `None` unless the contender is fabwire.
    eager_max_size: Option<usize>,
    case: &'a Case,
    /// For the next round.
    iterations: u64,
    /// How many would have filled each run so far, in rising order.
    fitting: Vec<u64>,
    rounds: Vec<Round>,
}

impl<'a> Series<'a> {
    /// Checks every payload of a short run, and finds how many iterations fill a round.
    fn start(
        method: &Method,
        session: &mut Session<'_>,
        worker: usize,
        entry: &Entry,
        case: &'a Case,
    ) -> Result<Self> {
        let mut series = Self {
            worker,
            name: entry.name.clone(),
            eager_max_size: entry.contender.variant().map(|it| it.eager_max_size),
            case,
            iterations: fewest_iterations(&case.workload),
            fitting: Vec::new(),
            rounds: Vec::new(),
        };
        series.run(method, session, true)?;
        match method.iterations {
            Some(iterations) => series.iterations = iterations,
            None => _ = series.run(method, session, false)?,
        }
        Ok(series)
    }

    fn run(
        &mut self,
        method: &Method,
        session: &mut Session<'_>,
        checks_each: bool,
    ) -> Result<Round> {
        let (workload, iterations) = (&self.case.workload, self.iterations);
        let job = Job {
            workload: workload.clone(),
            warm_up: match method.iterations {
                Some(_) if !checks_each => FIXED_WARM_UP,
                _ => iterations.div_ceil(8),
            },
            iterations,
            checks_each,
        };
        let outcomes = session
            .run(self.worker, job)
            .and_then(|outcomes| self.prove_path(&outcomes).map(|()| outcomes))
            .with_context(|| format!("`{}` failed in {}", self.name, self.case.label))?;
        let round = Round {
            iterations,
            outcomes,
        };
        if method.iterations.is_none() {
            let scale = method.duration.div_duration_f64(round.elapsed(workload));
            self.fitting.push((iterations as f64 * scale) as u64);
            self.fitting.sort_unstable();
            // The middle one, so that a disturbed run does not cut the next one short.
            let typical = self.fitting[self.fitting.len() / 2];
            let enough = typical.clamp(fewest_iterations(workload), 1 << 40);
            self.iterations = enough.next_multiple_of(workload.cycle());
        }
        Ok(round)
    }

    /// Holds the engine's counters against what the limit allows.
    fn prove_path(&self, outcomes: &[Outcome]) -> Result<()> {
        let Some((counters, limit)) = outcomes[0].counters.zip(self.eager_max_size) else {
            return Ok(());
        };
        if let Shape::Collective(_) = self.case.workload.shape {
            let eager: u64 = outcomes
                .iter()
                .flat_map(|it| it.counters)
                .map(|it| it.eager)
                .sum();
            ensure!(
                eager == 0 || limit > 0,
                "eager is off, but the counters show {eager} eager messages"
            );
            return Ok(());
        }
        let (sent, eager, rendezvous) = (self.iterations, counters.eager, counters.rendezvous);
        let allowed = self.case.workload.within(limit, sent);
        ensure!(
            eager + rendezvous == sent && eager <= allowed,
            "of {sent} messages, {allowed} were within the eager limit, but the counters show \
             {eager} eager and {rendezvous} by rendezvous"
        );
        Ok(())
    }
}

/// Whole cycles, and enough to use each of a stream's buffers twice.
fn fewest_iterations(workload: &Workload) -> u64 {
    let fewest = match workload.shape {
        Shape::PingPong => 4,
        Shape::Stream => 2 * WINDOW as u64,
        Shape::Collective(_) => 1,
    };
    fewest.next_multiple_of(workload.cycle())
}
