//! No peer and no channel holds up another.

use std::time::Duration;

use super::cluster::{Cluster, Options};
use super::requests::host;
use super::{LARGE, LIMIT};
use crate::fabric::simulated::{Profile, Weather};

/// Rough weather's few places for transfers would hide whose fault a stall is.
fn calm_pair(profile: Profile, limit: usize) -> (Cluster, super::Channel) {
    let (cluster, channel) = Cluster::pair(profile, Options::limit(limit));
    cluster.network.set_weather(Weather::CALM);
    (cluster, channel)
}

#[test]
fn frozen_peers_with_sends_under_way_do_not_block_a_healthy_one() {
    for profile in Profile::ALL.map(|profile| profile()) {
        for (limit, len) in [(0, 8), (0, LARGE), (LIMIT, 500)] {
            println!("on {}, {len} bytes", profile.capabilities.provider);
            let (mut cluster, healthy) = calm_pair(profile.clone(), limit);
            let neighbours = Vec::from_iter((0..6).map(|_| {
                let neighbour = cluster.open(Options::limit(limit));
                cluster.connect(0, neighbour)
            }));
            let each = if len == LARGE { 8 } else { 100 };
            for &channel in &neighbours {
                (0..each).for_each(|_| _ = cluster.recv(channel, host(len)));
            }
            cluster.settle();
            for &channel in &neighbours {
                cluster.hosts[channel.to].stopped = true;
                cluster.network.cut(0, channel.to, None);
                (0..each).for_each(|number| _ = cluster.send(channel, number, host(len)));
            }
            for len in [8, LARGE, 0] {
                cluster.exchange(healthy, host(len), host(len));
            }
            assert_eq!(cluster.now, Duration::ZERO, "it waited for a timeout");
        }
    }
}

#[test]
fn a_long_message_does_not_hold_up_another_channel_to_the_same_peer() {
    const HUGE: usize = 4 << 20;
    let mut profile = Profile::verbs();
    profile.capabilities.transmit_depth = 64;
    let (mut cluster, bulk) = calm_pair(profile, 0);
    let urgent = cluster.connect(0, 1);
    let receives = [
        cluster.recv(bulk, host(HUGE)),
        cluster.recv(urgent, host(8)),
    ];
    cluster.settle();
    cluster.send(bulk, 0, host(HUGE));
    cluster.send(urgent, 1, host(8));
    cluster.expect(receives[1], 1, 8);
    assert!(cluster.network.usage(0)[0].written_bytes < HUGE / 4);
    cluster.expect(receives[0], 0, HUGE);
}
