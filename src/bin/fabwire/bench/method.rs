//! How contenders are measured: checked, warmed up, and timed in interleaved rounds.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::contender::Contender;
use super::lineup::Lineup;
use super::report::{Entry, Measurement, Round, Setup};
use super::session::{self, Session};
use super::statistics::MIN_ROUNDS;
use super::worker::{Job, Outcome};
use super::workload::{Shape, WINDOW, Workload};
use crate::launch::{self, LaunchArgs};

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
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1000))]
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

/// What a run found.
pub struct Findings {
    pub setup: Setup,
    pub contenders: Vec<Entry>,
    /// For each case, a measurement of each contender. Bare, which is last, may lack one.
    pub cases: Vec<Vec<Measurement>>,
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
    pub fn conduct(
        &self,
        launch: &LaunchArgs,
        work: impl FnOnce(&mut Session<'_>) -> Result<()>,
    ) -> Result<ExitCode> {
        let team = launch::join(launch, 2)?;
        if team.rank() == 0 {
            session::lead(&team, self.timeout.saturating_add(self.duration), work)?;
            return Ok(ExitCode::SUCCESS);
        }
        match session::follow(&team)? {
            None => Ok(ExitCode::SUCCESS),
            Some(_) if team.is_local() => Ok(ExitCode::FAILURE),
            // Someone may be watching this host's terminal only.
            Some(error) => bail!("rank 0 stopped: {error}"),
        }
    }

    pub fn measure(
        &self,
        session: &mut Session<'_>,
        contenders: &[Contender],
        cases: &[Case],
    ) -> Result<Findings> {
        let rounds = usize::from(self.rounds);
        let progress = progress_bar(contenders.len() * cases.len() * (rounds + 1))?;
        let largest = cases.iter().map(|case| case.workload.largest()).max();
        let lineup = Lineup {
            contenders,
            largest: largest.unwrap_or(0),
            rounds: self.rounds,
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
        // Rounds are the outer loop, so that a disturbance spoils one round of many cases and
        // not all rounds of one. Each contender takes its turn at going first.
        for round in 0..rounds {
            for (case, row) in cases.iter().zip(&mut series) {
                progress.set_message(format!("round {}/{rounds}, {}", round + 1, case.label));
                for turn in 0..entries.len() {
                    if let Some(series) = row.get_mut((round + turn) % entries.len()) {
                        series.add_round(self, session)?;
                    }
                    progress.inc(1);
                }
            }
        }
        let summarise = |row: Vec<Series<'_>>| row.into_iter().map(Series::summarise).collect();
        Ok(Findings {
            setup,
            cases: series.into_iter().map(summarise).collect(),
            contenders: entries,
        })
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
    entry: &'a Entry,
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
        entry: &'a Entry,
        case: &'a Case,
    ) -> Result<Self> {
        let mut series = Self {
            worker,
            entry,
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

    fn add_round(&mut self, method: &Method, session: &mut Session<'_>) -> Result<()> {
        let round = self.run(method, session, false)?;
        self.rounds.push(round);
        Ok(())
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
            .and_then(|outcomes| self.prove_path(&outcomes[0]).map(|()| outcomes))
            .with_context(|| format!("`{}` failed in {}", self.entry.name, self.case.label))?;
        if method.iterations.is_none() {
            let scale = method.duration.div_duration_f64(outcomes[0].elapsed);
            self.fitting.push((iterations as f64 * scale) as u64);
            self.fitting.sort_unstable();
            // The middle one, so that a disturbed run does not cut the next one short.
            let typical = self.fitting[self.fitting.len() / 2];
            let enough = typical.clamp(fewest_iterations(workload), 1 << 40);
            self.iterations = enough.next_multiple_of(workload.cycle());
        }
        Ok(Round::new(workload, iterations, &outcomes))
    }

    /// Holds the engine's counters against what the limit allows.
    fn prove_path(&self, outcome: &Outcome) -> Result<()> {
        let Some((counters, variant)) = outcome.counters.zip(self.entry.contender.variant()) else {
            return Ok(());
        };
        let (sent, eager, rendezvous) = (self.iterations, counters.eager, counters.rendezvous);
        let allowed = self.case.workload.within(variant.eager_max_size, sent);
        ensure!(
            eager + rendezvous == sent && eager <= allowed,
            "of {sent} messages, {allowed} were within the eager limit, but the counters show \
             {eager} eager and {rendezvous} by rendezvous"
        );
        Ok(())
    }

    fn summarise(self) -> Measurement {
        Measurement::new(&self.entry.name, &self.case.workload, self.rounds)
    }
}

/// Whole cycles, and enough to use each of a stream's buffers twice.
fn fewest_iterations(workload: &Workload) -> u64 {
    let fewest = match workload.shape {
        Shape::PingPong => 4,
        Shape::Stream => 2 * WINDOW as u64,
    };
    fewest.next_multiple_of(workload.cycle())
}
