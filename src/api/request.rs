//! Requests that are under way, and calls that were refused.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::wait_set::sealed::{Watch, Watched};
use crate::engine::raw::{Lease, Until};
use crate::engine::waiting::Waiter;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::limits::MAX_GROUP;
use crate::protocol::{self, Range};

/// How a request gives back its `T`.
pub(super) struct Returns<T> {
    /// Writes the sizes of the received messages into the `T`.
    pub fill: fn(&mut T, &protocol::Request),
    /// Gives the buffers in the `T` fresh storage, and tells whether that could be done.
    pub renew: fn(&mut T) -> bool,
    /// The buffers of a receive with their tags, if the engine owns their memory. Otherwise none.
    pub owned_buffers: fn(&T) -> ArrayVec<(Range, u32), MAX_GROUP>,
}

impl<T> Returns<T> {
    /// For a request that receives nothing.
    pub fn unchanged(renew: fn(&mut T) -> bool) -> Self {
        Self {
            fill: |_, _| {},
            renew,
            owned_buffers: |_| ArrayVec::new(),
        }
    }
}

/// The engine's record of a request. Its holder must release or abandon it.
struct Record {
    request: NonNull<protocol::Request>,
    lease: Arc<Lease>,
    /// For a receive, its number among the channel's receives.
    number: u64,
}

// SAFETY: the record is made of atomics and a mutex.
unsafe impl Send for Record {}
// SAFETY: as above.
unsafe impl Sync for Record {}

impl Record {
    #[inline]
    fn get(&self) -> &protocol::Request {
        // SAFETY: the lease keeps the record in place until it is released.
        unsafe { self.request.as_ref() }
    }

    /// Whether the request has failed, and a live peer has yet to let go of its buffers.
    #[cold]
    fn awaits_peer(&self) -> bool {
        let request = self.get();
        request.outcome().is_err() && !self.lease.is_peer_lost() && !request.has_failed_quietly()
    }
}

/// What a request does beyond the plain waiting for its result.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Manner {
    Plain,
    /// Dropping the request abandons it, which passes its messages on to later receives.
    PassesOn,
    /// Like `PassesOn`, and the request gives its buffers back after a failure as after a success.
    Cancelled,
}

/// A send, receive or flush under way. It gives back a `T`, which holds its buffers.
///
/// Poll it with [`test`](Request::test), block on it with [`wait`](Request::wait), watch it in a
/// [`WaitSet`](crate::WaitSet), or `.await` it.
///
/// Dropping a request does not cancel it: the message is still sent or received, and the buffer is
/// freed once the network is done with it. So a receive that is dropped swallows a message. To
/// keep that message, [`cancel`](Request::cancel) the receive.
#[must_use = "a request gives its buffer back, or tells of its failure"]
pub struct Request<T> {
    /// `None` once the buffers have been given back.
    open: Option<(Record, T)>,
    returns: Returns<T>,
    manner: Manner,
}

#[cold]
fn spent() -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        "the request has given its result already",
    )
}

impl<T> Request<T> {
    /// # Safety
    /// `request` has just been opened on the lease's channel, and has no other holder.
    #[inline]
    pub(super) unsafe fn new(
        lease: Arc<Lease>,
        request: NonNull<protocol::Request>,
        payload: T,
        returns: Returns<T>,
    ) -> Self {
        let number = 0;
        let open = Some((
            Record {
                request,
                lease,
                number,
            },
            payload,
        ));
        Self {
            open,
            returns,
            manner: Manner::Plain,
        }
    }

    /// Notes that the request is the newest receive of its channel.
    #[inline]
    pub(super) fn numbered(mut self) -> Self {
        if let Some((record, _)) = &mut self.open {
            record.number = record.lease.count_receive();
        }
        self
    }

    pub(super) fn pass_messages_on(&mut self) {
        self.manner = self.manner.max(Manner::PassesOn);
    }

    pub(super) fn into_cancelled<U>(
        mut self,
        convert: fn(T) -> U,
        returns: Returns<U>,
    ) -> Request<U> {
        if let Some((record, _)) = &self.open {
            record.lease.cancel(record.get());
        }
        let open = self
            .open
            .take()
            .map(|(record, payload)| (record, convert(payload)));
        Request {
            open,
            returns,
            manner: Manner::Cancelled,
        }
    }

    /// Releases the record, and gives the buffers back.
    #[inline]
    fn finish(&mut self) -> Option<T> {
        let (record, payload) = self.open.take()?;
        record.get().release();
        Some(payload)
    }

