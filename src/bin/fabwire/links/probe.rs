//! Measures both directions between two ranks, over an engine that serves only them.

use std::slice;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use fabwire::Engine;

use super::Options;
use super::matrix::Figures;
use super::rails::Rail;
use crate::harness::link::{EngineLink, Exchange};
use crate::harness::memory::Memory;
use crate::harness::traffic::{Job, Outcome, Pair, Side, Spin};
use crate::harness::workload::{Needs, WINDOW, Workload};

/// The size of the messages that measure latency.
const SMALL: usize = 8;

/// A burst has 2 to this power messages or round trips, or more: a window full.
const FEWEST: u8 = WINDOW.ilog2() as u8;
const MOST: u8 = 30;
/// What the initiator says in place of a power when it has measured enough.
const ENOUGH: u8 = 0;

/// A measurement is cut into about this many bursts, of which the best counts. Whatever else the
/// hosts do can only make a link look slower than it is.
const BURSTS: u32 = 4;

/// A measurement polls all the time, so with a smaller share of a CPU it has had to wait for one.
const ENOUGH_CPU: f64 = 0.8;

/// The processor time of this thread.
fn cpu_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is a place for the answer.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub struct Prober<'a> {
    options: &'a Options,
    memory: Memory,
    spin: Spin,
}

/// A connection to one partner. Dropping it closes the engine, which frees the memory for the
/// next partner whatever became of this one.
pub struct Probe<'a> {
    prober: &'a Prober<'a>,
    pair: Pair<EngineLink>,
}

impl<'a> Prober<'a> {
    pub fn new(options: &'a Options, shares_cpu: bool) -> Result<Self> {
        let needs = Needs::of_pair(options.size.max(SMALL));
        Ok(Self {
            options,
            memory: Memory::new(needs.largest, needs.room)?,
            spin: Spin::new(shares_cpu),
        })
    }

    pub fn connect(&self, rail: &Rail, exchange: Exchange) -> Result<Probe<'_>> {
        let (device, config) = rail.own.as_ref().map_err(|why| anyhow!("{why}"))?;
        let engine = Engine::open_on(slice::from_ref(device), config)?;
        let link = EngineLink::open(&engine, self.memory, exchange, self.options.timeout)?;
        Ok(Probe {
            prober: self,
            pair: Pair::new(link, self.memory, self.spin)?,
        })
    }
}

impl Probe<'_> {
    /// Gives the figures of the direction from this rank. Its partner passes the opposite `is_first`.
    pub fn measure(&mut self, is_first: bool, duration: Duration) -> Result<Figures> {
        let small = Workload::ping_pong(SMALL);
        let large = Workload::stream(self.prober.options.size);
        let follow = |probe: &mut Self| {
            [&small, &large]
                .into_iter()
                .try_for_each(|it| probe.follow(it))
        };
        let (start, cpu_before) = (Instant::now(), cpu_time());
        if !is_first {
            follow(self)?;
        }
        let round_trips = self.lead(&small, duration / 4)?;
        let streams = self.lead(&large, duration)?;
        if is_first {
            follow(self)?;
        }
        let cpu_share = (cpu_time() - cpu_before).div_duration_f64(start.elapsed());
        let times = round_trips.iter().filter_map(|(_, outcome)| outcome.times);
        let least = times.map(|times| times.least).min().unwrap_or_default();
        let rate =
            |(count, outcome): &(u64, Outcome)| *count as f64 / outcome.elapsed.as_secs_f64();
        let best = streams.iter().map(rate).fold(0.0, f64::max);
        Ok(Figures {
            latency_us: least.as_secs_f32() * 1e6,
            bytes_per_second: (best * large.mean_len()) as f32,
            lacked_cpu: cpu_share < ENOUGH_CPU,
        })
    }

    /// Runs bursts for about `duration`, and gives the count and the outcome of each. Their size
    /// follows the link's speed, so that a slow link takes little longer than a fast one.
    fn lead(&mut self, workload: &Workload, duration: Duration) -> Result<Vec<(u64, Outcome)>> {
        self.burst(workload, FEWEST, true, Side::Initiator)?;
        let (start, mut power, mut bursts) = (Instant::now(), FEWEST, Vec::new());
        while bursts.is_empty() || start.elapsed() < duration {
            self.pair.tell(power)?;
            let outcome = self.burst(workload, power, false, Side::Initiator)?;
            bursts.push((1 << power, outcome));
            let aim = (duration / BURSTS).min(self.prober.options.timeout / BURSTS);
            let room = aim.div_duration_f64(outcome.elapsed).log2().floor();
            power = (f64::from(power) + room.min(3.0)).clamp(FEWEST.into(), MOST.into()) as u8;
        }
        self.pair.tell(ENOUGH)?;
        Ok(bursts)
    }

    fn follow(&mut self, workload: &Workload) -> Result<()> {
        self.burst(workload, FEWEST, true, Side::Responder)?;
        loop {
            match self.pair.hear()? {
                ENOUGH => return Ok(()),
                power => self.burst(workload, power.min(MOST), false, Side::Responder)?,
            };
        }
    }

    /// The first burst of a workload checks every byte, and serves as its warm-up.
    fn burst(
        &mut self,
        workload: &Workload,
        power: u8,
        checks_each: bool,
        side: Side,
    ) -> Result<Outcome> {
        self.pair.spin = self.prober.spin.with_timeout(self.prober.options.timeout);
        let job = Job {
            workload: workload.clone(),
            warm_up: 0,
            iterations: 1 << power,
            checks_each,
        };
        self.pair.run(&job, side)
    }
}
