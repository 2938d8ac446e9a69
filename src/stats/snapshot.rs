//! What engines have carried and are waiting for, by peer and by rail, and how that adds up.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::open::{OpenRequest, PeerName};
use super::{ChannelStats, EngineStats, RailCounts, SizeClasses, Traffic};

/// The most peers and open requests in a file.
const MOST_PEERS: usize = 4096;
const MOST_OPEN: usize = 64;

/// What one process has exchanged with another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PeerStats {
    /// Which process.
    #[serde(flatten)]
    pub name: PeerName,
    /// To the peer.
    pub sent: Traffic,
    /// From the peer.
    pub received: Traffic,
    /// How many sends and receives are open.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub open: u64,
    /// The age of the oldest open request.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub oldest_millis: u64,
    /// How long nothing has come from the peer, if its heartbeat is overdue.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub silent_millis: u64,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl From<ChannelStats> for Traffic {
    fn from(stats: ChannelStats) -> Self {
        Self {
            messages: stats
                .eager_messages
                .saturating_add(stats.rendezvous_messages),
            eager_messages: stats.eager_messages,
            bytes: stats.eager_bytes.saturating_add(stats.rendezvous_bytes),
        }
    }
}

/// What has left through one rail.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RailStats {
    /// The rail's number in its engines, from 0.
    pub rail: usize,
    /// The name of its device.
    pub device: String,
    /// What was counted.
    #[serde(flatten)]
    pub counts: RailCounts,
}

/// One engine at one time, or the sum of several.
#[derive(Clone, Default)]
pub(crate) struct Snapshot {
    pub counters: EngineStats,
    pub sizes: SizeClasses,
    /// By device and number.
    pub rails: BTreeMap<(String, usize), RailCounts>,
    /// By [`PeerName::process`].
    pub peers: BTreeMap<String, PeerStats>,
    /// The open requests, each with the number of older ones that have its peer and its direction.
    pub open: Vec<(usize, OpenRequest)>,
}

impl Snapshot {
    pub fn add_peer(&mut self, peer: PeerStats) {
        let Some(known) = self.peers.get_mut(&peer.name.process) else {
            return drop(self.peers.insert(peer.name.process.clone(), peer));
        };
        known.sent += peer.sent;
        known.received += peer.received;
        known.open += peer.open;
        known.oldest_millis = known.oldest_millis.max(peer.oldest_millis);
        known.silent_millis = known.silent_millis.max(peer.silent_millis);
    }

    /// Cuts the open requests down to what a file holds. Each peer's oldest goes before any
    /// peer's second, so that one peer does not crowd out the others.
    pub fn trim_open(&mut self) {
        (self.open).sort_by_key(|(place, request)| (*place, Reverse(request.age_millis)));
        self.open.truncate(MOST_OPEN);
    }

    /// Cuts the peers down to what a file holds: those waited for longest, then the busiest.
    pub fn trim_peers(&mut self) {
        if self.peers.len() > MOST_PEERS {
            let mut peers = Vec::from_iter(std::mem::take(&mut self.peers));
            peers.sort_by_key(|(_, it)| {
                Reverse((it.oldest_millis, it.sent.bytes + it.received.bytes))
            });
            self.peers = peers.into_iter().take(MOST_PEERS).collect();
        }
    }

    /// Drops the open requests and the peers' silences, which mean nothing once the engine has
    /// closed.
    pub fn end(&mut self) {
        self.open.clear();
        for peer in self.peers.values_mut() {
            (peer.open, peer.oldest_millis, peer.silent_millis) = (0, 0, 0);
        }
    }
}

impl AddAssign for Snapshot {
    fn add_assign(&mut self, other: Self) {
        self.counters += other.counters;
        for (total, class) in self.sizes.classes.iter_mut().zip(other.sizes.classes) {
            *total += class;
        }
        for (rail, counts) in other.rails {
            *self.rails.entry(rail).or_default() += counts;
        }
        (other.peers.into_values()).for_each(|peer| self.add_peer(peer));
        self.open.extend(other.open);
        self.trim_open();
        self.trim_peers();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stats::open::{Direction, WaitsFor};

    #[test]
    fn a_sum_keeps_the_peers_and_requests_that_tell_most() {
        let mut crowd = Snapshot::default();
        for number in 0..2 * MOST_PEERS as u64 {
            let mut peer = PeerStats::default();
            peer.name.process = number.to_string();
            (peer.sent.bytes, peer.oldest_millis) = (number, u64::from(number == 0));
            crowd.add_peer(peer);
        }
        let request = |age_millis| OpenRequest {
            age_millis,
            ..OpenRequest::new(Direction::Send, WaitsFor::PeerToPost)
        };
        crowd.open = vec![(1, request(9000)); MOST_OPEN];
        crowd.open.push((0, request(5)));

        let mut sum = crowd.clone();
        sum += crowd;
        assert_eq!((sum.peers.len(), sum.open.len()), (MOST_PEERS, MOST_OPEN));
        assert_eq!(sum.peers["8000"].sent.bytes, 16000);
        assert!(sum.peers.contains_key("0") && !sum.peers.contains_key("1"));
        assert_eq!(sum.open[0].1.age_millis, 5);
    }
}
