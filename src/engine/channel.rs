//! The two ends of a channel.

use super::Engine;
use super::buffer::{RecvBuffer, SendBuffer};
use super::request::{Refused, Request};
use crate::error::Result;
use crate::protocol::{ReceiverId, SenderId};
use crate::stats::ChannelStats;

/// The sending end of a one-way channel.
///
/// The k-th send with a tag lands in the k-th buffer posted with that tag. Tags do not wait for
/// each other. Any failure ends the channel for good, on both sides.
#[derive(Debug)]
pub struct Sender {
    engine: Engine,
    id: SenderId,
}

/// The receiving end of a one-way channel. See [`Sender`] for the order of messages.
#[derive(Debug)]
pub struct Receiver {
    engine: Engine,
    id: ReceiverId,
}

/// A receive buffer with its tag and, after the receive, the length of its message.
#[derive(Debug)]
#[non_exhaustive]
pub struct Message<B> {
    /// The buffer. The message is its first `len` bytes, and the rest is untouched.
    pub buffer: B,
    /// The tag that the buffer is for.
    pub tag: u32,
    /// The true size of the message.
    pub len: usize,
}

impl<B> Message<B> {
    /// A buffer to post in a [group](Receiver::recv_group).
    pub fn new(buffer: B, tag: u32) -> Self {
        let len = 0;
        Self { buffer, tag, len }
    }
}

impl Sender {
    pub(super) fn new(engine: Engine, id: SenderId) -> Self {
        Self { engine, id }
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.engine
    }

    pub(super) fn poll_connected(&self) -> Result<bool> {
        let mut core = self.engine.shared().lock();
        self.engine.shared().poll(&mut core);
        core.protocol.sender(self.id).is_connected()
    }

    /// Sends the first `len` bytes of `buffer`.
    ///
    /// With a limit above 0, a send of at most the limit goes eagerly while credits last, and
    /// completes with no receive posted. Any other waits for its receive and is not copied.
    /// A completed send is delivered, even if this side closes and exits at once.
    ///
    /// A small send made while others of the channel are open leaves with the next `test` or
    /// `wait`, so that they share a packet, or else within about 16 ms.
    ///
    /// # Errors
    /// The channel's failure, a `len` past the buffer's end, or
    /// [`Busy`](crate::ErrorKind::Busy) while 1,024 sends wait for their receives.
    #[inline(always)]
    pub fn send<B: SendBuffer>(
        &self,
        buffer: B,
        len: usize,
        tag: u32,
    ) -> Result<Request<B>, Refused<B>> {
        let shared = self.engine.shared();
        let source = buffer
            .view()
            .slice(0..len)
            .and_then(|view| view.on(shared.id));
        match source.and_then(|source| shared.lock().send(self.id, source, tag)) {
            Ok(id) => Ok(Request::new(&self.engine, id, buffer, |_, _| {})),
            Err(error) => Err(Refused::new(error, buffer)),
        }
    }

    /// The eager limit in force, in payload bytes. At 0, eager is off.
    pub fn eager_max_size(&self) -> usize {
        self.engine.shared().lock().protocol.sender(self.id).limit()
    }

    /// The smaller of the two engines' limits: the most that can be set.
    pub fn negotiated_eager_max_size(&self) -> usize {
        let mut core = self.engine.shared().lock();
        core.protocol.sender(self.id).negotiated_limit()
    }

    /// Changes the limit for later sends, from 0 up to the negotiated one. Order is kept.
    pub fn set_eager_max_size(&self, bytes: usize) -> Result<()> {
        let mut core = self.engine.shared().lock();
        core.protocol.sender(self.id).set_limit(bytes)
    }

    /// What this end has sent. A rendezvous message counts once it has met its buffer.
    pub fn stats(&self) -> ChannelStats {
        self.engine.shared().lock().protocol.sender(self.id).stats()
    }

    /// Closes the channel, as dropping does. Sends that have not completed may fail.
    ///
    /// It waits for the peer's engine to confirm that the completed ones have arrived: 5 s at
    /// most, and not for a peer that has been silent for 1.5 s.
    pub fn close(self) {}
}

impl Drop for Sender {
    fn drop(&mut self) {
        let shared = self.engine.shared();
        if !shared.is_inherited() {
            shared.lock().close_sender(self.id);
            shared.linger(|core| core.close_pending(self.id));
        }
    }
}

impl Receiver {
    pub(super) fn new(engine: Engine, id: ReceiverId) -> Self {
        Self { engine, id }
    }

    /// Posts a buffer for the next message with `tag`. A longer message fails the channel with
    /// [`TooLong`](crate::ErrorKind::TooLong), and writes nothing.
    ///
    /// Messages that were sent before the sender closed or died can still be received.
    ///
    /// # Errors
    /// The channel's failure, or [`Busy`](crate::ErrorKind::Busy) while 1,024 buffers wait.
    #[inline(always)]
    pub fn recv<B: RecvBuffer>(
        &self,
        buffer: B,
        tag: u32,
    ) -> Result<Request<Message<B>>, Refused<B>> {
        let message = Message::new(buffer, tag);
        match self.post(std::slice::from_ref(&message)) {
            Ok(id) => Ok(Request::new(&self.engine, id, message, |message, sizes| {
                message.len = sizes[0];
            })),
            Err(error) => Err(Refused::new(error, message.buffer)),
        }
    }

    /// Posts 1 to 8 buffers, all or none, as one request that completes when all are filled.
    /// The same vector comes back, so reusing it saves an allocation.
    #[inline(always)]
    #[allow(
        clippy::type_complexity,
        reason = "an alias would hide that the vector comes back"
    )]
    pub fn recv_group<B: RecvBuffer>(
        &self,
        group: Vec<Message<B>>,
    ) -> Result<Request<Vec<Message<B>>>, Refused<Vec<Message<B>>>> {
        match self.post(&group) {
            Ok(id) => Ok(Request::new(&self.engine, id, group, |group, sizes| {
                (group.iter_mut().zip(sizes)).for_each(|(message, &len)| message.len = len);
            })),
            Err(error) => Err(Refused::new(error, group)),
        }
    }

    #[inline(always)]
    fn post<B: RecvBuffer>(&self, group: &[Message<B>]) -> Result<crate::protocol::RequestId> {
        let shared = self.engine.shared();
        let buffers = (group.iter()).map(|m| Ok((m.buffer.view().on(shared.id)?, m.tag)));
        shared.lock().recv(self.id, buffers)
    }

    /// The negotiated eager limit, in payload bytes. The sender may use a lower one.
    pub fn eager_max_size(&self) -> usize {
        self.engine
            .shared()
            .lock()
            .protocol
            .receiver(self.id)
            .limit()
    }

    /// What has arrived at this end.
    pub fn stats(&self) -> ChannelStats {
        self.engine
            .shared()
            .lock()
            .protocol
            .receiver(self.id)
            .stats()
    }

    /// Closes the channel at once, as dropping does. Open receives fail, and messages that
    /// were not received are dropped.
    pub fn close(self) {}
}

impl Drop for Receiver {
    fn drop(&mut self) {
        if let Some(mut core) = self.engine.shared().lock_unless_inherited() {
            core.close_receiver(self.id);
        }
    }
}
