//! Takes an engine's snapshot for the stats file, in slices, so that no call waits long for the lock.

use std::time::{Duration, Instant};

use super::core::Core;
use super::route::{Peer, Route};
use super::shared::Shared;
use super::stalls::DESCRIBING;
use crate::fabric::{AnyFabric, Fabric};
use crate::protocol::inspection::{Departed, Sighting, Visitor, Walk};
use crate::stats::ChannelStats;
use crate::stats::open::{Direction, OpenRequest, millis};
use crate::stats::snapshot::{PeerStats, Snapshot};

/// How many open requests are described for each peer and direction.
const OLDEST: usize = 4;

/// A call that has held the lock this long is taken to be stuck.
const PATIENCE: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_micros(20);

/// Takes the snapshot. `None` if a call on the engine is stuck with the lock.
pub(super) fn snapshot(shared: &Shared) -> Option<Snapshot> {
    let mut survey = when_free(shared, Survey::new)?;
    while when_free(shared, |core| survey.step(core))? {
        survey.snapshot.trim_open();
    }
    Some(survey.finish())
}

/// Runs `call` once the lock is free. This never queues for the lock: a queued thread would be
/// handed the lock while it is still asleep, and so hold up the owner.
fn when_free<T>(shared: &Shared, mut call: impl FnMut(&Core<AnyFabric>) -> T) -> Option<T> {
    let start = Instant::now();
    loop {
        // The nap comes first, so that the owner has its turn between two slices.
        std::thread::sleep(NAP);
        let is_late = start.elapsed() >= PATIENCE;
        match (0..100).find_map(|_| shared.try_read(&mut call)) {
            None if !is_late => {}
            outcome => return outcome,
        }
    }
}

pub(super) struct Survey {
    walk: Walk,
    current: Current,
    snapshot: Snapshot,
    departed: Vec<Departed>,
}

/// What has been found of the current peer.
#[derive(Default)]
struct Current {
    stats: PeerStats,
    /// The oldest open requests of each direction, the oldest first.
    oldest: [Vec<OpenRequest>; 3],
}

impl Survey {
    /// Starts with the counts of the channels and peers that have been freed, so that one that is
    /// freed during the walk is not counted twice.
    pub fn new<F: Fabric>(core: &Core<F>) -> Self {
        let mut snapshot = Snapshot {
            counters: core.stats_without_channels(),
            ..Snapshot::default()
        };
        let mut departed = Vec::new();
        if let Some(profile) = &core.common.profile {
            let rails = core.common.local.device_names.iter().cloned().zip(0..);
            snapshot.rails.extend(rails.zip(profile.rails));
            snapshot.sizes.clone_from(&profile.sizes);
            departed.extend(&core.peers.departed);
        }
        Self {
            walk: Walk::default(),
            current: Current::default(),
            snapshot,
            departed,
        }
    }

    /// Does one slice, and returns whether more are left.
    pub fn step<F: Fabric>(&mut self, core: &Core<F>) -> bool {
        let now = core.common.now;
        let mut counter = Counter {
            snapshot: &mut self.snapshot,
            current: &mut self.current,
            now,
        };
        (self.walk).step((&core.peers, &core.flushes), now, &mut counter)
    }

    pub fn finish(mut self) -> Snapshot {
        for peer in self.departed {
            self.snapshot.add_peer(PeerStats {
                name: peer.identity.name(),
                sent: peer.sent,
                received: peer.received,
                ..PeerStats::default()
            });
        }
        self.snapshot
    }
}

struct Counter<'a> {
    snapshot: &'a mut Snapshot,
    current: &'a mut Current,
    now: Duration,
}

impl Visitor<Route> for Counter<'_> {
    fn begin(&mut self, peer: Option<&Peer>) {
        *self.current = Current::default();
        if let Some(peer) = peer {
            (self.current.stats.sent, self.current.stats.received) = peer.channels.ended;
        }
    }

    fn channel(&mut self, direction: Direction, stats: ChannelStats) {
        let (all, peer) = (&mut self.snapshot.counters, &mut self.current.stats);
        let (of_all, of_peer) = match direction {
            Direction::Send => (&mut all.sent, &mut peer.sent),
            _ => (&mut all.received, &mut peer.received),
        };
        *of_all += stats;
        *of_peer += stats.into();
        all.channels += 1;
        all.eager_pool_bytes += stats.eager_pool_bytes;
    }

    fn request(&mut self, sighting: Sighting<'_>) -> usize {
        let (peer, age) = (&mut self.current.stats, millis(sighting.age));
        (peer.open, peer.oldest_millis) = (peer.open + 1, peer.oldest_millis.max(age));
        let oldest = &mut self.current.oldest[sighting.direction() as usize];
        let place = oldest.partition_point(|it| it.age_millis >= age);
        if place == OLDEST {
            return 0;
        }
        oldest.truncate(OLDEST - 1);
        oldest.insert(place, sighting.describe());
        DESCRIBING
    }

    fn end(&mut self, peer: Option<&Peer>) -> usize {
        let Current { mut stats, oldest } = std::mem::take(self.current);
        let name = peer.map(|peer| peer.identity().name());
        let silent = peer.and_then(|peer| peer.silent_millis(self.now));
        for (place, mut request) in oldest.into_iter().flat_map(|it| it.into_iter().enumerate()) {
            (request.peer, request.peer_silent_millis) = (name.clone(), silent);
            self.snapshot.open.push((place, request));
        }
        if let Some(name) = name {
            (stats.name, stats.silent_millis) = (name, silent.unwrap_or(0));
            self.snapshot.add_peer(stats);
        }
        DESCRIBING
    }
}
