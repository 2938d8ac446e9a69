//! What a server needs: cancelling, probing, wait sets, and who the peer is.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use fabwire::{ErrorKind, Message};

use crate::processes::{PATIENCE, alone, pair, until};
use crate::traffic::*;

/// Both paths at the default limit. At limit 0 all go by rendezvous.
const LENGTHS: [usize; 4] = [0, 8, 8192, 100_000];

fn expected(len: usize, seed: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(&mut bytes, seed);
    bytes
}

#[test]
fn a_receive_that_timed_out_and_was_cancelled_swallows_nothing() {
    pair(
        |peer| {
            let engine = open();
            let receiver = accept(&engine, peer);
            let mut buffer = blank(&engine, 64);
            // More than a channel can hold.
            for _ in 0..1100 {
                let mut request = receiver.recv(buffer, 0).unwrap();
                let error = request.wait(Duration::ZERO).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::TimedOut);
                let cancelled = request.cancel().wait(PATIENCE).unwrap();
                assert!(cancelled.len.is_none() && is_untouched(&cancelled.buffer));
                buffer = cancelled.buffer;
            }
            peer.meet("cancelled");
            let message = done(receiver.recv(buffer, 0).unwrap());
            assert_eq!(&message.buffer[..message.len], b"hello");
        },
        |line| {
            let sender = connect(&open(), line);
            line.meet("cancelled");
            done(sender.send_bytes(b"hello", 0).unwrap());
        },
    );
}

#[test]
fn cancelling_groups_in_a_stream_gives_each_message_once_and_in_order() {
    const COUNT: usize = 300;
    pair(
        |peer| {
            let engine = open();
            let receiver = accept(&engine, peer);
            let mut buffers = Vec::from([(); 3].map(|()| blank(&engine, 100_000)));
            let (mut seed, mut rounds) = (0, 0..);
            until("all have arrived", || {
                let group = buffers.drain(..).map(|it| Message::new(it, 0)).collect();
                let request = receiver.recv_group(group).unwrap();
                (0..rounds.next().unwrap() % 64).for_each(|_| engine.progress());
                for cancelled in request.cancel().wait(PATIENCE).unwrap() {
                    if let Some(len) = cancelled.len {
                        assert!(cancelled.buffer[..len] == expected(LENGTHS[seed % 4], seed));
                        seed += 1;
                    }
                    buffers.push(cancelled.buffer);
                }
                seed == COUNT
            });
        },
        |line| {
            let engine = open();
            let sender = connect(&engine, line);
            (0..COUNT)
                .for_each(|seed| _ = done(send(&engine, &sender, seed, LENGTHS[seed % 4], 0)));
        },
    );
}

#[test]
fn a_probe_tells_the_tag_and_the_length_on_either_path() {
    pair(
        |peer| {
            let engine = open();
            let receiver = accept(&engine, peer);
            assert_eq!(receiver.probe().unwrap(), None);
            let who = receiver.peer();
            assert_eq!(who.pid, peer.pid());
            assert!(!who.host.is_empty() && !who.address.is_empty(), "{who}");
            peer.meet("probed");
            for (seed, len) in LENGTHS.into_iter().enumerate() {
                let envelope = receiver.probe_wait(PATIENCE).unwrap();
                assert_eq!((envelope.tag, envelope.len), (10 + seed as u32, len));
                assert_eq!(receiver.probe().unwrap(), Some(envelope));
                let message = done(receiver.recv(blank(&engine, len), envelope.tag).unwrap());
                assert!(message.buffer[..] == expected(len, seed));
            }
            let error = receiver.probe_wait(PATIENCE).unwrap_err();
            assert_eq!(io::Error::from(error).kind(), io::ErrorKind::BrokenPipe);
        },
        |line| {
            let engine = open();
            let sender = connect(&engine, line);
            line.meet("probed");
            for (seed, len) in LENGTHS.into_iter().enumerate() {
                done(send(&engine, &sender, seed, len, 10 + seed as u32));
            }
        },
    );
}

