//! Tuning with a profile: the job's own traffic under each candidate limit.

use anyhow::Result;
use serde::Serialize;

use super::advice::{Advice, Evidence, is_gain};
use super::job::{CYCLE, Class, JobProfile, MAX_LATENESS, MAX_LEN};
use crate::bench::contender::{Contender, Variant};
use crate::bench::method::{Case, Method};
use crate::bench::report::tables::{Column, table};
use crate::bench::report::{Measurement, Traffic};
use crate::bench::session::Session;
use crate::bench::statistics::Ratio;
use crate::bench::units;
use crate::bench::workload::{Metric, Workload};

pub const LIMITS: [usize; 5] = [256, 1024, 8192, 32768, 131072];

#[derive(Serialize)]
pub struct Replay {
    job: JobProfile,
    /// In rising order, from 0.
    candidates: Vec<Candidate>,
}

#[derive(Serialize)]
struct Candidate {
    eager_max_size: usize,
    /// Over that with eager off.
    speed: Option<Ratio>,
    #[serde(flatten)]
    measurement: Measurement,
}

/// Replays the job with eager off, and under each of the rising `limits` that could matter.
pub fn advise(
    method: &Method,
    session: &mut Session<'_>,
    limits: &[usize],
    job: JobProfile,
) -> Result<Advice> {
    let workload = job.workload();
    let limits = distinct_limits(limits, &workload);
    let is_affected = limits
        .iter()
        .any(|&limit| workload.within(limit, workload.cycle()) > 0);
    let contender = |&limit: &usize| Contender::Fabwire(Variant::plain(limit));
    let contenders: Vec<Contender> = limits.iter().map(contender).collect();
    let label = "the replay".to_owned();
    let findings = method.measure(session, &contenders, &[Case { label, workload }])?;

    let measurements: Vec<Measurement> = findings.cases.into_iter().flatten().collect();
    let rates: Vec<Vec<f64>> = measurements.iter().map(|m| m.rounds.clone()).collect();
    let candidate = |(&eager_max_size, measurement): (&usize, Measurement)| Candidate {
        eager_max_size,
        speed: (eager_max_size > 0).then(|| speed(&measurement.rounds, &rates[0])),
        measurement,
    };
    let candidates = limits.iter().zip(measurements).map(candidate).collect();
    let best = if is_affected { choose(&rates) } else { 0 };
    let mut reason = match best {
        0 if !is_affected => {
            "Every message is longer than the limits tried, so eager would only cost memory."
                .to_owned()
        }
        0 => "No limit makes this traffic measurably faster, and eager costs memory.".to_owned(),
        _ => format!(
            "It replays this traffic {} times as fast as eager off. No higher limit gains more.",
            units::ratio(speed(&rates[best], &rates[0]).ratio)
        ),
    };
    let provider = &findings.setup.provider;
    if let Some(other) = job.providers.iter().find(|&other| other != provider) {
        reason += &format!("\nThe job ran on {other}, but this is {provider}: see --provider.");
    }
    let evidence = Evidence::Replay(Replay { job, candidates });
    Ok(Advice::new(findings.setup, evidence, limits[best], reason))
}

fn speed(rates: &[f64], reference: &[f64]) -> Ratio {
    Ratio::new(rates, reference, Metric::Rate)
}

/// 0, and each limit that admits more of the traffic than the one below it. Others could only
/// win by chance. The highest stays if none is left, so that there is something to compare.
fn distinct_limits(limits: &[usize], workload: &Workload) -> Vec<usize> {
    let mut distinct = [&[0], limits].concat();
    distinct.dedup_by_key(|limit| workload.within(*limit, workload.cycle()));
    if distinct.len() == 1 {
        distinct.extend(limits.last());
    }
    distinct
}

/// Climbs the candidates, and moves to a higher one only where it gains on the best so far.
fn choose(rates: &[Vec<f64>]) -> usize {
    let gains = |next: usize, best: usize| is_gain(speed(&rates[next], &rates[best]));
    (1..rates.len()).fold(0, |best, next| if gains(next, best) { next } else { best })
}

impl Replay {
    pub fn speeds(&self) -> impl Iterator<Item = Ratio> {
        self.candidates
            .iter()
            .filter_map(|candidate| candidate.speed)
    }

    pub fn render(&self) -> String {
        let files = match self.job.files {
            1 => "1 file".to_owned(),
            count => format!("{count} files"),
        };
        let mut text = format!("\n== The job ({files})\n\n{}", self.job_table());
        if self.job.eager_sends > 0 {
            text += "The job ran with eager on, which hides a late receiver unless it polls \
                     meanwhile.\nA profile taken with FABWIRE_EAGER_MAX_SIZE=0 shows every wait.\n";
        }
        let classes = || self.job.classes.iter();
        if classes().any(|class| class.mean_size > MAX_LEN as u64) {
            text += &format!("Sizes are replayed as at most {}.\n", units::size(MAX_LEN));
        }
        if classes().any(|class| class.mean_lateness_us > MAX_LATENESS.as_micros() as f64) {
            text += &format!("Lateness is replayed as at most {MAX_LATENESS:?}.\n");
        }
        text + &format!(
            "\n== Its replay under each limit\n\n{}",
            self.replay_table()
        )
    }

    fn job_table(&self) -> String {
        let column = |heading: &str, cell: fn(&Class) -> String| {
            Column::figures(heading, self.job.classes.iter().map(cell))
        };
        table(&[
            column("sizes up to", |class| units::size(class.max_size as usize)),
            column("sends", |class| class.sends.to_string()),
            column("mean size", |class| units::size(class.mean_size as usize)),
            column("receive late", |class| {
                format!("{:.0}%", 100.0 * class.late as f64 / class.sends as f64)
            }),
            column("by µs", |class| units::figure(class.mean_lateness_us)),
            column(&format!("replayed, of {CYCLE}"), |class| {
                class.replayed.iter().sum::<usize>().to_string()
            }),
        ])
    }

    fn replay_table(&self) -> String {
        let cells = |cell: fn(&Candidate) -> Option<String>| {
            (self.candidates.iter()).map(move |candidate| cell(candidate).unwrap_or_default())
        };
        let time = |c: &Candidate| Some(units::figure(1e6 / c.measurement.messages_per_second));
        table(&[
            Column::figures("limit", cells(|c| Some(units::size(c.eager_max_size)))),
            Column::words("path", cells(|c| c.measurement.traffic.map(Traffic::path))),
            Column::figures("µs/message", cells(time)),
            Column::words("speed-up", cells(|c| Some(c.speed?.to_string()))),
            Column::words("", cells(|c| Some(c.speed?.verdict.to_string()))),
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::workload::Shape;

    #[test]
    fn limits_that_admit_no_more_of_the_traffic_are_not_tried() {
        let mixed = Workload::mixed(Shape::PingPong, 4096);
        assert_eq!(distinct_limits(&LIMITS, &mixed), [0, 256, 8192]);
        let large = Workload::ping_pong(1 << 20);
        assert_eq!(distinct_limits(&LIMITS, &large), [0, 131072]);
    }

    #[test]
    fn the_lowest_limit_that_no_higher_one_beats_is_chosen() {
        let choice = |rates: [f64; 4]| choose(&rates.map(|rate| vec![rate; 6]));
        assert_eq!(choice([1.0, 1.5, 2.0, 2.01]), 2);
        assert_eq!(choice([1.0, 0.9, 1.0, 1.2]), 3);
        assert_eq!(choice([1.0, 1.01, 0.7, 1.0]), 0);
    }
}
