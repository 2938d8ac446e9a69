//! Listeners, and the two ends of a channel.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::lease::{End, Lease};
use super::{BLOCK_LEN, Engine, Subject, Until};
use crate::engine::closing::ClosedSender;
use crate::engine::shared::Shared;
use crate::error::Result;
use crate::fabric::random;
use crate::protocol::{
    Handle, ListenerId, Place, Range, ReceiverId, RecvChannel, Request, SendChannel, SenderId,
};

impl Engine {
    pub fn listen(&self) -> Result<(Listener, Handle)> {
        let nonce = random()?;
        let (id, handle) = self.shared.with(|core| core.common.listen(nonce))?;
        let engine = self.clone();
        Ok((Listener { engine, id }, handle))
    }

    /// Starts to connect. The sender must not send before it [is
    /// connected](Sender::poll_connected).
    pub fn connect(&self, handle: &Handle) -> Result<Sender> {
        let id = self.shared.with(|core| core.connect(handle))?;
        Ok(Sender {
            shared: self.shared.clone(),
            id,
            lease: self.lease_on(End::Sender(id)),
            is_closed: false,
        })
    }
}

pub(crate) struct Listener {
    pub engine: Engine,
    id: ListenerId,
}

impl Listener {
    /// The subject of a wait for a channel to accept.
    pub fn next_channel(&self) -> Subject {
        (Place::Listener(self.id), Until::Ready)
    }

    /// Drives the engine, and returns the oldest waiting channel, if any.
    pub fn accept(&self) -> Result<Option<Receiver>> {
        let shared = &self.engine.shared;
        let accepted = shared.with(|core| {
            shared.poll(core);
            core.common
                .check_open()
                .map(|()| core.common.listeners.accept(self.id))
        });
        Ok(accepted?.map(|id| Receiver {
            shared: shared.clone(),
            id,
            lease: self.engine.lease_on(End::Receiver(id)),
        }))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.engine.clean_up(|core| core.close_listener(self.id));
    }
}

/// A close of a sender that is under way, and when it began.
#[derive(Clone, Copy)]
pub(crate) struct Closing(ClosedSender, Instant);

/// Dropping a sender [closes](Sender::close) the channel. On an engine with futures or a wait set,
/// the drop only begins the close, and does not wait.
pub(crate) struct Sender {
    /// The same engine as the lease's, kept here to save following a pointer.
    shared: Arc<Shared>,
    pub id: SenderId,
    pub lease: Arc<Lease>,
    is_closed: bool,
}

impl Sender {
    pub fn with_channel<T>(&self, call: impl FnOnce(&mut SendChannel) -> T) -> T {
        let id = self.id;
        (self.shared).with(|core| call(&mut core.peers.table[id.peer].channels.senders[id.entry]))
    }

    /// Drives the engine, and tells whether the peer's engine has accepted the channel.
    pub fn poll_connected(&self) -> Result<bool> {
        self.lease.engine.poll();
        self.with_channel(|channel| channel.is_connected())
    }

    /// Sends in the usual case. After `None` nothing was sent, and [`Sender::send`] sends the
    /// message or gives the error.
    #[inline(always)]
    pub fn send_at_once(&self, source: Range, tag: u32) -> Option<NonNull<Request>> {
        self.shared.at_once(
            #[inline(always)]
            |core| core.send_at_once(&self.id, source, tag),
        )
    }

    /// Sends on the general path. The request lives until it is released, or the lease is dropped.
    #[inline(never)]
    pub fn send(&self, source: Range, tag: u32) -> Result<NonNull<Request>> {
        self.shared.with(|core| core.send(self.id, source, tag))
    }

    /// Like [`Sender::send`], for a copy of at most [`BLOCK_LEN`] bytes.
    pub fn send_copy(&self, bytes: &[u8], tag: u32) -> Result<NonNull<Request>> {
        loop {
            if let Some(outcome) = self.shared.with(|core| core.send_copy(self.id, bytes, tag)) {
                return outcome;
            }
            let block = self.lease.engine.allocate(BLOCK_LEN)?;
            // SAFETY: the block is new, and the engine owns it.
            self.shared.with(|core| unsafe { core.add_block(block) });
        }
    }

    /// The subject of a wait for the peer to accept or reject the channel.
    pub fn answer(&self) -> Subject {
        (Place::Sender(self.id), Until::Ready)
    }

    /// The subject of a wait for anything that may end a close: a change of the channel, or a tick.
    pub fn change(&self) -> Subject {
        (Place::Sender(self.id), Until::Changed)
    }

    /// Starts to close the channel. `None` if the close has begun before, and in a forked child.
    pub fn begin_close(&mut self) -> Option<Closing> {
        let was_closed = std::mem::replace(&mut self.is_closed, true);
        let shared = self
            .lease
            .engine
            .unless_inherited()
            .filter(|_| !was_closed)?;
        Some(Closing(
            shared.with(|core| core.close_sender(self.id)),
            Instant::now(),
        ))
    }

    /// Drives the engine, and tells whether the wait of a close is over.
    pub fn poll_close(&self, Closing(closed, start): Closing) -> bool {
        let is_over =
            (self.shared).poll_close((start, Duration::ZERO), |core| core.sender_wait(closed));
        if is_over {
            self.shared.with(|core| core.stop_waiting_for(closed));
        }
        is_over
    }

    /// Closes the channel, and waits until completed sends are known to have arrived.
    pub fn close(&mut self) {
        if let Some(Closing(closed, _)) = self.begin_close() {
            self.shared
                .linger(Duration::ZERO, |core| core.sender_wait(closed));
            self.shared.with(|core| core.stop_waiting_for(closed));
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        match self.shared.may_block() {
            true => self.close(),
            false => _ = self.begin_close(),
        }
    }
}

/// Dropping a receiver closes the channel at once.
pub(crate) struct Receiver {
    /// The same engine as the lease's, kept here to save following a pointer.
    shared: Arc<Shared>,
    pub id: ReceiverId,
    pub lease: Arc<Lease>,
}

impl Receiver {
    pub fn with_channel<T>(&self, call: impl FnOnce(&RecvChannel) -> T) -> T {
        let id = self.id;
        (self.shared).with(|core| call(&core.peers.table[id.peer].channels.receivers[id.entry]))
    }

    /// See [`Core::probe`](crate::engine::core::Core::probe). This also drives the engine, unless a message waits already.
    pub fn probe(&self) -> Result<Option<(u32, usize)>> {
        let probe = || self.shared.with(|core| core.probe(self.id));
        match probe()? {
            None => self.lease.engine.poll(),
            found => return Ok(found),
        }
        probe()
    }

    /// The subject of a wait for a message that a probe would find.
    pub fn next_message(&self) -> Subject {
        (Place::Receiver(self.id), Until::Ready)
    }

    /// Posts one buffer in the usual case. After `None` nothing was posted, and [`Receiver::recv`]
    /// posts the buffer or gives the error.
    #[inline(always)]
    pub fn recv_at_once(&self, target: Range, tag: u32) -> Option<NonNull<Request>> {
        self.shared.at_once(
            #[inline(always)]
            |core| core.recv_at_once(&self.id, target, tag),
        )
    }

    /// Posts a group of buffers, each with its tag. The request lives as a send's does.
    #[inline(never)]
    pub fn recv(
        &self,
        buffers: impl ExactSizeIterator<Item = Result<(Range, u32)>>,
    ) -> Result<NonNull<Request>> {
        self.shared.with(|core| core.recv(self.id, buffers))
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        (self.lease.engine).clean_up(|core| core.close_receiver(self.id));
    }
}
