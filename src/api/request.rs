//! Operations under way, and operations that were refused.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use crate::engine::raw::Lease;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol;

/// How a request gives back its `T`.
pub(super) struct Returns<T> {
    /// Writes the sizes of received messages into it.
    pub fill: fn(&mut T, &protocol::Request),
    /// Gives its buffers fresh storage, and tells whether that could be done.
    pub renew: fn(&mut T) -> bool,
}

/// The engine's record of a request, which is released when this is dropped.
struct Record {
    request: NonNull<protocol::Request>,
    lease: Arc<Lease>,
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
}

impl Drop for Record {
    #[inline]
    fn drop(&mut self) {
        self.get().release();
    }
}

/// A send, receive or flush under way. It gives back a `T`, which holds its buffers.
///
/// Dropping it does not cancel it: the message is still sent or received, and the buffer is
/// freed once the network is done with it.
#[must_use = "a request gives its buffer back, or tells of its failure"]
pub struct Request<T> {
    /// `None` once the buffers have been given back.
    open: Option<(Record, T)>,
    returns: Returns<T>,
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
        let open = Some((Record { request, lease }, payload));
        Self { open, returns }
    }

    /// Drives the engine, and returns the result if the request has completed. It never blocks.
    ///
    /// # Errors
    /// The failure of the request's channel, the same on every call. After a result has been
    /// returned, [`ErrorKind::InvalidInput`].
    #[inline]
    pub fn test(&mut self) -> Result<Option<T>> {
        let (record, payload) = self.open.as_mut().ok_or_else(spent)?;
        if !record.lease.engine.test(record.get())? {
            return Ok(None);
        }
        (self.returns.fill)(payload, record.get());
        Ok(self.open.take().map(|(_, payload)| payload))
    }

    /// Polls until the request completes.
    ///
    /// # Errors
    /// As for [`Request::test`], or [`ErrorKind::TimedOut`], after which it is still pending.
    #[inline]
    pub fn wait(&mut self, timeout: Duration) -> Result<T> {
        if let Some(result) = self.test()? {
            return Ok(result);
        }
        let lease = self.open.as_ref().ok_or_else(spent)?.0.lease.clone();
        lease.engine.wait(timeout, "the request", || self.test())
    }

    /// Gives back the buffers of a failed request, with unspecified contents.
    ///
    /// None if it has not failed, or while the peer has yet to confirm that it has stopped; call
    /// again then. Once the peer is lost, a [`Buffer`](crate::Buffer) that it might still reach
    /// comes back with fresh storage. A [`RegionSlice`](crate::RegionSlice) comes back only when
    /// the peer is proven dead, its region is dropped, or the engine is closed.
    pub fn recover(&mut self) -> Option<T> {
        let (record, payload) = self.open.as_mut()?;
        let is_peer_lost = record.lease.poll_peer_lost();
        let is_safe = record.get().has_failed_quietly()
            || (is_peer_lost && record.get().outcome().is_err() && (self.returns.renew)(payload));
        self.open.take_if(|_| is_safe).map(|(_, payload)| payload)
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
    /// Why.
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
