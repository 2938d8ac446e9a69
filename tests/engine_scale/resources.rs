//! What messages, channels and engines cost, and that all of it comes back.

use std::time::Instant;
use std::{fs, thread};

use fabwire::{Engine, Message, Receiver, Request, Sender};

use crate::heap::{allocations, live_bytes, resident_bytes};
use crate::processes::{Line, PATIENCE, alone, pair, until};
use crate::traffic::*;

/// A channel each way, for each of `count`. Both sides run this.
fn channel_pairs(engine: &Engine, line: &Line, count: usize) -> Vec<(Sender, Receiver)> {
    let listener = engine.listen().unwrap();
    line.say(listener.handle());
    let handle = line.hear();
    let connecting = Vec::from_iter((0..count).map(|_| engine.connect(&handle).unwrap()));
    let pairs = connecting
        .into_iter()
        .map(|mut c| (c.wait(PATIENCE).unwrap(), listener.wait(PATIENCE).unwrap()));
    let pairs = pairs.collect();
    line.meet("connected");
    pairs
}

/// A `wait` would fall asleep on a busy machine, and allocate its waker.
fn polled<T>(mut request: Request<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(result) = request.test().unwrap() {
            return result;
        }
        assert!(Instant::now() < deadline, "the request hangs");
        thread::yield_now();
    }
}

#[test]
fn a_steady_stream_allocates_nothing() {
    const CAPACITY: usize = 100_000;
    const ROUNDS: usize = 500;
    let side = |line: &Line| {
        for limit in [8192, 0] {
            let engine = open_with(config().eager_max_size(limit));
            let (sender, receiver) = channel_pairs(&engine, line, 1).remove(0);
            let source = engine.alloc(CAPACITY).unwrap().freeze();
            let mut group = Some(Vec::from(
                [0, 1].map(|tag| Message::new(blank(&engine, CAPACITY), tag)),
            ));
            let mut single = Some(blank(&engine, CAPACITY));
            let mut allocations_of_a_run = || {
                let before = allocations();
                for round in 0..ROUNDS {
                    let len = |tag: u32| [8, 0, 8192, CAPACITY][(round + tag as usize) % 4];
                    let sends =
                        [0, 1, 2].map(|tag| sender.send(source.clone(), len(tag), tag).unwrap());
                    let grouped = receiver.recv_group(group.take().unwrap()).unwrap();
                    single = Some(polled(receiver.recv(single.take().unwrap(), 2).unwrap()).buffer);
                    group = Some(polled(grouped));
                    drop(sends.map(polled));
                }
                allocations() - before
            };
            // Pools grow until they have seen the deepest queue, which depends on timing. Anything
            // allocated per message would show in every run.
            let counts = [(); 5].map(|()| allocations_of_a_run());
            assert!(counts.contains(&0), "limit {limit}: {counts:?} allocations");
            line.meet("counted");
        }
    };
    pair(|peer| side(peer), side);
}

#[test]
fn a_thousand_idle_channel_pairs_cost_at_most_16_kib_each() {
    const PAIRS: usize = 1000;
    const SIZES: [usize; 2] = [8192, 20_000];
    let side = |line: &Line| {
        let engine = open();
        exchange(&engine, line, &SIZES);
        let before = (live_bytes(), resident_bytes());
        let pairs = channel_pairs(&engine, line, PAIRS);
        for (sender, receiver) in &pairs {
            let sends = start_all(&engine, sender, &SIZES);
            receive_all(&engine, receiver, &SIZES);
            finish_all(sends);
        }
        let heap = live_bytes().saturating_sub(before.0) / PAIRS;
        let resident = resident_bytes().saturating_sub(before.1) / PAIRS;
        assert!(
            heap.max(resident) <= 16 << 10,
            "{heap} bytes of heap and {resident} resident"
        );
        line.meet("measured");
    };
    pair(|peer| side(peer), side);
}

/// A leak of 16 bytes for each of 10,000 would exceed this.
const SLACK: usize = 128 << 10;

#[test]
fn ten_thousand_connections_leave_no_growth() {
    let side = |line: &Line| {
        let engine = open();
        let heap_after = |rounds| {
            for _ in 0..rounds {
                drop(channel_pairs(&engine, line, 50));
            }
            until("the channels are gone", || engine.stats().channels == 0);
            live_bytes()
        };
        let (warm, end) = (heap_after(10), heap_after(100));
        assert!(end <= warm + SLACK, "from {warm} to {end} bytes");
        exchange(&engine, line, &[8, LARGE]);
    };
    pair(|peer| side(peer), side);
}

#[test]
fn a_hundred_thousand_registrations_leave_no_growth() {
    alone(|| {
        let engine = open();
        let memory_after = |count| {
            (0..count).for_each(|index| drop(engine.alloc(1 + index % 5000).unwrap()));
            (live_bytes(), resident_bytes())
        };
        let (warm, end) = (memory_after(5000), memory_after(100_000));
        assert!(
            end.0 <= warm.0 + SLACK && end.1 <= warm.1 + 8 * SLACK,
            "from {warm:?} to {end:?}"
        );
        assert_eq!(engine.stats().registrations, 0);
    });
}

#[test]
fn closed_engines_leave_no_thread_or_descriptor() {
    alone(|| {
        let cycle = || {
            let (near, far) = (open(), open());
            let (sender, receiver) = channel(&near, &far);
            let _in_flight = (
                send(&near, &sender, 0, LARGE, 1),
                receive(&far, &receiver, 8, 2),
            );
        };
        let count = |folder| fs::read_dir(folder).unwrap().count();
        let threads = count("/proc/self/task");
        // libfabric keeps a few descriptors from its first use.
        cycle();
        let descriptors = count("/proc/self/fd");
        (0..10).for_each(|_| cycle());
        assert_eq!(count("/proc/self/fd"), descriptors);
        until("the thread is gone", || count("/proc/self/task") == threads);
    });
}
