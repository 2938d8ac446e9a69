//! Workers are threads here, and talk to a real server on loopback.

mod launchers;
mod members;
mod ranks;
mod server;
mod wire;

use std::fmt::Debug;
use std::thread;
use std::time::Duration;

use super::{Job, Server, Worker};
use crate::{Config, ErrorKind, Result};

/// The timeout of a join that is meant to time out.
const BRIEF: Duration = Duration::from_millis(50);

/// A server, and the settings that lead to it.
fn serve() -> (Server, Config) {
    let server = Server::start(&Config::new()).unwrap();
    let config = Config::new().bootstrap(&server.address().to_string());
    (server, config)
}

/// Runs `work` on all items at once.
fn together<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let work = &work;
        let start = |item| scope.spawn(move || work(item));
        let threads: Vec<_> = items.into_iter().map(start).collect();
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

fn join_all(name: &str, config: &Config, world_size: usize) -> Vec<Worker> {
    together(0..world_size, |rank| {
        let job = Job::new(name, config).rank(rank, world_size);
        job.join().unwrap()
    })
}

#[track_caller]
fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}
