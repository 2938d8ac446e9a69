//! Which path a message takes, and which buffer it meets.

use std::time::Duration;

use super::cluster::{Cluster, Options};
use super::requests::{host, payload};
use super::{LARGE, LIMIT, assert_error, on_every_provider};
use crate::error::ErrorKind;
use crate::fabric::simulated::{Profile, Weather};
use crate::protocol::limits::MAX_GROUP;

#[test]
fn the_limit_is_exact_whichever_side_comes_first() {
    on_every_provider(&[0, 1, LIMIT], |cluster, channel, limit| {
        let sizes = [0, 1, limit.saturating_sub(1), limit, limit + 1];
        for len in sizes {
            let send = cluster.send(channel, len, host(len));
            cluster.settle();
            let eager = limit > 0 && len <= limit;
            assert_eq!(cluster.test(send).is_some(), eager, "{len} bytes");
            let receive = cluster.recv(channel, host(len + 1));
            cluster.expect(receive, len, len);
            cluster.wait(send).unwrap();

            let receive = cluster.recv(channel, host(len));
            cluster.settle();
            cluster.send(channel, len, host(len));
            cluster.expect(receive, len, len);
        }
        let eager = sizes
            .iter()
            .filter(|&&len| limit > 0 && len <= limit)
            .count() as u64;
        let stats = cluster.received(channel);
        assert_eq!(stats.eager_messages, 2 * eager);
        assert_eq!(stats.unexpected_messages, eager);
        assert_eq!(stats.rendezvous_messages, 2 * (5 - eager));
        assert_eq!(cluster.core(1).stats().eager_pool_bytes > 0, limit > 0);
    });
}

#[test]
fn both_sides_may_send_before_either_receives() {
    on_every_provider(&[0, LIMIT], |cluster, forth, _| {
        let channels = [forth, cluster.connect(1, 0)];
        for len in [0, 8, LARGE] {
            let sends = channels.map(|channel| cluster.send(channel, channel.from, host(len)));
            let receives = channels.map(|channel| cluster.recv(channel, host(len)));
            for from in 0..2 {
                cluster.wait(sends[from]).unwrap();
                cluster.expect(receives[from], from, len);
            }
        }
    });
}

/// Packet numbers start just below their wrap, and a slot's token wraps every 128 uses.
#[test]
fn order_holds_from_eager_to_thousands_of_large_messages_and_back() {
    let (mut cluster, channel) = Cluster::pair(Profile::tcp(), Options::limit(64));
    let lens = [(300, 8), (2000, 200), (300, 8)].map(|(count, len)| vec![len; count]);
    let numbered = Vec::from_iter(lens.concat().into_iter().enumerate());
    for batch in numbered.chunks(7) {
        let post = |&(number, len): &_| {
            let send = cluster.send(channel, number, host(len));
            (send, cluster.recv(channel, host(200)))
        };
        let requests = Vec::from_iter(batch.iter().map(post));
        for (&(number, len), (send, receive)) in batch.iter().zip(requests) {
            cluster.expect(receive, number, len);
            cluster.wait(send).unwrap();
        }
    }
    assert_eq!(cluster.sent(channel).rendezvous_messages, 2000);
}

#[test]
fn a_late_receiver_holds_a_bounded_number_of_messages_and_loses_none() {
    let (mut cluster, channel) = Cluster::pair(Profile::efa(), Options::limit(LIMIT));
    let mut sends = Vec::new();
    let refusal = loop {
        match cluster.try_send(channel, sends.len(), host(100)) {
            Ok(send) => sends.push(send),
            Err(error) => break error,
        }
    };
    assert_error(Some(refusal), ErrorKind::Busy, &["1024"]);
    cluster.run_for(Duration::from_secs(5));
    let completed = sends.iter().filter(|&&send| cluster.test(send).is_some());
    assert_eq!((completed.count(), sends.len()), (256, 256 + 1024));
    assert_eq!(cluster.sent(channel).credit_stalls, 1024);
    let held = cluster.received(channel);
    assert_eq!(
        (held.unexpected_messages, held.eager_pool_bytes),
        (256, 256 * 100)
    );

    for (number, &send) in sends.iter().enumerate() {
        let receive = cluster.recv(channel, host(100));
        cluster.expect(receive, number, 100);
        cluster.wait(send).unwrap();
    }
    assert_eq!(cluster.received(channel).eager_pool_bytes, 0);
}

#[test]
fn a_channel_takes_a_bounded_number_of_buffers() {
    let (mut cluster, channel) = Cluster::pair(Profile::efa(), Options::limit(0));
    let receives = Vec::from_iter((0..1024).map(|_| cluster.recv(channel, host(1))));
    assert_error(
        cluster.try_recv(channel, &[host(1)]).err(),
        ErrorKind::Busy,
        &["1024"],
    );
    cluster.settle();
    cluster.send(channel, 0, host(1));
    cluster.expect(receives[0], 0, 1);
    cluster.recv(channel, host(1));
    cluster.settle();
    cluster.send(channel, 1, host(1));
    cluster.expect(receives[1], 1, 1);
}

/// More than a window of packets is ready at once, and the network takes them all.
#[test]
fn packets_keep_their_order_when_a_full_window_is_under_way() {
    let weather = Weather {
        max_delay: 40,
        ..Weather::CALM
    };
    let mut profile = Profile::efa();
    profile.capabilities.packet_size = 1024;
    profile.capabilities.inject_size = 1024;
    let mut cluster = Cluster::new(1, profile, weather);
    let [from, to] = [(); 2].map(|()| cluster.open(Options::limit(LIMIT)));
    let channel = cluster.connect(from, to);
    (0..100).for_each(|number| _ = cluster.send(channel, number, host(LIMIT)));
    cluster.settle();
    assert_eq!(cluster.received(channel).unexpected_messages, 100);
    for number in 0..100 {
        let receive = cluster.recv(channel, host(LIMIT));
        cluster.expect(receive, number, LIMIT);
    }
}

