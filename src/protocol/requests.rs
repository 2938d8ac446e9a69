//! The record of each request, and the ring of them that a channel owns.
//!
//! A request never moves, so NCCL's request pointer is its address. Its fields are atomic so that
//! its holder can read a result, and release the request, without the engine's lock. Each field has
//! one writer at a time, so none needs more than plain loads and stores.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

use parking_lot::Mutex;

use super::limits::MAX_GROUP;
use super::regions::RegionIndex;
use crate::error::Error;

const PENDING: u8 = 0;
const DONE: u8 = 1;
/// The request has failed, and the network may still touch its memory.
const FAILING: u8 = 2;
const FAILED: u8 = 3;

/// The size of a buffer that was cancelled, or failed without a message.
const NO_MESSAGE: usize = usize::MAX;

/// A send, a receive of 1 to 8 buffers, or a flush.
#[derive(Default)]
pub(crate) struct Request {
    state: AtomicU8,
    /// Whether a caller still holds the request.
    held: AtomicBool,
    /// The number of buffers in the low byte, and the [note](Request::note) above it. So opening
    /// a request clears its note at no cost.
    buffers: AtomicU64,
    /// How many parts have yet to end: buffers to fill, and operations at the provider.
    parts: AtomicU32,
    /// The region that a send holds until its last part ends.
    source: AtomicU32,
    /// The tag of a send that was not done at once.
    tag: AtomicU32,
    /// The plugin's comm that made the request.
    #[cfg(feature = "nccl")]
    pub owner: std::sync::atomic::AtomicPtr<()>,
    sizes: [AtomicUsize; MAX_GROUP],
    error: Mutex<Option<Error>>,
}

impl Request {
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.state.load(Relaxed) == PENDING
    }

    /// Whether [`Request::outcome`] would give `true`.
    #[cfg(feature = "nccl")]
    #[inline]
    pub fn is_done(&self) -> bool {
        self.state.load(Acquire) == DONE
    }

    /// `Ok(true)` if the request is done, `Ok(false)` if it is pending, or else its error, which
    /// never changes. After `Ok(true)`, the data and the [sizes](Self::sizes) are there to read.
    #[inline]
    pub fn outcome(&self) -> Result<bool, Error> {
        match self.state.load(Acquire) {
            PENDING => Ok(false),
            DONE => Ok(true),
            _ => Err(self.failure()),
        }
    }

    /// The length of the message, unless the request has several buffers or none.
    #[cfg(feature = "nccl")]
    #[inline]
    pub fn only_size(&self) -> Option<usize> {
        (self.buffers() == 1).then(|| self.sizes[0].load(Relaxed))
    }

    /// The length of each message.
    #[inline]
    pub fn sizes(&self) -> impl ExactSizeIterator<Item = usize> {
        let sizes = self.sizes.iter().take(self.buffers().into());
        sizes.map(|size| size.load(Relaxed))
    }

    /// For a receive that is no longer pending, the length of the message in one buffer, if any.
    pub fn message_len(&self, buffer: u8) -> Option<usize> {
        // This load makes the sizes visible, which were stored before the state.
        self.state.load(Acquire);
        Some(self.sizes[usize::from(buffer)].load(Relaxed)).filter(|&len| len != NO_MESSAGE)
    }

    pub(super) fn set_no_message(&self, buffer: u8) {
        self.set_size(buffer, NO_MESSAGE);
    }

    #[inline(always)]
    fn buffers(&self) -> u8 {
        self.buffers.load(Relaxed) as u8
    }

    /// 56 bits in which [`inspection`](super::inspection) keeps its time stamp and flags. They are
    /// 0 in a request just opened.
    pub(super) fn note(&self) -> u64 {
        self.buffers.load(Relaxed) >> 8
    }

    pub(super) fn set_note(&self, note: u64) {
        (self.buffers).store(note << 8 | u64::from(self.buffers()), Relaxed);
    }

    #[inline]
    pub(super) fn set_tag(&self, tag: u32) {
        self.tag.store(tag, Relaxed);
    }

    pub(super) fn tag(&self) -> u32 {
        self.tag.load(Relaxed)
    }

    #[cold]
    fn failure(&self) -> Error {
        (self.error.lock().clone()).expect("a request gets its error before it fails")
    }

    /// Whether the request has failed, and the network is done with its memory.
    pub fn has_failed_quietly(&self) -> bool {
        self.state.load(Acquire) == FAILED
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.held.load(Acquire)
    }

    /// The holder lets go, and must not use the request again. A request that has not finished goes
    /// on.
    #[inline]
    pub fn release(&self) {
        self.held.store(false, Release);
    }

    #[inline]
    pub(super) fn set_size(&self, buffer: u8, len: usize) {
        self.sizes[usize::from(buffer) % MAX_GROUP].store(len, Relaxed);
    }

    #[inline]
    pub(super) fn set_source(&self, region: RegionIndex) {
        self.source.store(region.0, Relaxed);
    }

    #[inline]
    pub(super) fn source(&self) -> RegionIndex {
        RegionIndex(self.source.load(Relaxed))
    }

    #[inline]
    pub fn parts(&self) -> u32 {
        self.parts.load(Relaxed)
    }

    #[inline]
    pub fn add_part(&self) {
        self.parts.store(self.parts() + 1, Relaxed);
    }

    /// Ends one part, and returns whether that was the last.
    #[inline]
    pub fn finish_part(&self) -> bool {
        let left = self.parts() - 1;
        self.parts.store(left, Relaxed);
        if left == 0 {
            // `PENDING` becomes `DONE`, and `FAILING` becomes `FAILED`.
            self.state.store(self.state.load(Relaxed) + 1, Release);
        }
        left == 0
    }

    /// Fails a pending request. Its parts must still be finished.
    pub fn fail(&self, error: &Error) {
        if self.is_pending() && self.parts() > 0 {
            *self.error.lock() = Some(error.clone());
            self.state.store(FAILING, Release);
        }
    }

    #[inline]
    fn is_free(&self) -> bool {
        self.parts() == 0 && !self.is_held()
    }
}

