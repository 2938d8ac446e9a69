//! Handshakes: their terms, their bounds, and peers that abandon them.

use std::time::Duration;

use super::cluster::{Cluster, Options, TIMEOUT};
use super::requests::host;
use super::{LARGE, LIMIT, assert_error, on_every_provider};
use crate::error::ErrorKind;
use crate::fabric::simulated::{Fault, Profile, Weather};

#[test]
fn the_smaller_limit_and_the_fewer_rails_are_in_force() {
    let mut cluster = Cluster::new(1, Profile::efa(), Weather::ROUGH);
    let wide = cluster.open(Options::limit(100).rails(4));
    let narrow = cluster.open(Options::limit(LIMIT).rails(2));
    for (from, to) in [(wide, narrow), (narrow, wide)] {
        let channel = cluster.connect(from, to);
        for len in [100, 101, 1 << 20] {
            cluster.exchange(channel, host(len), host(len));
        }
        assert_eq!(cluster.sent(channel).eager_bytes, 100);
    }
    let used = cluster
        .network
        .usage(wide)
        .into_iter()
        .map(|u| u.writes > 0);
    assert!(used.eq([true, true, false, false]));
}

#[test]
fn a_handle_of_another_provider_is_refused_at_once() {
    let (mut here, _) = Cluster::pair(Profile::efa(), Options::limit(0));
    let (there, _) = Cluster::pair(Profile::tcp(), Options::limit(0));
    let refusal = here.core(0).connect(&there.hosts[1].handle).err();
    assert_error(refusal, ErrorKind::InvalidHandle, &["host1", "`efa`"]);
}

#[test]
fn a_closed_listener_refuses_even_when_its_id_is_in_use_again() {
    on_every_provider(&[LIMIT], |cluster, channel, _| {
        let listener = cluster.hosts[1].listener;
        cluster.core(1).close_listener(listener);
        cluster.core(1).common.listen(5).unwrap();
        let sender = cluster.start_connecting(0, 1);
        assert_error(
            cluster.wait_connected(0, sender).err(),
            ErrorKind::Refused,
            &["stale"],
        );
        assert_eq!(cluster.now, Duration::ZERO);
        cluster.exchange(channel, host(8), host(8));
    });
}

#[test]
fn a_listener_keeps_a_bounded_number_of_connections_waiting() {
    let (mut cluster, _) = Cluster::pair(Profile::efa(), Options::limit(LIMIT));
    let senders = Vec::from_iter((0..=1024).map(|_| cluster.start_connecting(0, 1)));
    cluster.wait_connected(0, senders[1023]).unwrap();
    let refusal = cluster.wait_connected(0, senders[1024]).err();
    assert_error(refusal, ErrorKind::Refused, &["1024", "accept"]);
    cluster.accept(1).unwrap();
    let sender = cluster.start_connecting(0, 1);
    cluster.wait_connected(0, sender).unwrap();
}

#[test]
fn connecting_to_a_dead_peer_fails_and_names_it() {
    on_every_provider(&[LIMIT], |cluster, _, _| {
        let dead = cluster.open(Options::limit(LIMIT));
        cluster.kill(dead);
        let sender = cluster.start_connecting(0, dead);
        let names = ["cannot reach", "host2", "pid 102", "sim://2"];
        assert_error(
            cluster.wait_connected(0, sender).err(),
            ErrorKind::PeerLost,
            &names,
        );
    });
}

