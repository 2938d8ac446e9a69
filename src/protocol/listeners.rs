//! Listeners, and the channels that wait at each to be accepted.

use std::collections::VecDeque;

use super::frame::Reason;
use super::ids::{ListenerKey, ReceiverId};
use super::limits::MAX_BACKLOG;
use super::table::{Id, Table};

pub(crate) type ListenerId = Id<ListenerKey>;

struct Listener {
    nonce: u64,
    /// The channels that wait to be accepted. They are open already, so that neither side waits for
    /// the other's calls.
    backlog: VecDeque<ReceiverId>,
}

#[derive(Default)]
pub(crate) struct Listeners(Table<Listener, ListenerKey>);

impl Listeners {
    pub(super) fn open(&mut self, nonce: u64) -> ListenerId {
        let backlog = VecDeque::new();
        self.0.insert(Listener { nonce, backlog })
    }

    /// Whether a peer's new channel may join a backlog, or the code of a [`Reason`] why not.
    pub fn admit(&self, id: ListenerId, nonce: u64) -> Result<(), u8> {
        match self.0.get(id).filter(|listener| listener.nonce == nonce) {
            None => Err(Reason::NO_LISTENER),
            Some(listener) if listener.backlog.len() >= MAX_BACKLOG => Err(Reason::BACKLOG_FULL),
            Some(_) => Ok(()),
        }
    }

    pub fn enqueue(&mut self, id: ListenerId, receiver: ReceiverId) {
        self.0[id].backlog.push_back(receiver);
    }

    /// Whether the listener is open, and no channel waits at it.
    pub fn is_idle(&self, id: ListenerId) -> bool {
        self.0.get(id).is_some_and(|it| it.backlog.is_empty())
    }

    pub fn accept(&mut self, id: ListenerId) -> Option<ReceiverId> {
        self.0[id].backlog.pop_front()
    }

    /// Closes a listener, and returns the channels that were never accepted.
    pub fn close(&mut self, id: ListenerId) -> VecDeque<ReceiverId> {
        self.0.remove(id).map(|it| it.backlog).unwrap_or_default()
    }
}
