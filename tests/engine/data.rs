//! Messages arrive whole, in the right buffer.

use fabwire::{Config, ErrorKind, Message};

use crate::processes::{Line, pair};
use crate::traffic::*;

#[test]
fn sizes_around_the_limit_arrive_by_their_path_whoever_posts_first() {
    pair(
        |peer| {
            let engine = open();
            let sender = connect(&engine, peer);
            let limit = sender.eager_max_size();
            let sizes = edge_sizes(limit);

            let early = start_all(&engine, &sender, &sizes);
            peer.meet("sends posted");
            finish_all(early);
            let is_eager = |len: &&usize| limit > 0 && **len <= limit;
            let (eager, rendezvous): (Vec<usize>, Vec<usize>) = sizes.iter().partition(is_eager);
            let stats = sender.stats();
            let total = |sizes: &[usize]| (sizes.len() as u64, sizes.iter().sum::<usize>() as u64);
            assert_eq!((stats.eager_messages, stats.eager_bytes), total(&eager));
            assert_eq!(
                (stats.rendezvous_messages, stats.rendezvous_bytes),
                total(&rendezvous)
            );
            peer.say(stats.eager_messages);

            peer.meet("receives posted");
            send_all(&engine, &sender, &sizes);
            assert_eq!(engine.stats().sent, sender.stats());
        },
        |line| {
            let engine = open();
            let receiver = accept(&engine, line);
            let sizes = edge_sizes(receiver.eager_max_size());
            line.meet("sends posted");
            receive_all(&engine, &receiver, &sizes);
            let stats = receiver.stats();
            assert_eq!(stats.eager_messages, line.hear::<u64>());
            assert_eq!(
                stats.eager_messages + stats.rendezvous_messages,
                sizes.len() as u64
            );
            assert_eq!(
                stats.empty_messages as usize,
                sizes.iter().filter(|&&len| len == 0).count()
            );

            let early = post_all(&engine, &receiver, &sizes);
            line.meet("receives posted");
            check_all(early, &sizes);
            assert_eq!(engine.stats().packets_dropped, 0);
        },
    );
}

#[test]
fn a_message_longer_than_a_verbs_port_allows_arrives() {
    const SIZES: [usize; 2] = [(9 << 20) + 3, 8];
    pair(
        |peer| {
            let engine = open();
            send_all(&engine, &connect(&engine, peer), &SIZES);
        },
        |line| {
            let engine = open();
            receive_all(&engine, &accept(&engine, line), &SIZES);
        },
    );
}

fn exchange_edge_sizes(config: Config, line: &Line) {
    let engine = open_with(config);
    exchange(&engine, line, &edge_sizes(engine.eager_max_size()));
}

#[test]
fn both_sides_may_send_before_they_receive() {
    pair(
        |peer| exchange_edge_sizes(config(), peer),
        |line| exchange_edge_sizes(config(), line),
    );
}

#[test]
fn one_side_may_force_write_done() {
    pair(
        |peer| exchange_edge_sizes(config().force_write_done(true), peer),
        |line| exchange_edge_sizes(config(), line),
    );
}

#[test]
fn each_buffer_of_a_group_gets_its_own_message_in_any_order_of_tags() {
    const SINGLE: u32 = u32::MAX;
    let len = |count: usize, index: usize| [5, 20_000, 0, 8192, 1, 8193][(count + index) % 6];
    pair(
        |peer| {
            let engine = open();
            let sender = connect(&engine, peer);
            for count in 1..=8 {
                // The single message is for a later receive, and overtakes the group's.
                let mut requests = vec![send(&engine, &sender, count, 1, SINGLE)];
                let mut order = Vec::from_iter(0..count);
                fastrand::Rng::with_seed(count as u64).shuffle(&mut order);
                for index in order {
                    let seed = 10 * count + index;
                    requests.push(send(
                        &engine,
                        &sender,
                        seed,
                        len(count, index),
                        index as u32,
                    ));
                }
                finish_all(requests);
            }
        },
        |line| {
            let engine = open();
            let receiver = accept(&engine, line);
            let group = |count| {
                Vec::from_iter((0..count).map(|tag| Message::new(blank(&engine, 20_000), tag)))
            };
            for count in [0, 9] {
                let refused = receiver.recv_group(group(count)).unwrap_err();
                assert_eq!(refused.error.kind(), ErrorKind::InvalidInput);
                assert_eq!(refused.buffer.len(), count as usize);
            }
            for count in 1..=8 {
                let messages = done(receiver.recv_group(group(count as u32)).unwrap());
                assert_eq!(messages.len(), count);
                for (index, message) in messages.iter().enumerate() {
                    check(message, 10 * count + index, len(count, index));
                }
                check(&done(receive(&engine, &receiver, 1, SINGLE)), count, 1);
            }
        },
    );
}