#[test]
fn a_send_longer_than_its_receive_fails_the_channel_and_names_both_sizes() {
    on_every_provider(&[0, LIMIT], |cluster, bystander, _| {
        for (len, capacity, sender_first) in [(100, 16, true), (1, 0, false), (LARGE, 99, false)] {
            let channel = cluster.connect(0, 1);
            let early_send = sender_first.then(|| cluster.send(channel, 0, host(len)));
            cluster.settle();
            let receive = cluster.recv(channel, host(capacity));
            let send = early_send.unwrap_or_else(|| cluster.send(channel, 0, host(len)));
            let sizes = [&format!("{len} bytes")[..], &format!("{capacity} bytes")];
            assert_error(cluster.wait(receive).err(), ErrorKind::TooLong, &sizes);
            cluster.settle();
            // An eager send has completed by now, so the next one reports it.
            assert!(cluster.is_freed(send) && cluster.is_freed(receive));
            assert_error(
                cluster.try_send(channel, 0, host(1)).err(),
                ErrorKind::TooLong,
                &sizes,
            );
        }
        cluster.exchange(bystander, host(LARGE), host(LARGE));
    });
}

#[test]
fn groups_take_their_tags_in_any_order() {
    on_every_provider(&[0, LIMIT], |cluster, channel, _| {
        let mut rng = fastrand::Rng::with_seed(1);
        for count in 1..=MAX_GROUP {
            let len = |tag: usize| [0, 1, LIMIT, LARGE][(tag + count) % 4];
            let shapes = Vec::from_iter((0..count).map(|tag| host(LARGE).tagged(tag as u32)));
            let group = cluster.try_recv(channel, &shapes).unwrap();
            let single = cluster.recv(channel, host(10));
            let mut tags = Vec::from_iter(0..count);
            rng.shuffle(&mut tags);
            for tag in tags {
                cluster.send(channel, tag, host(len(tag)).tagged(tag as u32));
            }
            cluster.send(channel, 99, host(9));
            cluster.expect(single, 99, 9);
            let expected = Vec::from_iter((0..count).map(|tag| payload(tag, len(tag))));
            assert!(
                cluster.wait(group).unwrap() == expected,
                "a group of {count}"
            );
        }
        for count in [0, MAX_GROUP + 1] {
            let refusal = cluster.try_recv(channel, &vec![host(1); count]).err();
            assert_error(refusal, ErrorKind::InvalidInput, &["1 to 8"]);
        }
    });
}

#[test]
fn an_eager_message_for_a_later_receive_does_not_block_the_current_group() {
    on_every_provider(&[LIMIT], |cluster, channel, _| {
        let group = cluster
            .try_recv(channel, &[host(8), host(LARGE).tagged(1)])
            .unwrap();
        cluster.send(channel, 0, host(8));
        cluster.send(channel, 1, host(7));
        cluster.settle();
        assert!(cluster.test(group).is_none());
        cluster.send(channel, 2, host(LARGE).tagged(1));
        assert!(cluster.wait(group).unwrap() == [payload(0, 8), payload(2, LARGE)]);
        let later = cluster.recv(channel, host(8));
        cluster.expect(later, 1, 7);
    });
}

#[test]
fn an_eager_message_completes_behind_a_large_one_and_keeps_its_place() {
    on_every_provider(&[LIMIT], |cluster, channel, _| {
        let large = cluster.send(channel, 0, host(LARGE));
        let small = cluster.send(channel, 1, host(8));
        cluster.wait(small).unwrap();
        assert!(cluster.test(large).is_none());
        let receives = [(); 2].map(|()| cluster.recv(channel, host(LARGE)));
        cluster.expect(receives[0], 0, LARGE);
        cluster.expect(receives[1], 1, 8);
    });
}

#[test]
fn the_profile_counts_how_long_messages_waited() {
    let (mut cluster, forth) = Cluster::pair(Profile::efa(), Options::limit(LIMIT));
    let back = cluster.connect(1, 0);
    cluster.send(forth, 0, host(8));
    let large = cluster.send(back, 0, host(LARGE));
    cluster.settle();
    cluster.core(1).common.profile_time = Duration::from_nanos(700);
    cluster.recv(forth, host(8));
    cluster.recv(back, host(LARGE));
    cluster.wait(large).unwrap();
    let [small, large] = [4, 18].map(|class| cluster.size_class(1, class));
    assert_eq!((small.early_arrivals, small.early_nanos), (1, 700));
    assert_eq!((large.sends, large.waits, large.wait_nanos), (1, 1, 700));
}

/// On tcp, buffers are not advertised while the sender has enough offers. A buffer that only waits
/// for its `Reserve` frame is no offer any more.
#[test]
fn a_buffer_is_advertised_after_writes_have_overtaken_their_reservations() {
    for seed in 0..200 {
        let mut cluster = Cluster::new(seed, Profile::tcp(), Weather::ROUGH);
        let [from, to] = [(); 2].map(|()| cluster.open(Options::limit(8)));
        let channel = cluster.connect(from, to);
        (0..3).for_each(|number| _ = cluster.send(channel, number, host(9)));
        cluster.settle();
        let receives = [(); 5].map(|()| cluster.recv(channel, host(9)));
        cluster.core(to).poll();
        cluster.send(channel, 3, host(8));
        cluster.settle();
        cluster.send(channel, 4, host(9));
        for (number, len) in [9, 9, 9, 8, 9].into_iter().enumerate() {
            cluster.expect(receives[number], number, len);
        }
    }
}
