//! The process's one background thread. It drives the engines that their owners leave idle,
//! so that handshakes finish and heartbeats flow while the application computes.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::bell::Bell;
use super::closing::closed;
use super::shared::{Activity, Shared};
use crate::error::{Error, ErrorKind, Result};

/// After it has seen traffic, the thread keeps polling this long for the peer's next packet.
const SPIN_TIME: Duration = Duration::from_micros(200);

/// Sleeps start at this length, and double up to [`longest_sleep`].
const FIRST_SLEEP: Duration = Duration::from_micros(50);

fn longest_sleep(activity: Activity) -> Duration {
    match activity {
        Activity::Idle | Activity::OwnerPolls => Duration::from_millis(8),
        Activity::Transmitting | Activity::Answering => Duration::from_millis(1),
    }
}

#[derive(Default)]
struct Roster {
    engines: Vec<Arc<Shared>>,
    /// The thread, with the bell that ends its sleep.
    thread: Option<(JoinHandle<()>, Arc<Bell>)>,
}

/// This uses the standard library's lock, which keeps no global state that a fork could leave half
/// changed.
#[derive(Default)]
struct Progress {
    roster: Mutex<Roster>,
}

/// Never freed. A forked child starts over with a null pointer, since the parent's roster may be
/// locked.
static PROGRESS: AtomicPtr<Progress> = AtomicPtr::new(null_mut());
static FORKS: AtomicU64 = AtomicU64::new(0);

/// How many forks lie between this process and the one that first opened an engine.
#[inline(always)]
pub(super) fn forks() -> u64 {
    FORKS.load(Ordering::Relaxed)
}

extern "C" fn in_forked_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    PROGRESS.store(null_mut(), Ordering::Relaxed);
}

/// Closes the open engines. That delivers their completed sends, and stops the thread before
/// libfabric's destructor runs.
extern "C" fn at_exit() {
    let _ = std::panic::catch_unwind(|| {
        let engines = Progress::get().lock().engines.clone();
        let engines = Vec::from_iter(engines.iter().filter(|engine| engine.is_reachable()));
        // The engines may be each other's peers, so all begin to close before any waits.
        (engines.iter()).for_each(|engine| engine.with(|core| core.begin_shutdown(&closed())));
        engines.iter().for_each(|engine| close(engine));
    });
}

impl Progress {
    fn get() -> &'static Self {
        let mut progress = PROGRESS.load(Ordering::Acquire);
        if progress.is_null() {
            let new = Box::into_raw(Box::default());
            let swap =
                PROGRESS.compare_exchange(progress, new, Ordering::AcqRel, Ordering::Acquire);
            progress = swap.err().unwrap_or(new);
        }
        // SAFETY: the pointer came from a box that is never freed.
        unsafe { &*progress }
    }

    fn lock(&self) -> MutexGuard<'_, Roster> {
        self.roster.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, bell: &Arc<Bell>) {
        let (mut sleep, mut spin_until) = (FIRST_SLEEP, None);
        let (mut visits, mut descriptors, mut sleeper) = (Vec::new(), Vec::new(), Vec::new());
        loop {
            let roster = self.lock();
            if !(roster.thread.as_ref()).is_some_and(|(_, current)| Arc::ptr_eq(current, bell)) {
                return;
            }
            visits.extend(roster.engines.iter().map(|it| (it.clone(), Activity::Idle)));
            drop(roster);
            visits
                .iter_mut()
                .for_each(|(engine, activity)| *activity = engine.visit());
            let activity = visits
                .iter()
                .map(|visit| visit.1)
                .max()
                .unwrap_or(Activity::Idle);
            if activity == Activity::Answering {
                (sleep, spin_until) = (FIRST_SLEEP, Some(Instant::now() + SPIN_TIME));
            }
            spin_until = spin_until.filter(|&end| Instant::now() < end);
            if spin_until.is_some() {
                visits.clear();
                thread::yield_now();
                continue;
            }
            sleep = (sleep * 2).min(longest_sleep(activity));
            descriptors.clear();
            let plans = visits
                .drain(..)
                .map(|(it, activity)| it.plan_sleep(activity, &mut descriptors));
            let timeout = plans.fold(sleep, Duration::min);
            bell.sleep(&descriptors, timeout, &mut sleeper);
        }
    }
}

/// Ends the thread's sleep.
pub(super) fn rouse() {
    let bell = (Progress::get().lock().thread.as_ref()).map(|(_, bell)| bell.clone());
    bell.inspect(|bell| bell.ring());
}

pub(super) fn add(engine: Arc<Shared>) -> Result<()> {
    static HOOKS: Once = Once::new();
    // SAFETY: both functions live as long as the process: the plugin is never unloaded.
    HOOKS.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(in_forked_child));
        libc::atexit(at_exit);
    });
    let progress = Progress::get();
    let mut roster = progress.lock();
    if roster.thread.is_none() {
        let spawned = Bell::new().map(Arc::new).and_then(|bell| {
            let its_bell = bell.clone();
            Ok((
                crate::thread::spawn("fabwire", move || progress.run(&its_bell))?,
                bell,
            ))
        });
        roster.thread = Some(spawned.map_err(|cause| {
            let message =
                format!("cannot start the progress thread: {cause}; see `ulimit -u` and `-n`");
            Error::new(ErrorKind::Exhausted, message)
        })?);
    }
    roster.engines.push(engine);
    Ok(())
}

/// Closes an engine, and takes it off the roster. The thread ends with the last engine.
pub(super) fn close(engine: &Shared) {
    engine.close(&closed());
    let progress = Progress::get();
    let mut roster = progress.lock();
    roster
        .engines
        .retain(|other| !std::ptr::eq(&**other, engine));
    let last = roster.engines.is_empty();
    let thread = roster.thread.take_if(|_| last);
    drop(roster);
    // A logger that runs on the thread may drop the last engine.
    if let Some((thread, bell)) = thread.filter(|it| it.0.thread().id() != thread::current().id()) {
        bell.ring();
        // If the thread has panicked, that has been reported already.
        let _ = thread.join();
    }
}

/// Like [`close`], on a thread of its own, which then calls `then`.
pub(super) fn close_in_background(engine: &Arc<Shared>, then: impl Fn() + Clone + Send + 'static) {
    let (its_engine, its_then) = (engine.clone(), then.clone());
    let spawned = crate::thread::spawn("fabwire-close", move || {
        close(&its_engine);
        its_then();
    });
    if spawned.is_err() {
        close(engine);
        then();
    }
}
