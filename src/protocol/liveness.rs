//! Heartbeats and the peer timeout, for each rail to one peer. Providers do not report a dead peer
//! reliably, so a dead peer is found by its silence.
//!
//! All times are readings of the engine's coarse clock.

use std::time::Duration;

use super::limits::MAX_RAILS;

/// The heartbeat interval of an engine with few peers.
const USUAL_INTERVAL: Duration = Duration::from_millis(500);

/// An engine with many peers asks them for a longer interval: this much times the number of peers,
/// up to [`LONGEST_INTERVAL`]. So its heartbeats cost a small, fixed share of a core.
const INTERVAL_PER_PEER: Duration = Duration::from_millis(8);
const LONGEST_INTERVAL: Duration = Duration::from_millis(3750);

/// At least this many heartbeats fit the shorter of the two sides' timeouts.
const BEATS_PER_TIMEOUT: u32 = 8;

/// A rail becomes suspect, and is probed, when its heartbeat is this late. So does a silent rail on
/// which the provider has refused our posts for this long.
const SUSPICION: Duration = Duration::from_millis(100);

/// An abort does not wait for a peer whose heartbeat is this late.
const ABORT_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
struct Rail {
    heard: Duration,
    sent: Duration,
    /// Since when the provider has taken none of our posts.
    refusing_since: Option<Duration>,
}

/// Why a peer has timed out.
#[derive(Clone, Copy)]
pub(crate) enum Timeout {
    Silent,
    /// This rail is silent while another is not.
    RailSilent(usize),
    /// A packet or a write that the peer has sent is missing. tcp loses them when it drops a
    /// connection and opens another.
    Overdue,
}

pub(crate) struct Liveness {
    timeout: Option<Duration>,
    /// The longest interval that suits both sides' timeouts.
    longest_interval: Duration,
    /// The heartbeat interval. It only grows, and only once the peer has been told, so neither side
    /// expects heartbeats more often than the other sends them.
    interval: Duration,
    rails: [Rail; MAX_RAILS],
    rail_count: usize,
    /// The sequence number of a packet that is missing, and since when.
    gap: Option<(u32, Duration)>,
}

impl Liveness {
    pub fn new(timeout: Option<Duration>, now: Duration) -> Self {
        let mut liveness = Self {
            timeout,
            longest_interval: LONGEST_INTERVAL,
            interval: USUAL_INTERVAL,
            rails: Default::default(),
            rail_count: 1,
            gap: None,
        };
        liveness.restart(1, timeout, now);
        liveness
    }

    /// Starts the clocks of `rails` rails, with heartbeats that suit the peer's timeout too.
    pub fn restart(&mut self, rails: usize, peer_timeout: Option<Duration>, now: Duration) {
        if let Some(timeout) = peer_timeout {
            self.longest_interval = self.longest_interval.min(timeout / BEATS_PER_TIMEOUT);
            self.interval = self.interval.min(self.longest_interval);
        }
        self.rail_count = rails;
        self.rails = [Rail {
            heard: now,
            sent: now,
            refusing_since: None,
        }; MAX_RAILS];
    }

    fn rails(&self) -> &[Rail] {
        &self.rails[..self.rail_count]
    }

    pub fn interval(&self) -> Duration {
        self.interval
    }

    /// The interval to ask for in a heartbeat, given how many peers the engine has.
    pub fn wanted_interval(&self, peers: usize) -> Duration {
        (INTERVAL_PER_PEER * peers as u32).clamp(self.interval, self.longest_interval)
    }

    /// Adopts the interval that either side has asked for in a heartbeat, if that is longer.
    pub fn agree_on_interval(&mut self, interval: Duration) {
        self.interval = interval.clamp(self.interval, self.longest_interval);
    }

    #[inline]
    pub fn handle_heard(&mut self, rail: usize, now: Duration) {
        self.rails[rail % MAX_RAILS].heard = now;
    }

    /// The provider has taken something that the peer will see as a sign of life: a packet, or a
    /// write with CQ data.
    #[inline]
    pub fn handle_sent(&mut self, rail: usize, now: Duration) {
        let rail = &mut self.rails[rail % MAX_RAILS];
        (rail.sent, rail.refusing_since) = (now, None);
    }

    /// The provider has taken a write without CQ data, which the peer will not notice.
    pub fn handle_taken(&mut self, rail: usize) {
        self.rails[rail].refusing_since = None;
    }

    /// The provider has refused a post. Returns when the rail becomes suspect if the refusals go
    /// on.
    pub fn handle_refused(&mut self, rail: usize, now: Duration) -> Duration {
        *self.rails[rail].refusing_since.get_or_insert(now) + SUSPICION
    }

