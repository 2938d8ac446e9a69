//! A recommendation with its evidence. This is also the format of `--json`.

use anyhow::Result;
use fabwire::Config;
use fabwire::internal::config_values;
use serde::Serialize;

use super::{replay, sweep};
use crate::harness::method::{MAX_ROUNDS, Method, Race};
use crate::harness::report::measurement::Measurement;
use crate::harness::report::{Setup, units};
use crate::harness::session::Session;
use crate::harness::statistics::{Ratio, Verdict};

/// A smaller gain is not worth the memory of a higher limit, however surely it is measured.
const WORTHWHILE: f64 = 1.03;

/// An interval that reaches above this can hide a gain that matters.
const MATTERS: f64 = 1.10;

/// The engine writes straight into an advertised buffer when either end is on a GPU.
pub const HOST_MEMORY_ONLY: &str =
    "This used host memory. From or to GPU memory, only a send whose receive is late goes eagerly.";

/// How often the rounds are doubled while a doubt remains.
const EXTENSIONS: usize = 2;

/// What a ratio of speeds shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Gain,
    Loss,
    /// No gain that matters can hide in it.
    Even,
    Unknown,
}

impl Effect {
    pub fn of(speed: Ratio) -> Self {
        match (speed.verdict, speed.interval) {
            (Verdict::Faster, _) if speed.ratio >= WORTHWHILE => Self::Gain,
            (Verdict::Slower, _) if speed.ratio <= WORTHWHILE.recip() => Self::Loss,
            (_, Some([_, high])) if high <= MATTERS => Self::Even,
            _ => Self::Unknown,
        }
    }
}

/// What follows from the rounds so far.
pub struct Conclusion {
    /// `None` if the evidence does not justify leaving the default.
    pub limit: Option<usize>,
    pub reason: String,
    /// What more rounds might change.
    pub doubt: Option<String>,
}

impl Conclusion {
    pub fn of(limit: Option<usize>, reason: String, doubt: Option<String>) -> Self {
        Self {
            limit,
            reason,
            doubt,
        }
    }

    /// The evidence has a gap that more rounds would not close.
    pub fn lacking(reason: &str) -> Self {
        Self::of(None, reason.to_owned(), None)
    }

    pub fn none(doubt: Option<String>) -> Self {
        Self::of(
            None,
            "The evidence does not favour another limit.".into(),
            doubt,
        )
    }
}

pub fn default_limit() -> usize {
    config_values(&Config::new()).map_or(0, |values| values.eager_max_size)
}

/// Has `judge` conclude from the measurements, and measures longer while that leaves a doubt.
/// `--iterations` asks for a fixed amount of work, and gets no more.
pub fn settle<T>(
    method: &Method,
    session: &mut Session<'_>,
    race: &mut Race<'_>,
    judge: impl Fn(Vec<Vec<Measurement>>) -> (T, Conclusion),
) -> Result<(T, Conclusion)> {
    let mut judged = judge(race.measurements());
    for _ in 0..EXTENSIONS {
        if judged.1.doubt.is_none() || method.iterations.is_some() {
            break;
        }
        race.extend((2 * race.setup.rounds).min(MAX_ROUNDS.into()), session)?;
        judged = judge(race.measurements());
    }
    Ok(judged)
}

#[derive(Serialize)]
pub struct Advice {
    setup: Setup,
    #[serde(flatten)]
    evidence: Evidence,
    /// If not, the limit is the default.
    conclusive: bool,
    eager_max_size: usize,
    reason: String,
    /// Whether a quieter run might well advise otherwise.
    noisy: bool,
    export: String,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    Sweep(Vec<sweep::Point>),
    Replay(replay::Replay),
}

impl Advice {
    /// `notes` say what the evidence leaves out.
    pub fn new(setup: Setup, evidence: Evidence, found: Conclusion, notes: Vec<String>) -> Self {
        let limit = found.limit.unwrap_or_else(default_limit);
        let noisy = found.doubt.is_some();
        let mut lines = vec![found.reason];
        lines.extend(found.doubt);
        lines.extend(noisy.then(|| "Try a quieter machine, or more --rounds.".to_owned()));
        lines.extend(notes);
        Self {
            setup,
            evidence,
            conclusive: found.limit.is_some(),
            eager_max_size: limit,
            reason: lines.join("\n"),
            noisy,
            export: format!("export FABWIRE_EAGER_MAX_SIZE={limit}"),
        }
    }

    pub fn render(&self) -> String {
        let mut text = self.setup.preamble();
        text += &match &self.evidence {
            Evidence::Sweep(points) => sweep::render(points),
            Evidence::Replay(replay) => replay.render(),
        };
        let size = units::size(self.eager_max_size);
        let limit = match (self.conclusive, self.eager_max_size) {
            (false, _) => format!("inconclusive, keep the default ({size})"),
            (true, 0) => "0 (eager off)".to_owned(),
            (true, _) => size,
        };
        let (reason, export) = (&self.reason, &self.export);
        text + &format!("\nRecommended limit: {limit}\n{reason}\n\n    {export}\n")
    }
}
