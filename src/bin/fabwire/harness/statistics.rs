//! Medians of per-round ratios, and how far they can be trusted.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::report::units;
use super::workload::Metric;

/// With fewer rounds, not even the full range of the ratios is a 95% interval.
pub const MIN_ROUNDS: usize = 6;

/// The median of values, of which there is at least one.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    middle(&sorted(values))
}

fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values
}

fn middle(sorted: &[f64]) -> f64 {
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

/// How many of `count` sorted values may be dropped from each end, so that the rest still span
/// the true median with 95% confidence.
///
/// This is the sign test turned round. It assumes nothing about the distribution, which on a
/// busy machine has a long tail.
fn trim(count: usize) -> Option<usize> {
    let mut exactly = 0.5_f64.powi(count as i32);
    let mut at_most = 0.0;
    let unlikely = (0..count / 2).take_while(|&below| {
        at_most += exactly;
        exactly *= (count - below) as f64 / (below + 1) as f64;
        2.0 * at_most <= 0.05
    });
    unlikely.last()
}

/// What a ratio says about its subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Faster,
    Slower,
    NoMeasurableDifference,
    TooFewRounds,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Faster => "faster",
            Self::Slower => "slower",
            Self::NoMeasurableDifference => "no measurable difference",
            Self::TooFewRounds => "too few rounds to tell",
        })
    }
}

/// A subject's figure divided by that of a reference.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ratio {
    /// The median over the rounds.
    pub ratio: f64,
    /// Its 95% confidence interval.
    pub interval: Option<[f64; 2]>,
    pub verdict: Verdict,
}

impl Ratio {
    /// Pairs the figures round by round, which cancels what the machine did to both.
    pub fn new(subject: &[f64], reference: &[f64], metric: Metric) -> Self {
        let ratios = sorted(subject.iter().zip(reference).map(|(a, b)| a / b));
        let interval = trim(ratios.len()).map(|cut| [ratios[cut], ratios[ratios.len() - 1 - cut]]);
        let verdict = match interval {
            None => Verdict::TooFewRounds,
            Some([low, high]) if (low..=high).contains(&1.0) => Verdict::NoMeasurableDifference,
            Some([low, _]) if (low > 1.0) == (metric == Metric::Rate) => Verdict::Faster,
            Some(_) => Verdict::Slower,
        };
        Self {
            ratio: middle(&ratios),
            interval,
            verdict,
        }
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&units::ratio(self.ratio))?;
        match self.interval.map(|ends| ends.map(units::ratio)) {
            Some([low, high]) => write!(f, " ({low}-{high})"),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_match_the_tables_of_the_sign_test() {
        let cuts = [MIN_ROUNDS - 1, MIN_ROUNDS, 8, 9, 12, 20, 100].map(trim);
        let expected = [None, Some(0), Some(0), Some(1), Some(2), Some(5), Some(39)];
        assert_eq!(cuts, expected);
    }

    #[test]
    fn one_wild_round_in_nine_changes_nothing() {
        let subject = [5.0, 5.1, 4.9, 5.2, 90.0, 5.0, 4.8, 5.3, 5.0];
        let time = Ratio::new(&subject, &[10.0; 9], Metric::Latency);
        assert_eq!(time.to_string(), "0.50 (0.49-0.53)");
        assert_eq!(time.verdict, Verdict::Faster);
        let rate = Ratio::new(&subject, &[10.0; 9], Metric::Rate);
        assert_eq!(rate.verdict, Verdict::Slower);
    }

    #[test]
    fn equal_contenders_are_told_apart_in_under_one_run_in_twenty() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut rounds = || [(); 9].map(|()| 1.0 / (1.01 - random.f64()));
        let verdicts = (0..4000).map(|_| Ratio::new(&rounds(), &rounds(), Metric::Rate).verdict);
        let wrong = verdicts.filter(|&verdict| verdict != Verdict::NoMeasurableDifference);
        assert!((80..200).contains(&wrong.count()));
    }
}
