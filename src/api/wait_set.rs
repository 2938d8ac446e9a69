//! Waiting for any of many requests, receivers and listeners, on one thread.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::task::Wake;
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;

use super::engine::Engine;
use crate::engine::raw;
use crate::engine::waiting::{Waiter, new_ticket};
use crate::error::{Error, ErrorKind, Result};

pub(super) mod sealed {
    use crate::engine::raw;

    /// What to wait for, and on which engine.
    pub struct Watch<'a> {
        pub(in crate::api) engine: &'a raw::Engine,
        pub(in crate::api) subject: raw::Subject,
    }

    pub trait Watched {
        /// `None` once the result has been given.
        fn subject(&self) -> Option<Watch<'_>>;
    }
}

/// What a [`WaitSet`] can watch.
///
/// | Type | Is ready when this has a result or an error |
/// |---|---|
/// | [`Request`](crate::Request) | [`test`](crate::Request::test) |
/// | [`Connecting`](crate::Connecting) | [`test`](crate::Connecting::test) |
/// | [`Listener`](crate::Listener) | [`accept`](crate::Listener::accept) |
/// | [`Receiver`](crate::Receiver) | [`probe`](crate::Receiver::probe) |
pub trait Watchable: sealed::Watched {}

impl<T: sealed::Watched> Watchable for T {}

/// The tickets that have become ready, and the thread that may sleep on them.
#[derive(Default)]
struct Inbox {
    tickets: VecDeque<u64>,
    sleeper: Option<Thread>,
}

/// The waker of one ticket. It does not hold the caller's key, because the progress thread may be
/// the one to drop a waker.
struct Entry {
    ticket: u64,
    inbox: Arc<Mutex<Inbox>>,
}

impl Wake for Entry {
    fn wake(self: Arc<Self>) {
        let mut inbox = self.inbox.lock();
        inbox.tickets.push_back(self.ticket);
        inbox.sleeper.iter().for_each(Thread::unpark);
    }
}

/// Tells which of many things of one engine are ready, by keys of the caller's choice.
///
/// A wait costs the same however many things are watched, and one poll of the engine serves them
/// all. `examples/server.rs` is a server that is built on it.
///
/// ```
/// # use std::time::Duration;
/// # use fabwire::{Buffer, Engine, Message, Request, Result};
/// /// Prints each message as it arrives.
/// fn print_all(engine: &Engine, mut receives: Vec<Request<Message<Buffer>>>) -> Result<()> {
///     let mut set = engine.wait_set();
///     for (index, receive) in receives.iter().enumerate() {
///         set.watch(receive, index)?;
///     }
///     for _ in 0..receives.len() {
///         let index = set.wait(Duration::from_secs(30))?;
///         let message = receives[index].test()?.expect("it is ready");
///         println!("{index}: {:?}", &message.buffer[..message.len]);
///     }
///     Ok(())
/// }
/// ```
pub struct WaitSet<K> {
    engine: raw::Engine,
    /// What has not been reported yet, by ticket.
    watched: HashMap<u64, (raw::Subject, K)>,
    inbox: Arc<Mutex<Inbox>>,
    /// The tickets that the last poll found ready. Their keys are given out before the next poll.
    ready: VecDeque<u64>,
}

impl Engine {
    /// Makes an empty set. From now on, [no drop](Engine) of a sender or of the engine waits for a
    /// peer, so that one frozen client cannot stop a server's thread.
    pub fn wait_set<K>(&self) -> WaitSet<K> {
        self.raw.forbid_blocking();
        let (watched, inbox, ready) = Default::default();
        WaitSet {
            engine: self.raw.clone(),
            watched,
            inbox,
            ready,
        }
    }
}

impl<K> WaitSet<K> {
    /// Reports `key` once, when `item` is ready. Watch a listener or a receiver again for its next
    /// channel or message.
    ///
    /// The key of an item that is dropped, or that gives its result meanwhile, may still be reported.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] for an item of another engine, or one that has given its result.
    pub fn watch(&mut self, item: &impl Watchable, key: K) -> Result<()> {
        let Some(watch) = item
            .subject()
            .filter(|it| it.engine.id() == self.engine.id())
        else {
            let message = "a wait set watches only what is open, and of its own engine";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        };
        let (ticket, inbox) = (new_ticket(), self.inbox.clone());
        self.watched.insert(ticket, (watch.subject, key));
        let waker = Arc::new(Entry { ticket, inbox }).into();
        self.engine.watch(watch.subject, ticket, waker);
        Ok(())
    }

    /// Returns a key whose item is ready, if any, in the order in which the items became ready. The
    /// call drives the engine only if no key is left from the last time that it did, and never
    /// blocks.
    pub fn test(&mut self) -> Option<K> {
        if self.ready.is_empty() {
            self.engine.poll();
            std::mem::swap(&mut self.ready, &mut self.inbox.lock().tickets);
        }
        let (_, key) = self.watched.remove(&self.ready.pop_front()?)?;
        Some(key)
    }

    /// Waits for a key, or fails with [`ErrorKind::TimedOut`].
    pub fn wait(&mut self, timeout: Duration) -> Result<K> {
        if let Some(key) = self.test() {
            return Ok(key);
        }
        self.inbox.lock().sleeper = Some(thread::current());
        let waiter = Waiter::for_thread(&self.engine, None);
        let key = waiter.wait(timeout, "everything in the wait set", || Ok(self.test()));
        self.inbox.lock().sleeper = None;
        key
    }
}

impl<K> Drop for WaitSet<K> {
    fn drop(&mut self) {
        for (&ticket, &(subject, _)) in &self.watched {
            self.engine.unwatch(subject, ticket);
        }
    }
}

impl<K> fmt::Debug for WaitSet<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WaitSet").finish_non_exhaustive()
    }
}
