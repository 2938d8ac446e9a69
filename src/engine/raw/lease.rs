//! What the holder of a request keeps of its channel, and may ask of that channel.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Engine;
use crate::engine::shared::Core;
use crate::error::{Error, ErrorKind};
use crate::protocol::{Lifetime, Place, Range, ReceiverId, Request, SenderId};

impl Engine {
    /// A lease that keeps the requests of [`Engine::flush`] alive.
    pub fn lease(&self) -> Arc<Lease> {
        self.lease_on(End::None)
    }

    pub(super) fn lease_on(&self, end: End) -> Arc<Lease> {
        let engine = self.clone();
        let receives = AtomicU64::new(0);
        Arc::new(Lease {
            engine,
            end,
            receives,
        })
    }
}

pub(super) enum End {
    Sender(SenderId),
    Receiver(ReceiverId),
    None,
}

/// Keeps a channel's requests at their addresses, also after the channel has been closed.
pub(crate) struct Lease {
    pub engine: Engine,
    end: End,
    /// How many receives have been [counted](Lease::count_receive).
    receives: AtomicU64,
}

impl Lease {
    /// If `error` is the timeout of a wait, adds to it what `request` still waits for. Other errors
    /// stay as they are.
    #[cold]
    pub fn explain(&self, request: &Request, error: Error) -> Error {
        let cause = |core: &mut Core| match self.end {
            End::Sender(id) => core.peers.explain_send(id, request, core.common.now),
            End::Receiver(id) => core.peers.explain_receive(id, request, core.common.now),
            End::None => None,
        };
        let is_timeout = error.kind() == ErrorKind::TimedOut;
        match is_timeout.then(|| self.engine.shared.with(cause)).flatten() {
            Some(cause) => Error::new(ErrorKind::TimedOut, format!("{error}: {cause}")),
            None => error,
        }
    }

    pub fn place(&self) -> Place {
        match self.end {
            End::Sender(id) => Place::Sender(id),
            End::Receiver(id) => Place::Receiver(id),
            End::None => Place::Engine,
        }
    }

    /// Gives a receive its number, for [`Lease::abandon`].
    #[inline]
    pub fn count_receive(&self) -> u64 {
        self.receives.fetch_add(1, Relaxed)
    }

    /// See [`Core::cancel`].
    pub fn cancel(&self, request: &Request) {
        if let End::Receiver(id) = self.end {
            (self.engine.shared).with(|core| core.cancel(id, std::ptr::from_ref(request).addr()));
        }
    }

    /// Takes the place of [`Request::release`] for a receive whose messages must go to later
    /// receives. `posted` is its number from [`Lease::count_receive`].
    ///
    /// # Safety
    /// As for [`Core::abandon`].
    pub unsafe fn abandon(&self, (request, posted): (&Request, u64), buffers: &[(Range, u32)]) {
        if let End::Receiver(id) = self.end {
            let abandoned = self.receives.load(Relaxed);
            let request = (
                std::ptr::from_ref(request).addr(),
                Lifetime { posted, abandoned },
            );
            // SAFETY: the caller's promise.
            self.engine
                .clean_up(|core| unsafe { core.abandon(id, request, buffers) });
        }
    }

    /// See [`Core::is_peer_lost`].
    pub fn is_peer_lost(&self) -> bool {
        (self.engine.shared).with(|core| core.is_peer_lost(self.place()))
    }

    /// Drives the engine, and then answers as [`Lease::is_peer_lost`] does.
    pub fn poll_peer_lost(&self) -> bool {
        self.engine.poll();
        self.is_peer_lost()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        match self.end {
            End::Sender(id) => self.engine.clean_up(|core| core.forget_sender(id)),
            End::Receiver(id) => self.engine.clean_up(|core| core.forget_receiver(id)),
            End::None => {}
        }
    }
}
