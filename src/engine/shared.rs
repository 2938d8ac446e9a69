//! The lock around an engine's core, its clock, and the ways to wait on it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam::utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};

use super::core::{Core, MemoryId};
use super::driver;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Device, Endpoint};

pub(super) type Locked<'a> = MutexGuard<'a, Core<Endpoint>>;

/// How often the timers run.
const TICK: Duration = Duration::from_millis(50);

/// The longest wait for a peer that shows life and still does not confirm.
const LONGEST_CLOSE: Duration = Duration::from_secs(5);

/// A waiting caller lets other threads run, and reads the clock, after this many polls.
const POLLS_PER_YIELD: u32 = 32;

/// A wait with no news for this long sleeps between polls.
const SPIN_TIME: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(50);

/// What the background thread found at an engine.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Activity {
    Idle,
    /// Its owner polls it.
    Attended,
    /// Something of its own is on its way.
    Transmitting,
    /// A peer is talking to it, and will probably say more at once.
    Answering,
}

pub(super) struct Shared {
    core: Mutex<Core<Endpoint>>,
    /// Whether the owner has polled since the background thread last looked.
    polled: CachePadded<AtomicBool>,
    /// The background thread's request that the owner run the timers, so that the thread
    /// stays off the lock and the owner off the clock.
    tick_due: AtomicBool,
    last_tick: Mutex<Instant>,
    /// When the engine opened, if it keeps a profile.
    profile_epoch: Option<Instant>,
    forks: u64,
    pub id: u64,
    pub devices: Vec<Device>,
}

impl Shared {
    pub fn new(core: Core<Endpoint>, devices: Vec<Device>) -> Self {
        Self {
            id: core.protocol.local().engine,
            profile_epoch: core.protocol.profile().map(|_| Instant::now()),
            core: Mutex::new(core),
            polled: CachePadded::default(),
            tick_due: AtomicBool::new(false),
            last_tick: Mutex::new(Instant::now()),
            forks: driver::forks(),
            devices,
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Locked<'_> {
        self.with_time(self.core.lock())
    }

    #[inline(always)]
    fn with_time<'a>(&self, mut core: Locked<'a>) -> Locked<'a> {
        if let Some(epoch) = self.profile_epoch {
            core.protocol.set_time(epoch.elapsed());
        }
        core
    }

    /// Whether this is a forked child's copy. The parent owns the endpoints, and a thread
    /// that the child does not have may own the lock.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.forks != driver::forks()
    }

    /// The lock, for destructors, which also run in a forked child.
    #[inline(always)]
    pub fn lock_unless_inherited(&self) -> Option<Locked<'_>> {
        (!self.is_inherited()).then(|| self.lock())
    }

    #[inline(always)]
    pub fn poll(&self, core: &mut Locked<'_>) {
        self.polled.store(true, Relaxed);
        core.poll();
        if self.tick_due.load(Relaxed) {
            self.tick_if_due(core);
        }
    }

    #[cold]
    fn tick_if_due(&self, core: &mut Locked<'_>) {
        self.tick_due.store(false, Relaxed);
        let (now, mut last) = (Instant::now(), self.last_tick.lock());
        let elapsed = now.saturating_duration_since(*last);
        if elapsed >= TICK {
            *last = now;
            drop(last);
            core.tick(elapsed);
        }
    }

    /// The background thread's turn. It never waits for the lock.
    ///
    /// A panic, perhaps a logger's, must not end the thread: all engines' timeouts rest on it.
    pub fn attend(&self) -> Activity {
        catch_unwind(AssertUnwindSafe(|| self.poll_for_owner())).unwrap_or(Activity::Idle)
    }

    fn poll_for_owner(&self) -> Activity {
        let core = match self.polled.swap(false, Relaxed) {
            true => None,
            false => self.core.try_lock(),
        };
        let Some(mut core) = core.map(|core| self.with_time(core)) else {
            if self.last_tick.lock().elapsed() >= TICK {
                self.tick_due.store(true, Relaxed);
            }
            return Activity::Attended;
        };
        let effort = core.effort();
        // A lone packet that needs no answer is most likely a heartbeat.
        let answering = core.poll() > 1 || core.effort() != effort;
        self.tick_if_due(&mut core);
        match answering {
            true => Activity::Answering,
            false if core.is_transmitting() => Activity::Transmitting,
            false => Activity::Idle,
        }
    }

    /// Calls `test`, which polls, until it has an answer or `timeout` has passed.
    #[inline]
    pub fn wait<T>(
        &self,
        timeout: Duration,
        what: &str,
        mut test: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let mut times = None;
        loop {
            for _ in 0..POLLS_PER_YIELD {
                if let Some(answer) = test()? {
                    return Ok(answer);
                }
            }
            let (now, effort) = (Instant::now(), self.core.lock().effort());
            let (start, news, seen) = times.get_or_insert((now, now, effort));
            if now - *start >= timeout {
                let message = format!("{what} is still pending after {timeout:?}");
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
            if std::mem::replace(seen, effort) != effort {
                *news = now;
            }
            match now - *news < SPIN_TIME {
                true => std::thread::yield_now(),
                false => std::thread::sleep(NAP),
            }
        }
    }

    /// Polls while `pending` holds, for a bounded time. It runs the timers itself, because
    /// at exit there may be no background thread.
    pub fn linger(&self, pending: impl FnMut(&mut Locked<'_>) -> bool) {
        self.linger_for(LONGEST_CLOSE, pending);
    }

    fn linger_for(&self, time: Duration, mut pending: impl FnMut(&mut Locked<'_>) -> bool) {
        let test = || {
            let mut core = self.lock();
            if !pending(&mut core) {
                return Ok(Some(()));
            }
            self.poll(&mut core);
            self.tick_if_due(&mut core);
            Ok(None)
        };
        if let Err(error) = self.wait(time, "a peer's confirmation", test) {
            log::debug!("{error}");
        }
    }

    /// Returns once the network cannot touch the memory.
    pub fn deregister(&self, id: MemoryId) {
        let start = Instant::now();
        self.lock().retire(id);
        self.linger(|core| core.abort_pending(id));
        if self.lock().is_registered(id) {
            let message = "the engine was closed: memory was deregistered while a peer that does \
                           not answer could still reach it";
            log::warn!("{message}");
            let left = LONGEST_CLOSE.saturating_sub(start.elapsed());
            self.close_within(left, &Error::new(ErrorKind::Closed, message));
        }
    }

    /// Returns once the endpoints are closed. Later calls fail with `error`.
    pub fn close(&self, error: &Error) {
        self.close_within(LONGEST_CLOSE, error);
    }

    fn close_within(&self, time: Duration, error: &Error) {
        self.lock().begin_shutdown(error);
        self.linger_for(time, |core| core.shutdown_pending());
        self.lock().finish_shutdown();
        driver::remove(self);
    }

    /// Whether the lock can be had. At exit it may be held by the very thread that exits.
    pub fn is_reachable(&self) -> bool {
        self.core.try_lock_for(Duration::from_secs(1)).is_some()
    }
}
