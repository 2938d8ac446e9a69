//! The application's logger may panic, as `println!` does on a closed pipe, or call the engine.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fabwire::{Buffer, Config, Engine, ErrorKind, Message, Request};

use crate::processes::{BOUND, Line, Peer, pair, until};
use crate::traffic::*;

/// Runs its reaction at each warning.
struct Logger {
    engine: Engine,
    react: fn(&Engine),
}

static HAS_LOGGED: AtomicBool = AtomicBool::new(false);

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, _: &log::Record) {
        (self.react)(&self.engine);
    }

    fn flush(&self) {}
}

/// Unlike [`config`], it installs no logger.
fn on_loopback() -> Config {
    Config::new().provider("tcp").devices("=lo")
}

fn open_with_logger(react: fn(&Engine)) -> Engine {
    let engine = open_with(on_loopback().peer_timeout(Some(Duration::from_secs(3))));
    let logger = Logger {
        engine: engine.clone(),
        react,
    };
    log::set_boxed_logger(Box::new(logger)).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    engine
}

fn panic_always(_: &Engine) {
    HAS_LOGGED.store(true, SeqCst);
    panic!("the logger fails, as this test intends");
}

fn panic_once(engine: &Engine) {
    if !HAS_LOGGED.load(SeqCst) {
        panic_always(engine);
    }
}

/// Makes no call meanwhile, so that the warning comes from the progress thread.
fn await_warning() {
    let start = Instant::now();
    until("a warning is logged", || {
        assert!(start.elapsed() < BOUND, "the logger has not run to its end");
        HAS_LOGGED.load(SeqCst)
    });
}

/// Returns a receive whose sender has been killed.
fn lose(peer: &mut Peer, engine: &Engine) -> (fabwire::Receiver, Request<Message<Buffer>>) {
    let receiver = accept(engine, peer);
    let request = receive(engine, &receiver, 8, 0);
    peer.meet("connected");
    peer.kill();
    (receiver, request)
}

fn wait_to_be_killed(line: &Line) {
    let _sender = connect(&open_with(on_loopback()), line);
    line.meet("connected");
    line.meet("never");
}

/// A message that is too long provokes the warning, and another channel's shares its packet.
#[test]
fn a_panic_in_the_logger_drops_no_message_in_silence() {
    pair(
        |peer| {
            let engine = open_with_logger(panic_once);
            let [failing, other] = [(); 2].map(|()| accept(&engine, peer));
            let mut too_short = receive(&engine, &failing, 2, 0);
            let mut first = receive(&engine, &other, 64, 0);
            peer.meet("posted");
            await_warning();
            peer.meet("warned");
            peer.meet("sent the second");
            match first.wait(BOUND) {
                Ok(message) => check(&message, 1, 10),
                Err(error) => assert_ne!(error.kind(), ErrorKind::TimedOut, "{error}"),
            }
            let error = too_short.wait(BOUND).unwrap_err();
            assert_ne!(error.kind(), ErrorKind::TimedOut, "{error}");
            peer.meet("checked");
        },
        |line| {
            let engine = open_with(on_loopback());
            let [failing, other] = [(); 2].map(|()| connect(&engine, line));
            // Behind an open request, small sends are held back to share a packet.
            let _open = [&failing, &other].map(|sender| send(&engine, sender, 0, LARGE, 1));
            let [too_long, first, second] = [(0, 8), (1, 10), (2, 20)].map(|(seed, len)| {
                let mut buffer = engine.alloc(len).unwrap();
                fill(&mut buffer, seed);
                buffer
            });
            line.meet("posted");
            let _too_long = failing.send(too_long, 8, 0).unwrap();
            // These may fail, if the receiver answers the panic by closing its engine.
            drop(outcome(other.send(first, 10, 0)));
            line.meet("warned");
            drop(outcome(other.send(second, 20, 0)));
            line.meet("sent the second");
            line.meet("checked");
        },
    );
}

#[test]
fn a_panic_in_the_logger_does_not_hide_a_lost_peer() {
    pair(
        |peer| {
            let engine = open_with_logger(panic_always);
            let (_receiver, mut request) = lose(peer, &engine);
            let start = Instant::now();
            until("the receive fails", || {
                assert!(start.elapsed() < BOUND, "the lost peer stays hidden");
                // The panic may surface in this call, or in the progress thread.
                catch_unwind(AssertUnwindSafe(|| request.test())).is_ok_and(|it| it.is_err())
            });
            await_warning();
            log::set_max_level(log::LevelFilter::Off);
        },
        wait_to_be_killed,
    );
}

#[test]
fn the_logger_may_call_the_engine() {
    pair(
        |peer| {
            let engine = open_with_logger(|engine| {
                engine.stats();
                HAS_LOGGED.store(true, SeqCst);
            });
            // If the logger is stuck under the engine's lock, dropping these would hang.
            let mut lost = std::mem::ManuallyDrop::new(lose(peer, &engine));
            await_warning();
            assert_lost(&failure(&mut lost.1), peer.pid());
        },
        wait_to_be_killed,
    );
}
