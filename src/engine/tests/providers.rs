//! What tcp and shm forgive, and stricter providers do not.

use super::cluster::{Cluster, Options, TICK};
use super::requests::{host, sizes_if_done};
use super::{LARGE, LIMIT, assert_error, on_every_provider};
use crate::error::ErrorKind;
use crate::fabric::Access;
use crate::fabric::simulated::{Fault, Memory, Profile, Weather};
use crate::protocol::Range;
use crate::protocol::limits::CONTROL_PACKET_SIZE;

/// The simulated fabric panics at an empty receive.
#[test]
fn receive_buffers_hold_a_control_packet_at_any_limit_and_no_more_at_zero() {
    on_every_provider(&[0, 1, LIMIT, 1 << 20], |cluster, channel, limit| {
        for len in [0, limit] {
            cluster.exchange(channel, host(len), host(len));
        }
        let longest = cluster.network.usage(1)[0].longest_receive;
        assert!(longest >= CONTROL_PACKET_SIZE);
        assert_eq!(longest == CONTROL_PACKET_SIZE, limit == 0);
    });
}

#[test]
fn an_empty_message_touches_no_memory_and_uses_up_one_receive() {
    on_every_provider(&[0, LIMIT], |cluster, channel, _| {
        let memory = Memory::new(&cluster.network, 8, false);
        let other = cluster.register(0, &memory, Access::Send).unwrap();
        for (region, address) in [
            (Range::NO_REGION, 0),
            (Range::NO_REGION, 0xdead_0001),
            (other, 8),
        ] {
            let empty = Range {
                region,
                address,
                len: 0,
            };
            let buffers = [Ok((empty, 0))].into_iter();
            let first = cluster.core(1).recv(channel.receiver, buffers).unwrap();
            let second = cluster.recv(channel, host(8));
            for _ in 0..2 {
                cluster.core(0).send(channel.sender, empty, 0).unwrap();
            }
            cluster.expect(second, 0, 0);
            assert_eq!(sizes_if_done(first), Some(vec![0]));
        }
        assert_eq!(cluster.sent(channel).empty_messages, 6);
        assert_eq!(cluster.received(channel).empty_messages, 6);
        assert_eq!(cluster.network.usage(0)[0].writes, 0);
        cluster.core(0).retire(other);
    });
}

#[test]
fn nothing_is_lost_when_nearly_every_post_is_put_off() {
    let weather = Weather {
        later_percent: 90,
        ..Weather::ROUGH
    };
    for (profile, limit) in Profile::ALL.iter().flat_map(|p| [(p(), 0), (p(), LIMIT)]) {
        let mut cluster = Cluster::new(1, profile, weather);
        let [alone, other] = [(); 2].map(|()| cluster.open(Options::limit(limit)));
        for peer in [alone, other] {
            let channel = cluster.connect(alone, peer);
            for len in [0, 8, LIMIT, LARGE] {
                cluster.exchange(channel, host(len), host(LARGE));
            }
        }
    }
}

#[test]
fn a_burst_of_errors_in_a_tiny_completion_queue_loses_nothing() {
    on_every_provider(&[0, LIMIT], |cluster, channel, _| {
        cluster.network.set_weather(Weather {
            queue_capacity: 1,
            ..Weather::ROUGH
        });
        let len = |number: usize| [8, LIMIT, LARGE][number % 3];
        let receives = Vec::from_iter((0..12).map(|_| cluster.recv(channel, host(LARGE))));
        for number in 0..12 {
            cluster.send(channel, number, host(len(number)));
            for fault in [Fault::StrayError, Fault::FailedReceive].repeat(10) {
                cluster.network.arm(number % 2, fault);
            }
            cluster.poll();
        }
        for (number, receive) in receives.into_iter().enumerate() {
            cluster.expect(receive, number, len(number));
        }
    });
}

/// NCCL polls only its oldest request.
#[test]
fn the_failure_of_a_later_request_shows_on_the_oldest() {
    for (fault, kind) in [
        (Fault::FailedPost, ErrorKind::System),
        (Fault::FailedTransfer, ErrorKind::PeerLost),
    ] {
        on_every_provider(&[0, LIMIT], |cluster, channel, _| {
            let oldest_send = cluster.send(channel, 0, host(LARGE).tagged(1));
            let oldest_receive = cluster.recv(channel, host(LARGE).tagged(2));
            cluster.recv(channel, host(LARGE));
            cluster.settle();
            cluster.network.arm(0, fault);
            cluster.send(channel, 1, host(LARGE));
            let cause = ["host1", "simulated failure"];
            assert_error(cluster.wait(oldest_send).err(), kind, &cause);
            assert_error(
                cluster.wait(oldest_receive).err(),
                ErrorKind::PeerLost,
                &["host0"],
            );
        });
    }
}

