//! The figures of every direction on one rail, and which of them are slow.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::harness::team::Host;

/// A latency is high above this many times the usual one, plus [`LATENCY_SLACK_US`]. Paths through
/// more switches stay below that.
const LATENCY_FACTOR: f32 = 4.0;
const LATENCY_SLACK_US: f32 = 20.0;

/// Figures that were measured without a CPU to spare count as this many times better. They show
/// the scheduler, unless the link is far worse still.
pub const BENEFIT_OF_DOUBT: f32 = 5.0;

/// The longest that the scheduler may have added to the latency of such figures.
const TIME_SLICE_US: f32 = 10_000.0;

/// From one rank to another.
pub type Direction = [usize; 2];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    /// Half of the fastest round trip.
    pub latency_us: f32,
    /// Of the fastest burst.
    pub bytes_per_second: f32,
    /// Whether either end had to wait for its CPU meanwhile.
    pub lacked_cpu: bool,
}

impl Figures {
    pub fn best(self, other: Self) -> Self {
        Self {
            latency_us: self.latency_us.min(other.latency_us),
            bytes_per_second: self.bytes_per_second.max(other.bytes_per_second),
            lacked_cpu: self.lacked_cpu && other.lacked_cpu,
        }
    }
}

/// What is wrong with a direction, the least grave first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Symptom {
    Latency,
    Bandwidth,
    Failure,
}

pub struct Matrix {
    /// The group of each rank: its host, or the rank itself if all are on one host. Only directions
    /// between groups are judged, since the others never reach the network.
    pub groups: Vec<usize>,
    /// Row by row. `None` where nothing has been measured.
    cells: Vec<Option<Figures>>,
    /// Why a direction has no figures.
    pub errors: BTreeMap<Direction, String>,
    /// What a healthy direction does.
    pub usual: Option<Figures>,
    /// The share of the usual bandwidth below which a direction is slow.
    pub slow_below: f32,
}

impl Matrix {
    pub fn new(hosts: &[Host], slow_below: f32) -> Self {
        let first_on = |host: &Host| hosts.iter().position(|it| it.id == host.id).unwrap_or(0);
        let mut groups: Vec<usize> = hosts.iter().map(first_on).collect();
        if groups.iter().all(|&group| group == 0) {
            groups = (0..hosts.len()).collect();
        }
        Self {
            groups,
            cells: vec![None; hosts.len() * hosts.len()],
            errors: BTreeMap::new(),
            usual: None,
            slow_below,
        }
    }

    pub fn ranks(&self) -> usize {
        self.groups.len()
    }

    pub fn get(&self, [from, to]: Direction) -> Option<Figures> {
        self.cells[from * self.ranks() + to]
    }

    /// Keeps the best that a direction has shown.
    pub fn record(&mut self, direction @ [from, to]: Direction, result: Result<Figures, String>) {
        match (result, self.get(direction)) {
            (Ok(new), old) => {
                let at = from * self.ranks() + to;
                self.cells[at] = Some(old.map_or(new, |old| old.best(new)));
                self.errors.remove(&direction);
            }
            (Err(error), None) => _ = self.errors.insert(direction, error),
            (Err(_), Some(_)) => {}
        }
    }

    pub fn judged(&self) -> impl Iterator<Item = Direction> {
        let all = (0..self.ranks()).flat_map(|from| (0..self.ranks()).map(move |to| [from, to]));
        all.filter(|&[from, to]| self.groups[from] != self.groups[to])
    }

    /// The better quartiles. Unlike medians they hold while up to three directions in four are
    /// slow, and one slow host of three makes two in three.
    pub fn quartiles(&self) -> Option<Figures> {
        let quartile = |pick: fn(Figures) -> f32| {
            let mut values = Vec::from_iter(self.judged().filter_map(|it| self.get(it)).map(pick));
            values.sort_by(f32::total_cmp);
            values.get(values.len().checked_sub(1)? / 4).copied()
        };
        Some(Figures {
            latency_us: quartile(|it| it.latency_us)?,
            bytes_per_second: -quartile(|it| -it.bytes_per_second)?,
            lacked_cpu: false,
        })
    }

    pub fn symptom(&self, direction: Direction) -> Option<Symptom> {
        self.judge(direction, true)
    }

    fn judge(&self, direction @ [from, to]: Direction, is_lenient: bool) -> Option<Symptom> {
        if self.groups[from] == self.groups[to] {
            return None;
        }
        let Some((own, usual)) = self.get(direction).zip(self.usual) else {
            return Some(Symptom::Failure);
        };
        let (factor, slack_us) = match own.lacked_cpu && is_lenient {
            true => (BENEFIT_OF_DOUBT, TIME_SLICE_US),
            false => (1.0, LATENCY_SLACK_US),
        };
        if factor * own.bytes_per_second < self.slow_below * usual.bytes_per_second {
            return Some(Symptom::Bandwidth);
        }
        let is_late = own.latency_us > LATENCY_FACTOR * usual.latency_us + slack_us;
        is_late.then_some(Symptom::Latency)
    }

    /// Whether any direction has been given the benefit of the doubt.
    pub fn lacked_cpu(&self) -> bool {
        self.cells.iter().flatten().any(|it| it.lacked_cpu)
    }

    /// Whether a direction is slow, or would be without the benefit of the doubt.
    pub fn is_doubtful(&self, direction: Direction) -> bool {
        self.judge(direction, false).is_some()
    }

    pub fn slow(&self) -> impl Iterator<Item = Direction> {
        self.judged().filter(|&it| self.symptom(it).is_some())
    }
}
