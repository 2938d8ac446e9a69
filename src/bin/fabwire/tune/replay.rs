//! Tuning with a profile: the job's own traffic under each candidate limit.

use anyhow::Result;
use serde::Serialize;

use super::advice::{self, Advice, Conclusion, Effect, Evidence, default_limit};
use super::job::{CYCLE, Class, JobProfile, MAX_LATENESS, MAX_LEN};
use crate::harness::contender::{Contender, Variant};
use crate::harness::method::{Case, Method};
use crate::harness::report::measurement::{Measurement, Traffic};
use crate::harness::report::table::{Column, table};
use crate::harness::report::units;
use crate::harness::session::Session;
use crate::harness::statistics::Ratio;
use crate::harness::workload::{Metric, Step, Workload};

pub const LIMITS: [usize; 5] = [256, 1024, 8192, 32768, 131072];

const UNAFFECTED: &str =
    "No message can go eagerly under the limits tried, so eager would only cost memory.";
const DEFAULT_UNTRIED: &str =
    "No limit that was tried gains, but the default sends more of this traffic eagerly.";
const LATENESS_HIDDEN: &str =
    "Sends of GPU memory gain only where receives are late, which a job with eager on can hide.";
const ON_GPUS: &str = "Sends of GPU memory counted as eager only where the receive was late, as in a job.\n\
                       The replay used host memory, and so lacks their copies to and from the GPU.";
const UPPER_BOUND: &str =
    "A replay's speed-up is an upper bound for the job's, which also spends time computing.";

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
    let admitted = |limit: usize| workload.within(limit, workload.cycle());
    let is_affected = limits.iter().any(|&limit| admitted(limit) > 0);
    let like_default = (limits.iter()).rposition(|&it| admitted(it) <= admitted(default_limit()));
    let contender = |&limit: &usize| Contender::Fabwire(Variant::plain(limit));
    let contenders: Vec<Contender> = limits.iter().map(contender).collect();
    let label = "the replay".to_owned();
    let cases = [Case { label, workload }];
    let mut race = method.measure(session, &contenders, &cases)?;
    let (measurements, conclusion) = advice::settle(method, session, &mut race, |mut cases| {
        let measurements = cases.swap_remove(0);
        let rates: Vec<&[f64]> = measurements.iter().map(|it| &*it.rounds).collect();
        let conclusion = match is_affected {
            true => conclude(&limits, &rates, like_default.unwrap_or(0)),
            false => Conclusion::of(Some(0), UNAFFECTED.to_owned(), None),
        };
        let gap = conclusion.limit.and_then(|limit| gap(limit, &job, &limits));
        (measurements, gap.map_or(conclusion, Conclusion::lacking))
    })?;

    let off = measurements[0].rounds.clone();
    let candidate = |(&eager_max_size, measurement): (&usize, Measurement)| Candidate {
        eager_max_size,
        speed: (eager_max_size > 0).then(|| speed(&measurement.rounds, &off)),
        measurement,
    };
    let candidates = limits.iter().zip(measurements).map(candidate).collect();
    let memory = match job.used_gpu_memory() {
        true => ON_GPUS,
        false => advice::HOST_MEMORY_ONLY,
    };
    let mut notes = vec![UPPER_BOUND.to_owned(), memory.to_owned()];
    let provider = &race.setup.subject.provider;
    if let Some(other) = job.providers.iter().find(|&other| other != provider) {
        notes.push(format!(
            "The job ran on {other}, but this is {provider}: see --provider."
        ));
    }
    let evidence = Evidence::Replay(Replay { job, candidates });
    Ok(Advice::new(race.setup, evidence, conclusion, notes))
}

/// Why a replay of `job` under the limits that were `tried` cannot justify `limit`, if so.
fn gap(limit: usize, job: &JobProfile, tried: &[usize]) -> Option<&'static str> {
    let (workload, default) = (job.workload(), default_limit());
    let admitted = |limit: usize| workload.within(limit, workload.cycle());
    if limit == 0 && tried.iter().all(|&it| admitted(it) < admitted(default)) {
        return Some(DEFAULT_UNTRIED);
    }
    let is_at_stake = |step: Step| step.is_never_eager && (limit + 1..=default).contains(&step.len);
    let is_hidden = job.eager_sends > 0 && workload.mix.iter().any(|&(it, _)| is_at_stake(it));
    is_hidden.then_some(LATENESS_HIDDEN)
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

