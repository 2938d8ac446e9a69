//! A recommendation with its evidence. This is also the format of `--json`.

use serde::Serialize;

use super::{replay, sweep};
use crate::bench::report::{Setup, tables};
use crate::bench::statistics::{Ratio, Verdict};
use crate::bench::units;

/// A smaller gain is not worth the memory of a higher limit, however surely it is measured.
const WORTHWHILE: f64 = 1.03;

/// An interval whose ends are further apart than this can hide a gain that matters.
const NOISY: f64 = 1.25;

#[derive(Serialize)]
pub struct Advice {
    format: &'static str,
    version: u32,
    setup: Setup,
    #[serde(flatten)]
    evidence: Evidence,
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

/// Whether a ratio of speeds shows a gain that is both measurable and worth having.
pub fn is_gain(speed: Ratio) -> bool {
    speed.verdict == Verdict::Faster && speed.ratio >= WORTHWHILE
}

pub fn is_loss(speed: Ratio) -> bool {
    speed.verdict == Verdict::Slower && speed.ratio <= WORTHWHILE.recip()
}

fn is_noisy(speed: Ratio) -> bool {
    let is_wide = |[low, high]: [f64; 2]| high / low > NOISY;
    speed.verdict == Verdict::NoMeasurableDifference && speed.interval.is_some_and(is_wide)
}

impl Advice {
    pub fn new(setup: Setup, evidence: Evidence, limit: usize, reason: String) -> Self {
        let noisy = match &evidence {
            Evidence::Sweep(points) => points.iter().any(|point| is_noisy(point.overall)),
            Evidence::Replay(replay) => replay.speeds().any(is_noisy),
        };
        Self {
            format: "fabwire-tune",
            version: 1,
            setup,
            evidence,
            eager_max_size: limit,
            reason,
            noisy,
            export: format!("export FABWIRE_EAGER_MAX_SIZE={limit}"),
        }
    }

    pub fn render(&self) -> String {
        let mut text = tables::preamble(&self.setup);
        text += &match &self.evidence {
            Evidence::Sweep(points) => sweep::render(points),
            Evidence::Replay(replay) => replay.render(),
        };
        let limit = match self.eager_max_size {
            0 => "0 (eager off)".to_owned(),
            limit => units::size(limit),
        };
        text += &format!("\nRecommended limit: {limit}\n{}\n", self.reason);
        if self.noisy {
            text += "Some intervals are wide enough to hide a gain. \
                     Try a quieter machine, or more --rounds.\n";
        }
        text + &format!("\n    {}\n", self.export)
    }
}
