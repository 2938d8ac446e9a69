//! The futures, under tokio and under no runtime at all.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use fabwire::ErrorKind;
use tokio::time::timeout;

use crate::processes::{PATIENCE, alone, pair};
use crate::traffic::*;

/// Runs tasks on this thread alone, so a future that blocked would stop the others.
fn run<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build();
    let bounded = async { timeout(PATIENCE, future).await };
    runtime.unwrap().block_on(bounded).expect("it hangs")
}

struct Signal(mpsc::Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// Polls a future that must stay pending until it no longer wakes itself. Returns its wake-ups.
fn poll_until_asleep(mut future: std::pin::Pin<&mut impl Future>) -> mpsc::Receiver<()> {
    let (signal, wakes) = mpsc::channel();
    let waker = Waker::from(Arc::new(Signal(signal)));
    loop {
        assert!(
            future
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_pending()
        );
        if wakes.try_recv().is_err() {
            return wakes;
        }
    }
}

#[test]
fn a_sleeping_future_is_woken_by_its_message_and_by_its_peers_death() {
    pair(
        |peer| {
            let engine = open();
            let receiver = accept(&engine, peer);
            for is_killed in [false, true] {
                let mut future = pin!(receiver.recv(blank(&engine, 8), 0).unwrap().into_future());
                let wakes = poll_until_asleep(future.as_mut());
                match is_killed {
                    true => peer.kill(),
                    false => peer.meet("asleep"),
                }
                wakes.recv_timeout(PATIENCE).unwrap();
                let Poll::Ready(outcome) = future.poll(&mut Context::from_waker(Waker::noop()))
                else {
                    panic!("it was woken for nothing");
                };
                let outcome = outcome.map(|it| it.len).map_err(|error| error.kind());
                assert_eq!(
                    outcome,
                    if is_killed {
                        Err(ErrorKind::PeerLost)
                    } else {
                        Ok(5)
                    }
                );
            }
        },
        |line| {
            let sender = connect(&open(), line);
            line.meet("asleep");
            done(sender.send_bytes(b"hello", 0).unwrap());
            line.meet("never");
        },
    );
}

#[test]
fn receive_futures_that_are_dropped_at_any_moment_lose_no_message() {
    const COUNT: usize = 400;
    let length = |seed: usize| [0, 8, 8192, 100_000][seed % 4];
    pair(
        |peer| {
            let engine = open();
            let receiver = accept(&engine, peer);
            let (mut seed, mut rounds) = (0, 0_usize..);
            run(async {
                while seed < COUNT {
                    let receive = receiver.recv(engine.alloc(100_000).unwrap(), 0).unwrap();
                    // Some futures are dropped unpolled, some pending, and some with a message.
                    let round = rounds.next().unwrap();
                    let impatience = async {
                        for _ in 0..round % 23 {
                            engine.progress();
                            tokio::task::yield_now().await;
                        }
                    };
                    let message = tokio::select! {
                        message = receive => message.unwrap(),
                        () = impatience => continue,
                    };
                    let mut expected = vec![0; length(seed)];
                    fill(&mut expected, seed);
                    assert!(message.buffer[..message.len] == expected, "message {seed}");
                    seed += 1;
                }
            });
        },
        |line| {
            let engine = open();
            let sender = connect(&engine, line);
            (0..COUNT).for_each(|seed| _ = done(send(&engine, &sender, seed, length(seed), 0)));
        },
    );
}

#[test]
fn many_tasks_of_one_thread_connect_talk_and_close() {
    const CLIENTS: u8 = 50;
    alone(|| {
        run(async {
            let (server, clients) = (open(), open());
            let listener = server.listen().unwrap();
            let mut tasks = tokio::task::JoinSet::new();
            for number in 0..CLIENTS {
                let connecting = clients.connect(&listener.handle()).unwrap();
                tasks.spawn(async move {
                    let sender = connecting.await.unwrap();
                    sender
                        .send_bytes(&[number; 10_000], number.into())
                        .unwrap()
                        .await
                        .unwrap();
                    sender.close_async().await;
                    0
                });
            }
            for _ in 0..CLIENTS {
                let (receiver, server) = (listener.accept_async().await.unwrap(), server.clone());
                tasks.spawn(async move {
                    let envelope = receiver.probe_async().await.unwrap();
                    let mut request = receiver
                        .recv(blank(&server, envelope.len), envelope.tag)
                        .unwrap();
                    let message = request.wait_async().await.unwrap();
                    assert!(message.buffer[..] == [envelope.tag as u8; 10_000]);
                    let error = receiver.probe_async().await.unwrap_err();
                    assert_eq!(error.kind(), ErrorKind::PeerClosed);
                    envelope.tag
                });
            }
            let tags: u32 = tasks.join_all().await.into_iter().sum();
            assert_eq!(tags, (0..u32::from(CLIENTS)).sum::<u32>());

            let (error, ()) = tokio::join!(listener.accept_async(), server.close_async());
            assert!(error.unwrap_err().kind() == ErrorKind::Closed && server.is_closed());
        });
    });
}

/// Were a drop to wait for the frozen peer, nothing would ever resume that peer.
#[test]
fn no_close_and_no_drop_waits_for_a_frozen_peer_and_the_sends_still_arrive() {
    let patient = || {
        config()
            .eager_max_size(64)
            .peer_timeout(Some(10 * PATIENCE))
    };
    pair(
        |peer| {
            let engine = open_with(patient());
            let connect = || run(engine.connect(&peer.hear()).unwrap().into_future()).unwrap();
            let senders = [connect(), connect()];
            peer.meet("accepted");
            peer.stop();
            run(async move {
                for sender in &senders {
                    sender.send_bytes(b"hello", 0).unwrap().await.unwrap();
                }
                let [closed, dropped] = senders;
                let closing = timeout(Duration::from_millis(20), closed.close_async());
                assert!(closing.await.is_err(), "the peer cannot have confirmed");
                drop((dropped, engine));
            });
            peer.resume();
            peer.meet("resumed");
        },
        |line| {
            let engine = open_with(patient());
            let receivers = [(); 2].map(|()| accept(&engine, line));
            line.meet("accepted");
            line.meet("resumed");
            for receiver in receivers {
                assert_eq!(done(receiver.recv(blank(&engine, 8), 0).unwrap()).len, 5);
            }
        },
    );
}
