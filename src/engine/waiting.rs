//! One caller's wait, by a thread or by a future. [`Pace`] says when it spins and when it sleeps.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::pace::Pace;
use super::progress_thread;
use super::raw::Engine;
use super::watchers::Subject;
use crate::error::{Error, ErrorKind, Result};

/// A thread that spins lets others run, and reads the clock, after this many polls.
const POLLS_PER_YIELD: u32 = 32;

/// A future that spins lets other tasks run after this many polls.
const POLLS_PER_TURN: u32 = 8;

/// After this long without traffic, a future that spins lets other threads run too. The thread that
/// the future waits for may need this core.
const YIELD_AFTER: Duration = Duration::from_micros(50);

/// A number that tells one wait from all others.
pub(crate) fn new_ticket() -> u64 {
    static TICKETS: AtomicU64 = AtomicU64::new(0);
    TICKETS.fetch_add(1, Relaxed)
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Engine {
    /// Has `waker` woken once, when the wait for `subject` is over. If the wait is over already,
    /// wakes it now and returns false.
    pub fn watch(&self, subject: Subject, ticket: u64, waker: Waker) -> bool {
        let refused = self.shared.with(|core| core.watch(subject, ticket, waker));
        refused.map(Waker::wake).is_none()
    }

    /// Drops the waker of a ticket, unless the waker has been woken.
    pub fn unwatch(&self, (place, _): Subject, ticket: u64) {
        if let Some(shared) = self.unless_inherited() {
            drop(shared.with(|core| core.unwatch(place, ticket)));
        }
    }

    /// From now on, no drop on this engine waits for a peer.
    pub fn forbid_blocking(&self) {
        self.shared.forbid_blocking();
    }
}

pub(crate) struct Waiter {
    engine: Engine,
    /// `None` for a thread that somebody else unparks.
    subject: Option<Subject>,
    /// The ticket, and when the caller first had to wait.
    began: Option<(u64, Instant)>,
    is_asleep: bool,
}

impl Waiter {
    pub fn for_thread(engine: &Engine, subject: Option<Subject>) -> Self {
        Self {
            engine: engine.clone(),
            subject,
            began: None,
            is_asleep: false,
        }
    }

    pub fn for_future(engine: &Engine, subject: Subject) -> Self {
        engine.forbid_blocking();
        Self::for_thread(engine, Some(subject))
    }

    /// The ticket, and how long the caller has waited.
    fn begin(&mut self, now: Instant) -> (u64, Duration) {
        let (ticket, since) = *self.began.get_or_insert_with(|| (new_ticket(), now));
        (ticket, now - since)
    }

    /// Calls `test`, which polls the engine, until `test` has an answer or `timeout` has passed.
    pub fn wait<T>(
        mut self,
        timeout: Duration,
        what: &str,
        mut test: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let mut polls = 1;
        loop {
            for _ in 0..polls {
                if let Some(answer) = test()? {
                    return Ok(answer);
                }
            }
            let (now, shared) = (Instant::now(), &self.engine.shared);
            let quiet = shared.quiet_time(now);
            let (ticket, waited) = self.begin(now);
            let Some(left) = timeout.checked_sub(waited).filter(|left| !left.is_zero()) else {
                let message = format!("{what} is still pending after {timeout:?}");
                return Err(Error::new(ErrorKind::TimedOut, message));
            };
            if Pace::is_worth_spinning(waited, quiet) {
                polls = POLLS_PER_YIELD;
                thread::yield_now();
            } else {
                polls = 1;
                self.fall_asleep(ticket, Arc::new(Unpark(thread::current())).into(), now);
                thread::park_timeout(left);
                self.wake_up();
            }
        }
    }

    /// One poll of a future, whose `test` polls the engine.
    pub fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        mut test: impl FnMut() -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        self.wake_up();
        if let Some(outcome) = test().transpose() {
            return self.finish(outcome);
        }
        let now = Instant::now();
        let (ticket, waited) = self.begin(now);
        let shared = &self.engine.shared;
        let quiet = shared.quiet_time(now);
        if !(Pace::is_worth_spinning(waited, quiet) && shared.pace().claim_spin(ticket, now)) {
            self.fall_asleep(ticket, context.waker().clone(), now);
            return Poll::Pending;
        }
        // New traffic may have woken another task of this thread. The spin ends then, so that the
        // other task runs first.
        let traffic = shared.traffic();
        for _ in 0..if quiet.is_zero() { 0 } else { POLLS_PER_TURN } {
            if let Some(outcome) = test().transpose() {
                return self.finish(outcome);
            } else if shared.traffic() != traffic {
                break;
            }
        }
        if quiet >= YIELD_AFTER && shared.traffic() == traffic {
            thread::yield_now();
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    fn finish<T>(&mut self, outcome: T) -> Poll<T> {
        if let Some((ticket, _)) = self.began.take() {
            self.engine.shared.pace().stop_spinning(ticket);
        }
        Poll::Ready(outcome)
    }

    fn fall_asleep(&mut self, ticket: u64, waker: Waker, now: Instant) {
        let engine = &self.engine;
        self.is_asleep = self
            .subject
            .is_none_or(|it| engine.watch(it, ticket, waker));
        if self.is_asleep && engine.shared.pace().fall_asleep(ticket, now) {
            engine.shared.stop_polling();
            progress_thread::rouse();
        }
    }

    fn wake_up(&mut self) {
        if std::mem::take(&mut self.is_asleep) {
            self.engine.shared.pace().wake_up();
            if let (Some(subject), Some((ticket, _))) = (self.subject, self.began) {
                self.engine.unwatch(subject, ticket);
            }
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if self.began.is_some() && self.engine.unless_inherited().is_some() {
            self.wake_up();
            let _ = self.finish(());
        }
    }
}
