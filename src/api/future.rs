//! Futures, for any runtime: they need only their waker.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

use super::buffer::{Buffer, Frozen};
use super::cancel::Cancelled;
use super::channel::{Envelope, Message, Receiver, Sender};
use super::connection::{Connecting, Listener};
use super::engine::Engine;
use super::region::RegionSlice;
use super::request::Request;
use super::wait_set::sealed::Watched;
use crate::engine::waiting::Waiter;
use crate::error::Result;

mod sealed {
    /// The results of those requests that can be dropped at any moment without losing a message.
    pub trait Awaitable {}
}
use sealed::Awaitable;

impl Awaitable for () {}
impl Awaitable for Buffer {}
impl Awaitable for Frozen {}
impl Awaitable for RegionSlice {}
impl Awaitable for Message<Buffer> {}
impl Awaitable for Vec<Message<Buffer>> {}
impl Awaitable for Cancelled<Buffer> {}
impl Awaitable for Vec<Cancelled<Buffer>> {}

/// `None` if there is nothing left to wait for.
fn waiter(item: &impl Watched) -> Option<Waiter> {
    item.subject()
        .map(|it| Waiter::for_future(it.engine, it.subject))
}

fn poll<T>(
    waiter: &mut Option<Waiter>,
    context: &mut Context<'_>,
    mut test: impl FnMut() -> Result<Option<T>>,
) -> Poll<Result<T>> {
    match waiter {
        Some(waiter) => waiter.poll(context, test),
        None => test().transpose().map_or(Poll::Pending, Poll::Ready),
    }
}

/// The future of a [`Request`], which `.await` makes.
///
/// Dropping the future, as `select!` and timeouts do, loses no message. A send goes on. A receive
/// is cancelled, and a message that has met its buffer goes to the next receive that is posted with
/// its tag, before any later message.
///
/// A receive into a [`RegionSlice`] has no such future, because fabwire cannot take a message out
/// of that memory again. Keep its request, and use [`Request::wait_async`].
#[must_use = "a future does nothing unless it is awaited"]
pub struct RequestFuture<T> {
    waiter: Option<Waiter>,
    request: Request<T>,
}

impl<T: Awaitable> IntoFuture for Request<T> {
    type Output = Result<T>;
    type IntoFuture = RequestFuture<T>;

    fn into_future(mut self) -> RequestFuture<T> {
        self.pass_messages_on();
        RequestFuture {
            waiter: waiter(&self),
            request: self,
        }
    }
}

impl<T> Unpin for RequestFuture<T> {}

impl<T> Future for RequestFuture<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let Self { waiter, request } = self.get_mut();
        poll(waiter, context, || request.test())
    }
}

impl<T> fmt::Debug for RequestFuture<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RequestFuture").field(&self.request).finish()
    }
}

impl<T> Request<T> {
    /// [`Request::wait`] as a future. Dropping the future leaves the request as it is.
    pub fn wait_async(&mut self) -> impl Future<Output = Result<T>> {
        let mut waiter = waiter(self);
        poll_fn(move |context| poll(&mut waiter, context, || self.test()))
    }
}

/// Dropping the future gives the connection up.
impl IntoFuture for Connecting {
    type Output = Result<Sender>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<Sender>> + Send>>;

    fn into_future(mut self) -> Self::IntoFuture {
        let mut waiter = waiter(&self);
        Box::pin(poll_fn(move |context| {
            poll(&mut waiter, context, || self.test())
        }))
    }
}

impl Listener {
    /// [`Listener::wait`] as a future. Dropping the future loses no channel.
    pub fn accept_async(&self) -> impl Future<Output = Result<Receiver>> {
        let mut waiter = waiter(self);
        poll_fn(move |context| poll(&mut waiter, context, || self.accept()))
    }
}

impl Receiver {
    /// [`Receiver::probe_wait`] as a future. Dropping the future loses no message.
    pub fn probe_async(&self) -> impl Future<Output = Result<Envelope>> {
        let mut waiter = waiter(self);
        poll_fn(move |context| poll(&mut waiter, context, || self.probe()))
    }
}

impl Sender {
    /// [`Sender::close`] as a future. The close begins at once, and goes on in the background if
    /// the future is dropped.
    pub fn close_async(mut self) -> impl Future<Output = ()> + Send + 'static {
        let closing = self.0.begin_close();
        let mut waiter = Waiter::for_future(&self.0.lease.engine, self.0.change());
        poll_fn(move |context| {
            let test = || Ok(closing.is_none_or(|it| self.0.poll_close(it)).then_some(()));
            waiter.poll(context, test).map(drop)
        })
    }
}

impl Engine {
    /// [`Engine::close`] as a future. The close begins at once, on a thread of its own.
    pub fn close_async(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        // Whether the engine has closed, and whom to tell.
        let state = Arc::new(Mutex::new((false, None::<Waker>)));
        let closers = state.clone();
        self.raw.close_in_background(move || {
            let (_, waker) = std::mem::replace(&mut *closers.lock(), (true, None));
            waker.into_iter().for_each(Waker::wake);
        });
        poll_fn(move |context| {
            let (is_closed, waker) = &mut *state.lock();
            *waker = (!*is_closed).then(|| context.waker().clone());
            if *is_closed {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
    }
}
