//! Operations under way, and operations that were refused.

use std::fmt;
use std::time::Duration;

use super::Engine;
use super::shared::Locked;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{RequestId, Status};

/// A send, receive or flush under way. It gives back a `T`, which holds its buffers.
///
/// Dropping it does not cancel it: the message is still sent or received, and the buffer is
/// freed once the network is done with it.
#[must_use = "a request gives its buffer back, or tells of its failure"]
pub struct Request<T> {
    engine: Engine,
    /// None once the buffers have been given back.
    open: Option<(RequestId, T)>,
    /// Writes the sizes of received messages into the result.
    fill: fn(&mut T, &[usize]),
}

impl<T> Request<T> {
    #[inline(always)]
    pub(super) fn new(
        engine: &Engine,
        id: RequestId,
        payload: T,
        fill: fn(&mut T, &[usize]),
    ) -> Self {
        Self {
            engine: engine.clone(),
            open: Some((id, payload)),
            fill,
        }
    }

    /// Drives the engine, and returns the result if the request has completed. It never blocks.
    ///
    /// # Errors
    /// The failure of the request's channel, the same on every call. After a result has been
    /// returned, [`ErrorKind::InvalidInput`].
    #[inline(always)]
    pub fn test(&mut self) -> Result<Option<T>> {
        let Some((id, payload)) = &mut self.open else {
            let message = "the request has given its result already";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        };
        let shared = self.engine.shared();
        let mut core = shared.lock();
        let is_pending = |core: &Locked| matches!(core.protocol.status(*id), Status::Pending);
        // Sending what has gathered may be all that this request needs.
        if is_pending(&core) && (!core.transmit() || is_pending(&core)) {
            shared.poll(&mut core);
        }
        match core.protocol.status(*id) {
            Status::Pending => return Ok(None),
            Status::Failed { error, .. } => return Err(error.clone()),
            Status::Done(sizes) => (self.fill)(payload, sizes),
        }
        core.protocol.release(*id);
        Ok(self.open.take().map(|(_, payload)| payload))
    }

    /// Polls until the request completes.
    ///
    /// # Errors
    /// As for [`Request::test`], or [`ErrorKind::TimedOut`], after which it is still pending.
    #[inline(always)]
    pub fn wait(&mut self, timeout: Duration) -> Result<T> {
        if let Some(result) = self.test()? {
            return Ok(result);
        }
        let engine = self.engine.clone();
        (engine.shared()).wait(timeout, "the request", || self.test())
    }

    /// Gives back the buffers of a failed request, with unspecified contents.
    ///
    /// None if it has not failed, or while a peer could still reach them. That ends when the
    /// peer confirms, when it is found dead, or when the engine closes; call again then.
    pub fn recover(&mut self) -> Option<T> {
        let &(id, _) = self.open.as_ref()?;
        let shared = self.engine.shared();
        let mut core = shared.lock();
        shared.poll(&mut core);
        let Status::Failed { quiet: true, .. } = core.protocol.status(id) else {
            return None;
        };
        core.protocol.release(id);
        self.open.take().map(|(_, payload)| payload)
    }
}

impl<T> Drop for Request<T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some((id, _)) = self.open
            && let Some(mut core) = self.engine.shared().lock_unless_inherited()
        {
            core.protocol.release(id);
        }
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let id = self.open.as_ref().map(|(id, _)| id);
        f.debug_tuple("Request").field(&id).finish()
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
