//! What channels share: requests, receive slots, write orders and the pool for eager messages.

use std::collections::VecDeque;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::frame::Target;
use super::limits::{MAX_GROUP, MAX_RAILS};
use super::link::{Link, LinkId};
use super::receiver::ReceiverId;
use super::sender::SenderId;
use super::table::{Id, Table};
use super::wire::Token;
use crate::error::Error;
use crate::stats::Profile;

pub(crate) type RequestId = Id<Request>;
pub(crate) type SlotId = Id<Slot>;

/// The pool keeps at most this much for reuse: more than one channel's credits can fill.
const KEPT_POOL_BYTES: usize = 16 << 20;

/// A range of registered memory, checked by the engine. An empty one refers to nothing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    /// The engine's id of the memory.
    pub memory: u64,
    pub address: usize,
    pub len: usize,
}

impl Span {
    pub const EMPTY: Self = Self {
        memory: 0,
        address: 0,
        len: 0,
    };
}

/// What the protocol needs from the engine while it runs.
pub(crate) trait Host {
    /// Keeps the span's memory alive until the matching [`Host::release`].
    fn hold(&mut self, span: Span);
    fn release(&mut self, span: Span);
    /// The bytes of a send's span, unless the CPU may not read them.
    fn read(&self, span: Span) -> Option<&[u8]>;
    /// Puts `bytes` at the start of a slot's span. False means later, by `handle_placed`.
    fn place(&mut self, slot: SlotId, span: Span, bytes: &[u8]) -> bool;
    /// Where a peer writes to reach the span on a rail.
    fn target(&self, span: Span, rail: usize) -> Target;
    fn describe(&self, address: &[u8]) -> String;
}

/// All that a channel touches besides itself.
pub(super) struct Context<'a, H> {
    pub link: &'a mut Link,
    pub ledger: &'a mut Ledger,
    pub host: &'a mut H,
}

#[derive(Clone, Copy)]
pub(super) enum Owner {
    Sender(SenderId),
    Receiver(ReceiverId),
    Engine,
}

pub(crate) struct Request {
    pub(super) owner: Owner,
    /// The link whose end fails it. A receive has none: its receiver fails the buffers that lack
    /// a message, and one whose message is still being placed needs no link.
    link: Option<LinkId>,
    /// Parts that have yet to finish. At 0 the network is done with the memory, even after
    /// a failure.
    pending: u8,
    /// Whether the caller has let go of it.
    released: bool,
    failure: Option<Error>,
    sizes: [usize; MAX_GROUP],
}

/// Where a request stands.
#[derive(Debug)]
pub(crate) enum Status<'a> {
    Pending,
    /// The size of each received message, in posting order.
    Done(&'a [usize; MAX_GROUP]),
    /// `quiet` tells whether the network is done with the request's memory.
    Failed {
        error: &'a Error,
        quiet: bool,
    },
}

impl Request {
    #[inline(always)]
    pub(super) fn status(&self) -> Status<'_> {
        let quiet = self.pending == 0;
        match &self.failure {
            Some(error) => Status::Failed { error, quiet },
            None if quiet => Status::Done(&self.sizes),
            None => Status::Pending,
        }
    }
}

/// One buffer of a receive.
pub(crate) struct Slot {
    pub(super) receiver: ReceiverId,
    pub(super) request: RequestId,
    /// Its position in its group.
    pub(super) part: usize,
    pub(super) span: Span,
    /// The writes that have landed in it, and their bytes.
    pub(super) pieces: usize,
    pub(super) filled: usize,
}

/// A rendezvous message that has met its buffer. The engine moves it.
#[derive(Debug)]
pub(crate) struct WriteOrder {
    pub link: LinkId,
    pub sender: SenderId,
    pub(super) request: RequestId,
    /// Never empty.
    pub source: Span,
    pub targets: ArrayVec<Target, MAX_RAILS>,
    pub token: Token,
    /// The buffer's number in its channel.
    pub number: u64,
    pub reserved: bool,
}

/// How a write order ended. Each gives the number of writes posted with CQ data.
#[derive(Clone, Copy, Debug)]
pub(crate) enum WriteEnd {
    /// The receiver learns of it from the CQ data.
    Signalled(u64),
    /// The bytes are in place, and the receiver has yet to be told.
    Delivered,
    /// Not all of it was posted, because the channel or the link is ending.
    Abandoned(u64),
}

#[derive(Default)]
pub(super) struct Ledger {
    pub requests: Table<Request>,
    pub slots: Table<Slot>,
    pub orders: VecDeque<WriteOrder>,
    pub profile: Option<Box<Profile>>,
    /// Kept up to date only while there is a profile.
    pub now: Duration,
    pool: Vec<Vec<u8>>,
    /// The capacity of the buffers in `pool`.
    pub pooled_bytes: usize,
}

pub(super) fn token_of(slot: SlotId) -> Token {
    Token::new(slot.index(), slot.generation())
}

impl Ledger {
    #[inline(always)]
    pub fn open(&mut self, owner: Owner, link: Option<LinkId>, parts: usize) -> RequestId {
        self.requests.insert(Request {
            owner,
            link,
            pending: parts as u8,
            released: false,
            failure: None,
            sizes: [0; MAX_GROUP],
        })
    }

    /// Fails a request that has not finished. The first failure stays.
    pub fn fail(&mut self, id: RequestId, error: &Error) {
        self.requests[id]
            .failure
            .get_or_insert_with(|| error.clone());
    }

    /// Fails the unfinished sends of a link, or every unfinished request.
    pub fn fail_all(&mut self, link: Option<LinkId>, error: &Error) {
        for request in self.requests.values_mut() {
            if request.pending > 0 && (link.is_none() || request.link == link) {
                request.failure.get_or_insert_with(|| error.clone());
            }
        }
    }

    /// One part of a request no longer needs its memory.
    #[inline(always)]
    pub fn finish(&mut self, id: RequestId) {
        let request = &mut self.requests[id];
        request.pending -= 1;
        if request.pending == 0 && request.released {
            self.requests.discard(id);
        }
    }

    /// The caller lets go of a request, finished or not.
    #[inline(always)]
    pub fn release(&mut self, id: RequestId) -> Owner {
        let request = &mut self.requests[id];
        request.released = true;
        let owner = request.owner;
        if request.pending == 0 {
            self.requests.discard(id);
        }
        owner
    }

    #[inline(always)]
    pub fn slot_of(&self, token: Token) -> Option<SlotId> {
        let slot = self.slots.id_at(token.index())?;
        (token_of(slot) == token).then_some(slot)
    }

    /// Ends a slot with what it was filled with.
    #[inline(always)]
    pub fn finish_slot(&mut self, id: SlotId, host: &mut impl Host) {
        let slot = &self.slots[id];
        let request = slot.request;
        host.release(slot.span);
        self.requests[request].sizes[slot.part] = slot.filled;
        self.slots.discard(id);
        self.finish(request);
    }

    /// A copy of an eager message that must wait.
    pub fn store(&mut self, payload: &[u8]) -> Vec<u8> {
        let mut copy = self.pool.pop().unwrap_or_default();
        self.pooled_bytes -= copy.capacity();
        copy.reserve_exact(payload.len());
        copy.extend_from_slice(payload);
        copy
    }

    pub fn recycle(&mut self, mut copy: Vec<u8>) {
        if copy.capacity() > 0 && self.pooled_bytes + copy.capacity() <= KEPT_POOL_BYTES {
            copy.clear();
            self.pooled_bytes += copy.capacity();
            self.pool.push(copy);
        }
    }
}