/// A request's place in its ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestIndex(u32);

/// NCCL has at most 8 requests open on a connection.
const USUAL_LEN: usize = 8;

/// A ring that hands out requests in turn, stepping over those in use. It starts empty and grows,
/// so an idle channel stays small.
#[derive(Default)]
pub(crate) struct Requests {
    /// `Arc` only because moving a `Box` would invalidate the holders' pointers.
    ring: Vec<Arc<Request>>,
    /// The index of the request that was opened last.
    newest: Cell<usize>,
    /// How many requests were stepped over since the search last wrapped round to the ring's start.
    skipped: Cell<usize>,
}

/// A request that nobody uses. It stays free unless [`Vacant::open`] or [`Vacant::open_done`] is
/// called.
#[derive(Clone, Copy)]
pub(crate) struct Vacant<'a> {
    pub index: RequestIndex,
    request: &'a Request,
}

impl<'a> Vacant<'a> {
    /// Opens the request with one part for each of its `buffers`.
    #[inline(always)]
    pub fn open(self, buffers: usize) -> &'a Request {
        self.request.parts.store(buffers as u32, Relaxed);
        self.start(PENDING, buffers)
    }

    /// Opens the request as a send of `len` bytes that is done already.
    #[inline(always)]
    pub fn open_done(self, len: usize) -> &'a Request {
        self.request.set_size(0, len);
        self.start(DONE, 1)
    }

    #[inline(always)]
    fn start(self, state: u8, buffers: usize) -> &'a Request {
        self.request.state.store(state, Relaxed);
        self.request.held.store(true, Relaxed);
        self.request.buffers.store(buffers as u64, Relaxed);
        self.request
    }
}

impl Requests {
    /// Opens a request with one part for each of its `buffers`.
    pub fn open(&mut self, buffers: usize) -> (RequestIndex, &Request) {
        while self.newest_if_vacant().is_none() && self.next_vacant().is_none() {
            let len = self.ring.len();
            self.ring.resize_with((2 * len).max(1), Arc::default);
            (self.newest, self.skipped) = (len.into(), 0.into());
        }
        let index = RequestIndex(self.newest.get() as u32);
        let request = self.get(index);
        (index, Vacant { index, request }.open(buffers))
    }

