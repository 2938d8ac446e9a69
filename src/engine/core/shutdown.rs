//! Ending things in bounded time: a sender, a registration, the engine.
//!
//! Each `*_pending` method tells whether to go on polling and ticking.

use std::time::Duration;

use super::Core;
use super::memory::MemoryId;
use crate::error::{Error, ErrorKind};
use crate::fabric::Fabric;
use crate::protocol::{HEARTBEAT_INTERVAL, LinkId, SenderId};

/// A peer that has missed this many heartbeats is not waited for. It is measured from the
/// last thing heard, so closing a thousand channels to a stopped peer waits once.
const PATIENCE: Duration = HEARTBEAT_INTERVAL.saturating_mul(3);

/// What requests fail with after an orderly close.
pub(crate) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the engine is closed")
}

impl<F: Fabric> Core<F> {
    fn is_worth_waiting_for(&self, link: LinkId) -> bool {
        (self.protocol.links().get(link)).is_none_or(|link| link.silence() < PATIENCE)
    }

    /// Whether a closed sender's peer may yet confirm that everything has arrived.
    pub fn close_pending(&self, id: SenderId) -> bool {
        (self.protocol.unconfirmed(id)).is_some_and(|link| self.is_worth_waiting_for(link))
    }

    /// Aborts the channels that use retired memory, and tells whether they may yet let go of
    /// it. If it is still registered when this says no, only closing the endpoints frees it.
    pub fn abort_pending(&mut self, id: MemoryId) -> bool {
        self.transmit();
        if !self.is_registered(id) || self.resources.is_closed() {
            return false;
        }
        let writers = self.writers_of(id.to_bits());
        let links = (self.protocol).abort_users(&mut self.resources, id.to_bits(), &writers);
        self.transmit();
        self.is_registered(id) && links.iter().all(|&link| self.is_worth_waiting_for(link))
    }

    /// Fails everything with `error`, and starts to close the channels.
    pub fn begin_shutdown(&mut self, error: &Error) {
        if self.protocol.check_open().is_ok() {
            self.protocol.begin_shutdown(&mut self.resources, error);
            self.transmit();
        }
    }

    /// Whether a peer may yet answer our goodbye. After its answer it sends nothing more,
    /// which makes closing safe on verbs, and nothing that we sent can be lost on tcp.
    pub fn shutdown_pending(&mut self) -> bool {
        self.protocol.say_goodbyes(false);
        self.transmit();
        let mut links = self.protocol.links().values();
        links.any(|link| link.is_talking() && link.silence() < PATIENCE)
    }

    /// Closes the endpoints. Afterwards the network touches nothing.
    pub fn finish_shutdown(&mut self) {
        if self.resources.is_closed() {
            return;
        }
        let closed = closed();
        self.begin_shutdown(&closed);
        let error = self.protocol.check_open().err().unwrap_or(closed);
        self.protocol.say_goodbyes(true);
        self.transmit();

        let outcomes = std::mem::take(&mut self.resources.rails).into_iter();
        let failure = outcomes.filter_map(|mut rail| rail.close().err()).last();
        let links = self.protocol.links().select(|_| true);
        if let Some(failure) = &failure {
            log::warn!("an endpoint did not close, so its memory is leaked: {failure}");
            self.resources.memory.leak();
            self.operations.leak();
            for link in links {
                self.protocol.fail_link(&mut self.resources, link, &error);
            }
        } else {
            for link in links {
                self.protocol.fence(&mut self.resources, link, &error);
            }
            self.abandon_writes(None);
            self.abandon_loopback(&error);
        }
        self.resources.packets.clear(failure.is_some());
    }
}

impl<F: Fabric> Drop for Core<F> {
    fn drop(&mut self) {
        self.finish_shutdown();
    }
}
