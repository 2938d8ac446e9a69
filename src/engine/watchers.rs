//! The callers that sleep, and what each waits for.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Waker;

use crate::protocol::{Place, Request, SenderId};

/// What a caller waits for at a [`Place`].
#[derive(Clone, Copy)]
pub(crate) enum Until {
    /// The request at this address has completed or failed.
    Ended(usize),
    /// A sender is connected, a receiver has a message for a probe, or a listener has a channel.
    /// A failure counts too.
    Ready,
    /// Anything happens to a sender, or the clock moves.
    Changed,
}

pub(crate) type Subject = (Place, Until);

pub(super) struct Watcher {
    pub ticket: u64,
    pub waker: Waker,
    pub until: Until,
    pub request: Option<Arc<Request>>,
}

/// A waker is foreign code, so none is cloned, woken or dropped under the lock.
#[derive(Default)]
pub(super) struct Watchers {
    pub by_place: HashMap<Place, Vec<Watcher>>,
    /// The senders that are watched [`Until::Changed`].
    pub until_tick: Vec<SenderId>,
}
