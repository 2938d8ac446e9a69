//! Cancelling a receive.

use super::buffer::{RecvBuffer, owned};
use super::channel::Message;
use super::request::{Request, Returns};
use crate::protocol;

/// A buffer of a cancelled receive, with its message if the cancellation came too late.
#[derive(Debug)]
#[non_exhaustive]
pub struct Cancelled<B> {
    /// The buffer. It is untouched unless `len` is `Some`, or the channel has failed.
    pub buffer: B,
    /// The tag that the buffer was for.
    pub tag: u32,
    /// The length of the message in the buffer, or `None` if there is no message.
    pub len: Option<usize>,
}

impl<B> Cancelled<B> {
    fn new(Message { buffer, tag, .. }: Message<B>) -> Self {
        let len = None;
        Self { buffer, tag, len }
    }
}

fn fill<B>(group: &mut [Cancelled<B>], record: &protocol::Request) {
    (0..)
        .zip(group)
        .for_each(|(part, it)| it.len = record.message_len(part));
}

/// Gives fresh storage to the buffers that have no message. A buffer that has its message is out of
/// the peer's reach, and keeps its bytes.
fn renew<B: RecvBuffer>(group: &mut [Cancelled<B>]) -> bool {
    (group.iter_mut()).all(|it| it.len.is_some() || it.buffer.renew())
}

impl<B: RecvBuffer> Request<Message<B>> {
    /// Takes the buffer back, or its message if that is already on its way. No message is lost: one
    /// that has not met the buffer goes to the next receive with its tag.
    ///
    /// The result is a request too, because a buffer that has been advertised needs the answer of
    /// the peer's engine. That takes one round trip, whatever the peer's program is doing. If the
    /// peer is lost first, the request fails, and [`Request::recover`] gives the buffer.
    ///
    /// Dropping that request passes a message in a [`Buffer`](crate::Buffer) on to the next
    /// receive. A message in a [`RegionSlice`](crate::RegionSlice) stays where it is.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use fabwire::{Buffer, ErrorKind, Receiver, Result};
    /// /// Gives the buffer back, with the length of its message if one came in time.
    /// fn try_receive(receiver: &Receiver, buffer: Buffer) -> Result<(Buffer, Option<usize>)> {
    ///     let mut request = receiver.recv(buffer, 0)?;
    ///     match request.wait(Duration::from_millis(10)) {
    ///         Ok(message) => Ok((message.buffer, Some(message.len))),
    ///         Err(error) if error.kind() == ErrorKind::TimedOut => {
    ///             let cancelled = request.cancel().wait(Duration::MAX)?;
    ///             Ok((cancelled.buffer, cancelled.len))
    ///         }
    ///         Err(error) => Err(error),
    ///     }
    /// }
    /// ```
    pub fn cancel(self) -> Request<Cancelled<B>> {
        let returns = Returns::<Cancelled<B>> {
            fill: |it, record| fill(std::slice::from_mut(it), record),
            renew: |it| renew(std::slice::from_mut(it)),
            owned_buffers: |it| owned(&it.buffer, it.tag).into_iter().collect(),
        };
        self.into_cancelled(Cancelled::new, returns)
    }
}

impl<B: RecvBuffer> Request<Vec<Message<B>>> {
    /// Cancels each buffer of a group, as for a single receive. Some may come back with a message
    /// and others without. This also gives the messages that a group had before its channel failed.
    pub fn cancel(self) -> Request<Vec<Cancelled<B>>> {
        let returns = Returns::<Vec<Cancelled<B>>> {
            fill: |group, record| fill(group, record),
            renew: |group| renew(group),
            owned_buffers: |group| {
                group
                    .iter()
                    .filter_map(|it| owned(&it.buffer, it.tag))
                    .collect()
            },
        };
        self.into_cancelled(
            |group| group.into_iter().map(Cancelled::new).collect(),
            returns,
        )
    }
}
