//! Dead, cut-off, idle and paused peers, and data that the provider loses.

use std::time::Duration;

use super::cluster::{Cluster, Options, TICK, TIMEOUT};
use super::requests::host;
use super::{LARGE, LIMIT, assert_error, on_every_provider};
use crate::error::ErrorKind;
use crate::fabric::simulated::{Fault, Profile, Weather};

#[test]
fn a_peer_that_is_killed_stopped_or_cut_off_is_named_and_others_go_on() {
    let misfortunes: [fn(&mut Cluster); 3] = [
        |cluster| cluster.kill(1),
        |cluster| cluster.hosts[1].stopped = true,
        |cluster| cluster.network.cut(0, 1, None),
    ];
    for misfortune in misfortunes {
        on_every_provider(&[0, LIMIT], |cluster, forth, limit| {
            let other = cluster.open(Options::limit(limit));
            let (back, spared) = (cluster.connect(1, 0), cluster.connect(0, other));
            let requests = [
                cluster.send(forth, 0, host(LARGE)),
                cluster.recv(back, host(8)),
            ];
            misfortune(cluster);
            let names = ["host1", "pid 101", "sim://1"];
            for request in requests {
                assert_error(cluster.wait(request).err(), ErrorKind::PeerLost, &names);
            }
            assert!(cluster.now <= TIMEOUT + TICK);
            assert_error(
                cluster.try_send(forth, 0, host(1)).err(),
                ErrorKind::PeerLost,
                &names,
            );
            assert_error(
                cluster.try_recv(back, &[host(1)]).err(),
                ErrorKind::PeerLost,
                &names,
            );
            cluster.exchange(spared, host(LARGE), host(LARGE));
        });
    }
}

#[test]
fn a_cut_in_any_one_rail_ends_in_an_error() {
    for rail in 0..3 {
        let (mut cluster, channel) = Cluster::pair(Profile::efa(), Options::limit(0).rails(3));
        let receive = cluster.recv(channel, host(8));
        cluster.network.cut(0, 1, Some(rail));
        cluster.run_until(2 * TIMEOUT, |cluster| cluster.test(receive).is_some());
        let named = format!("rail {rail}, from nic{rail} to sim://{rail}");
        assert_error(
            cluster.wait(receive).err(),
            ErrorKind::PeerLost,
            &["host0", &named],
        );
    }
}

#[test]
fn a_short_cut_is_survived() {
    on_every_provider(&[0, LIMIT], |cluster, channel, _| {
        let receive = cluster.recv(channel, host(LARGE));
        cluster.send(channel, 0, host(LARGE));
        cluster.network.cut(0, 1, None);
        cluster.run_for(TIMEOUT * 3 / 4);
        cluster.network.mend();
        cluster.expect(receive, 0, LARGE);
    });
}

#[test]
fn a_live_peer_that_makes_no_call_is_not_dead() {
    on_every_provider(&[LIMIT], |cluster, channel, _| {
        let send = cluster.send(channel, 0, host(LARGE));
        cluster.run_for(20 * TIMEOUT);
        assert!(cluster.test(send).is_none());
        let receive = cluster.recv(channel, host(LARGE));
        cluster.expect(receive, 0, LARGE);
    });
}

#[test]
fn heartbeats_suit_the_shorter_timeout_of_the_two_sides() {
    let (mut cluster, _) = Cluster::pair(Profile::efa(), Options::limit(0));
    let hasty = cluster.open(Options {
        timeout: Some(Duration::from_millis(40)),
        ..Options::limit(0)
    });
    let channel = cluster.connect(0, hasty);
    for _ in 0..100 {
        cluster.tick(Duration::from_millis(5));
        cluster.settle();
    }
    cluster.exchange(channel, host(8), host(8));
}

#[test]
fn a_pause_of_our_own_condemns_no_peer() {
    on_every_provider(&[LIMIT], |cluster, channel, _| {
        let receive = cluster.recv(channel, host(8));
        cluster.tick(100 * TIMEOUT);
        cluster.send(channel, 0, host(8));
        cluster.expect(receive, 0, 8);
    });
}

#[test]
fn with_no_timeout_a_silent_peer_is_waited_for() {
    let options = Options {
        timeout: None,
        ..Options::limit(0)
    };
    let (mut cluster, channel) = Cluster::pair(Profile::tcp(), options);
    let receive = cluster.recv(channel, host(8));
    cluster.hosts[0].stopped = true;
    cluster.run_for(Duration::from_secs(100));
    cluster.hosts[0].stopped = false;
    cluster.send(channel, 0, host(8));
    cluster.expect(receive, 0, 8);
}