#[test]
fn a_message_of_more_pieces_than_cq_data_can_count_arrives_whole() {
    let (mut cluster, channel) = Cluster::pair(Profile::verbs(), Options::limit(LIMIT));
    let longest = Profile::verbs().capabilities.max_write_size;
    for (len, pieces) in [
        (longest, 1),
        (longest + 1, 2),
        (4 * longest, 4),
        (9 * longest, 9),
    ] {
        let before = cluster.network.usage(0)[0].writes;
        cluster.exchange(channel, host(len), host(len));
        assert_eq!(cluster.network.usage(0)[0].writes - before, pieces);
    }
}

#[test]
fn small_rendezvous_messages_in_a_row_share_a_write() {
    let (mut cluster, channel) = Cluster::pair(Profile::tcp(), Options::limit(0));
    let receives = Vec::from_iter((0..15).map(|_| cluster.recv(channel, host(500))));
    cluster.settle();
    cluster.network.set_weather(Weather::CALM);
    (0..9).for_each(|number| _ = cluster.send(channel, number, host(300)));
    for (number, receive) in receives.into_iter().enumerate().take(9) {
        cluster.expect(receive, number, 300);
    }
    // The first goes at once, since the caller may never poll again.
    assert_eq!(cluster.network.usage(0)[0].writes, 1 + 2);
}

#[test]
fn every_posted_buffer_is_advertised_once_the_clock_has_moved() {
    let (mut cluster, channel) = Cluster::pair(Profile::tcp(), Options::limit(0));
    for _ in 0..8 {
        cluster.recv(channel, host(500));
    }
    cluster.tick(TICK);
    cluster.settle();
    // An empty rendezvous needs its advertisement, and nothing else of the receiver.
    cluster.hosts[channel.to].stopped = true;
    for number in 0..8 {
        let send = cluster.send(channel, number, host(0));
        assert!(matches!(cluster.test(send), Some(Ok(_))), "send {number}");
    }
}

#[test]
fn more_announcements_than_a_packet_holds_all_arrive() {
    for count in 25..40 {
        let (mut cluster, channel) = Cluster::pair(Profile::tcp(), Options::limit(0));
        (0..count).for_each(|tag| _ = cluster.send(channel, 0, host(8).tagged(tag)));
        cluster.core(channel.to).probe(channel.receiver).unwrap();
        for tag in 0..count {
            cluster.settle();
            let found = cluster.core(channel.to).probe(channel.receiver);
            assert_eq!(found.unwrap(), Some((tag, 8)));
            cluster.recv(channel, host(8).tagged(tag));
        }
    }
}

#[test]
fn bytes_fetched_after_their_sender_has_closed_never_pass_for_its_message() {
    for seed in 0..16 {
        let mut cluster = Cluster::new(seed, Profile::shm(), Weather::ROUGH);
        let [from, to] = [(); 2].map(|()| cluster.open(Options::limit(0)));
        let channel = cluster.connect(from, to);
        let receive = cluster.recv(channel, host(LARGE));
        cluster.settle();
        cluster.network.set_weather(Weather::CALM);
        cluster.send(channel, 0, host(LARGE));
        assert_eq!(cluster.network.usage(from)[0].writes, 1);
        cluster.kill(from);
        assert_error(cluster.wait(receive).err(), ErrorKind::PeerLost, &["host0"]);
    }
}

#[test]
fn a_write_that_would_hold_up_all_others_for_ever_closes_the_engine() {
    let mut profile = Profile::shm();
    profile.capabilities.writes_share_a_queue = true;
    let (mut cluster, channel) = Cluster::pair(profile, Options::limit(0));
    let other = cluster.open(Options::limit(0));
    let bystander = cluster.connect(0, other);
    let later = cluster.send(bystander, 0, host(LARGE));
    cluster.recv(channel, host(LARGE));
    cluster.settle();
    cluster.kill(1);
    cluster.send(channel, 0, host(LARGE));
    assert_error(
        cluster.wait(later).err(),
        ErrorKind::Closed,
        &["host1", "new engine"],
    );
}