    /// The request that was opened last, unless it is still in use.
    #[inline(always)]
    pub fn newest_if_vacant(&self) -> Option<Vacant<'_>> {
        let index = self.newest.get();
        let request = &**self.ring.get(index)?;
        let index = RequestIndex(index as u32);
        request.is_free().then_some(Vacant { index, request })
    }

    /// The newest request or the one after it, if that is free. The flag is true for the latter,
    /// which means that the caller has several requests open.
    #[inline(always)]
    pub fn vacant_at_once(&self) -> Option<(Vacant<'_>, bool)> {
        if let Some(newest) = self.newest_if_vacant() {
            return Some((newest, false));
        }
        let next = self.newest.get() + 1;
        // At the end of a round in which requests were skipped, the ring may have to grow.
        let wraps = next == self.ring.len() && self.skipped.get() == 0;
        let next = if wraps { 0 } else { next };
        let (index, request) = (RequestIndex(next as u32), &**self.ring.get(next)?);
        request.is_free().then(|| {
            self.newest.set(next);
            (Vacant { index, request }, true)
        })
    }

    /// Makes the next free request the newest. Gives `None` after a round that found at least half
    /// the ring in use. The ring must double then, so that a search costs a constant on average.
    #[cold]
    #[inline(never)]
    fn next_vacant(&self) -> Option<Vacant<'_>> {
        loop {
            let mut next = self.newest.get() + 1;
            if next >= self.ring.len() {
                if 2 * self.skipped.get() >= self.ring.len() {
                    return None;
                }
                (next, _) = (0, self.skipped.take());
            }
            self.newest.set(next);
            match self.newest_if_vacant() {
                None => self.skipped.update(|count| count + 1),
                vacant => return vacant,
            }
        }
    }

    #[inline(always)]
    pub fn get(&self, RequestIndex(index): RequestIndex) -> &Request {
        &self.ring[index as usize]
    }

    /// Finds the request at an address.
    pub fn find(&self, address: usize) -> Option<(RequestIndex, &Arc<Request>)> {
        let mut all = (0..).map(RequestIndex).zip(&self.ring);
        all.find(|(_, request)| Arc::as_ptr(request).addr() == address)
    }

    /// Whether the caller still holds the request that it made last, as it does in a burst.
    #[inline(always)]
    pub fn newest_is_held(&self) -> bool {
        (self.ring.get(self.newest.get())).is_some_and(|request| request.is_held())
    }

    /// Every request from this position in the ring on, open or not.
    pub(super) fn iter_from(
        &self,
        position: usize,
    ) -> impl Iterator<Item = (RequestIndex, &Request)> {
        let all = self.ring.iter().enumerate().skip(position);
        all.map(|(index, request)| (RequestIndex(index as u32), &**request))
    }

    /// The requests that have parts left.
    pub fn unfinished(&self) -> impl Iterator<Item = &Request> {
        let all = self.ring.iter().map(|request| &**request);
        all.filter(|request| request.parts() > 0)
    }

    pub fn fail_all(&self, error: &Error) {
        self.unfinished().for_each(|request| request.fail(error));
    }

    /// Frees the spare memory that a burst has left.
    pub fn shrink(&mut self) {
        while self.ring.len() > 2 * USUAL_LEN && self.ring.pop_if(|it| it.is_free()).is_some() {}
        self.ring.shrink_to(2 * USUAL_LEN);
    }

    pub fn are_finished(&self) -> bool {
        self.unfinished().next().is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_in_use_are_stepped_over_and_the_ring_stays_in_proportion() {
        let mut requests = Requests::default();
        let kept = Vec::from_iter((0..100).map(|_| requests.open(1).0));
        // Half are finished but held, and half released but unfinished.
        for (number, &index) in kept.iter().enumerate() {
            match number % 2 {
                0 => _ = requests.get(index).finish_part(),
                _ => requests.get(index).release(),
            }
        }
        for _ in 0..10_000 {
            let (index, request) = requests.open(1);
            assert!(!kept.contains(&index));
            request.finish_part();
            request.release();
        }
        assert!(requests.ring.len() <= 4 * kept.len());
    }
}
