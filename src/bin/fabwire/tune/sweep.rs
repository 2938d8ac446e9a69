//! Tuning with no profile: at which sizes does eager beat rendezvous on this fabric?

use std::ops::Range;

use anyhow::Result;
use serde::Serialize;

use super::advice::{self, Advice, Conclusion, Effect, Evidence, default_limit};
use crate::harness::contender::{Contender, Variant};
use crate::harness::method::{Case, Method};
use crate::harness::report::measurement::Measurement;
use crate::harness::report::table::{Column, marked, table};
use crate::harness::report::units;
use crate::harness::session::Session;
use crate::harness::statistics::Ratio;
use crate::harness::workload::{Metric, Workload};

pub const LIMITS: [usize; 8] = [256, 1024, 4096, 8192, 16384, 32768, 65536, 131072];

/// The speed of eager over that of rendezvous, for messages of one size.
#[derive(Serialize)]
pub struct Point {
    size: usize,
    eager_latency_us: Option<f64>,
    rendezvous_latency_us: Option<f64>,
    pingpong: Ratio,
    stream: Ratio,
    /// The geometric mean of the two.
    overall: Ratio,
}

impl Point {
    /// Each slice holds eager on, then off.
    fn new(size: usize, ping_pong: &[Measurement], stream: &[Measurement]) -> Self {
        let turns = |side: usize| ping_pong[side].rounds.iter().map(|latency| latency.recip());
        let rates = |side: usize| stream[side].rounds.iter().copied();
        let both = |side| turns(side).zip(rates(side)).map(|(a, b)| (a * b).sqrt());
        let speed = |[on, off]: [Vec<f64>; 2]| Ratio::new(&on, &off, Metric::Rate);
        Self {
            size,
            eager_latency_us: ping_pong[0].median_us,
            rendezvous_latency_us: ping_pong[1].median_us,
            pingpong: speed([0, 1].map(|side| turns(side).collect())),
            stream: speed([0, 1].map(|side| rates(side).collect())),
            overall: speed([0, 1].map(|side| both(side).collect())),
        }
    }
}

/// Measures messages as long as each of the rising `limits`, eagerly and not.
pub fn advise(method: &Method, session: &mut Session<'_>, limits: &[usize]) -> Result<Advice> {
    let highest = limits.last().copied().unwrap_or(0);
    let contenders = [highest, 0].map(|limit| Contender::Fabwire(Variant::plain(limit)));
    let cases = limits.iter().flat_map(|&size| {
        let workloads = [
            ("pingpong", Workload::ping_pong(size)),
            ("stream", Workload::stream(size)),
        ];
        workloads.map(|(pattern, workload)| Case {
            label: format!("{pattern} {}", units::size(size)),
            workload,
        })
    });
    let cases: Vec<Case> = cases.collect();
    let mut race = method.measure(session, &contenders, &cases)?;
    let (points, conclusion) = advice::settle(method, session, &mut race, |measurements| {
        let pairs = limits.iter().zip(measurements.chunks(2));
        let points: Vec<Point> = pairs
            .map(|(&size, pair)| Point::new(size, &pair[0], &pair[1]))
            .collect();
        let conclusion = conclude(&Vec::from_iter(
            points.iter().map(|it| (it.size, it.overall)),
        ));
        (points, conclusion)
    })?;
    let note =
        "These receivers were on time. Late ones favour eager: --profile replays a real job.";
    let notes = vec![note.to_owned(), advice::HOST_MEMORY_ONLY.to_owned()];
    Ok(Advice::new(
        race.setup,
        Evidence::Sweep(points),
        conclusion,
        notes,
    ))
}

