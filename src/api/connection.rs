//! Making channels: one side listens, the other connects. Neither blocks unless asked to.

use std::fmt;
use std::time::Duration;

use super::channel::{Receiver, Sender};
use super::engine::Engine;
use super::wait_set::sealed::{Watch, Watched};
use crate::engine::raw;
use crate::engine::waiting::Waiter;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::Handle;

/// Accepts channels from those who hold its [`Handle`]. Up to 1,024 may wait to be accepted.
///
/// Dropping the listener closes the channels that wait. The channels that were accepted go on.
pub struct Listener {
    raw: raw::Listener,
    handle: Handle,
}

/// A connection under way, to test, to wait for or to `.await`. Dropping it gives the connection
/// up.
#[derive(Debug)]
#[must_use = "a connection gives a sender, or tells of its failure"]
pub struct Connecting(Option<Sender>);

impl Engine {
    /// Starts to listen. The listener's side of each channel receives.
    pub fn listen(&self) -> Result<Listener> {
        let (raw, handle) = self.raw.listen()?;
        Ok(Listener { raw, handle })
    }

    /// Starts to connect to a listener, which may be this engine's own. This side sends.
    pub fn connect(&self, handle: &Handle) -> Result<Connecting> {
        Ok(Connecting(Some(Sender(self.raw.connect(handle)?))))
    }
}

impl Listener {
    /// What a peer needs to connect. Any number of peers may use the same handle.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// Drives the engine, and returns the oldest waiting channel, if any. It never blocks.
    pub fn accept(&self) -> Result<Option<Receiver>> {
        Ok(self.raw.accept()?.map(Receiver))
    }

    /// Blocks until a channel arrives, or fails with [`ErrorKind::TimedOut`].
    pub fn wait(&self, timeout: Duration) -> Result<Receiver> {
        let waiter = Waiter::for_thread(&self.raw.engine, Some(self.raw.next_channel()));
        waiter.wait(timeout, "the listener's next connection", || self.accept())
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.handle).finish()
    }
}

impl Connecting {
    fn pending(&self) -> Result<&Sender> {
        let message = "the connection has given its sender already";
        (self.0.as_ref()).ok_or_else(|| Error::new(ErrorKind::InvalidInput, message))
    }

    /// Drives the engine, and returns the sender once the peer's engine has agreed, which needs
    /// no call of `accept`. It never blocks.
    ///
    /// # Errors
    /// [`ErrorKind::Refused`] or [`ErrorKind::PeerLost`], the same on every call.
    pub fn test(&mut self) -> Result<Option<Sender>> {
        let connected = self.pending()?.0.poll_connected()?;
        Ok(self.0.take_if(|_| connected))
    }

    /// Blocks until connected. After [`ErrorKind::TimedOut`] the connection is still under way.
    pub fn wait(&mut self, timeout: Duration) -> Result<Sender> {
        let Sender(sender) = self.pending()?;
        let waiter = Waiter::for_thread(&sender.lease.engine, Some(sender.answer()));
        waiter.wait(timeout, "the connection", || self.test())
    }
}

impl Watched for Listener {
    fn subject(&self) -> Option<Watch<'_>> {
        let (engine, subject) = (&self.raw.engine, self.raw.next_channel());
        Some(Watch { engine, subject })
    }
}

impl Watched for Connecting {
    fn subject(&self) -> Option<Watch<'_>> {
        let Sender(sender) = self.0.as_ref()?;
        let (engine, subject) = (&sender.lease.engine, sender.answer());
        Some(Watch { engine, subject })
    }
}
