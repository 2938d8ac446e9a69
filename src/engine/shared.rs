//! The lock around an engine's core, its clock, and the polling of it.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam::utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};

use super::at_once::Opened;
use super::closing::closed_for;
use super::pace::{Pace, nap_after};
use crate::error::Error;
use crate::fabric::{AnyFabric, Fabric, Found, Sleep};
use crate::protocol::close::Wait;
use crate::protocol::{Notice, Request};

pub(super) type Core = super::core::Core<AnyFabric>;

/// How often the clock moves.
const TICK: Duration = Duration::from_millis(50);

/// The longest wait for a peer that shows signs of life and still does not answer.
const BRIEF_WAIT: Duration = Duration::from_secs(5);

/// The longest wait for a confirmation when there is no peer timeout.
const PATIENT_WAIT: Duration = Duration::from_secs(30);

/// How long a close may still wait when the close before it has used up its time.
pub(super) const LEAST_WAIT: Duration = Duration::from_millis(250);

/// The most rounds of polls and timers in one turn of the progress thread.
const ROUNDS_PER_TURN: usize = 256;

/// While some callers sleep and another polls, the progress thread checks this often whether that
/// caller still polls.
const CHECK_ON_POLLER: Duration = Duration::from_micros(500);

/// What the progress thread found at an engine.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Activity {
    Idle,
    /// The owner polls the engine.
    OwnerPolls,
    /// The engine has operations at the provider, or something that waits to be posted.
    Transmitting,
    /// A peer is talking to the engine, and will probably say more at once.
    Answering,
}

/// The lock comes first, so that one register finds it and the other fields.
#[repr(C)]
pub(super) struct Shared {
    core: Mutex<Core>,
    /// Whether the owner has polled since the progress thread last looked.
    polled: CachePadded<AtomicBool>,
    /// The progress thread's request that the owner run the timers, so that the thread stays off
    /// the lock and the owner off the clock. The value is 0 or 1. It is a whole word so that one
    /// test covers both it and [`Core::chores`].
    timers_due: AtomicUsize,
    /// [`Core::holds_back`] as of the last unlock.
    holds_back: AtomicBool,
    last_tick: Mutex<Instant>,
    pace: Mutex<Pace>,
    /// Whether a future or a wait set has been made on the engine.
    is_async: AtomicBool,
    /// When a [`Wait::Brief`], and a [`Wait::Patient`], last ran out of time.
    gave_up: Mutex<[Option<Instant>; 2]>,
    patient_wait: Duration,
    has_profile: bool,
}

/// The locked core. Every use must end in [`Shared::unlock`] or [`Locked::into_guard`], because a
/// drop is taken to mean that a panic is under way.
struct Locked<'a>(MutexGuard<'a, Core>);

impl<'a> Locked<'a> {
    #[inline(always)]
    fn into_guard(self) -> MutexGuard<'a, Core> {
        let this = mem::ManuallyDrop::new(self);
        // SAFETY: `this` is never used or dropped again, so the guard has one owner.
        unsafe { std::ptr::read(&this.0) }
    }
}

impl Deref for Locked<'_> {
    type Target = Core;

    #[inline(always)]
    fn deref(&self) -> &Core {
        &self.0
    }
}

impl DerefMut for Locked<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Core {
        &mut self.0
    }
}

/// Closes the engine after a panic. A change that stopped half way may have lost a message, so
/// nothing may follow it.
impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        close_after_panic(self);
    }
}

#[cold]
#[inline(never)]
fn close_after_panic(core: &mut Core) {
    let error = closed_for("a bug in fabwire stopped one of its calls; please report it");
    core.common.warn(&error);
    // If this panics too, the endpoints have closed already: that is among its first steps.
    drop(catch_unwind(AssertUnwindSafe(|| {
        core.close_endpoints(&error)
    })));
}

