//! Closing while the peer is paused: an orderly close waits for it, and an abort does not.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use fabwire::{ErrorKind, Handle};

use crate::processes::{BOUND, PATIENCE, Peer, exit, pair, roles, until};
use crate::traffic::*;

/// The sender ends its process, after closing or without, while its receiver is paused.
fn sends_outlast_a_pause(eager_max_size: usize, len: usize, closes: bool) {
    /// Many heartbeats long, and a tenth of the peer timeout.
    const PAUSE: Duration = Duration::from_secs(3);
    let sizes = [len; 8];
    roles(
        || {
            let (mut sender, receiver) = (Peer::spawn(), Peer::spawn());
            sender.say(true);
            receiver.say(false);
            sender.say(receiver.hear::<Handle>());
            receiver.meet("posted");
            receiver.stop();
            sender.meet("paused");
            sleep(PAUSE);
            assert!(!sender.has_ended(), "the sender did not wait");
            receiver.resume();
            sender.finish();
            receiver.meet("the sender has ended");
        },
        |line| {
            let engine = open_with(config().eager_max_size(eager_max_size));
            if !line.hear::<bool>() {
                let receiver = accept(&engine, &line);
                let requests = post_all(&engine, &receiver, &sizes);
                advertise(&engine, &receiver);
                line.meet("posted");
                line.meet("the sender has ended");
                return check_all(requests, &sizes);
            }
            let sender = connect(&engine, &line);
            await_advertisements(&engine, &sender);
            line.meet("paused");
            send_all(&engine, &sender, &sizes);
            if closes {
                sender.close();
                engine.close();
            }
            exit();
        },
    );
}

#[test]
fn eager_sends_reach_a_receiver_that_pauses_while_their_sender_closes() {
    sends_outlast_a_pause(8192, 1000, true);
}

#[test]
fn rendezvous_sends_reach_a_receiver_that_pauses_while_their_sender_exits() {
    sends_outlast_a_pause(0, 64 << 10, false);
}

#[test]
fn an_orderly_close_gives_up_on_paused_peers_after_one_timeout_and_warns() {
    const TIMEOUT: Duration = Duration::from_secs(3);
    /// Enough that a timeout for each would exceed [`BOUND`].
    const PEERS: usize = 6;
    pair(
        |peer| {
            let engine = open_with(config().eager_max_size(8192).peer_timeout(Some(TIMEOUT)));
            let senders = [(); PEERS].map(|()| connect(&engine, peer));
            peer.stop();
            for sender in &senders {
                send_all(&engine, sender, &[8]);
            }
            let start = Instant::now();
            drop(senders);
            engine.close();
            assert!(start.elapsed() < BOUND, "{:?}", start.elapsed());
            let name = format!("pid {}", peer.pid());
            assert!(warnings_with(&name) > 0, "sends were given up in silence");
            peer.kill();
        },
        |line| {
            let open = || open_with(config().eager_max_size(8192));
            let _receivers = [(); PEERS].map(|()| accept(&open(), line));
            line.meet("never");
        },
    );
}

#[test]
fn a_close_with_a_request_open_does_not_wait_for_a_paused_peer() {
    pair(
        |peer| {
            let engine = open_with(config().eager_max_size(8192));
            let sender = connect(&engine, peer);
            peer.stop();
            send_all(&engine, &sender, &[8]);
            let mut request = send(&engine, &sender, 0, LARGE, 0);
            let start = Instant::now();
            sender.close();
            engine.close();
            assert!(start.elapsed() < BOUND, "{:?}", start.elapsed());
            assert_eq!(failure(&mut request).kind(), ErrorKind::Closed);
            peer.kill();
        },
        |line| {
            let _receiver = accept(&open_with(config().eager_max_size(8192)), line);
            line.meet("never");
        },
    );
}

#[test]
fn a_close_after_an_error_does_not_wait_for_a_paused_peer() {
    pair(
        |peer| {
            let engine = open_with(config().eager_max_size(8192));
            let (sender, receiver) = both_ways(&engine, peer);
            let mut too_short = receive(&engine, &receiver, 2, 0);
            assert_eq!(failure(&mut too_short).kind(), ErrorKind::TooLong);
            peer.stop();
            send_all(&engine, &sender, &[8]);
            let start = Instant::now();
            drop((too_short, receiver, sender));
            engine.close();
            assert!(start.elapsed() < BOUND, "{:?}", start.elapsed());
            peer.kill();
        },
        |line| {
            let engine = open_with(config().eager_max_size(8192));
            let (sender, _receiver) = both_ways(&engine, line);
            let _too_long = send(&engine, &sender, 0, 8, 0);
            line.meet("never");
        },
    );
}

/// `register_foreign` lets the memory go once the engine is closed.
#[test]
fn nothing_lands_once_an_engine_says_that_it_is_closed() {
    const LEN: usize = 64 << 20;
    pair(
        |peer| {
            let engine = open();
            let receiver = accept(&engine, peer);
            let mut memory = Mapping::new(&engine, LEN);
            let _request = receiver.recv(memory.slice(LEN), 0).unwrap();
            until("the write begins", || memory.has_data());
            peer.stop();
            thread::scope(|scope| {
                scope.spawn(|| engine.close());
                until("the engine is closed", || engine.is_closed());
                // SAFETY: the engine is closed.
                unsafe { memory.bytes() }.fill(UNTOUCHED);
                peer.resume();
            });
            peer.meet("the write has ended");
            // SAFETY: as above.
            let is_intact = is_untouched(unsafe { memory.bytes() });
            assert!(is_intact, "data landed after `is_closed`");
        },
        |line| {
            let engine = open_with(config().peer_timeout(Some(BOUND)));
            let sender = connect(&engine, line);
            let ending = send(&engine, &sender, 0, LEN, 0).wait(PATIENCE);
            assert_ne!(ending.err().map(|e| e.kind()), Some(ErrorKind::TimedOut));
            line.meet("the write has ended");
        },
    );
}
