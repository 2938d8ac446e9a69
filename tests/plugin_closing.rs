//! The end of a communicator while its peer is paused: no completed send is lost in silence.

#![cfg(feature = "cli")]

#[path = "support/comms.rs"]
mod comms;
#[path = "support/processes.rs"]
mod processes;
#[path = "support/traffic.rs"]
mod traffic;

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use comms::{End, init, pass_handle, warnings};
use processes::{BOUND, Line, Peer, roles};

const COUNT: usize = 8;

/// Returns the sender and the receiver, once the receiver is paused and the sender has begun.
///
/// The sends complete during the pause, except for writes that complete on delivery, as they do
/// on the `tcp;ofi_rxm` of libfabric 1.17.
fn send_to_a_paused_rank(variables: &[(&str, &str)]) -> (Peer, Peer) {
    let [sender, receiver] = [true, false].map(|sends| {
        let rank = Peer::spawn_with(|binary| {
            let mut command = Command::new(binary);
            command.envs([("FABWIRE_PROVIDER", "tcp"), ("FABWIRE_DEVICES", "=lo")]);
            command.envs(variables.iter().copied());
            command
        });
        rank.say(sends);
        rank
    });
    pass_handle(&receiver, &sender);
    receiver.meet("posted");
    receiver.stop();
    sender.meet("paused");
    (sender, receiver)
}

/// The ranks' side of [`send_to_a_paused_rank`]. Only the sender returns true.
fn play(line: &Line, len: usize) -> bool {
    let net = init();
    // The message with tag 1 shows that the receives before it are posted and advertised.
    if !line.hear::<bool>() {
        let receiver = End::accept(&net, line);
        let receives = [(); COUNT].map(|()| receiver.receive(len, 0));
        receiver.receive(len, 1).check(0, len);
        line.meet("posted");
        line.meet("the sender has ended");
        (receives.into_iter().enumerate()).for_each(|(seed, it)| it.check(seed, len));
        return false;
    }
    let sender = End::connect(&net, line);
    sender.send(0, len, 1).finish();
    line.meet("paused");
    (0..COUNT).for_each(|seed| sender.send(seed, len, 0).finish());
    drop(sender);
    net.finalize().unwrap();
    true
}

fn sends_outlast_a_pause(len: usize) {
    /// Many heartbeats long, and a tenth of the peer timeout.
    const PAUSE: Duration = Duration::from_secs(3);
    roles(
        || {
            let (mut sender, receiver) = send_to_a_paused_rank(&[]);
            sleep(PAUSE);
            assert!(!sender.has_ended(), "the sender did not wait");
            receiver.resume();
            sender.finish();
            receiver.meet("the sender has ended");
        },
        |line| {
            if play(&line, len) {
                assert_eq!(warnings().count, 0, "{}", warnings().latest);
            }
        },
    );
}

#[test]
fn eager_sends_reach_a_receiver_that_pauses_while_their_sender_finalizes() {
    sends_outlast_a_pause(1000);
}

#[test]
fn rendezvous_sends_reach_a_receiver_that_pauses_while_their_sender_finalizes() {
    sends_outlast_a_pause(64 << 10);
}

#[test]
fn a_sender_that_gives_up_on_a_paused_receiver_warns() {
    roles(
        || {
            let (mut sender, mut receiver) =
                send_to_a_paused_rank(&[("FABWIRE_PEER_TIMEOUT", "3s")]);
            let start = Instant::now();
            let warning: String = sender.hear();
            assert!(start.elapsed() < BOUND, "{:?}", start.elapsed());
            let name = format!("pid {}", receiver.pid());
            assert!(warning.contains(&name), "no {name} in {warning:?}");
            sender.finish();
            receiver.kill();
        },
        |line| {
            play(&line, 1000);
            line.say(warnings().latest);
        },
    );
}