/// The lowest of `limits` that no higher one beats, if the evidence bears it out. `rates` has the
/// rounds of each, and the limit at `like_default` treats this traffic as the default does.
fn conclude(limits: &[usize], rates: &[&[f64]], like_default: usize) -> Conclusion {
    let over = |one: usize, other: usize| speed(rates[one], rates[other]);
    let beats = |one, other| Effect::of(over(one, other)) == Effect::Gain;
    let above = |at: usize| at + 1..limits.len();
    let is_unbeaten = |&at: &usize| !above(at).any(|higher| beats(higher, at));
    let best = (0..limits.len()).find(is_unbeaten).unwrap_or(0);
    let name = |at: usize| match limits[at] {
        0 => "eager off".to_owned(),
        limit => units::size(limit),
    };

    let unknown = above(best).find(|&higher| Effect::of(over(higher, best)) == Effect::Unknown);
    let doubt = unknown.map(|higher| {
        let (speed, higher, best) = (over(higher, best), name(higher), name(best));
        format!("{higher} is {speed} times as fast as {best}, which may hide a gain.")
    });
    if best > 0 && !beats(best, 0) {
        let (speed, best) = (over(best, 0), name(best));
        return Conclusion::none(Some(format!(
            "{best} is {speed} times as fast as eager off, which shows no gain."
        )));
    }
    if doubt.is_some() && !(best > like_default && beats(best, like_default)) {
        return Conclusion::none(doubt);
    }
    let mut reason = match best {
        0 => "No limit makes this traffic measurably faster, and eager costs memory.".to_owned(),
        _ => format!(
            "It replays this traffic {} times as fast as eager off.",
            units::ratio(over(best, 0).ratio)
        ),
    };
    let bounds = above(best).filter_map(|higher| Some(over(higher, best).interval?[1]));
    if let Some(most) = bounds.reduce(f64::max).filter(|_| doubt.is_none()) {
        let percent = (100.0 * (most - 1.0)).max(0.0).ceil();
        reason += &format!(" Higher limits add at most {percent}%.");
    }
    Conclusion::of(Some(limits[best]), reason, doubt)
}

impl Class {
    fn percent(&self, sends: u64) -> String {
        format!("{:.0}%", 100.0 * sends as f64 / self.sends as f64)
    }
}

impl Replay {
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
        let mut columns = vec![
            column("sizes up to", |class| units::size(class.max_size as usize)),
            column("sends", |class| class.sends.to_string()),
            column("mean size", |class| units::size(class.mean_size as usize)),
            column("receive late", |class| class.percent(class.late)),
            column("by µs", |class| units::figure(class.mean_lateness_us)),
            column(&format!("replayed, of {CYCLE}"), |class| {
                class.replayed.iter().sum::<usize>().to_string()
            }),
        ];
        if self.job.used_gpu_memory() {
            columns.insert(3, column("GPU memory", |it| it.percent(it.gpu_sends)));
        }
        table(&columns)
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
    use crate::harness::workload::Shape;

    #[test]
    fn limits_that_admit_no_more_of_the_traffic_are_not_tried() {
        let mixed = Workload::mixed(Shape::PingPong, 4096);
        assert_eq!(distinct_limits(&LIMITS, &mixed), [0, 256, 8192]);
        let large = Workload::ping_pong(1 << 20);
        assert_eq!(distinct_limits(&LIMITS, &large), [0, 131072]);
    }

    /// The conclusion on 0, 256 B, 8 KiB and 32 KiB, from each one's rate and its spread.
    fn conclusion(rates: [(f64, f64); 4]) -> Conclusion {
        let steps = [-1.0, -0.5, 0.0, 0.0, 0.5, 1.0];
        let rates = rates.map(|(rate, spread)| steps.map(|step| rate + step * spread));
        conclude(
            &[0, 256, 8192, 32768],
            &rates.each_ref().map(|it| &it[..]),
            2,
        )
    }

    #[test]
    fn the_lowest_limit_that_no_higher_one_beats_is_chosen() {
        let choice = |rates: [f64; 4]| conclusion(rates.map(|rate| (rate, 0.0)));
        let close = choice([1.0, 1.5, 2.0, 2.01]);
        assert_eq!(close.limit, Some(8192));
        assert!(close.reason.ends_with("Higher limits add at most 1%."));
        assert_eq!(choice([1.0, 0.9, 1.0, 1.2]).limit, Some(32768));
        assert_eq!(choice([1.0, 1.01, 0.7, 1.0]).limit, Some(0));
    }

    #[test]
    fn a_higher_limit_that_may_be_faster_is_not_denied() {
        let open = conclusion([(1.0, 0.0), (1.65, 0.0), (1.91, 0.4), (1.6, 0.0)]);
        assert_eq!(open.limit, None);
        assert!(open.doubt.unwrap().starts_with("8 KiB is 1.16 (0.92-1.40)"));
    }

    #[test]
    fn noise_does_not_turn_eager_off() {
        let noise = conclusion([(1.0, 0.0), (1.1, 0.5), (1.2, 0.5), (0.9, 0.5)]);
        assert_eq!(noise.limit, None);
    }
}