impl Shared {
    pub fn new(core: Core) -> Self {
        Self {
            has_profile: core.common.profile.is_some(),
            patient_wait: core.common.local.peer_timeout.unwrap_or(PATIENT_WAIT),
            core: Mutex::new(core),
            polled: CachePadded::default(),
            timers_due: AtomicUsize::new(0),
            holds_back: AtomicBool::new(false),
            last_tick: Mutex::new(Instant::now()),
            pace: Mutex::new(Pace::new(Instant::now())),
            is_async: AtomicBool::new(false),
            gave_up: Mutex::default(),
        }
    }

    /// Runs `call` under the lock. After unlocking, logs the core's notices and wakes the callers
    /// whose wait is over.
    #[inline(always)]
    pub fn with<T>(&self, call: impl FnOnce(&mut Core) -> T) -> T {
        let mut core = Locked(self.core.lock());
        self.set_profile_time(&mut core);
        let result = call(&mut core);
        self.unlock(core);
        result
    }

    /// Runs `call` under the lock. `None` if another thread has the lock.
    pub fn try_read<T>(&self, call: impl FnOnce(&Core) -> T) -> Option<T> {
        self.core.try_lock().map(|core| call(&core))
    }

    /// Like [`Shared::with`], for [`Core::send_at_once`] and [`Core::recv_at_once`].
    #[inline(always)]
    pub fn at_once(
        &self,
        call: impl FnOnce(&mut Core) -> Option<Opened>,
    ) -> Option<NonNull<Request>> {
        let mut core = Locked(self.core.lock());
        match call(&mut core) {
            Some(Opened::Quietly(request)) => {
                drop(core.into_guard());
                Some(request)
            }
            Some(Opened::Otherwise(request)) => {
                self.unlock(core);
                Some(request)
            }
            None => {
                Self::give_way(core);
                None
            }
        }
    }

    /// Unlocks when the usual case does not apply. Being cold, this tells the compiler that each
    /// early exit from [`Shared::at_once`] is unlikely. The compiler would otherwise take the code
    /// after so many checks to be rare, and optimise it poorly.
    #[cold]
    #[inline(never)]
    fn give_way(core: Locked<'_>) {
        drop(core.into_guard());
    }

    #[inline(always)]
    fn set_profile_time(&self, core: &mut Core) {
        /// `Instant::elapsed` would take four times the instructions, for every message.
        #[cold]
        fn read_clock() -> Duration {
            let (tv_sec, tv_nsec) = (0, 0);
            let mut time = libc::timespec { tv_sec, tv_nsec };
            // SAFETY: `time` is a place for the answer.
            unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
            Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
        }
        if self.has_profile {
            core.common.profile_time = read_clock();
        }
    }

    #[inline(always)]
    fn unlock(&self, core: Locked<'_>) {
        if !core.common.notices.is_empty() {
            return self.unlock_with_notices(core);
        }
        self.holds_back.store(core.holds_back(), Relaxed);
        drop(core.into_guard());
    }

    /// Unlocks first, because a logger or a waker may take long, call the engine, or panic.
    #[cold]
    #[inline(never)]
    fn unlock_with_notices(&self, mut core: Locked<'_>) {
        let wakers = core.follow_changes();
        let notices = Vec::from_iter(core.common.notices.drain(..));
        self.holds_back.store(core.holds_back(), Relaxed);
        drop(core.into_guard());
        // A panic in a logger or a waker is caught: the call that happened to find the notices must
        // still return its own result.
        for notice in notices {
            drop(catch_unwind(|| match &notice {
                Notice::Warning(error) => log::warn!("{error}"),
                Notice::Detail(error) => log::debug!("{error}"),
                Notice::Changed(_) => {}
            }));
        }
        (wakers.into_iter()).for_each(|waker| drop(catch_unwind(|| waker.wake())));
    }

    /// Polls on behalf of the engine's owner, and runs the timers if the progress thread has asked
    /// for that.
    pub fn poll(&self, core: &mut Core) {
        self.polled.store(true, Relaxed);
        core.poll();
        if self.are_timers_due() {
            self.run_timers(core);
        }
    }

