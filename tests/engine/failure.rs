//! Dead peers, bad handles and aborts end in an error, in bounded time.

use std::time::Duration;

use fabwire::{ErrorKind, Handle};

use crate::processes::{PATIENCE, Peer, pair, roles, until};
use crate::traffic::*;

#[test]
fn a_killed_peer_fails_its_own_requests_and_no_others() {
    const SIZES: [usize; 2] = [1, LARGE];
    roles(
        || {
            let (mut victim, bystander) = (Peer::spawn(), Peer::spawn());
            let engine = open_with(config().peer_timeout(Some(Duration::from_secs(2))));
            let [(sender, receiver, handle), (other, _, _)] = [&victim, &bystander].map(|peer| {
                (
                    connect(&engine, peer),
                    accept(&engine, peer),
                    peer.hear::<Handle>(),
                )
            });
            let mut sending = send(&engine, &sender, 0, LARGE, 0);
            let mut receiving = receive(&engine, &receiver, LARGE, 0);
            victim.kill();

            let error = failure(&mut sending);
            assert_lost(&error, victim.pid());
            assert_lost(&failure(&mut receiving), victim.pid());
            assert_lost(
                &sender.send(blank(&engine, 1), 1, 0).unwrap_err().error,
                victim.pid(),
            );
            assert_lost(
                &receiver.recv(blank(&engine, 1), 0).unwrap_err().error,
                victim.pid(),
            );
            for _ in 0..1000 {
                assert_eq!(sending.test().unwrap_err().to_string(), error.to_string());
            }
            assert_eq!(warnings_with(&format!("pid {}", victim.pid())), 1);
            until("the buffer is free", || receiving.recover().is_some());
            let connected = engine.connect(&handle).and_then(|mut c| c.wait(PATIENCE));
            assert_lost(&connected.unwrap_err(), victim.pid());

            bystander.meet("the other is dead");
            send_all(&engine, &other, &SIZES);
        },
        |line| {
            let engine = open();
            let (receiver, _sender) = (accept(&engine, &line), connect(&engine, &line));
            let listener = engine.listen().unwrap();
            line.say(listener.handle());
            line.meet("the other is dead");
            receive_all(&engine, &receiver, &SIZES);
        },
    );
}

#[test]
fn a_killed_peer_is_proved_dead_on_every_rail_and_its_buffers_come_back() {
    pair(
        |peer| {
            let engine = open_with(config().rails(3).peer_timeout(None));
            let receiver = accept(&engine, peer);
            // After a large message, buffers are advertised at any limit.
            receive_all(&engine, &receiver, &[LARGE]);
            let mut receiving = receive(&engine, &receiver, LARGE, 0);
            peer.meet("sent");
            peer.kill();
            assert_lost(&failure(&mut receiving), peer.pid());
            assert!(receiving.recover().is_some());
        },
        |line| {
            let engine = open_with(config().rails(3));
            let sender = connect(&engine, line);
            send_all(&engine, &sender, &[LARGE]);
            line.meet("sent");
            line.meet("never");
        },
    );
}

#[test]
fn a_bad_or_stale_handle_gets_an_error_without_a_timeout() {
    pair(
        |peer| {
            let engine = open_with(config().peer_timeout(None));
            let stale: Handle = peer.hear();
            let mut damaged = stale.to_bytes();
            damaged[40] ^= 1;
            for bytes in [&[0; Handle::LEN][..], &damaged, &damaged[..64]] {
                assert_eq!(
                    Handle::from_bytes(bytes).unwrap_err().kind(),
                    ErrorKind::InvalidHandle
                );
            }
            let error = engine.connect(&stale).unwrap().wait(PATIENCE).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
            assert!(error.to_string().contains("stale"), "{error}");

            let error = engine.connect(&peer.hear()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidHandle);
            assert!(error.to_string().contains("FABWIRE_PROVIDER"), "{error}");
            send_all(&engine, &connect(&engine, peer), &[8]);

            peer.finish();
            let error = engine
                .connect(&stale)
                .and_then(|mut c| c.wait(PATIENCE))
                .unwrap_err();
            assert_ne!(error.kind(), ErrorKind::TimedOut, "{error}");
        },
        |line| {
            let engine = open();
            let stale = engine.listen().unwrap().handle();
            line.say(stale);
            let another = if engine.devices()[0].provider() == "shm" {
                "tcp"
            } else {
                "shm"
            };
            let stranger = open_with(config().provider(another).devices("=lo"));
            line.say(stranger.listen().unwrap().handle());
            receive_all(&engine, &accept(&engine, line), &[8]);
        },
    );
}

#[test]
fn memory_may_be_unmapped_under_a_large_write_on_either_side() {
    const LEN: usize = 48 << 20;
    const SIZES: [usize; 2] = [8, LARGE];
    pair(
        |peer| {
            let engine = open();
            let other = accept(&engine, peer);
            for we_abort in [true, false] {
                let receiver = accept(&engine, peer);
                let memory = Mapping::new(&engine, LEN);
                let mut request = receiver.recv(memory.slice(LEN), 0).unwrap();
                until("the write begins", || memory.has_data());
                if we_abort {
                    drop(memory);
                }
                peer.meet("under way");
                // The write may win the race.
                let ending = request
                    .wait(PATIENCE)
                    .map(|message| message.len)
                    .map_err(|e| e.kind());
                let aborted = if we_abort {
                    ErrorKind::Closed
                } else {
                    ErrorKind::PeerClosed
                };
                assert!(ending == Ok(LEN) || ending == Err(aborted), "{ending:?}");
                receive_all(&engine, &other, &SIZES);
            }
            assert!(!engine.is_closed());
        },
        |line| {
            let engine = open();
            let other = connect(&engine, line);
            for we_abort in [false, true] {
                let sender = connect(&engine, line);
                let mut memory = Mapping::new(&engine, LEN);
                // SAFETY: nothing is posted yet.
                fill(&mut unsafe { memory.bytes() }[..4096], 1);
                let mut request = sender.send(memory.slice(LEN), LEN, 0).unwrap();
                line.meet("under way");
                if we_abort {
                    drop(memory);
                }
                let ending = request.wait(PATIENCE).map_err(|error| error.kind()).err();
                assert_ne!(ending, Some(ErrorKind::TimedOut));
                send_all(&engine, &other, &SIZES);
            }
            assert!(!engine.is_closed());
        },
    );
}
