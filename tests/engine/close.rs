//! Closing loses no completed send, and leaves nothing behind.

use fabwire::ErrorKind;

use crate::processes::{Peer, exit, pair, roles, until};
use crate::traffic::*;

#[test]
fn completed_sends_are_delivered_after_their_sender_has_exited() {
    // Only eager sends complete before their receives are posted.
    let late_sizes = |limit| {
        if limit > 0 {
            vec![limit, 0, 1, limit]
        } else {
            vec![]
        }
    };
    roles(
        || {
            let peers = [true, false].map(|closes| (Peer::spawn(), closes));
            let engine = open();
            for (mut peer, closes) in peers {
                let receiver = accept(&engine, &peer);
                let last = receive(&engine, &receiver, LARGE, 1);
                peer.say(closes);
                peer.finish();
                check(&done(last), 9, LARGE);
                receive_all(&engine, &receiver, &late_sizes(receiver.eager_max_size()));
                let error = outcome(receiver.recv(blank(&engine, 8), 0)).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::PeerClosed, "{error}");
            }
        },
        |line| {
            let engine = open();
            let sender = connect(&engine, &line);
            let closes: bool = line.hear();
            send_all(&engine, &sender, &late_sizes(sender.eager_max_size()));
            done(send(&engine, &sender, 9, LARGE, 1));
            if closes {
                sender.close();
                engine.close();
            }
            exit();
        },
    );
}

#[test]
fn a_closed_receiver_gets_its_buffers_back_untouched_and_other_channels_go_on() {
    const SIZES: [usize; 2] = [1, 100_000];
    pair(
        |peer| {
            let engine = open();
            let [closing, other] = [(); 2].map(|()| accept(&engine, peer));
            let requests = post_all(&engine, &closing, &SIZES);
            peer.meet("receives posted");
            closing.close();
            for mut request in requests {
                assert_eq!(failure(&mut request).kind(), ErrorKind::Closed);
                let mut recovered = None;
                until("the buffer is free", || {
                    recovered = request.recover();
                    recovered.is_some()
                });
                peer.meet("recovered");
                receive_all(&engine, &other, &SIZES);
                assert!(is_untouched(&recovered.unwrap().buffer));
            }
            other.close();
            until("nothing is left", || engine.stats().channels == 0);
            assert_eq!(engine.stats().registrations, 0);
            peer.meet("checked");
        },
        |line| {
            let engine = open();
            let [closed, other] = [(); 2].map(|()| connect(&engine, line));
            line.meet("receives posted");
            for len in SIZES {
                line.meet("recovered");
                // A buffer that was never advertised is free before we hear of the close.
                drop(closed.send(engine.alloc(len).unwrap(), len, 0));
                send_all(&engine, &other, &SIZES);
            }
            let error = outcome(closed.send(blank(&engine, LARGE), LARGE, 1)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PeerClosed, "{error}");
            line.meet("checked");
            assert_eq!(warnings_with("closed"), 0);
        },
    );
}

#[test]
fn closing_an_engine_fails_its_requests_and_tells_the_peer() {
    pair(
        |peer| {
            let engine = open();
            let (sender, receiver) = (connect(&engine, peer), accept(&engine, peer));
            let mut sending = send(&engine, &sender, 0, LARGE, 1);
            let mut receiving = receive(&engine, &receiver, 8, 1);
            peer.meet("posted");
            engine.close();
            engine.close();
            assert!(engine.is_closed());
            assert_eq!(failure(&mut sending).kind(), ErrorKind::Closed);
            assert_eq!(failure(&mut receiving).kind(), ErrorKind::Closed);
            assert!(sending.recover().is_some() && receiving.recover().is_some());
            assert_eq!(engine.listen().unwrap_err().kind(), ErrorKind::Closed);
        },
        |line| {
            let engine = open();
            let (receiver, sender) = (accept(&engine, line), connect(&engine, line));
            let mut sending = send(&engine, &sender, 0, LARGE, 2);
            let mut receiving = receive(&engine, &receiver, 8, 2);
            line.meet("posted");
            assert_eq!(failure(&mut sending).kind(), ErrorKind::PeerClosed);
            assert_eq!(failure(&mut receiving).kind(), ErrorKind::PeerClosed);
        },
    );
}
