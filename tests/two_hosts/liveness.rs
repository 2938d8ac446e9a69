//! A slow peer and a paused one are alive, and a live peer does not hide a lost write.

use std::thread::sleep;
use std::time::{Duration, Instant};

use fabwire::ErrorKind;

use crate::processes::{BOUND, PATIENCE, exit, roles, until};
use crate::traffic::*;
use crate::{EAGER_OFF, EAGER_ON, HUGE, Hosts, open_host};

/// The message takes over 8 s, and the sender's heartbeats queue behind it.
#[test]
fn a_peer_whose_data_keeps_arriving_over_a_slow_link_does_not_time_out() {
    roles(
        || {
            let hosts = Hosts::start_numbered(2);
            hosts.network.limit_rate(0, "32mbit");
            hosts.pass_handle(1, 0);
            hosts.at("done", |_| {});
        },
        |line| {
            let is_sender = line.hear::<usize>() == 0;
            let engine = open_host(EAGER_ON, Duration::from_secs(3));
            match is_sender {
                true => send_all(&engine, &connect(&engine, &line), &[HUGE]),
                false => receive_all(&engine, &accept(&engine, &line), &[HUGE]),
            }
            assert_eq!(warnings_with("peer"), 0);
            line.meet("done");
        },
    );
}

/// Each connection waits in the paused rank's accept queue, and once that is full, peers cannot
/// reach the rank. Linux's queue holds 4,096, which is 16 for each of 256 peers.
#[test]
fn peers_that_connect_to_a_paused_rank_do_not_fill_its_accept_queue() {
    const PEERS: usize = 8;
    const PAUSE: Duration = Duration::from_secs(5);
    roles(
        || {
            let hosts = Hosts::start_numbered(2);
            hosts.pass_handle(0, 1);
            hosts.at("opened", |_| hosts.peers[0].stop());
            sleep(PAUSE);
            let attempts = hosts.network.connection_attempts(1);
            hosts.peers[0].resume();
            hosts.at("connected", |_| {});
            assert!(
                (PEERS..=16 * PEERS).contains(&attempts),
                "{PEERS} peers opened {attempts} connections in {PAUSE:?}"
            );
        },
        |line| {
            let open = || open_host(EAGER_ON, PATIENCE / 2);
            if line.hear::<usize>() == 0 {
                let listener = open().listen().unwrap();
                line.say(listener.handle());
                line.meet("opened");
                let _receivers = [(); PEERS].map(|()| listener.wait(PATIENCE).unwrap());
                line.meet("connected");
            } else {
                let (engines, handle) = ([(); PEERS].map(|()| open()), line.hear());
                line.meet("opened");
                let connecting = engines.map(|engine| engine.connect(&handle).unwrap());
                let _senders = connecting.map(|mut it| it.wait(PATIENCE).unwrap());
                line.meet("connected");
            }
        },
    );
}

/// The write completes into the sender's socket, and a reset takes it from there. If the reset
/// also takes a heartbeat, that gap ends the receive early; it happens in few runs.
#[test]
fn a_lost_write_fails_its_receive_while_another_channel_stays_busy() {
    const LEN: usize = 4096;
    roles(
        || {
            let mut hosts = Hosts::start_numbered(2);
            (0..2).for_each(|_| hosts.pass_handle(1, 0));
            hosts.at("advertised", |network| {
                network.set_firewall(1, &["meta length > 1000 drop"]);
            });
            hosts.at("written", |network| {
                let count = network.reset_connections(1);
                assert!(count > 0, "this kernel lacks CONFIG_INET_DIAG_DESTROY");
                network.set_firewall(1, &[]);
            });
            hosts.peers[1].meet("failed");
            hosts.peers[0].kill();
        },
        |line| {
            let is_sender = line.hear::<usize>() == 0;
            let engine = open_host(EAGER_OFF, Duration::from_secs(3));
            if is_sender {
                let [unlucky, busy] = [(); 2].map(|()| connect(&engine, &line));
                await_advertisements(&engine, &unlucky);
                line.meet("advertised");
                send_all(&engine, &unlucky, &[LEN]);
                line.meet("written");
                while outcome(busy.send(blank(&engine, LEN), LEN, 0)).is_ok() {}
                return line.meet("never");
            }
            let [unlucky, busy] = [(); 2].map(|()| accept(&engine, &line));
            let mut lost = receive(&engine, &unlucky, LEN, 0);
            advertise(&engine, &unlucky);
            line.meet("advertised");
            line.meet("written");
            let (start, mut carried) = (Instant::now(), 0);
            until("the receive ends", || {
                assert!(start.elapsed() < BOUND, "pending after {carried} others");
                carried += usize::from(outcome(busy.recv(blank(&engine, LEN), 0)).is_ok());
                !matches!(lost.test(), Ok(None))
            });
            let error = failure(&mut lost);
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
            line.meet("failed");
            exit();
        },
    );
}