/// The largest size at which eager gains, short of the first at which it loses: a limit covers
/// every size below it. A limit under the default also needs evidence against the sizes above it.
fn conclude(speeds: &[(usize, Ratio)]) -> Conclusion {
    let effects: Vec<Effect> = speeds.iter().map(|&(_, it)| Effect::of(it)).collect();
    let first = |effect, within: Range<usize>| within.into_iter().find(|&at| effects[at] == effect);
    let size = |at: usize| units::size(speeds[at].0);
    let loss = first(Effect::Loss, 0..speeds.len());
    let harmless = loss.unwrap_or(speeds.len());
    let gain = (0..harmless).rfind(|&at| effects[at] == Effect::Gain);
    let limit = gain.map_or(0, |gain| speeds[gain].0);

    let unknown = first(Effect::Unknown, gain.map_or(0, |gain| gain + 1)..harmless);
    let unknown = unknown.map(|at| {
        let speed = speeds[at].1;
        format!(
            "At {} the speed-up is {speed}, which may hide a gain.",
            size(at)
        )
    });
    let later_gain = first(Effect::Gain, harmless..speeds.len());
    let later_gain = later_gain.map(|at| {
        format!(
            "Eager loses at {}, yet gains at {}.",
            size(harmless),
            size(at)
        )
    });
    let doubt = unknown.or(later_gain);
    let reason = match (gain, loss) {
        _ if limit < default_limit() && doubt.is_some() => return Conclusion::none(doubt),
        (None, _) if speeds[0].0 > LIMITS[0] => {
            let untried = format!(
                "No size that was tried gains, but one below {} may.",
                size(0)
            );
            return Conclusion::lacking(&untried);
        }
        (None, None) => "Eager gains nothing that matters at any size, and costs memory.".into(),
        (None, Some(loss)) => format!("Eager loses at {}, and gains nothing below.", size(loss)),
        (Some(gain), Some(loss)) => {
            format!(
                "Eager gains up to {}, and loses at {}.",
                size(gain),
                size(loss)
            )
        }
        (Some(gain), None) if gain + 1 == speeds.len() => {
            "Eager still gains at the highest limit tried; --eager-max-size tries others.".into()
        }
        (Some(gain), None) => format!(
            "Eager gains up to {}, and nothing measurable above.",
            size(gain)
        ),
    };
    Conclusion::of(Some(limit), reason, doubt)
}

pub fn render(points: &[Point]) -> String {
    let latency = |heading, pick: fn(&Point) -> Option<f64>| {
        let cells = points.iter().map(|point| pick(point).map(units::figure));
        Column::figures(heading, cells.map(Option::unwrap_or_default))
    };
    let speed = |heading, pick: fn(&Point) -> Ratio| {
        Column::words(heading, points.iter().map(|point| marked(pick(point))))
    };
    let columns = [
        Column::figures("\nsize", points.iter().map(|point| units::size(point.size))),
        latency("eager\nµs", |point| point.eager_latency_us),
        latency("rendezvous\nµs", |point| point.rendezvous_latency_us),
        speed("speed-up in\npingpong", |point| point.pingpong),
        speed("speed-up in\nstream", |point| point.stream),
        speed("speed-up\noverall", |point| point.overall),
    ];
    let title = "== Eager against rendezvous (a ratio above 1 favours eager)";
    format!("\n{title}\n\n{}", table(&columns))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The choice among 256 B, 8 KiB and 16 KiB, from each size's speed-up and its spread.
    fn limit(speeds: &[(f64, f64)]) -> Option<usize> {
        let point = |(&(speed, spread), size): (&(f64, f64), usize)| {
            let rounds = [-1.0, -0.5, 0.0, 0.0, 0.5, 1.0].map(|step| speed + step * spread);
            (size, Ratio::new(&rounds, &[1.0; 6], Metric::Rate))
        };
        let speeds: Vec<_> = speeds.iter().zip([256, 8192, 16384]).map(point).collect();
        conclude(&speeds).limit
    }

    #[test]
    fn the_limit_is_the_last_gain_before_the_first_loss() {
        assert_eq!(limit(&[(2.0, 0.1), (1.5, 0.1), (1.0, 0.3)]), Some(8192));
        assert_eq!(limit(&[(2.0, 0.1), (1.1, 0.2), (1.2, 0.1)]), Some(16384));
        assert_eq!(limit(&[(2.0, 0.1), (0.8, 0.1), (0.7, 0.1)]), Some(256));
    }

    #[test]
    fn eager_is_turned_off_only_where_a_gain_is_ruled_out() {
        assert_eq!(limit(&[(1.0, 0.05), (1.01, 0.001)]), Some(0));
        assert_eq!(limit(&[(0.8, 0.1), (1.0, 0.3)]), Some(0));
    }

    #[test]
    fn noise_and_contradiction_keep_the_default() {
        assert_eq!(limit(&[(1.2, 0.3), (1.01, 0.001)]), None);
        assert_eq!(limit(&[(2.0, 0.1), (1.2, 0.3)]), None);
        assert_eq!(limit(&[(0.8, 0.1), (1.5, 0.1)]), None);
        let loss = Ratio::new(&[0.5; 6], &[1.0; 6], Metric::Rate);
        assert_eq!(conclude(&[(4096, loss)]).limit, None);
    }
}
