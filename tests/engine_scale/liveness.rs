//! Who counts as dead: a silent peer does; an idle one does not, nor do all after our own pause.

use std::thread::sleep;
use std::time::{Duration, Instant};

use fabwire::{Engine, Handle};

use crate::processes::{BOUND, PATIENCE, Peer, pair, roles, until};
use crate::traffic::*;

const TIMEOUT: Duration = Duration::from_millis(1500);
const SIZES: [usize; 3] = [8, LARGE, 0];

fn impatient() -> Engine {
    open_with(config().peer_timeout(Some(TIMEOUT)))
}

#[test]
fn a_frozen_peer_times_out_whether_we_send_receive_or_connect() {
    roles(
        || {
            let [mut known, mut stranger, bystander] = [(); 3].map(|()| Peer::spawn());
            let engine = impatient();
            let [(sender, receiver), (other, _)] = [&known, &bystander].map(|peer| {
                peer.hear::<Handle>();
                (connect(&engine, peer), accept(&engine, peer))
            });
            let handle = stranger.hear();
            known.stop();
            stranger.stop();

            let start = Instant::now();
            let mut sending = send(&engine, &sender, 0, LARGE, 0);
            let mut receiving = receive(&engine, &receiver, LARGE, 0);
            let mut connecting = engine.connect(&handle).unwrap();
            assert_lost(&connecting.wait(PATIENCE).unwrap_err(), stranger.pid());
            assert!(start.elapsed() >= TIMEOUT / 2);
            assert_lost(&failure(&mut sending), known.pid());
            assert_lost(&failure(&mut receiving), known.pid());
            assert!(start.elapsed() < BOUND);
            send_all(&engine, &other, &SIZES);
            known.kill();
            stranger.kill();
        },
        |line| {
            let engine = open();
            let listener = engine.listen().unwrap();
            line.say(listener.handle());
            let (receiver, _sender) = (accept(&engine, &line), connect(&engine, &line));
            receive_all(&engine, &receiver, &SIZES);
        },
    );
}

#[test]
fn an_abort_is_bounded_although_the_peer_is_frozen_in_the_middle_of_a_write() {
    const LEN: usize = 256 << 20;
    pair(
        |peer| {
            let engine = open_with(config().peer_timeout(None));
            let (receiver, sender) = (accept(&engine, peer), connect(&engine, peer));
            let memory = Mapping::new(&engine, LEN);
            let _request = receiver.recv(memory.slice(LEN), 0).unwrap();
            until("the write begins", || memory.has_data());
            peer.stop();

            let start = Instant::now();
            drop(memory);
            sender.close();
            receiver.close();
            assert!(start.elapsed() < BOUND);
            // The rest of the write now arrives, and would fault if it were let in.
            peer.resume();
            peer.meet("the write has ended");
            exchange(&open(), peer, &SIZES);
        },
        |line| {
            let engine = open_with(config().peer_timeout(Some(4 * TIMEOUT)));
            let (sender, _receiver) = (connect(&engine, line), accept(&engine, line));
            let mut memory = Mapping::new(&engine, LEN);
            // SAFETY: nothing is posted yet.
            fill(&mut unsafe { memory.bytes() }[..4096], 1);
            let ending = outcome(sender.send(memory.slice(LEN), LEN, 0)).map_err(|e| e.kind());
            assert_ne!(ending.err(), Some(fabwire::ErrorKind::TimedOut));
            line.meet("the write has ended");
            exchange(&open(), line, &SIZES);
        },
    );
}

#[test]
fn a_peer_that_dies_at_any_step_gives_our_resources_back() {
    const STEPS: [&str; 4] = ["connecting", "connected", "sent", "writing"];
    const LEN: usize = 64 << 20;
    roles(
        || {
            let peers = STEPS.map(|step| (step, Peer::spawn()));
            let engine = impatient();
            for (step, mut peer) in peers {
                let listener = engine.listen().unwrap();
                let memory = Mapping::new(&engine, LEN);
                peer.say(step);
                peer.say(listener.handle());
                peer.meet(step);
                let open_receive = (step == "writing").then(|| {
                    let receiver = listener.wait(PATIENCE).unwrap();
                    let request = receiver.recv(memory.slice(LEN), 1).unwrap();
                    until("the write begins", || memory.has_data());
                    (receiver, request)
                });
                peer.kill();
                drop((memory, open_receive, listener));
                until(step, || engine.stats().channels == 0);
                assert_eq!(engine.stats().registrations, 0);
                assert!(!engine.is_closed(), "{step}");
            }
        },
        |line| {
            let engine = open();
            let step: String = line.hear();
            let mut connecting = engine.connect(&line.hear()).unwrap();
            let sender = (step != "connecting").then(|| connecting.wait(PATIENCE).unwrap());
            let sending = sender.as_ref().filter(|_| step != "connected");
            let _requests =
                sending.map(|s| [send(&engine, s, 0, 1, 0), send(&engine, s, 1, LEN, 1)]);
            line.meet(&step);
            line.meet("never");
        },
    );
}

fn processor_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is a place for the answer.
    let status = unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    assert_eq!(status, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[test]
fn a_peer_that_makes_no_call_is_alive_and_does_not_spin() {
    pair(
        |peer| {
            let engine = impatient();
            send_all(&engine, &connect(&engine, peer), &SIZES);
        },
        |line| {
            let engine = open();
            let receiver = accept(&engine, line);
            let before = processor_time();
            sleep(4 * TIMEOUT);
            let share = (processor_time() - before).div_duration_f64(4 * TIMEOUT);
            // This tells sleeping from spinning. `scripts/dev bench-scale` gives the figure.
            assert!(share < 0.25, "an idle engine took {share} of a core");
            receive_all(&engine, &receiver, &SIZES);
        },
    );
}

#[test]
fn our_own_pause_condemns_no_peer() {
    roles(
        || {
            // Both are frozen, so that no heartbeat waits in a queue to prove the peer alive.
            let peers = [Peer::spawn(), Peer::spawn()];
            let handles = peers.each_ref().map(|peer| peer.hear::<Handle>());
            peers[0].say(handles[1]);
            peers[1].say(handles[0]);
            peers.iter().for_each(|peer| assert!(peer.hear::<bool>()));
            peers.iter().for_each(Peer::stop);
            sleep(3 * TIMEOUT);
            peers.iter().for_each(Peer::resume);
            peers.iter().for_each(|peer| peer.say(true));
        },
        |line| {
            let engine = impatient();
            let (sender, receiver) = both_ways(&engine, &line);
            let receives = post_all(&engine, &receiver, &SIZES);
            line.say(true);
            line.hear::<bool>();
            send_all(&engine, &sender, &SIZES);
            check_all(receives, &SIZES);
        },
    );
}
