//! The record of each request, and the ring of them that a channel owns.
//!
//! A request never moves, so NCCL's request pointer is its address. Its fields are atomic so that
//! its holder can read a result, and let go, without the engine's lock. Each field has one
//! writer at a time, so none needs more than plain loads and stores.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicUsize};

use parking_lot::Mutex;

use super::limits::MAX_GROUP;
use super::regions::RegionIndex;
use crate::error::Error;

const PENDING: u8 = 0;
const DONE: u8 = 1;
/// Failed, while the network may still touch its memory.
const FAILING: u8 = 2;
const FAILED: u8 = 3;

/// A send, a receive of 1 to 8 buffers, or a flush.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Request {
    state: AtomicU8,
    /// Whether a caller still holds the request.
    held: AtomicBool,
    buffers: AtomicU8,
    /// What the request still waits for: buffers to fill, and operations at the provider.
    parts: AtomicU32,
    /// The region that a send holds until its last part ends.
    source: AtomicU32,
    /// For the holder's own use.
    pub owner: AtomicPtr<()>,
    sizes: [AtomicUsize; MAX_GROUP],
    error: Mutex<Option<Error>>,
}

impl Request {
    #[inline]
    pub fn is_pending(&self) -> bool {
        self.state.load(Relaxed) == PENDING
    }

    /// Whether it is done, or its error, which stays the same once there is one. After `true`, the
    /// data and the [sizes](Self::sizes) are there to read.
    #[inline]
    pub fn outcome(&self) -> Result<bool, Error> {
        match self.state.load(Acquire) {
            PENDING => Ok(false),
            DONE => Ok(true),
            _ => Err(self.failure()),
        }
    }

    /// The length of each message.
    #[inline]
    pub fn sizes(&self) -> impl ExactSizeIterator<Item = usize> {
        let sizes = self.sizes.iter().take(self.buffers.load(Relaxed).into());
        sizes.map(|size| size.load(Relaxed))
    }

    #[cold]
    fn failure(&self) -> Error {
        (self.error.lock().clone()).expect("a request gets its error before it fails")
    }

    /// Whether it has failed, and the network is done with its memory.
    pub fn has_failed_quietly(&self) -> bool {
        self.state.load(Acquire) == FAILED
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.held.load(Acquire)
    }

    /// The holder's last use. A request that has not finished goes on.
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

    /// Returns whether that was the last part.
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
        !self.is_held() && self.parts() == 0
    }
}

/// A request's place in its ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestIndex(u32);

/// NCCL has at most 8 requests open on a connection.
const CHUNK: usize = 8;

/// Hands out requests in turn, stepping over those in use. It grows by whole chunks, from none,
/// so an idle channel stays small.
#[derive(Default)]
pub(crate) struct Requests {
    /// `Arc` only because moving a `Box` would invalidate the holders' pointers.
    chunks: Vec<Arc<[Request; CHUNK]>>,
    /// The request that was opened last.
    newest: usize,
    /// How many requests were found in use since the turn last came round.
    skipped: usize,
}

impl Requests {
    /// Opens a request with one part for each of its `buffers`.
    #[inline]
    pub fn open(&mut self, buffers: usize) -> (RequestIndex, &Request) {
        let next = self.newest + 1;
        self.newest = match self.chunks.get(next / CHUNK) {
            Some(chunk) if chunk[next % CHUNK].is_free() => next,
            _ => self.find_free(),
        };
        let request = self.get(RequestIndex(self.newest as u32));
        request.state.store(PENDING, Relaxed);
        request.held.store(true, Relaxed);
        request.buffers.store(buffers as u8, Relaxed);
        request.parts.store(buffers as u32, Relaxed);
        (RequestIndex(self.newest as u32), request)
    }

    /// Doubles the ring after a round that found more than half in use, so that a search costs
    /// a constant on average.
    #[inline(never)]
    fn find_free(&mut self) -> usize {
        let mut next = self.newest + 1;
        loop {
            let len = self.chunks.len() * CHUNK;
            if next >= len {
                next = 0;
                if 2 * std::mem::take(&mut self.skipped) > len || len == 0 {
                    self.chunks
                        .resize_with((2 * len / CHUNK).max(1), Arc::default);
                    return len;
                }
            }
            if self.get(RequestIndex(next as u32)).is_free() {
                return next;
            }
            self.skipped += 1;
            next += 1;
        }
    }

    #[inline]
    pub fn get(&self, RequestIndex(index): RequestIndex) -> &Request {
        &self.chunks[index as usize / CHUNK][index as usize % CHUNK]
    }

    /// Whether the caller still holds the request that it made last, as it does in a burst.
    #[inline]
    pub fn newest_is_held(&self) -> bool {
        let chunk = self.chunks.get(self.newest / CHUNK);
        chunk.is_some_and(|chunk| chunk[self.newest % CHUNK].is_held())
    }

    /// The requests that have parts left.
    pub fn unfinished(&self) -> impl Iterator<Item = &Request> {
        let all = self.chunks.iter().flat_map(|chunk| chunk.iter());
        all.filter(|request| request.parts() > 0)
    }

    pub fn fail_all(&self, error: &Error) {
        self.unfinished().for_each(|request| request.fail(error));
    }

    /// Gives back the memory of a burst.
    pub fn shrink(&mut self) {
        let is_free = |chunk: &Arc<[Request; CHUNK]>| chunk.iter().all(Request::is_free);
        while self.chunks.len() > 2 && self.chunks.pop_if(|chunk| is_free(chunk)).is_some() {}
        self.chunks.shrink_to(8);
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
        assert!(requests.chunks.len() * CHUNK <= 4 * kept.len());
    }
}