    /// Whether [`Request::test`] would find nothing yet. This is one load from memory, and does not
    /// drive the engine: [`Engine::progress`](crate::Engine::progress) does so for all requests.
    #[inline]
    pub fn is_pending(&self) -> bool {
        (self.open.as_ref()).is_some_and(|(record, _)| {
            record.get().is_pending() || self.manner == Manner::Cancelled && record.awaits_peer()
        })
    }

    /// Drives the engine, and returns the result if the request has completed. It never blocks.
    ///
    /// # Errors
    /// The failure of the request's channel, the same on every call. After a result has been
    /// returned, [`ErrorKind::InvalidInput`].
    #[inline]
    pub fn test(&mut self) -> Result<Option<T>> {
        let (record, payload) = self.open.as_mut().ok_or_else(spent)?;
        match record.lease.engine.test(record.get()) {
            Ok(false) => return Ok(None),
            Ok(true) => {}
            Err(error) if self.manner == Manner::Cancelled => {
                let is_peer_lost = record.lease.poll_peer_lost();
                if !record.get().has_failed_quietly() {
                    return if is_peer_lost { Err(error) } else { Ok(None) };
                }
            }
            Err(error) => return Err(error),
        }
        (self.returns.fill)(payload, record.get());
        Ok(self.finish())
    }

    /// Blocks until the request completes. It polls for a millisecond at most, and then sleeps.
    ///
    /// # Errors
    /// As for [`Request::test`], or [`ErrorKind::TimedOut`], after which the request is still
    /// pending. The error then names the peer, and says what the request waits for.
    #[inline]
    pub fn wait(&mut self, timeout: Duration) -> Result<T> {
        if let Some(result) = self.test()? {
            return Ok(result);
        }
        let Watch { engine, subject } = self.subject().ok_or_else(spent)?;
        let outcome =
            Waiter::for_thread(engine, Some(subject)).wait(timeout, "the request", || self.test());
        outcome.map_err(|error| match &self.open {
            Some((record, _)) => record.lease.explain(record.get(), error),
            None => error,
        })
    }

    /// Gives back the buffers of a failed request, with unspecified contents.
    ///
    /// `None` if the request has not failed, or while the peer has yet to confirm that it has
    /// stopped writing; call again later. Once the peer is lost, a [`Buffer`](crate::Buffer) that
    /// the peer might still reach comes back with fresh storage. A
    /// [`RegionSlice`](crate::RegionSlice) comes back only when the peer is proven dead, its region
    /// is dropped, or the engine is closed.
    pub fn recover(&mut self) -> Option<T> {
        let (record, payload) = self.open.as_mut()?;
        let is_peer_lost = record.lease.poll_peer_lost();
        let is_quiet = record.get().has_failed_quietly();
        if !(is_quiet || is_peer_lost && record.get().outcome().is_err()) {
            return None;
        } else if self.manner == Manner::Cancelled {
            (self.returns.fill)(payload, record.get());
        }
        (is_quiet || (self.returns.renew)(payload)).then(|| self.finish())?
    }
}

impl<T> Watched for Request<T> {
    fn subject(&self) -> Option<Watch<'_>> {
        let (record, _) = self.open.as_ref()?;
        let until = match self.manner {
            Manner::Cancelled => Until::Settled(record.request.addr().get()),
            Manner::Plain | Manner::PassesOn => Until::Ended(record.request.addr().get()),
        };
        let (engine, subject) = (&record.lease.engine, (record.lease.place(), until));
        Some(Watch { engine, subject })
    }
}

impl<T> Drop for Request<T> {
    #[inline]
    fn drop(&mut self) {
        let Some((record, payload)) = &self.open else {
            return;
        };
        let buffers = (self.manner != Manner::Plain).then(|| (self.returns.owned_buffers)(payload));
        match buffers.filter(|buffers| !buffers.is_empty()) {
            // SAFETY: the buffers are the receive's, and their only owner is about to be dropped.
            Some(buffers) => unsafe {
                record
                    .lease
                    .abandon((record.get(), record.number), &buffers)
            },
            None => record.get().release(),
        }
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome = self.open.as_ref().map(|(record, _)| record.get().outcome());
        f.debug_struct("Request")
            .field("is_done", &outcome)
            .finish()
    }
}

/// A call that did nothing, with what it was given. `?` turns it into its [`Error`].
#[non_exhaustive]
pub struct Refused<T> {
    /// Why the call was refused.
    pub error: Error,
    /// The buffer or buffers, untouched.
    pub buffer: T,
}

impl<T> Refused<T> {
    pub(super) fn new(error: Error, buffer: T) -> Self {
        Self { error, buffer }
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

impl<T> From<Refused<T>> for std::io::Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error.into()
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Refused<T> {}