#[test]
fn a_wait_set_reports_each_kind_of_item_once_and_only_when_it_is_ready() {
    alone(|| {
        let (engine, other) = (open(), open());
        let mut set = engine.wait_set();
        let listener = engine.listen().unwrap();
        set.watch(&listener, "listener").unwrap();
        assert_eq!(set.test(), None);
        let mut connecting = engine.connect(&listener.handle()).unwrap();
        set.watch(&connecting, "connecting").unwrap();
        let keys = HashSet::from([(); 2].map(|()| set.wait(PATIENCE).unwrap()));
        assert_eq!(keys, HashSet::from(["listener", "connecting"]));
        let (sender, receiver) = (
            connecting.test().unwrap().unwrap(),
            listener.accept().unwrap().unwrap(),
        );

        let mut receives = [0, 1].map(|tag| receiver.recv(blank(&engine, 8), tag).unwrap());
        set.watch(&receives[0], "first").unwrap();
        set.watch(&receives[1], "second").unwrap();
        set.watch(&receiver, "probe").unwrap();
        drop(sender.send_bytes(b"a", 1).unwrap());
        assert_eq!(set.wait(PATIENCE).unwrap(), "second");
        assert!(receives[0].is_pending() && receives[1].test().unwrap().is_some());
        drop(sender.send_bytes(b"b", 2).unwrap());
        assert_eq!(set.wait(PATIENCE).unwrap(), "probe");
        let error = set.wait(Duration::from_millis(5)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);

        for refused in [
            set.watch(&receives[1], "spent"),
            set.watch(&other.listen().unwrap(), "foreign"),
        ] {
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        set.watch(&listener, "listener").unwrap();
        engine.close();
        let keys = HashSet::from([(); 2].map(|()| set.wait(PATIENCE).unwrap()));
        assert_eq!(keys, HashSet::from(["listener", "first"]));
    });
}

#[test]
fn copied_sends_keep_their_bytes_while_they_wait_and_reuse_their_memory() {
    alone(|| {
        let engine = open();
        let (sender, receiver) = channel(&engine, &engine);
        let mut buffer = blank(&engine, 64 << 10);
        let length = |seed: usize| [0, 5, 20_000, 64 << 10][seed % 4];
        let mut registrations = Vec::new();
        for _ in 0..8 {
            let sends = (0..12).map(|seed| sender.send_bytes(&expected(length(seed), seed), 0));
            let sends = Vec::from_iter(sends.map(Result::unwrap));
            for seed in 0..12 {
                let message = done(receiver.recv(buffer, 0).unwrap());
                assert!(message.buffer[..message.len] == expected(length(seed), seed));
                buffer = message.buffer;
            }
            finish_all(sends);
            registrations.push(engine.stats().registrations);
        }
        assert!(
            registrations.iter().all(|&count| count <= 8),
            "{registrations:?}"
        );
        let error = sender.send_bytes(&vec![0; (64 << 10) + 1], 0).unwrap_err();
        assert!(error.to_string().contains("use send"), "{error}");
    });
}

#[test]
fn buffers_start_on_a_page_and_join_only_where_they_were_split() {
    alone(|| {
        let engine = open();
        let mut whole = engine.alloc(100).unwrap();
        assert!(whole.as_ptr().addr().is_multiple_of(4096));
        fill(whole.as_mut(), 1);
        let mut middle = whole.split_off(30);
        let last = middle.split_off(30);
        let last = whole.unsplit(last).unwrap_err().buffer;
        whole.unsplit(engine.alloc(1).unwrap()).unwrap_err();
        middle.unsplit(last).unwrap();
        whole.unsplit(middle).unwrap();
        assert!(whole.as_ref() == expected(100, 1));

        let handles = [(); 2].map(|()| engine.listen().unwrap().handle());
        assert_eq!(HashSet::from([handles[0], handles[1], handles[0]]).len(), 2);
    });
}

#[test]
fn a_wait_set_that_is_dropped_leaves_no_key_behind() {
    alone(|| {
        let engine = open();
        let (listener, key) = (engine.listen().unwrap(), Arc::new(()));
        engine.wait_set().watch(&listener, key.clone()).unwrap();
        assert_eq!(Arc::strong_count(&key), 1);
    });
}

/// Were the drop to wait for the frozen client, nothing would ever resume that client.
#[test]
fn a_server_with_a_wait_set_drops_a_frozen_client_at_once_and_its_reply_still_arrives() {
    let patient = || (config().eager_max_size(64)).peer_timeout(Some(10 * PATIENCE));
    pair(
        |peer| {
            let engine = open_with(patient());
            let _set = engine.wait_set::<()>();
            let sender = connect(&engine, peer);
            peer.meet("accepted");
            peer.stop();
            done(sender.send_bytes(b"hello", 0).unwrap());
            drop(sender);
            peer.resume();
            peer.meet("resumed");
        },
        |line| {
            let engine = open_with(patient());
            let receiver = accept(&engine, line);
            line.meet("accepted");
            line.meet("resumed");
            assert_eq!(done(receive(&engine, &receiver, 8, 0)).len, 5);
        },
    );
}

#[test]
fn cancelling_a_group_whose_channel_is_ending_waits_for_the_peer_and_gives_its_messages() {
    pair(
        |peer| {
            let engine = open_with(config().eager_max_size(0));
            let receiver = accept(&engine, peer);
            let group = Vec::from([0, 1].map(|tag| Message::new(blank(&engine, 8), tag)));
            let request = receiver.recv_group(group).unwrap();
            until("one has arrived", || {
                receiver.stats().rendezvous_messages == 1
            });
            peer.stop();
            receiver.close();
            let (mut request, mut set) = (request.cancel(), engine.wait_set());
            set.watch(&request, ()).unwrap();
            assert!(request.test().unwrap().is_none() && request.is_pending());
            assert_eq!(set.test(), None);
            peer.resume();
            set.wait(PATIENCE).unwrap();
            let group = request.test().unwrap().unwrap();
            assert_eq!((group[0].len, group[1].len), (Some(5), None));
            peer.meet("cancelled");
        },
        |line| {
            let sender = connect(&open(), line);
            done(sender.send_bytes(b"hello", 0).unwrap());
            line.meet("cancelled");
        },
    );
}

#[test]
fn a_cancellation_ends_when_its_peer_is_lost() {
    pair(
        |peer| {
            let engine = open_with(config().eager_max_size(0));
            let receiver = accept(&engine, peer);
            let request = receive(&engine, &receiver, 8, 0);
            peer.stop();
            receiver.close();
            let (mut request, mut set) = (request.cancel(), engine.wait_set());
            set.watch(&request, ()).unwrap();
            peer.kill();
            set.wait(PATIENCE).unwrap();
            assert!(!request.is_pending());
            let cancelled = request.test().unwrap_or_else(|_| request.recover());
            assert_eq!(cancelled.unwrap().len, None);
        },
        |line| {
            let _sender = connect(&open(), line);
            line.meet("never");
        },
    );
}

#[test]
fn the_memory_of_a_burst_of_copied_sends_is_given_back() {
    alone(|| {
        let engine = open_with(config().eager_max_size(0));
        let (sender, receiver) = channel(&engine, &engine);
        let sends = Vec::from_iter((0..20).map(|_| sender.send_bytes(&[0; 40_000], 0).unwrap()));
        assert_eq!(engine.stats().registrations, 20);
        (0..20).for_each(|_| _ = done(receive(&engine, &receiver, 40_000, 0)));
        finish_all(sends);
        until("four blocks are left", || engine.stats().registrations == 4);
    });
}
