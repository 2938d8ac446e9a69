//! A peer's timers: heartbeats, repeated hellos and aborts, and the timeout.

use std::cmp::Reverse;
use std::time::Duration;

use super::{FIRST_REPEAT, LINGER, LONGEST_REPEAT, Peer, State};
use crate::protocol::common::Common;
use crate::protocol::loss::Loss;

impl<R> Peer<R> {
    pub fn schedule(&mut self, time: Duration, common: &mut Common) {
        if time < self.timer {
            self.timer = time;
            common.timers.push(Reverse((time, self.id.to_bits())));
        }
    }

    /// Whether an entry of [`Common::timers`] for this `time` is the peer's current one. If so, the
    /// peer has no timer until [`Peer::schedule`] sets the next.
    pub(in crate::protocol) fn take_timer(&mut self, time: Duration) -> bool {
        let is_current = self.timer == time;
        if is_current {
            self.timer = Duration::MAX;
        }
        is_current
    }

    /// Runs the timers. Poll first, or a peer whose packets lie unread would be found silent.
    /// `seeks_proof` says whether the engine still hopes to learn that a lost peer is gone.
    pub fn handle_timer(&mut self, seeks_proof: bool, common: &mut Common) {
        let now = common.now;
        let missing = self.window.has_gap().then(|| self.window.expected());
        self.liveness
            .handle_gap(missing.filter(|_| self.is_open()), now);
        let writes_missing_since = self.incoming.missing_since();
        if let Some((why, timeout)) = self.liveness.timed_out(now, writes_missing_since) {
            self.lose(Loss::TimedOut(why, timeout), common);
        }
        let repeats = now >= self.repeat.0;
        if repeats {
            // Several hellos must fit a short timeout.
            let timeout = common.local.peer_timeout.filter(|_| self.is_opening());
            let longest = timeout.map_or(LONGEST_REPEAT, |timeout| timeout / 8);
            let gap = (2 * self.repeat.1).min(longest).min(LONGEST_REPEAT);
            self.repeat = (now + gap, gap);
        }
        let mut next = self.liveness.next_timer(now, writes_missing_since);
        match self.state {
            State::Open => {
                self.signals |= self.liveness.heartbeats_due(now);
                self.outbox.request_confirmation();
            }
            State::Answering => {}
            // tcp takes a packet for a connection that has just died, and loses it. The repeat
            // then gets through, or is refused.
            State::Opening => {
                if repeats {
                    self.queue_hello(0);
                }
                next = next.min(self.repeat.0);
            }
            State::Failed | State::Ended => {
                let age = now - self.ended_at;
                let seeks_proof = seeks_proof && self.state == State::Failed;
                if seeks_proof && repeats {
                    self.signals = self.all_rails();
                } else if !seeks_proof && age >= LINGER {
                    self.signals = 0;
                }
                next = now + (age / 4).min(LINGER);
            }
        }
        let numbers = (self.window.next_to_send(), self.window.expected());
        if std::mem::replace(&mut self.last_numbers, numbers) == numbers {
            self.outbox.shrink();
            self.window.shrink();
            self.channels.shrink();
        }
        self.schedule(next.max(now + Duration::from_nanos(1)), common);
    }

    pub(super) fn all_rails(&self) -> u8 {
        (1 << self.addresses.len()) - 1
    }

    /// Sends abort packets at short gaps again, because a caller has begun to wait for memory that
    /// a lost peer could still reach.
    pub(in crate::protocol) fn resume_aborts(&mut self, common: &mut Common) {
        if self.state == State::Failed && common.now - self.ended_at >= LINGER {
            (self.ended_at, self.repeat) = (common.now, (common.now, FIRST_REPEAT / 2));
            self.schedule(common.now, common);
        }
    }
}