    /// Drives the engine for a test of a pending `request`. Returns false if the request cannot
    /// have changed. NCCL's commonest call is a test that finds nothing, so only that case is
    /// inline.
    #[inline(always)]
    pub fn drive(&self, request: &Request) -> bool {
        self.polled.store(true, Relaxed);
        let mut core = Locked(self.core.lock());
        if core.chores() | self.timers_due.load(Relaxed) != 0 {
            self.drive_with_chores(core, request);
            return true;
        }
        match core.read_only_queue() {
            Some(Found::NOTHING) => {
                drop(core.into_guard());
                return false;
            }
            Some(found) => {
                self.set_profile_time(&mut core);
                core.handle_only_queue(found);
                self.unlock(core);
            }
            None => self.drive_rails(core),
        }
        true
    }

    /// Whether something waits to be posted.
    #[inline(always)]
    pub fn holds_back(&self) -> bool {
        self.holds_back.load(Relaxed)
    }

    #[inline(never)]
    fn drive_rails(&self, mut core: Locked<'_>) {
        self.set_profile_time(&mut core);
        core.poll_queues();
        self.unlock(core);
    }

    #[cold]
    #[inline(never)]
    fn drive_with_chores(&self, mut core: Locked<'_>, request: &Request) {
        core.transmit(false);
        // Sending what had gathered may be all that the request needed.
        if request.is_pending() || self.are_timers_due() {
            self.set_profile_time(&mut core);
            self.poll(&mut core);
        }
        self.unlock(core);
    }

    fn are_timers_due(&self) -> bool {
        self.timers_due.load(Relaxed) != 0
    }

    /// Moves the clock on if that is due, and runs a few timers. Returns whether more are due.
    #[cold]
    fn run_timers(&self, core: &mut Core) -> bool {
        let (now, mut last) = (Instant::now(), self.last_tick.lock());
        let elapsed = now.saturating_duration_since(*last);
        if elapsed >= TICK {
            *last = now;
            drop(last);
            core.tick(elapsed);
        }
        let are_more_due = core.run_timers();
        self.timers_due.store(are_more_due.into(), Relaxed);
        are_more_due
    }

    /// The progress thread's turn at this engine. It never waits for the lock. The thread polls if
    /// the owner does not, or if the owner polls too seldom to keep up with the timers.
    pub fn visit(&self) -> Activity {
        if self.polled.swap(false, Relaxed) && !self.are_timers_due() {
            let is_due = self.last_tick.lock().elapsed() >= TICK;
            self.timers_due.fetch_or(is_due.into(), Relaxed);
            return Activity::OwnerPolls;
        }
        // A panic closes this engine, and must not end the thread: the timeouts of all other
        // engines rest on it.
        catch_unwind(AssertUnwindSafe(|| self.stand_in())).unwrap_or(Activity::Idle)
    }

    fn stand_in(&self) -> Activity {
        let mut activity = Activity::Idle;
        for _ in 0..ROUNDS_PER_TURN {
            let Some(mut core) = self.core.try_lock().map(Locked) else {
                return activity.max(Activity::OwnerPolls);
            };
            self.set_profile_time(&mut core);
            let traffic = core.traffic();
            let has_more = core.poll() | self.run_timers(&mut core);
            activity = activity.max(match core.traffic() != traffic {
                true => Activity::Answering,
                false if core.is_transmitting() => Activity::Transmitting,
                false => Activity::Idle,
            });
            self.unlock(core);
            if !has_more || self.polled.load(Relaxed) {
                break;
            }
        }
        activity
    }