    /// How long the provider has refused every post on `rail`. `None` until that is [`SUSPICION`].
    pub fn refusing_for(&self, rail: usize, now: Duration) -> Option<Duration> {
        let time = now.checked_sub(self.rails[rail].refusing_since?)?;
        (time >= SUSPICION).then_some(time)
    }

    /// `missing` is the sequence number of the packet that later ones wait for, if any.
    pub fn handle_gap(&mut self, missing: Option<u32>, now: Duration) {
        if missing != self.gap.map(|(sequence, _)| sequence) {
            self.gap = missing.map(|sequence| (sequence, now));
        }
    }

    /// How long nothing has arrived on any rail.
    pub fn silence(&self, now: Duration) -> Duration {
        now - self
            .rails()
            .iter()
            .map(|rail| rail.heard)
            .max()
            .unwrap_or(now)
    }

    /// Whether the peer is too silent for an abort to wait for it.
    pub fn is_unresponsive(&self, now: Duration) -> bool {
        self.silence(now) >= self.interval.max(USUAL_INTERVAL) + ABORT_PATIENCE
    }

    fn suspect_at(&self, rail: &Rail) -> Duration {
        let late = rail.heard + self.interval + SUSPICION;
        let refusing = rail
            .refusing_since
            .map(|since| since.max(rail.heard) + SUSPICION);
        refusing.map_or(late, |refusing| refusing.min(late))
    }

    /// How long the rail has been suspect, and so due for a probe. `None` if it is not suspect.
    pub fn suspect_for(&self, rail: usize, now: Duration) -> Option<Duration> {
        now.checked_sub(self.suspect_at(&self.rails[rail]))
    }

    /// A bit for each rail on which nothing has been sent for an interval.
    pub fn heartbeats_due(&self, now: Duration) -> u8 {
        let rails = (0..).zip(self.rails());
        rails.fold(0, |due, (index, rail)| {
            due | u8::from(now >= rail.sent + self.interval) << index
        })
    }

    /// The deadline of each rail's silence, with that rail, and of each missing packet or write.
    /// What the interval has beyond the usual one is added to the timeout, so that a peer may pause
    /// equally long at any interval.
    fn deadlines(
        &self,
        writes_missing_since: Option<Duration>,
    ) -> impl Iterator<Item = (Duration, Option<usize>)> {
        self.timeout.into_iter().flat_map(move |timeout| {
            let allowed = timeout.saturating_add(self.interval.saturating_sub(USUAL_INTERVAL));
            let rails = self.rails().iter().enumerate();
            let silences =
                rails.map(move |(n, rail)| (rail.heard.saturating_add(allowed), Some(n)));
            // A lost packet or write comes to light up to an interval after it was lost.
            let losses = self.gap.map(|(_, since)| since).into_iter();
            let losses = losses.chain(writes_missing_since);
            let allowed = timeout - self.interval;
            silences.chain(losses.map(move |since| (since.saturating_add(allowed), None)))
        })
    }

    pub fn timed_out(
        &self,
        now: Duration,
        writes_missing_since: Option<Duration>,
    ) -> Option<(Timeout, Duration)> {
        let timeout = self.timeout?;
        let mut deadlines = self.deadlines(writes_missing_since);
        let (_, rail) = deadlines.find(|&(deadline, _)| now >= deadline)?;
        // A packet or a write may be missing because a rail is dead. The error then names that
        // rail.
        let is_quiet = |&rail: &usize| now - self.rails[rail].heard > timeout / 2;
        let why = match rail.or((0..self.rail_count).find(is_quiet)) {
            Some(_) if self.silence(now) > timeout / 2 => Timeout::Silent,
            Some(rail) => Timeout::RailSilent(rail),
            None => Timeout::Overdue,
        };
        Some((why, timeout))
    }

    /// When the timers must run next. While a rail is suspect the gaps grow with its silence, so
    /// that probes back off.
    pub fn next_timer(&self, now: Duration, writes_missing_since: Option<Duration>) -> Duration {
        let rails = self.rails().iter().flat_map(|rail| {
            let suspect = self.suspect_at(rail);
            let probe = now.checked_sub(suspect).map(|age| now + age / 4);
            let heartbeat = Some(rail.sent + self.interval).filter(|&due| due > now);
            [
                probe.unwrap_or(suspect),
                heartbeat.unwrap_or(now + self.interval),
            ]
        });
        let deadlines = self.deadlines(writes_missing_since).map(|(time, _)| time);
        rails.chain(deadlines).min().unwrap_or(now)
    }
}
