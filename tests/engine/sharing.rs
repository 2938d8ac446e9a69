//! Threads, engines and forked children that share one process.

use std::thread;

use fabwire::ErrorKind;

use crate::processes::{alone, pair};
use crate::traffic::*;

const SIZES: [usize; 6] = [8, 0, 70_000, 1, 8192, 8193];

#[test]
fn threads_may_share_a_channel_while_others_connect_and_register() {
    const THREADS: u32 = 3;
    const MESSAGES: usize = 60;
    let len = |seed: usize| SIZES[seed % SIZES.len()];
    pair(
        |peer| {
            let engine = &open();
            let sender = &connect(engine, peer);
            thread::scope(|scope| {
                for tag in 0..THREADS {
                    let send_one =
                        move |seed| done(send(engine, sender, seed + tag as usize, len(seed), tag));
                    scope.spawn(move || (0..MESSAGES).map(send_one).for_each(drop));
                }
                (0..5).for_each(|_| exchange(engine, peer, &SIZES));
            });
        },
        |line| {
            let engine = &open();
            let receiver = &accept(engine, line);
            thread::scope(|scope| {
                for tag in 0..THREADS {
                    scope.spawn(move || {
                        for seed in 0..MESSAGES {
                            let message = done(receive(engine, receiver, 70_000, tag));
                            check(&message, seed + tag as usize, len(seed));
                        }
                    });
                }
                (0..5).for_each(|_| exchange(engine, line, &SIZES));
            });
        },
    );
}

#[test]
fn one_thread_may_connect_an_engine_to_itself_and_to_another_that_then_closes() {
    alone(|| {
        let (engine, other) = (open(), open());
        let [own, across] = [&engine, &other].map(|to| (channel(&engine, to), to));
        let carry = |((sender, receiver), to): &(_, &fabwire::Engine)| {
            let receives = post_all(to, receiver, &SIZES);
            send_all(&engine, sender, &SIZES);
            check_all(receives, &SIZES);
        };
        carry(&across);
        let foreign = across.0.0.send(blank(&other, 8), 8, 0).unwrap_err();
        assert_eq!(foreign.error.kind(), ErrorKind::InvalidInput);
        other.close();
        let error = outcome(across.0.0.send(blank(&engine, LARGE), LARGE, 0)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PeerClosed, "{error}");
        carry(&own);
    });
}

#[test]
fn traffic_survives_a_forked_child_that_exits() {
    pair(
        |peer| {
            let engine = open();
            let mut sender = Some(connect(&engine, peer));
            for child_drops in [false, true] {
                let requests = start_all(&engine, sender.as_ref().unwrap(), &SIZES);
                // SAFETY: the child only drops what it inherits, and exits.
                let child = unsafe { libc::fork() };
                if child == 0 {
                    if child_drops {
                        drop((requests, sender.take(), engine));
                    }
                    std::process::exit(0);
                }
                let mut status = -1;
                // SAFETY: the child is ours, and `status` is a place for the answer.
                crate::processes::until("the child exits", || unsafe {
                    libc::waitpid(child, &mut status, libc::WNOHANG) == child
                });
                assert_eq!(status, 0);
                finish_all(requests);
            }
            exchange(&engine, peer, &SIZES);
        },
        |line| {
            let engine = open();
            let receiver = accept(&engine, line);
            (0..2).for_each(|_| receive_all(&engine, &receiver, &SIZES));
            exchange(&engine, line, &SIZES);
        },
    );
}