#[test]
fn a_send_longer_than_its_receive_fails_both_sides_and_writes_nothing() {
    // The length, the capacity, and whether the sender posts first.
    const CASES: [(usize, usize, bool); 5] = [
        (1, 0, true),
        (17, 16, true),
        (17, 16, false),
        (100_000, 16, true),
        (100_000, 99_999, false),
    ];
    let assert_names_both = |error: fabwire::Error, len: usize, capacity: usize| {
        assert_eq!(error.kind(), ErrorKind::TooLong, "{error}");
        let names = |size| error.to_string().contains(&format!(" {size} bytes"));
        assert!(names(len) && names(capacity), "{error}");
    };
    pair(
        |peer| {
            let engine = open();
            for (len, capacity, sender_first) in CASES {
                let sender = connect(&engine, peer);
                // It never meets a receive, so it sees the failure even if the other completes.
                let mut witness = send(&engine, &sender, 0, LARGE, 1);
                let early = sender_first.then(|| send(&engine, &sender, 0, len, 0));
                peer.meet("first post");
                let _request = early.unwrap_or_else(|| send(&engine, &sender, 0, len, 0));
                assert_names_both(failure(&mut witness), len, capacity);
                peer.meet("both failed");
            }
        },
        |line| {
            let engine = open();
            for (len, capacity, sender_first) in CASES {
                let receiver = accept(&engine, line);
                let mut memory = Mapping::new(&engine, 2 * len);
                let post = || receiver.recv(memory.slice(capacity), 0).unwrap();
                let early = (!sender_first).then(post);
                line.meet("first post");
                assert_names_both(failure(&mut early.unwrap_or_else(post)), len, capacity);
                line.meet("both failed");
                memory.deregister();
                // SAFETY: the region is gone.
                assert!(unsafe { memory.bytes() }.iter().all(|&byte| byte == 0));
            }
        },
    );
}

#[test]
fn split_and_frozen_buffers_carry_their_own_bytes() {
    const LEN: usize = 10_000;
    pair(
        |peer| {
            let engine = open();
            let sender = connect(&engine, peer);
            let mut bytes = vec![0; 2 * LEN];
            fill(&mut bytes[LEN..], 7);
            let frozen = engine.register(bytes).unwrap().freeze().slice(LEN..2 * LEN);
            let past_the_end = sender.send(frozen.clone(), LEN + 1, 0).unwrap_err();
            assert_eq!(past_the_end.error.kind(), ErrorKind::InvalidInput);
            // A dropped request is still sent, from memory that the engine keeps.
            drop(sender.send(frozen.clone(), LEN, 0).unwrap());
            let last = sender.send(frozen, 1, 0).unwrap();
            peer.meet("sends posted");
            done(last);
            peer.meet("received");
        },
        |line| {
            let engine = open();
            let receiver = accept(&engine, line);
            let mut front = blank(&engine, 2 * LEN);
            let back = front.split_off(LEN);
            line.meet("sends posted");
            let [first, second] = [back, front].map(|part| receiver.recv(part, 0).unwrap());
            check(&done(first), 7, LEN);
            check(&done(second), 7, 1);
            line.meet("received");
        },
    );
}
