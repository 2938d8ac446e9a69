//! The eager limit is exact, is negotiated, and can change without harm to the order.

use std::time::Duration;

use fabwire::{ErrorKind, RegionSlice};

use crate::processes::{Line, pair, until};
use crate::traffic::*;

#[test]
fn the_limit_completes_with_no_receive_and_one_byte_more_waits() {
    pair(
        |peer| {
            let engine = open();
            let (sender, limit) = (connect(&engine, peer), engine.eager_max_size());
            assert_eq!(sender.eager_max_size(), limit);
            let over = if limit == 0 { 0 } else { limit + 1 };
            let mut waiting = send(&engine, &sender, 1, over, 1);
            if limit > 0 {
                done(send(&engine, &sender, 2, limit, 2));
            }
            // Once a later message has arrived, the earlier one has had its chance.
            done(sender.send(RegionSlice::EMPTY, 0, 3).unwrap());
            peer.meet("marker received");
            let error = waiting.wait(Duration::from_millis(10)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            peer.say(over);
            done(waiting);
            if limit == 0 {
                let stats = engine.stats();
                assert_eq!((stats.sent.eager_messages, stats.eager_pool_bytes), (0, 0));
            }
        },
        |line| {
            let engine = open();
            let (receiver, limit) = (accept(&engine, line), engine.eager_max_size());
            done(receiver.recv(RegionSlice::EMPTY, 3).unwrap());
            line.meet("marker received");
            if limit > 0 {
                assert!(receiver.stats().unexpected_messages >= 1);
                assert!(receiver.stats().eager_pool_bytes >= limit as u64);
                check(&done(receive(&engine, &receiver, limit, 2)), 2, limit);
            }
            let over = line.hear();
            check(&done(receive(&engine, &receiver, over, 1)), 1, over);
            assert_eq!(engine.stats().eager_pool_bytes == 0, limit == 0);
        },
    );
}

#[test]
fn the_smaller_limit_is_in_force_on_both_sides() {
    let side = |engine: fabwire::Engine, line: &Line| {
        line.say(engine.eager_max_size());
        let smaller = engine.eager_max_size().min(line.hear());
        let (sender, receiver) = both_ways(&engine, line);
        assert_eq!(sender.eager_max_size(), smaller);
        assert_eq!(sender.negotiated_eager_max_size(), smaller);
        assert_eq!(receiver.eager_max_size(), smaller);
        exchange(&engine, line, &edge_sizes(smaller));
    };
    pair(
        |peer| side(open(), peer),
        |line| side(open_with(config().eager_max_size(300)), line),
    );
}

#[test]
fn a_live_change_of_the_limit_keeps_the_order() {
    const MOST: usize = 1 << 20;
    const LIMITS: [usize; 5] = [MOST, 0, 100, 0, MOST];
    const SIZES: [usize; 3] = [100, 0, MOST];
    pair(
        |peer| {
            let engine = open_with(config().eager_max_size(MOST));
            let sender = connect(&engine, peer);
            let too_high = sender.set_eager_max_size(MOST + 1).unwrap_err();
            assert!(
                too_high.to_string().contains(&MOST.to_string()),
                "{too_high}"
            );
            let mut requests = Vec::new();
            for limit in LIMITS {
                sender.set_eager_max_size(limit).unwrap();
                assert_eq!(sender.eager_max_size(), limit);
                requests.extend(start_all(&engine, &sender, &SIZES));
            }
            peer.meet("sends posted");
            finish_all(requests);
            assert_eq!(sender.stats().eager_messages, 3 + 2 + 3);
        },
        |line| {
            let engine = open_with(config().eager_max_size(MOST));
            let receiver = accept(&engine, line);
            line.meet("sends posted");
            for _ in LIMITS {
                receive_all(&engine, &receiver, &SIZES);
            }
        },
    );
}

#[test]
fn eager_messages_stay_in_order_around_thousands_of_large_ones() {
    let batches = |limit: usize| {
        let sizes = [limit].into_iter().chain([limit + 1; 20]).chain([limit]);
        sizes.map(|len| [len; 100])
    };
    pair(
        |peer| {
            let engine = open();
            let sender = connect(&engine, peer);
            batches(sender.eager_max_size()).for_each(|sizes| send_all(&engine, &sender, &sizes));
            assert!(sender.stats().rendezvous_messages >= 2000);
        },
        |line| {
            let engine = open();
            let receiver = accept(&engine, line);
            batches(receiver.eager_max_size())
                .for_each(|sizes| receive_all(&engine, &receiver, &sizes));
        },
    );
}

#[test]
fn a_late_receiver_holds_the_sender_back_and_loses_nothing() {
    pair(
        |peer| {
            let engine = open();
            let sender = connect(&engine, peer);
            let len = sender.eager_max_size();
            let mut requests = Vec::new();
            let refused = loop {
                let mut buffer = engine.alloc(len).unwrap();
                fill(&mut buffer, requests.len());
                match sender.send(buffer, len, 0) {
                    Ok(request) => requests.push(request),
                    Err(refused) => break refused,
                }
                assert!(requests.len() < 10_000, "nothing holds the sender back");
            };
            assert_eq!(refused.error.kind(), ErrorKind::Busy, "{refused}");
            assert_eq!(sender.stats().credit_stalls > 0, len > 0);
            peer.say(requests.len());
            peer.say(sender.stats().eager_messages);
            finish_all(requests);
        },
        |line| {
            let engine = open();
            let receiver = accept(&engine, line);
            let (len, count, eager) = (receiver.eager_max_size(), line.hear(), line.hear::<u64>());
            until("the eager ones are here", || {
                receiver.stats().unexpected_messages == eager
            });
            assert!(receiver.stats().eager_pool_bytes <= 8 << 20);
            for seed in 0..count {
                check(&done(receive(&engine, &receiver, len, 0)), seed, len);
            }
            assert_eq!(receiver.stats().eager_pool_bytes, 0);
        },
    );
}

#[test]
fn unequal_rail_counts_are_negotiated() {
    let side = |rails, line: &Line| {
        let engine = open_with(config().rails(rails));
        assert_eq!(engine.devices().len(), rails);
        exchange(&engine, line, &[0, LARGE, 1, 0, 2 * LARGE, 8192]);
    };
    pair(|peer| side(3, peer), |line| side(2, line));
}
