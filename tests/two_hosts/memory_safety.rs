//! Whatever the network says, a peer's write lands only in a buffer that is posted for it.

use std::time::Duration;

use fabwire::{Engine, ErrorKind, Handle};

use crate::netns::{Network, PASS_RESETS, RESET};
use crate::processes::{Line, PATIENCE, Peer, roles};
use crate::traffic::*;
use crate::{EAGER_OFF, Hosts, open_host};

const LEN: usize = 4096;

/// Time for a stray write to land. A right engine passes however long or short this is.
const GRACE: Duration = Duration::from_millis(500);

/// Sends one message, once told to, into a buffer that was advertised long before.
fn send_when_told(line: &Line) {
    let engine = open_host(EAGER_OFF, None);
    let sender = connect(&engine, line);
    await_advertisements(&engine, &sender);
    line.meet("advertised");
    let len = line.hear();
    // A broken connection would swallow the write. A heartbeat finds the break first.
    drive(&engine, 3 * GRACE);
    let mut buffer = engine.alloc(len).unwrap();
    fill(&mut buffer, len);
    // The send to a lost receiver may end either way.
    let ending = outcome(sender.send(buffer, len, 0)).map_err(|error| error.kind());
    assert_ne!(ending.err(), Some(ErrorKind::TimedOut));
    line.meet("sent");
    line.hear::<String>();
}

/// Returns when `engine` has been driven for `time`.
fn drive(engine: &Engine, time: Duration) {
    let error = engine.listen().unwrap().wait(time).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
}

/// Starts a sender on host 0, and returns once it holds an advertisement of `receiver`.
fn start_sender(network: &Network, receiver: &Peer) -> Peer {
    let sender = Peer::spawn_with(|binary| network.command(0, binary));
    sender.say(false);
    sender.say(receiver.hear::<Handle>());
    sender.meet("advertised");
    receiver.meet("advertised");
    sender
}

/// Starts a receiver on host 1. Each of its engines takes the same port.
fn start_receiver(network: &Network) -> Peer {
    let receiver = Peer::spawn_with(|binary| {
        let mut command = network.command(1, binary);
        command.env("FI_TCP_PORT_LOW_RANGE", "30000");
        command.env("FI_TCP_PORT_HIGH_RANGE", "30000");
        command
    });
    receiver.say(true);
    receiver
}

/// A receiver's side of the test below. Each engine makes the same calls, so any key or token
/// that merely counts up is the same in all.
fn receive_or_abort(line: &Line) {
    loop {
        let engine = open_host(EAGER_OFF, None);
        let receiver = accept(&engine, line);
        let mut request = receive(&engine, &receiver, LEN, 0);
        advertise(&engine, &receiver);
        line.meet("advertised");
        if line.hear::<String>() == "abort" {
            engine.close();
            line.meet("aborted");
            continue;
        }
        drive(&engine, GRACE);
        let is_pending = request.test().unwrap().is_none();
        assert!(is_pending, "a stranger's write completed the receive");
        line.meet("still pending");
        check(&done(request), LEN / 2, LEN / 2);
        return line.meet("received");
    }
}

/// `replace` ends the receiver's engine, unknown to its sender, and has a new one take its port.
fn stale_write_does_not_land(replace: impl FnOnce(&Network, &mut Peer)) {
    roles(
        || {
            let network = Network::new(2);
            let mut receiver = start_receiver(&network);
            let old_sender = start_sender(&network, &receiver);
            // It must not find the port closed in between.
            old_sender.stop();
            replace(&network, &mut receiver);
            let new_sender = start_sender(&network, &receiver);
            old_sender.resume();
            old_sender.say(LEN);
            old_sender.meet("sent");
            receiver.say("check");
            receiver.meet("still pending");
            new_sender.say(LEN / 2);
            new_sender.meet("sent");
            receiver.meet("received");
            old_sender.say("done");
            new_sender.say("done");
        },
        |line| match line.hear() {
            true => receive_or_abort(&line),
            false => send_when_told(&line),
        },
    );
}

#[test]
fn a_write_for_a_killed_engine_does_not_land_in_the_one_that_took_its_port() {
    stale_write_does_not_land(|network, receiver| {
        receiver.kill();
        *receiver = start_receiver(network);
    });
}

/// The successor is in the same process, and the network loses the abort's last packets.
#[test]
fn a_write_for_an_aborted_engine_does_not_land_in_the_one_that_took_its_port() {
    stale_write_does_not_land(|network, receiver| {
        network.set_firewall(0, &["meta l4proto tcp drop"]);
        receiver.say("abort");
        receiver.meet("aborted");
        for host in 0..2 {
            network.reset_connections(host);
        }
        network.set_firewall(0, &[]);
    });
}

/// For a while the receiver's connections are refused, as if the sender had died, and the
/// sender's get no answer. Afterwards the sender still holds the advertisement.
#[test]
fn a_recovered_buffer_stays_as_it_is_although_a_firewall_made_a_live_sender_seem_dead() {
    roles(
        || {
            let hosts = Hosts::start_numbered(2);
            let [receiver, sender] = [0, 1].map(|host| &hosts.peers[host]);
            hosts.pass_handle(0, 1);
            hosts.at("advertised", |network| {
                network.set_firewall(0, &[PASS_RESETS, "tcp flags == syn drop", RESET]);
                network.set_firewall(1, &[PASS_RESETS, RESET]);
            });
            receiver.meet("failed");
            (0..2).for_each(|host| hosts.network.set_firewall(host, &[]));
            sender.say(LEN);
            sender.meet("sent");
            receiver.meet("sent");
            receiver.meet("checked");
            sender.say("done");
        },
        |line| {
            if line.hear::<usize>() == 1 {
                return send_when_told(&line);
            }
            let engine = open_host(EAGER_OFF, Duration::from_secs(3));
            let receiver = accept(&engine, &line);
            let mut request = receive(&engine, &receiver, LEN, 0);
            advertise(&engine, &receiver);
            line.meet("advertised");
            let error = request.wait(PATIENCE).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
            drive(&engine, GRACE);
            // The engine may hand out other storage, or hold the buffer until it closes.
            let mut recovered = request.recover().map(|message| message.buffer);
            recovered.iter_mut().for_each(|bytes| bytes.fill(UNTOUCHED));
            line.meet("failed");
            line.meet("sent");
            drive(&engine, GRACE);
            engine.close();
            match recovered {
                Some(buffer) => assert!(is_untouched(&buffer), "the recovered buffer changed"),
                None => assert!(request.recover().is_some()),
            }
            line.meet("checked");
        },
    );
}
