//! Tuning with no profile: at which sizes does eager beat rendezvous on this fabric?

use anyhow::Result;
use serde::Serialize;

use super::advice::{Advice, Evidence, is_gain, is_loss};
use crate::bench::contender::{Contender, Variant};
use crate::bench::method::{Case, Method};
use crate::bench::report::Measurement;
use crate::bench::report::tables::{Column, marked, table};
use crate::bench::session::Session;
use crate::bench::statistics::Ratio;
use crate::bench::units;
use crate::bench::workload::{Metric, Workload};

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
    pub overall: Ratio,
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
    let findings = method.measure(session, &contenders, &cases.collect::<Vec<_>>())?;
    let pairs = limits.iter().zip(findings.cases.chunks(2));
    let points: Vec<Point> = pairs
        .map(|(&size, pair)| Point::new(size, &pair[0], &pair[1]))
        .collect();
    let speeds: Vec<_> = points
        .iter()
        .map(|point| (point.size, point.overall))
        .collect();
    let (limit, reason) = choose(&speeds);
    Ok(Advice::new(
        findings.setup,
        Evidence::Sweep(points),
        limit,
        reason,
    ))
}

/// The largest size at which eager gains, short of the first at which it loses: a limit covers
/// every size below it.
fn choose(speeds: &[(usize, Ratio)]) -> (usize, String) {
    let first_loss = speeds.iter().position(|&(_, speed)| is_loss(speed));
    let harmless = &speeds[..first_loss.unwrap_or(speeds.len())];
    let last_gain = harmless.iter().rposition(|&(_, speed)| is_gain(speed));
    let size = |at: usize| units::size(speeds[at].0);
    let mut reason = match (last_gain, first_loss) {
        (None, None) => "Eager gains nothing measurable at any size, and costs memory.".to_owned(),
        (None, Some(loss)) => format!("Eager loses at {}, and gains nothing below.", size(loss)),
        (Some(gain), Some(loss)) => format!(
            "Eager gains up to {}, and loses at {}.",
            size(gain),
            size(loss)
        ),
        (Some(gain), None) if gain + 1 == speeds.len() => {
            "Eager still gains at the highest limit tried; --eager-max-size tries others."
                .to_owned()
        }
        (Some(gain), None) => format!(
            "Eager gains up to {}, and nothing measurable above.",
            size(gain)
        ),
    };
    reason +=
        "\nThese receivers were on time. Late ones favour eager: --profile replays a real job.";
    (last_gain.map_or(0, |gain| speeds[gain].0), reason)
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

    /// The choice among 1, 2, 3 ... KiB, from each size's speed-up and its spread.
    fn limit(speeds: &[(f64, f64)]) -> usize {
        let point = |(&(speed, spread), kibibytes): (&(f64, f64), usize)| {
            let rounds = [-1.0, -0.5, 0.0, 0.0, 0.5, 1.0].map(|step| speed + step * spread);
            (
                kibibytes << 10,
                Ratio::new(&rounds, &[1.0; 6], Metric::Rate),
            )
        };
        choose(&speeds.iter().zip(1..).map(point).collect::<Vec<_>>()).0 >> 10
    }

    #[test]
    fn the_limit_is_the_last_gain_before_the_first_loss() {
        assert_eq!(limit(&[(2.0, 0.1), (1.5, 0.1), (1.0, 0.1)]), 2);
        assert_eq!(limit(&[(2.0, 0.1), (1.1, 0.2), (1.2, 0.1)]), 3);
        assert_eq!(limit(&[(2.0, 0.1), (0.8, 0.1), (1.2, 0.1)]), 1);
    }

    #[test]
    fn eager_stays_off_without_a_gain_that_is_measurable_and_worthwhile() {
        assert_eq!(limit(&[(1.2, 0.3), (1.01, 0.001)]), 0);
        assert_eq!(limit(&[(0.8, 0.1), (1.5, 0.1)]), 0);
    }
}
