//! A job's profile, summed over its processes, and the traffic that stands for it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::files;
use crate::harness::workload::{Metric, Shape, Step, Workload};

/// How many messages stand for the job.
pub const CYCLE: usize = 256;

/// Longer messages, and later receives, are cut down to these. They would cost the same under
/// every limit, and only make the replay long.
pub const MAX_LEN: usize = 2 << 20;
pub const MAX_LATENESS: Duration = Duration::from_millis(1);

#[derive(Serialize)]
pub struct JobProfile {
    pub files: usize,
    pub providers: BTreeSet<String>,
    /// How many messages went eagerly when the job ran.
    pub eager_sends: u64,
    /// Smallest first, and never empty.
    pub classes: Vec<Class>,
}

/// The messages of one range of sizes.
#[derive(Serialize)]
pub struct Class {
    pub max_size: u64,
    pub sends: u64,
    pub mean_size: u64,
    /// Those from or to GPU memory.
    pub gpu_sends: u64,
    /// Those whose receive was posted after they were sent.
    pub late: u64,
    pub mean_lateness_us: f64,
    /// How many of the [`CYCLE`] messages stand for those on time, and for the late ones.
    pub replayed: [usize; 2],
    /// How many of those on time stand for sends from or to GPU memory. Such a send is one write
    /// into its advertised buffer under every limit.
    pub replayed_never_eager: usize,
}

/// What all files say of one range of sizes.
#[derive(Clone, Copy, Default)]
struct Sums {
    sends: u64,
    bytes: u64,
    gpu_sends: u64,
    /// A late receive shows as a wait at the sender or, for an eager message, as an early arrival
    /// at the receiver. Files of only some processes may hold more of those than sends.
    late: u64,
    late_nanos: u64,
}

impl JobProfile {
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut sums = BTreeMap::<u64, Sums>::new();
        let (mut providers, mut eager_sends) = (BTreeSet::new(), 0_u64);
        let mut files = 0;
        files::read_each(paths, |file| {
            files += 1;
            providers.insert(file.provider);
            eager_sends = eager_sends.saturating_add(file.counters.sent.eager_messages);
            for range in file.size_classes {
                let (sums, it) = (sums.entry(range.max_size).or_default(), range.counts);
                let add = |sum: &mut u64, a: u64, b| *sum = sum.saturating_add(a.saturating_add(b));
                add(&mut sums.sends, it.sends, 0);
                add(&mut sums.bytes, it.bytes, 0);
                add(&mut sums.gpu_sends, it.gpu_sends, 0);
                add(&mut sums.late, it.waits, it.early_arrivals);
                add(&mut sums.late_nanos, it.wait_nanos, it.early_nanos);
            }
        })?;
        let classes = classes(&sums);
        ensure!(
            !classes.is_empty(),
            "{} recorded no sends: give the files of all the job's processes",
            match paths {
                [path] => path.display().to_string(),
                _ => format!("these {files} files"),
            }
        );
        Ok(Self {
            files,
            providers,
            eager_sends,
            classes,
        })
    }

    pub fn used_gpu_memory(&self) -> bool {
        self.classes.iter().any(|class| class.gpu_sends > 0)
    }

    /// A ping-pong with the job's sizes and lateness, in its proportions.
    pub fn workload(&self) -> Workload {
        let steps = self.classes.iter().flat_map(|class| {
            let len = class.mean_size.min(MAX_LEN as u64) as usize;
            let lateness = Duration::from_secs_f64(class.mean_lateness_us / 1e6).min(MAX_LATENESS);
            let ([on_time, late], never_eager) = (class.replayed, class.replayed_never_eager);
            [
                (Step::never_eager(len), never_eager),
                (Step::on_time(len), on_time - never_eager),
                (Step::late(len, lateness), late),
            ]
        });
        let mix = steps.filter(|&(_, count)| count > 0).collect();
        Workload::new(Shape::PingPong, Metric::Rate, mix)
    }
}

fn classes(sums: &BTreeMap<u64, Sums>) -> Vec<Class> {
    let sent = || sums.iter().filter(|(_, counts)| counts.sends > 0);
    let total: f64 = sent().map(|(_, counts)| counts.sends as f64).sum();
    // Rounding the running sum keeps the total exact, and gives each part its share to within one.
    let (mut seen, mut dealt) = (0.0, 0);
    let mut deal = |sends: u64| {
        seen += sends as f64;
        let due = (seen / total * CYCLE as f64).round() as usize;
        due - std::mem::replace(&mut dealt, due)
    };
    let class = |(&max_size, counts): (&u64, &Sums)| {
        let late = counts.late.min(counts.sends);
        let replayed = [counts.sends - late, late].map(&mut deal);
        // The files do not say which sends were late, so both kinds of memory get the same share.
        let gpu_sends = counts.gpu_sends.min(counts.sends);
        let gpu_share = gpu_sends as f64 / counts.sends as f64;
        Class {
            max_size,
            sends: counts.sends,
            mean_size: counts.bytes.div_ceil(counts.sends),
            gpu_sends,
            late,
            mean_lateness_us: counts.late_nanos.checked_div(counts.late).unwrap_or(0) as f64 / 1e3,
            replayed,
            replayed_never_eager: (replayed[0] as f64 * gpu_share).round() as usize,
        }
    };
    sent().map(class).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(sends: u64, len: u64, late: u64, nanos: u64) -> Sums {
        Sums {
            sends,
            bytes: sends * len,
            gpu_sends: 0,
            late,
            late_nanos: late * nanos,
        }
    }

    fn workload(sums: &[(u64, Sums)]) -> Workload {
        let job = JobProfile {
            files: 1,
            providers: BTreeSet::new(),
            eager_sends: 0,
            classes: classes(&sums.iter().copied().collect()),
        };
        job.workload()
    }

    fn mix(sums: &[(u64, Sums)]) -> Vec<(usize, u128, usize)> {
        let describe = |&(step, count): &(Step, _)| (step.len, step.lateness.as_micros(), count);
        workload(sums).mix.iter().map(describe).collect()
    }

    #[test]
    fn a_send_of_gpu_memory_can_be_eager_only_if_its_receive_is_late() {
        let eager = |gpu_sends, late| {
            let sums = Sums {
                gpu_sends,
                ..counts(1024, 100, late, 40_000)
            };
            workload(&[(128, sums)]).within(8192, CYCLE as u64)
        };
        assert_eq!([eager(0, 0), eager(256, 0), eager(1024, 0)], [256, 192, 0]);
        assert_eq!([eager(512, 256), eager(1024, 256)], [160, 64]);
    }

    #[test]
    fn the_replay_keeps_the_proportions_of_sizes_and_of_late_receives() {
        let small = counts(3000, 100, 1000, 40_000);
        let large = counts(1000, 60_000, 0, 0);
        let expected = [(100, 0, 128), (100, 40, 64), (60_000, 0, 64)];
        assert_eq!(mix(&[(128, small), (65536, large)]), expected);
    }

    #[test]
    fn extremes_are_cut_down() {
        let huge = counts(10, 1 << 30, 100, 5_000_000_000);
        let only_received = counts(0, 8, 7, 1000);
        let expected = [(MAX_LEN, MAX_LATENESS.as_micros(), CYCLE)];
        assert_eq!(mix(&[(8, only_received), (1 << 30, huge)]), expected);
    }
}