/// Either side dies after each round of a channel's whole life, from hello to goodbye.
#[test]
fn a_peer_may_abandon_any_step_of_opening_or_closing() {
    for (profile, victim) in Profile::ALL.iter().flat_map(|p| [(p, 0), (p, 1)]) {
        for last_round in 0.. {
            let mut cluster = Cluster::new(last_round, profile(), Weather::CALM);
            let [from, to] = [(); 2].map(|()| cluster.open(Options::limit(0)));
            let sender = cluster.start_connecting(from, to);
            let (mut closed, mut over) = (false, false);
            for _ in 0..last_round {
                over = !cluster.poll() && closed;
                if !closed && cluster.sender(from, sender).is_connected().unwrap() {
                    cluster.close_sender(from, sender);
                    closed = true;
                }
            }
            cluster.kill(victim);
            if !closed {
                cluster.close_sender(from, sender);
            }
            let (survivor, listener) = (1 - victim, cluster.hosts[to].listener);
            cluster.core(to).close_listener(listener);
            cluster.run_for(3 * TIMEOUT);
            cluster.assert_empty(survivor);
            if over {
                break;
            }
        }
    }
}

#[test]
fn a_lost_peer_leaves_no_link_or_address_behind() {
    for profile in [Profile::tcp(), Profile::efa(), Profile::verbs()] {
        let (mut cluster, channel) = Cluster::pair(profile, Options::limit(0).rails(2));
        cluster.exchange(channel, host(LARGE), host(LARGE));
        cluster.kill(1);
        cluster.close_sender(0, channel.sender);
        cluster.run_for(3 * TIMEOUT);
        assert_eq!(cluster.core(0).peers.table.len(), 0);
        assert!(
            cluster
                .network
                .usage(0)
                .iter()
                .all(|usage| usage.peers == 0)
        );
    }
}

#[test]
fn peers_connect_again_after_giving_each_other_up() {
    on_every_provider(&[0, LIMIT], |cluster, old, _| {
        let send = cluster.send(old, 0, host(LARGE));
        cluster.network.cut(0, 1, None);
        assert_error(cluster.wait(send).err(), ErrorKind::PeerLost, &["host1"]);
        cluster.network.mend();
        for (from, to) in [(0, 1), (1, 0)] {
            let channel = cluster.connect(from, to);
            cluster.exchange(channel, host(LARGE), host(LARGE));
        }
    });
}

#[test]
fn ten_thousand_connections_reuse_their_ids() {
    let (mut cluster, first) = Cluster::pair(Profile::efa(), Options::limit(LIMIT));
    cluster.network.set_weather(Weather::CALM);
    cluster.close(first);
    for _ in 0..10_000 {
        let channel = cluster.connect(0, 1);
        assert!(channel.sender.entry.index() < 4 && channel.receiver.entry.index() < 4);
        cluster.close(channel);
    }
    cluster.settle();
    for host in 0..2 {
        cluster.assert_empty(host);
        let usage = cluster.network.usage(host)[0];
        assert!(usage.peers == 1 && usage.registrations <= 2, "{usage:?}");
    }
}

#[test]
fn a_lost_hello_or_answer_is_made_up_for() {
    let (one_way, crossing): (&[_], &[_]) = (&[(0, 1)], &[(0, 1), (1, 0)]);
    let cases: [(_, &[usize]); 7] = [
        (one_way, &[0]),
        (one_way, &[1]),
        (one_way, &[0, 0, 1]),
        (crossing, &[0]),
        (crossing, &[1]),
        (crossing, &[0, 1]),
        (&[(0, 0)], &[0]),
    ];
    for (ways, losers) in cases {
        println!("connecting {ways:?}, losing the first packets of {losers:?}");
        let mut cluster = Cluster::new(1, Profile::tcp(), Weather::CALM);
        (0..2).for_each(|_| _ = cluster.open(Options::limit(LIMIT)));
        (losers.iter()).for_each(|&host| cluster.network.arm(host, Fault::LostPacket));
        let senders = Vec::from_iter(ways.iter().map(|&(a, b)| cluster.start_connecting(a, b)));
        for (&(from, to), sender) in ways.iter().zip(senders) {
            let channel = cluster.finish_connecting(from, to, sender);
            cluster.exchange(channel, host(LARGE), host(LARGE));
        }
        assert!(cluster.now > Duration::ZERO, "nothing had to be repeated");
        assert_eq!(cluster.core(0).peers.table.len(), 1);
    }
}
