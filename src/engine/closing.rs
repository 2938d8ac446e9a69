//! Closing channels, listeners and the engine. Each `*_wait` method tells whether to go on polling.

use std::fmt;
use std::time::Duration;

use super::core::Core;
use super::operations::Purpose;
use super::{dead_peers, packets};
use crate::error::{Error, ErrorKind};
use crate::fabric::Fabric;
use crate::protocol::close::{self, Shutdown, Wait};
use crate::protocol::{ListenerId, Place, ReceiverId, SenderId};

/// How long a closing engine lets its last operations end. A NIC drops what it has yet to send when
/// the endpoint closes, and the peer would then wait for our goodbye.
const LAST_PACKETS: Duration = Duration::from_millis(20);

/// What requests fail with after an orderly close.
pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the engine is closed")
}

pub(super) fn closed_for(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Closed, format!("the engine was closed: {cause}"))
}

/// A sender that has been closed.
#[derive(Clone, Copy)]
pub(super) struct ClosedSender {
    id: SenderId,
    is_abort: bool,
}

impl<F: Fabric> Core<F> {
    pub(super) fn close_listener(&mut self, id: ListenerId) {
        self.common.note_change(Place::Listener(id));
        for receiver in self.common.listeners.close(id) {
            self.close_receiver(receiver);
            self.forget_receiver(receiver);
        }
    }

    pub(super) fn close_receiver(&mut self, id: ReceiverId) {
        self.with_peer(id.peer, |peer, common| {
            close::close_receiver(peer, id, common)
        });
    }

    /// Lets a closed receiver be freed. Its requests must not be used again.
    pub(super) fn forget_receiver(&mut self, id: ReceiverId) {
        close::forget_receiver(&mut self.peers.table[id.peer], id, &mut self.common);
    }

    pub(super) fn close_sender(&mut self, id: SenderId) -> ClosedSender {
        // Posts the sends that wait to be gathered, which the close would otherwise fail.
        self.with_peer(id.peer, |_, _| ());
        let is_abort = self.with_peer(id.peer, |peer, common| {
            close::close_sender(peer, id, common)
        });
        let is_abort = is_abort || close::begins_abort(&self.peers, id, &self.common);
        ClosedSender { id, is_abort }
    }

    /// Like [`Core::forget_receiver`], for a sender.
    pub(super) fn forget_sender(&mut self, id: SenderId) {
        close::forget_sender(&mut self.peers.table[id.peer], id, &mut self.common);
    }

    /// Whether the peer may yet confirm that the sender's completed sends have arrived.
    pub(super) fn sender_wait(&mut self, ClosedSender { id, is_abort }: ClosedSender) -> Wait {
        let wait = close::sender_wait(&self.peers.table[id.peer], id, is_abort, &self.common);
        while wait != Wait::Over
            && let Some(peer) = close::ask_next_to_confirm(&mut self.peers, &mut self.common)
        {
            if let Some(peer) = self.peers.table.get_mut(peer) {
                self.transmitter.list(peer);
            }
        }
        wait
    }

    /// Warns if the wait for a sender has ended without the confirmation.
    pub(super) fn stop_waiting_for(&mut self, ClosedSender { id, .. }: ClosedSender) {
        let peer = &mut self.peers.table[id.peer];
        if close::is_unconfirmed(peer, id) {
            close::warn_unconfirmed(peer, &mut self.common);
        }
    }

    /// Fails everything with `error`, and starts to close the channels.
    pub(super) fn begin_shutdown(&mut self, error: &Error) {
        if self.shutdown.is_none() {
            self.transmit_to_all();
            self.flushes.fail_all(error);
            self.shutdown = Some(Shutdown::begin(error, &mut self.peers, &mut self.common));
            self.transmit_to_all();
        }
    }

    fn transmit_to_all(&mut self) {
        (self.peers.table.ids().into_iter()).for_each(|id| self.with_peer(id, |_, _| ()));
    }

    /// Whether a peer may yet answer our goodbye.
    pub(super) fn shutdown_wait(&mut self) -> Wait {
        (self.shutdown.as_mut()).map_or(Wait::Over, |it| it.wait(&self.peers, &self.common))
    }

    /// Says goodbye to the peers whose channels have not settled. Returns how long the endpoints
    /// must stay open after that, for the provider's sake.
    pub(super) fn say_last_goodbyes(&mut self) -> Duration {
        if self.network.rails.are_closed() {
            return Duration::ZERO;
        }
        Shutdown::give_up(&mut self.peers, &mut self.common);
        self.transmit_to_all();
        match (self.peers.table.values()).all(|peer| peer.has_long_been_over(self.common.now)) {
            true => Duration::ZERO,
            false => self.network.rails.capabilities.quiet_before_close,
        }
    }

    /// Whether to poll on, `waited` after [`Core::say_last_goodbyes`] has returned `quiet_time`.
    pub(super) fn last_packets_wait(&self, waited: Duration, quiet_time: Duration) -> Wait {
        match waited < quiet_time || (waited < LAST_PACKETS && self.is_transmitting()) {
            true => Wait::Brief,
            false => Wait::Over,
        }
    }

    /// Closes the endpoints. Afterwards the network touches nothing.
    pub(super) fn finish_shutdown(&mut self) {
        if self.network.rails.are_closed() {
            return;
        }
        self.begin_shutdown(&closed());
        self.say_last_goodbyes();
        self.close_endpoints(&closed());
    }

    /// Closes the endpoints at once, and fails what is left with `error`.
    pub(super) fn close_endpoints(&mut self, error: &Error) {
        let (network, common) = (&mut self.network, &mut self.common);
        let error = common.close(error);
        self.receives.clear();
        let outcome = network.close();
        if let Err(failure) = &outcome {
            let message = format!("an endpoint did not close, so its memory is leaked: {failure}");
            common.warn(&Error::new(failure.kind(), message));
            self.memory.leak();
        }
        self.flushes.fail_all(&error);
        for peer in self.peers.table.values_mut() {
            peer.fail(&error, common);
            // A panic may have left a receive whose buffer is neither posted nor filled.
            (peer.channels.receivers.values()).for_each(|it| it.requests.fail_all(&error));
        }
        // If an endpoint failed to close, the operations were leaked and none is found here. Their
        // requests then keep their parts, and so their buffers.
        for started in self.network.operations.select(|_| true) {
            match *self.network.operations.purpose(started) {
                Purpose::Send(id, ..) | Purpose::Write(id, ..) => {
                    dead_peers::orphan(
                        &mut self.network,
                        started,
                        &mut self.peers.table[id],
                        &mut self.common,
                    );
                }
                Purpose::Copy(copy) => self.end_copy(copy.goal, Some(copy.packet), Some(&error)),
                _ => {}
            }
        }
        self.post_copies();
        for peer in self.peers.table.values_mut() {
            packets::drop_held(&mut self.network, peer, &mut self.common);
            if outcome.is_ok() {
                peer.fence(&mut self.common);
            }
        }
        self.transmitter = Default::default();
        self.network.pool.clear(false);
        self.memory
            .free_unused(&mut self.network.rails, &mut self.common);
    }
}

impl<F: Fabric> Drop for Core<F> {
    fn drop(&mut self) {
        self.finish_shutdown();
    }
}
