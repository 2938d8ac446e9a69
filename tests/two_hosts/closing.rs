//! Closing is bounded in all, even while peers show life and confirm nothing.
//!
//! Host 1's firewall drops long segments, as a path with a wrong MTU does. So nothing more of
//! host 0's streams arrives, while host 1's heartbeats and their acknowledgements still pass.

use std::time::{Duration, Instant};

use crate::comms::{End, init};
use crate::processes::{BOUND, Line, exit, roles};
use crate::traffic::*;
use crate::{EAGER_ON, Hosts, open_host};

/// Enough that a wait of a few seconds for each would exceed [`BOUND`].
const COUNT: usize = 8;

/// An eager message that the firewall drops.
const LEN: usize = 2000;

/// Host 0 connects [`COUNT`] times, host 1 `answers` times, and then the firewall goes up.
fn conduct(answers: usize) {
    let hosts = Hosts::start_numbered(2);
    (0..COUNT).for_each(|_| hosts.pass_handle(1, 0));
    (0..answers).for_each(|_| hosts.pass_handle(0, 1));
    hosts.at("connected", |network| {
        network.set_firewall(1, &["meta length > 1000 drop"]);
    });
    hosts.at("closed", |_| {});
}

/// Host 1's part, once it is connected.
fn stand_by(line: &Line) -> ! {
    line.meet("connected");
    line.meet("closed");
    exit()
}

#[test]
fn an_abort_of_many_channels_waits_once() {
    roles(
        || conduct(COUNT),
        |line| {
            let host: usize = line.hear();
            let engine = open_host(EAGER_ON, None);
            if host == 1 {
                let _receivers = [(); COUNT].map(|()| accept(&engine, &line));
                let _senders = [(); COUNT].map(|()| connect(&engine, &line));
                stand_by(&line);
            }
            let senders = [(); COUNT].map(|()| connect(&engine, &line));
            let receivers = [(); COUNT].map(|()| accept(&engine, &line));
            line.meet("connected");
            let sending = senders.map(|sender| {
                send_all(&engine, &sender, &[LEN]);
                let memory = Mapping::new(&engine, LARGE);
                let request = sender.send(memory.slice(LARGE), LARGE, 0).unwrap();
                (memory, sender, request)
            });
            let receiving = receivers.map(|receiver| {
                let memory = Mapping::new(&engine, LARGE);
                let request = receiver.recv(memory.slice(LARGE), 0).unwrap();
                (memory, receiver, request)
            });

            // In NCCL's order: each channel's memory, and then the channel.
            let start = Instant::now();
            drop((sending, receiving));
            engine.close();
            assert!(start.elapsed() < BOUND, "{:?}", start.elapsed());
            line.meet("closed");
        },
    );
}

#[test]
fn an_abort_of_many_comms_waits_once() {
    roles(
        || conduct(COUNT),
        |line| {
            let (host, net) = (line.hear::<usize>(), init());
            if host == 1 {
                let _receivers = [(); COUNT].map(|()| End::accept(&net, &line));
                let _senders = [(); COUNT].map(|()| End::connect(&net, &line));
                stand_by(&line);
            }
            let senders = [(); COUNT].map(|()| End::connect(&net, &line));
            let receivers = [(); COUNT].map(|()| End::accept(&net, &line));
            line.meet("connected");
            for (sender, receiver) in senders.iter().zip(&receivers) {
                sender.send(0, LEN, 0).finish();
                sender.send(1, LARGE, 0);
                receiver.receive(LARGE, 0);
            }

            let start = Instant::now();
            drop((senders, receivers));
            net.finalize().unwrap();
            assert!(start.elapsed() < BOUND, "{:?}", start.elapsed());
            line.meet("closed");
        },
    );
}

#[test]
fn an_orderly_close_of_many_peers_does_not_wait_for_each_in_turn() {
    const TIMEOUT: Duration = Duration::from_secs(3);
    roles(
        || conduct(0),
        |line| {
            if line.hear::<usize>() == 1 {
                let _receivers = [(); COUNT].map(|()| accept(&open_host(EAGER_ON, None), &line));
                stand_by(&line);
            }
            let engine = open_host(EAGER_ON, TIMEOUT);
            let senders = [(); COUNT].map(|()| connect(&engine, &line));
            line.meet("connected");
            for sender in &senders {
                send_all(&engine, sender, &[LEN]);
            }

            let start = Instant::now();
            drop(senders);
            engine.close();
            assert!(start.elapsed() < BOUND, "{:?}", start.elapsed());
            line.meet("closed");
        },
    );
}
