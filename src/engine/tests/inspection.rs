//! The stall warning, and the snapshots for the stats file.

use std::time::Duration;

use super::requests::{device, host};
use super::*;
use crate::engine::survey::Survey;
use crate::fabric::simulated::Weather;
use crate::stats::open::{Direction, WaitsFor};
use crate::stats::snapshot::Snapshot;

const STALL: Duration = Duration::from_secs(8);

/// Only host 1 keeps a profile.
const RECORDED: usize = 1;

fn watchful(limit: usize) -> Options {
    Options {
        stall_warning: Some(STALL),
        ..Options::limit(limit)
    }
}

/// Also gives the number of slices.
fn snapshot(cluster: &mut Cluster) -> (Snapshot, usize) {
    let (mut survey, mut slices) = (Survey::new(cluster.core(RECORDED)), 1);
    while survey.step(cluster.core(RECORDED)) {
        slices += 1;
    }
    (survey.finish(), slices)
}

#[track_caller]
fn assert_one_warning(cluster: &mut Cluster, host: usize, mentions: &[&str]) {
    let warnings = cluster.warnings(host);
    let is_named = |warning: &String| mentions.iter().all(|words| warning.contains(words));
    assert!(
        warnings.len() == 1 && is_named(&warnings[0]),
        "{warnings:#?}"
    );
}

#[test]
fn each_side_of_a_mismatch_warns_once_and_its_requests_go_on() {
    for profile in Profile::ALL.map(|profile| profile()) {
        for limit in [0, LIMIT] {
            let (mut cluster, channel) = Cluster::pair(profile.clone(), watchful(limit));
            let receives = [(); 3].map(|()| cluster.recv(channel, host(64).tagged(7)));
            let send = cluster.send(channel, 1, host(LARGE).tagged(9));
            cluster.run_for(STALL - Duration::from_secs(1));
            assert!(cluster.warnings(0).is_empty() && cluster.warnings(1).is_empty());

            cluster.run_for(3 * STALL);
            let receive = "receive of up to 64 bytes with tag 7 has been open for 8s, like 2 more";
            let cause = "is alive and has not sent";
            assert_one_warning(&mut cluster, 1, &[receive, "host0 (pid 100", cause]);
            let cause = "is alive and has not posted a receive for it";
            let words = ["100000 bytes with tag 9", "host1 (pid 101", cause, "tag 7"];
            assert_one_warning(&mut cluster, 0, &words);

            cluster.send(channel, 2, host(8).tagged(7));
            cluster.expect(receives[0], 2, 8);
            let receive = cluster.recv(channel, host(LARGE).tagged(9));
            cluster.expect(receive, 1, LARGE);
            cluster.wait(send).unwrap();
        }
    }
}

#[test]
fn a_busy_channel_whose_requests_each_end_in_time_gets_no_warning() {
    let (mut cluster, channel) = Cluster::pair(Profile::efa(), watchful(LIMIT));
    for number in 0..8 {
        let receive = cluster.recv(channel, host(8));
        cluster.run_for(STALL / 2);
        cluster.send(channel, number, host(8));
        cluster.expect(receive, number, 8);
    }
    assert_eq!(cluster.warnings(1), [""; 0]);
}

#[test]
fn a_frozen_peer_is_not_called_alive() {
    let options = Options {
        timeout: None,
        ..watchful(LIMIT)
    };
    let (mut cluster, channel) = Cluster::pair(Profile::efa(), options);
    cluster.recv(channel, host(8));
    cluster.hosts[0].stopped = true;
    cluster.run_for(2 * STALL);
    assert_one_warning(&mut cluster, 1, &["host0", "has been silent for"]);
}

#[test]
fn a_snapshot_has_each_peer_and_rail_and_the_oldest_requests() {
    let mut cluster = Cluster::new(1, Profile::efa(), Weather::CALM);
    let [first, _, second] = [(); 3].map(|()| cluster.open(Options::limit(LIMIT).rails(2)));
    let (to_first, to_second) = (
        cluster.connect(RECORDED, first),
        cluster.connect(RECORDED, second),
    );
    let from_first = cluster.connect(first, RECORDED);
    cluster.exchange(to_first, host(8), host(8));
    cluster.exchange(to_second, device(LARGE), device(LARGE));
    cluster.close(to_second);
    cluster.send(from_first, 1, host(8).tagged(3));
    cluster.recv(from_first, host(64).tagged(4));
    cluster.run_for(Duration::from_secs(10));
    cluster.send(to_first, 2, host(LARGE).tagged(5));
    cluster.shut_down(second);
    cluster.run_for(Duration::from_secs(3));

    let (mut snapshot, _) = snapshot(&mut cluster);
    assert_eq!(cluster.core(RECORDED).peers.departed.len(), 1);
    assert_eq!(snapshot.counters, cluster.core(RECORDED).stats());
    let peer = |host| {
        snapshot
            .peers
            .values()
            .find(|it| it.name.host == host)
            .unwrap()
    };
    assert_eq!(
        (peer("host0").sent.bytes, peer("host0").received.bytes),
        (8, 8)
    );
    assert_eq!(
        (peer("host0").open, peer("host2").sent.bytes),
        (2, LARGE as u64)
    );

    let rails = Vec::from_iter(snapshot.rails.values());
    assert!(
        rails.iter().all(|rail| rail.bytes >= LARGE as u64 / 3),
        "{rails:?}"
    );
    assert_eq!(
        rails[0].packets + rails[1].packets,
        snapshot.counters.packets_sent
    );
    assert_eq!(
        rails[0].writes + rails[1].writes,
        snapshot.counters.writes_posted
    );
    let gpu_bytes = snapshot.sizes.classes.iter().map(|class| class.gpu_bytes);
    assert_eq!(gpu_bytes.sum::<u64>(), LARGE as u64);

    snapshot.trim_open();
    let [(_, receive), (_, send)] = &snapshot.open[..] else {
        panic!("{:?}", snapshot.open);
    };
    assert_eq!(
        (receive.direction, receive.waits_for),
        (Direction::Receive, WaitsFor::PeerToSend)
    );
    assert_eq!((receive.tag, receive.unmatched_tag), (Some(4), Some(3)));
    assert_eq!((send.tag, send.waits_for), (Some(5), WaitsFor::PeerToPost));
    assert!(receive.age_millis >= 12_000 && (2000..5000).contains(&send.age_millis));
}

#[test]
fn a_crowded_channel_takes_many_slices_and_no_request_is_missed() {
    let (mut cluster, channel) = Cluster::pair(Profile::efa(), Options::limit(LIMIT));
    (0..1000).for_each(|_| _ = cluster.recv(channel, host(8)));
    let (snapshot, slices) = snapshot(&mut cluster);
    assert_eq!(snapshot.peers.values().next().unwrap().open, 1000);
    assert!(slices >= 4 && snapshot.open.len() == 4, "{slices} slices");
}
