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
    /// Like `Ended`, but after a failure the wait goes on until the peer has let go of the buffers,
    /// or has been lost.
    Settled(usize),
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

impl Watcher {
    /// Whether the wait is over after a change. `is_ready` tells whether [`Until::Ready`] holds.
    pub fn is_over(&self, is_ready: bool, is_peer_lost: bool) -> bool {
        let request = self.request.as_deref();
        match self.until {
            Until::Ended(_) => request.is_none_or(|it| !it.is_pending()),
            Until::Settled(_) => {
                request.is_none_or(|it| it.parts() == 0 || is_peer_lost && !it.is_pending())
            }
            Until::Ready => is_ready,
            Until::Changed => true,
        }
    }
}

/// The callers that sleep. A waker is foreign code, so none is cloned, woken or dropped under the
/// lock.
#[derive(Default)]
pub(super) struct Watchers {
    pub by_place: HashMap<Place, Vec<Watcher>>,
    /// The senders that are watched [`Until::Changed`].
    pub until_tick: Vec<SenderId>,
}