#[test]
fn a_lost_packet_or_write_ends_in_an_error() {
    for (fault, len) in [(Fault::LostPacket, 8), (Fault::LostWrite, LARGE)] {
        let (mut cluster, channel) = Cluster::pair(Profile::tcp(), Options::limit(LIMIT));
        cluster.exchange(channel, host(len), host(len));
        let receive = cluster.recv(channel, host(len));
        cluster.settle();
        cluster.network.arm(0, fault);
        let send = cluster.send(channel, 0, host(len));
        cluster.wait(send).unwrap();
        // The write that follows must not pass for the lost one.
        cluster.recv(channel, host(len));
        cluster.send(channel, 1, host(len));
        assert_error(cluster.wait(receive).err(), ErrorKind::PeerLost, &["host0"]);
    }
}

#[test]
fn writes_on_another_channel_do_not_hide_a_lost_packet() {
    let (mut cluster, channel) = Cluster::pair(Profile::tcp(), Options::limit(LIMIT));
    let busy = cluster.connect(0, 1);
    cluster.exchange(busy, host(LARGE), host(LARGE));
    let receive = cluster.recv(channel, host(8));
    cluster.network.arm(0, Fault::LostPacket);
    cluster.send(channel, 0, host(8));
    while cluster.test(receive).is_none() {
        assert!(cluster.now <= 2 * TIMEOUT, "the loss goes unnoticed");
        cluster.exchange(busy, host(LARGE), host(LARGE));
        cluster.tick(TICK);
    }
    assert_error(
        cluster.wait(receive).err(),
        ErrorKind::PeerLost,
        &["host0", "overdue"],
    );
}

#[test]
fn a_failure_is_the_same_on_every_poll_and_is_logged_once() {
    let (mut cluster, channel) = Cluster::pair(Profile::tcp(), Options::limit(LIMIT));
    let sends = [(); 2].map(|()| cluster.send(channel, 0, host(LARGE)));
    cluster.kill(1);
    let message = cluster.wait(sends[0]).unwrap_err().to_string();
    for _ in 0..1000 {
        cluster.poll();
        cluster.tick(TICK);
        let refusal = cluster.try_send(channel, 0, host(1)).unwrap_err();
        assert_eq!(refusal.to_string(), message);
    }
    assert_eq!(cluster.wait(sends[1]).unwrap_err().to_string(), message);
    assert_eq!(cluster.warnings(0), [message]);
}

#[test]
fn writes_on_another_channel_do_not_hide_a_lost_write() {
    let (mut cluster, channel) = Cluster::pair(Profile::tcp(), Options::limit(0));
    let busy = cluster.connect(0, 1);
    let receive = cluster.recv(channel, host(LARGE));
    cluster.settle();
    cluster.network.arm(0, Fault::LostWrite);
    let send = cluster.send(channel, 0, host(LARGE));
    cluster.wait(send).unwrap();
    while cluster.test(receive).is_none() {
        assert!(cluster.now <= TIMEOUT + TICK, "the loss goes unnoticed");
        cluster.exchange(busy, host(LARGE), host(LARGE));
        cluster.tick(TICK);
    }
    let error = cluster.wait(receive).err();
    assert_error(error, ErrorKind::PeerLost, &["host0", "overdue"]);
}

#[test]
fn a_firewall_fails_a_peer_but_frees_no_buffer_that_the_peer_can_still_write() {
    let options = Options {
        timeout: Some(30 * TIMEOUT),
        ..Options::limit(0)
    };
    let (mut cluster, channel) = Cluster::pair(Profile::tcp(), options);
    let receive = cluster.recv(channel, host(LARGE));
    cluster.settle();
    // tcp puts off a post only while it has no connection, and the engine relies on that.
    cluster.network.set_weather(Weather::CALM);
    cluster.hosts[0].stopped = true;
    cluster.network.reject(1, 0);
    cluster.run_until(5 * TIMEOUT, |cluster| cluster.test(receive).is_some());
    let error = cluster.wait(receive).err();
    assert_error(error, ErrorKind::PeerLost, &["host0", "firewall"]);
    cluster.run_for(3 * TIMEOUT);
    assert!(!cluster.is_freed(receive));

    // The simulator fails the test if the write finds freed memory.
    cluster.network.mend();
    cluster.hosts[0].stopped = false;
    let send = cluster.send(channel, 0, host(LARGE));
    cluster.abort(receive);
    cluster.run_until(30 * TIMEOUT, |cluster| cluster.test(send).is_some());
}
