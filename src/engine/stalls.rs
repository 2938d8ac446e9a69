//! The watch over open requests, which gives them their ages and warns of those that stall.

use std::time::Duration;

use super::core::Core;
use super::route::{Peer, Route};
use crate::error::{Error, ErrorKind};
use crate::fabric::Fabric;
use crate::protocol::inspection::{Sighting, Visitor, Walk};
use crate::protocol::{Common, Notice};
use crate::stats::open::{OpenRequest, rounded};

/// The time from one walk to the next, unless a short stall warning needs less.
const PERIOD: Duration = Duration::from_secs(1);

/// How much of a slice's work describing a request counts for. A warning counts for so much that it
/// ends the slice, because loggers are slow.
pub(super) const DESCRIBING: usize = 16;
const WARNING: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Watch {
    /// How long a request may be open without a warning.
    limit: Option<Duration>,
    next_walk: Duration,
    walk: Option<Walk>,
    /// For each direction, the first of the current peer's requests that have just passed the
    /// limit, and how many others have. One warning stands for them all.
    refused: [Option<(OpenRequest, usize)>; 3],
}

impl Watch {
    pub fn new(limit: Option<Duration>) -> Self {
        Self {
            limit,
            ..Self::default()
        }
    }
}

struct Warner<'a> {
    limit: Duration,
    refused: &'a mut [Option<(OpenRequest, usize)>; 3],
    common: &'a mut Common,
}

impl Visitor<Route> for Warner<'_> {
    fn begin(&mut self, _: Option<&Peer>) {
        self.refused.fill(None);
    }

    fn request(&mut self, sighting: Sighting<'_>) -> usize {
        if sighting.age < self.limit || !sighting.mark_reported() {
            return 0;
        }
        match &mut self.refused[sighting.direction() as usize] {
            Some((_, others)) => *others += 1,
            first => *first = Some((sighting.describe(), 0)),
        }
        1
    }

    fn end(&mut self, peer: Option<&Peer>) -> usize {
        let mut work = 0;
        for (request, others) in self.refused.iter_mut().filter_map(Option::take) {
            let (title, age) = (request.title(), rounded(request.age_millis));
            let cause = match peer {
                Some(peer) => peer.cause(request, self.common.now),
                None => request.cause(""),
            };
            let others = match others {
                0 => String::new(),
                count => format!(", like {count} more"),
            };
            let message = format!(
                "{title} has been open for {age}{others}: {cause}. \
                 FABWIRE_STALL_WARNING sets when this is said"
            );
            let warning = Notice::Warning(Error::new(ErrorKind::TimedOut, message));
            self.common.notices.push(warning);
            work += WARNING;
        }
        work
    }
}

impl<F: Fabric> Core<F> {
    pub(super) fn is_watch_due(&self) -> bool {
        let is_wanted = self.watch.limit.is_some() || self.common.profile.is_some();
        let is_due = self.watch.walk.is_some() || self.common.now >= self.watch.next_walk;
        is_wanted && is_due && !self.network.rails.are_closed()
    }

    /// Does a slice of the walk, if one is due. Returns whether more are left.
    pub(super) fn watch_requests(&mut self) -> bool {
        if !self.is_watch_due() {
            return false;
        }
        let (watch, now) = (&mut self.watch, self.common.now);
        let limit = watch.limit.unwrap_or(Duration::MAX);
        if watch.walk.is_none() {
            watch.next_walk = now + PERIOD.min(limit / 8);
            watch.walk = Some(Walk::default());
        }
        let mut warner = Warner {
            limit,
            refused: &mut watch.refused,
            common: &mut self.common,
        };
        let engine = (&self.peers, &self.flushes);
        (watch.walk).take_if(|walk| !walk.step(engine, now, &mut warner));
        watch.walk.is_some()
    }
}
