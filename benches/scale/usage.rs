//! What this process uses: memory, processor time and descriptors.

use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result, ensure};

/// This process's memory, in KiB.
#[derive(Clone, Copy)]
pub struct Memory {
    pub resident: f64,
    /// Private and writable, whether it was touched or not.
    pub allocated: f64,
}

impl Memory {
    pub fn now() -> Result<Self> {
        let status = fs::read_to_string("/proc/self/status")?;
        let field = |name: &str| {
            let rest = status.lines().find_map(|line| line.strip_prefix(name));
            let number = rest.and_then(|rest| rest.split_whitespace().next()?.parse().ok());
            number.with_context(|| format!("/proc/self/status has no {name}"))
        };
        Ok(Self {
            resident: field("VmRSS:")?,
            allocated: field("VmData:")?,
        })
    }

    /// The growth since `before`, for each of `count` things.
    pub fn each_since(self, before: Self, count: usize) -> Self {
        Self {
            resident: (self.resident - before.resident) / count as f64,
            allocated: (self.allocated - before.allocated) / count as f64,
        }
    }
}

fn read_clock(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is a place for the answer.
    assert_eq!(unsafe { libc::clock_gettime(clock, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Runs `work`, and gives the processor time that this thread spent on it.
pub fn processor_time_of<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let before = read_clock(libc::CLOCK_THREAD_CPUTIME_ID);
    let result = work();
    (result, read_clock(libc::CLOCK_THREAD_CPUTIME_ID) - before)
}

/// The time, and this process's processor time, at the start of a measurement.
pub struct Meter(Instant, Duration);

impl Meter {
    pub fn start() -> Self {
        Self(Instant::now(), read_clock(libc::CLOCK_PROCESS_CPUTIME_ID))
    }

    /// The percentage of a core that this process has taken since.
    pub fn percent(self) -> f64 {
        let used = read_clock(libc::CLOCK_PROCESS_CPUTIME_ID) - self.1;
        100.0 * used.div_duration_f64(self.0.elapsed())
    }
}

/// The percentage of a core that this process takes while it makes no call for `time`.
pub fn idle_percent(time: Duration) -> f64 {
    let meter = Meter::start();
    thread::sleep(time);
    meter.percent()
}

/// Raises the limit of open descriptors as far as allowed, for children too, and gives it.
pub fn raise_descriptor_limit() -> Result<u64> {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` is a place for the answer, and then a valid limit.
    let is_raised = unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 && {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit) == 0
        }
    };
    ensure!(is_raised, "setrlimit: {}", io::Error::last_os_error());
    Ok(limit.rlim_cur)
}
