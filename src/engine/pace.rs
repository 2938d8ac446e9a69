//! Who polls an engine while callers wait on it: a caller that spins, or else the progress thread.
//!
//! A wait spins for a moment, and only while traffic flows. Then it sleeps until it is woken. Only
//! one of an engine's futures spins at a time, and its polls of the engine wake the others.

use std::time::{Duration, Instant};

/// A wait spins for this long at most. It also stops spinning once there has been no traffic for
/// this long.
const SPIN_TIME: Duration = Duration::from_millis(1);

/// A future that has not been polled for this long no longer counts as spinning.
const SPINNER_LAPSE: Duration = Duration::from_micros(200);

/// The bounds of a sleep between polls, where the provider has no wait descriptor.
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(2);

/// How long to sleep between polls after `quiet` without traffic. Such a sleep lengthens the wait
/// by about a sixteenth.
pub(super) fn nap_after(quiet: Duration) -> Duration {
    (quiet / 16).clamp(SHORTEST_NAP, LONGEST_NAP)
}

pub(super) struct Pace {
    /// The engine's traffic counter, and when the counter was first seen to have this value.
    traffic: (u64, Instant),
    /// The ticket of the future that spins, and when that future was last polled.
    spinner: Option<(u64, Instant)>,
    sleepers: usize,
    /// Whether a caller has slept since the progress thread's last visit.
    had_sleeper: bool,
    /// Whether the progress thread knows of sleepers, and so comes back soon.
    is_thread_alert: bool,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self {
            traffic: (0, now),
            spinner: None,
            sleepers: 0,
            had_sleeper: false,
            is_thread_alert: false,
        }
    }

    /// Given the engine's traffic counter, tells how long the counter has not changed.
    pub fn quiet_time(&mut self, traffic: u64, now: Instant) -> Duration {
        if self.traffic.0 != traffic {
            self.traffic = (traffic, now);
        }
        now.saturating_duration_since(self.traffic.1)
    }

    pub fn is_worth_spinning(waited: Duration, quiet: Duration) -> bool {
        waited < SPIN_TIME && quiet < SPIN_TIME
    }

    fn another_spins(&self, ticket: u64, now: Instant) -> bool {
        (self.spinner).is_some_and(|(spinner, last_turn)| {
            spinner != ticket && now.saturating_duration_since(last_turn) < SPINNER_LAPSE
        })
    }

    /// Makes the future with this `ticket` the one that spins. Returns false if another future
    /// spins.
    pub fn claim_spin(&mut self, ticket: u64, now: Instant) -> bool {
        let is_free = !self.another_spins(ticket, now);
        if is_free {
            self.spinner = Some((ticket, now));
        }
        is_free
    }

    pub fn stop_spinning(&mut self, ticket: u64) {
        self.spinner.take_if(|(spinner, _)| *spinner == ticket);
    }

    /// Counts a sleeper, and returns whether the progress thread must be told at once.
    pub fn fall_asleep(&mut self, ticket: u64, now: Instant) -> bool {
        self.stop_spinning(ticket);
        (self.sleepers, self.had_sleeper) = (self.sleepers + 1, true);
        let was_alert = std::mem::replace(&mut self.is_thread_alert, true);
        !(was_alert && self.another_spins(ticket, now))
    }

    pub fn wake_up(&mut self) {
        self.sleepers -= 1;
    }

    /// For the progress thread: whether callers sleep, or have just slept.
    pub fn needs_thread(&mut self) -> bool {
        self.is_thread_alert = std::mem::take(&mut self.had_sleeper) || self.sleepers > 0;
        self.is_thread_alert
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_future_spins_until_it_stops_or_is_no_longer_polled() {
        let now = Instant::now();
        let mut pace = Pace::new(now);
        assert!(pace.claim_spin(1, now) && !pace.claim_spin(2, now));
        pace.stop_spinning(2);
        assert!(!pace.claim_spin(2, now));
        assert!(pace.claim_spin(2, now + SPINNER_LAPSE));
        pace.stop_spinning(2);
        assert!(pace.claim_spin(1, now + SPINNER_LAPSE));
    }

    #[test]
    fn the_thread_is_told_of_the_first_sleeper_and_whenever_nobody_spins() {
        let now = Instant::now();
        let mut pace = Pace::new(now);
        pace.claim_spin(1, now);
        assert!(pace.fall_asleep(2, now), "the thread knew of no sleeper");
        assert!(!pace.fall_asleep(3, now));
        assert!(pace.fall_asleep(1, now), "nobody is left to poll");
        (0..3).for_each(|_| pace.wake_up());
        assert!(pace.needs_thread() && !pace.needs_thread());
    }
}
