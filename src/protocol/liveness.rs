//! Heartbeats and the peer timeout of one link. No provider reports a dead peer.

use std::time::Duration;

use super::limits::HEARTBEAT_INTERVAL;

/// The most that one tick counts for. A longer gap means that *we* were paused, which says
/// nothing of the peer.
const LONGEST_TICK: Duration = Duration::from_millis(250);

/// How many heartbeats fit a timeout.
const BEATS_PER_TIMEOUT: u32 = 8;

pub(super) enum Verdict {
    Fine,
    SendHeartbeat,
    /// Nothing has arrived in order for this long.
    Silent(Duration),
    /// A packet that later ones have overtaken, or a write that completed at the peer, has not
    /// arrived for this long. tcp loses them when it drops a connection and opens another.
    Overdue(Duration),
}

pub(super) struct Liveness {
    timeout: Option<Duration>,
    interval: Duration,
    since_heartbeat: Duration,
    silence: Duration,
    packet_overdue: Duration,
    writes_arrived: u64,
    writes_promised: u64,
    writes_overdue: Duration,
}

impl Liveness {
    pub fn new(timeout: Option<Duration>) -> Self {
        let mut liveness = Self {
            timeout,
            interval: HEARTBEAT_INTERVAL,
            since_heartbeat: Duration::ZERO,
            silence: Duration::ZERO,
            packet_overdue: Duration::ZERO,
            writes_arrived: 0,
            writes_promised: 0,
            writes_overdue: Duration::ZERO,
        };
        liveness.beat_within(timeout);
        liveness
    }

    /// Makes heartbeats frequent enough for a timeout, ours or the peer's.
    pub fn beat_within(&mut self, timeout: Option<Duration>) {
        if let Some(timeout) = timeout {
            self.interval = self.interval.min(timeout / BEATS_PER_TIMEOUT);
        }
    }

    pub fn silence(&self) -> Duration {
        self.silence
    }

    /// Only packets in order count, so a lost packet ends in the timeout too.
    pub fn handle_packet(&mut self) {
        self.silence = Duration::ZERO;
        self.packet_overdue = Duration::ZERO;
    }

    pub fn handle_write(&mut self) {
        self.silence = Duration::ZERO;
        self.writes_overdue = Duration::ZERO;
        self.writes_arrived += 1;
    }

    pub fn handle_heartbeat(&mut self, writes: u64) {
        self.writes_promised = writes;
    }

    /// `gap` tells whether packets are held for one that they have overtaken.
    pub fn handle_tick(&mut self, elapsed: Duration, gap: bool) -> Verdict {
        let counted = match self.timeout {
            Some(timeout) => elapsed.min(LONGEST_TICK).min(timeout / 2),
            None => elapsed.min(LONGEST_TICK),
        };
        self.silence += counted;
        if gap {
            self.packet_overdue += counted;
        }
        if self.writes_arrived < self.writes_promised {
            self.writes_overdue += counted;
        }
        self.since_heartbeat += elapsed;
        match self.timeout {
            Some(timeout) if self.silence > timeout => Verdict::Silent(timeout),
            Some(timeout) if self.packet_overdue.max(self.writes_overdue) > timeout => {
                Verdict::Overdue(timeout)
            }
            _ if self.since_heartbeat >= self.interval => {
                self.since_heartbeat = Duration::ZERO;
                Verdict::SendHeartbeat
            }
            _ => Verdict::Fine,
        }
    }
}