    /// How long the progress thread may sleep after its visit. Adds the descriptors that should end
    /// that sleep.
    pub fn plan_sleep(&self, activity: Activity, descriptors: &mut Vec<RawFd>) -> Duration {
        if !self.pace().needs_thread() {
            return Duration::MAX;
        }
        let core = self
            .core
            .try_lock()
            .filter(|_| activity != Activity::OwnerPolls);
        let Some(mut core) = core else {
            return CHECK_ON_POLLER;
        };
        let quiet = self.pace().quiet_time(core.traffic(), Instant::now());
        // No descriptor tells when the provider would take a post that it has refused, so the
        // thread must wake up to try again.
        let mut sleep = if core.chores() == 0 {
            Duration::MAX
        } else {
            nap_after(quiet)
        };
        for endpoint in &mut core.network.rails.endpoints {
            match endpoint.prepare_sleep() {
                Sleep::On(descriptor) => descriptors.push(descriptor),
                Sleep::NotNow => sleep = Duration::ZERO,
                Sleep::Blindly => sleep = sleep.min(nap_after(quiet)),
            }
        }
        sleep
    }

    /// Lock the core first, if both are needed.
    pub fn pace(&self) -> MutexGuard<'_, Pace> {
        self.pace.lock()
    }

    /// Changes whenever more than a heartbeat is sent or received.
    pub fn traffic(&self) -> u64 {
        self.core.lock().traffic()
    }

    pub fn quiet_time(&self, now: Instant) -> Duration {
        let traffic = self.traffic();
        self.pace().quiet_time(traffic, now)
    }

    /// Leaves the polling to the progress thread, from its next visit on.
    pub fn stop_polling(&self) {
        self.polled.store(false, Relaxed);
    }

    pub fn forbid_blocking(&self) {
        self.is_async.store(true, Relaxed);
    }

    /// Whether a drop may wait for a peer. It must not on a thread that serves others.
    pub fn may_block(&self) -> bool {
        !self.is_async.load(Relaxed)
    }

    /// Polls, for a bounded time, until `wait` says that a close need wait no longer. The calling
    /// thread does the polling, because at exit there may be no progress thread.
    pub fn linger(&self, least: Duration, mut wait: impl FnMut(&mut Core) -> Wait) {
        let start = Instant::now();
        while !self.poll_close((start, least), &mut wait) {
            let now = Instant::now();
            let quiet = self.quiet_time(now).min(now - start);
            match Pace::is_worth_spinning(Duration::ZERO, quiet) {
                true => std::thread::yield_now(),
                false => std::thread::sleep(nap_after(quiet)),
            }
        }
    }

    /// Polls once for a close that began at `start`, and returns whether its wait is over.
    ///
    /// The bound holds for a series of closes too: soon after one wait has run out, the next of its
    /// kind gets little time. That time is `least` for a [`Wait::Brief`], and [`LEAST_WAIT`] for a
    /// [`Wait::Patient`].
    pub fn poll_close(
        &self,
        (start, least): (Instant, Duration),
        wait: impl FnOnce(&mut Core) -> Wait,
    ) -> bool {
        let wait = self.with(|core| {
            let wait = wait(core);
            if wait != Wait::Over {
                self.poll(core);
                self.run_timers(core);
            }
            wait
        });
        let (kind, full, least) = match wait {
            Wait::Over => return true,
            Wait::Brief => (0, BRIEF_WAIT, least),
            Wait::Patient => (1, self.patient_wait, LEAST_WAIT),
        };
        let (now, gave_up) = (Instant::now(), &mut self.gave_up.lock()[kind]);
        let follows_another = gave_up.is_some_and(|at| start.saturating_duration_since(at) < full);
        let is_late = now - start >= if follows_another { least } else { full };
        if is_late {
            *gave_up = Some(now);
        }
        is_late
    }

    /// Returns once the endpoints are closed. Later calls fail with `error`.
    pub fn close(&self, error: &Error) {
        self.with(|core| core.begin_shutdown(error));
        self.linger(Duration::ZERO, Core::shutdown_wait);
        let quiet_time = self.with(Core::say_last_goodbyes);
        let start = Instant::now();
        self.linger(quiet_time, |core| {
            core.last_packets_wait(start.elapsed(), quiet_time)
        });
        self.with(Core::finish_shutdown);
    }

    /// Whether the lock can be had. At exit it may be held by the very thread that exits.
    pub fn is_reachable(&self) -> bool {
        self.core.try_lock_for(Duration::from_secs(1)).is_some()
    }
}
