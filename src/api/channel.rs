//! The two ends of a channel.

use std::fmt;
use std::ptr::NonNull;
use std::time::Duration;

use super::buffer::{RecvBuffer, SendBuffer, owned};
use super::request::{Refused, Request, Returns};
use super::wait_set::sealed::{Watch, Watched};
use crate::engine::raw;
use crate::engine::waiting::Waiter;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol;
use crate::stats::ChannelStats;

/// The sending end of a one-way channel.
///
/// The k-th send with a tag lands in the k-th buffer posted with that tag. Tags do not wait for
/// each other. Any failure ends the channel for good, on both sides.
pub struct Sender(pub(crate) raw::Sender);

/// The receiving end of a one-way channel. See [`Sender`] for the order of messages.
pub struct Receiver(pub(crate) raw::Receiver);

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

/// What a [probe](Receiver::probe) tells of a message that waits for its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The tag to post the buffer with.
    pub tag: u32,
    /// The length of the message, and so the least that the buffer must hold.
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
    /// Sends the first `len` bytes of `buffer`.
    ///
    /// With an eager limit above 0, a send of at most the limit goes eagerly while credits last,
    /// and completes with no receive posted. Any other send waits for its receive and is not
    /// copied. A completed send is delivered, even if this side closes and exits at once.
    ///
    /// On tcp and shm, a small send made while others of the channel are open leaves with the next
    /// `test` or `wait` of any request, so that such sends share a packet. Without such a call it
    /// leaves within about 16 ms.
    ///
    /// # Errors
    /// The channel's failure, a `len` past the buffer's end, or
    /// [`Busy`](crate::ErrorKind::Busy) while 1,024 sends wait for their receives.
    #[inline]
    pub fn send<B: SendBuffer>(
        &self,
        buffer: B,
        len: usize,
        tag: u32,
    ) -> Result<Request<B>, Refused<B>> {
        let source =
            (buffer.view().slice(0..len)).and_then(|view| view.on(self.0.lease.engine.id()));
        let returns = Returns::unchanged(B::renew);
        let send = |source| match self.0.send_at_once(source, tag) {
            Some(record) => Ok(record),
            None => self.0.send(source, tag),
        };
        match source.and_then(send) {
            Ok(record) => {
                // SAFETY: the request is new, and of the lease's channel.
                Ok(unsafe { Request::new(self.0.lease.clone(), record, buffer, returns) })
            }
            Err(error) => Err(Refused::new(error, buffer)),
        }
    }

    /// Sends a copy of up to 64 KiB that need not be registered. The eager limit applies as to any
    /// send. The request may be dropped, at the price of not learning of a failure.
    ///
    /// # Errors
    /// As for [`Sender::send`], and [`InvalidInput`](crate::ErrorKind::InvalidInput) for more bytes.
    pub fn send_bytes(&self, bytes: &[u8], tag: u32) -> Result<Request<()>> {
        if bytes.len() > raw::BLOCK_LEN {
            let (len, most) = (bytes.len(), raw::BLOCK_LEN);
            let message = format!(
                "send_bytes copies at most {most} bytes, not {len}; use send, with a Buffer"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let (record, returns) = (self.0.send_copy(bytes, tag)?, Returns::unchanged(|()| true));
        // SAFETY: the request is new, and of the lease's channel.
        Ok(unsafe { Request::new(self.0.lease.clone(), record, (), returns) })
    }

    /// The eager limit in force, in payload bytes. At 0, eager is off.
    pub fn eager_max_size(&self) -> usize {
        self.0.with_channel(|channel| channel.limit())
    }

    /// The smaller of the two engines' eager limits, which is the most that
    /// [`Sender::set_eager_max_size`] takes.
    pub fn negotiated_eager_max_size(&self) -> usize {
        self.0.with_channel(|channel| channel.negotiated_limit())
    }

    /// Changes the eager limit for later sends, to anything from 0 up to the negotiated limit.
    /// Messages keep their order across the change.
    pub fn set_eager_max_size(&self, bytes: usize) -> Result<()> {
        self.0.with_channel(|channel| channel.set_limit(bytes))
    }

    /// What this end has sent. A rendezvous message counts once it has met its buffer.
    pub fn stats(&self) -> ChannelStats {
        self.0.with_channel(|channel| channel.stats())
    }

    /// Closes the channel, as dropping does. Sends that have not completed may fail.
    ///
    /// The call waits for the peer's engine to confirm that the completed sends have arrived, up to
    /// the peer timeout, and warns if it gives up. With sends open, or after an error, the close is
    /// an abort, which waits 5 s at most, and not for a peer that has missed its heartbeats.
    ///
    /// Once a future or a [`WaitSet`](crate::WaitSet) has been made on the engine, dropping a sender
    /// no longer waits: the close goes on in the background, and the engine's own close waits for
    /// the confirmation.
    pub fn close(mut self) {
        self.0.close();
    }
}

impl Receiver {
    /// Posts a buffer for the next message with `tag`. A longer message fails the channel with
    /// [`TooLong`](crate::ErrorKind::TooLong), and writes nothing.
    ///
    /// Messages that were sent before the sender closed or died can still be received.
    ///
    /// # Errors
    /// The channel's failure, or [`Busy`](crate::ErrorKind::Busy) while 1,024 buffers wait.
    #[inline]
    pub fn recv<B: RecvBuffer>(
        &self,
        buffer: B,
        tag: u32,
    ) -> Result<Request<Message<B>>, Refused<B>> {
        let message = Message::new(buffer, tag);
        let returns = Returns::<Message<B>> {
            fill: |message, record| message.len = record.sizes().sum(),
            renew: |message| message.buffer.renew(),
            owned_buffers: |it| owned(&it.buffer, it.tag).into_iter().collect(),
        };
        match self.post(std::slice::from_ref(&message)) {
            Ok(record) => {
                // SAFETY: the request is new, and of the lease's channel.
                Ok(
                    unsafe { Request::new(self.0.lease.clone(), record, message, returns) }
                        .numbered(),
                )
            }
            Err(error) => Err(Refused::new(error, message.buffer)),
        }
    }

    /// Posts 1 to 8 buffers, all or none, as one request that completes when all are filled.
    /// The same vector comes back, so reusing it saves an allocation.
    #[inline]
    #[allow(
        clippy::type_complexity,
        reason = "an alias would hide that the vector comes back"
    )]
    pub fn recv_group<B: RecvBuffer>(
        &self,
        group: Vec<Message<B>>,
    ) -> Result<Request<Vec<Message<B>>>, Refused<Vec<Message<B>>>> {
        let returns = Returns::<Vec<Message<B>>> {
            fill: |group, record| {
                (group.iter_mut().zip(record.sizes())).for_each(|(it, len)| it.len = len)
            },
            renew: |group| group.iter_mut().all(|message| message.buffer.renew()),
            owned_buffers: |group| {
                group
                    .iter()
                    .filter_map(|it| owned(&it.buffer, it.tag))
                    .collect()
            },
        };
        match self.post(&group) {
            Ok(record) => {
                // SAFETY: the request is new, and of the lease's channel.
                Ok(
                    unsafe { Request::new(self.0.lease.clone(), record, group, returns) }
                        .numbered(),
                )
            }
            Err(error) => Err(Refused::new(error, group)),
        }
    }

    #[inline]
    fn post<B: RecvBuffer>(&self, group: &[Message<B>]) -> Result<NonNull<protocol::Request>> {
        let engine = self.0.lease.engine.id();
        if let [only] = group
            && let Some(request) = self
                .0
                .recv_at_once(only.buffer.view().on(engine)?, only.tag)
        {
            return Ok(request);
        }
        (self.0).recv(
            group
                .iter()
                .map(|it| Ok((it.buffer.view().on(engine)?, it.tag))),
        )
    }

    /// Tells of the oldest message that waits for a buffer, whatever its tag and its path. The
    /// message stays where it is, and the next receive with its tag gets it. If none waits, this
    /// drives the engine. The call never blocks.
    ///
    /// A rendezvous message waits at its sender. So the first probe of a channel asks the sender to
    /// announce such messages from then on, which costs each of them one small packet.
    ///
    /// # Errors
    /// The channel's failure, once no message is left.
    pub fn probe(&self) -> Result<Option<Envelope>> {
        Ok(self.0.probe()?.map(|(tag, len)| Envelope { tag, len }))
    }

    /// Blocks until a [probe](Receiver::probe) finds a message, or fails with
    /// [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn probe_wait(&self, timeout: Duration) -> Result<Envelope> {
        let waiter = Waiter::for_thread(&self.0.lease.engine, Some(self.0.next_message()));
        waiter.wait(timeout, "the receiver's next message", || self.probe())
    }

    /// The negotiated eager limit, in payload bytes. The sender may use a lower one.
    pub fn eager_max_size(&self) -> usize {
        self.0.with_channel(|channel| channel.limit())
    }

    /// What has arrived at this end.
    pub fn stats(&self) -> ChannelStats {
        self.0.with_channel(|channel| channel.stats())
    }

    /// Closes the channel at once, as dropping does. Open receives fail, and messages that
    /// were not received are dropped.
    pub fn close(self) {}
}

impl Watched for Receiver {
    fn subject(&self) -> Option<Watch<'_>> {
        let (engine, subject) = (&self.0.lease.engine, self.0.next_message());
        Some(Watch { engine, subject })
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sender").field(&self.0.id).finish()
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receiver").field(&self.0.id).finish()
    }
}
