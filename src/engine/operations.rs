//! The operations in the provider's hands: the context of each, and what it is for.

use std::ptr::NonNull;

use super::packet_pool::Packet;
use crate::fabric::{Context, Local};
use crate::protocol::{
    Delivery, Id, PeerId, PostedWrite, ReceiverId, RegionIndex, RequestIndex, SenderKey, Span,
};

const SLOTS_PER_CHUNK: usize = 64;

/// A part of a send, which holds the send's memory until it is finished.
pub(super) type SendPart = (Id<SenderKey>, RequestIndex);

/// Why bytes move between a packet buffer and device memory.
#[derive(Clone, Copy)]
pub(super) enum Goal {
    /// To put an eager message into its buffer.
    Place(ReceiverId, Delivery),
    /// To put the payload of an eager send into its packet.
    Stage(PeerId),
    /// To flush: the read returns only after earlier writes have landed.
    Flush(RequestIndex, RegionIndex),
}

/// An RDMA operation on our own memory.
#[derive(Clone, Copy)]
pub(super) struct DeviceCopy {
    pub goal: Goal,
    pub rail: usize,
    pub device: Span,
    pub packet: Packet,
    /// Where the bytes are in the packet.
    pub offset: usize,
}

/// A packet buffer that is posted on one rail again and again.
#[derive(Clone, Copy)]
pub(super) struct ReceiveBuffer {
    pub local: Local,
    pub rail: usize,
}

impl ReceiveBuffer {
    /// The packet of `len` bytes that has arrived in the buffer.
    ///
    /// # Safety
    /// The buffer is not posted during `'a`.
    #[inline(always)]
    pub unsafe fn bytes<'a>(self, len: usize) -> &'a [u8] {
        let start = std::ptr::with_exposed_provenance(self.local.address);
        // SAFETY: the caller's promise. The pool has initialised the whole buffer.
        unsafe { std::slice::from_raw_parts(start, len.min(self.local.len)) }
    }
}

#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Purpose {
    /// The slot is free.
    None,
    Receive(ReceiveBuffer),
    /// A packet, with its send's part if a payload follows the packet's own bytes from another
    /// region.
    Send(PeerId, Packet, Option<SendPart>),
    Write(PeerId, Id<SenderKey>, PostedWrite),
    Copy(DeviceCopy),
    /// A send or a write whose peer is gone, and whose part of its request has been ended. The
    /// operation may never complete.
    Orphaned(Option<Packet>),
}

/// The context comes first, so that its address is the slot's.
#[repr(C)]
struct Slot {
    context: Context,
    purpose: Purpose,
}

/// The context of an operation that was started and has not been freed.
#[derive(Clone, Copy)]
pub(super) struct Started(NonNull<Slot>);

impl Started {
    /// # Safety
    /// `context` came from [`Operations::next_context`], was started, and has not been freed.
    #[inline]
    pub unsafe fn from_context(context: NonNull<Context>) -> Self {
        Self(context.cast())
    }

    #[inline]
    pub fn context(self) -> NonNull<Context> {
        self.0.cast()
    }
}

/// Slots are reached through raw pointers only, because the provider writes to their contexts.
#[derive(Default)]
pub(super) struct Operations {
    chunks: Vec<NonNull<[Slot; SLOTS_PER_CHUNK]>>,
    free: Vec<NonNull<Slot>>,
}

// SAFETY: the table owns its slots, and `Started` is only used with its table at hand.
unsafe impl Send for Operations {}
// SAFETY: as above.
unsafe impl Send for Started {}

impl Operations {
    /// The context for a post. If the provider takes it, [`Operations::start`] must follow.
    #[inline]
    pub fn next_context(&mut self) -> NonNull<Context> {
        match self.free.last() {
            Some(slot) => slot.cast(),
            None => self.grow(),
        }
    }

    #[cold]
    fn grow(&mut self) -> NonNull<Context> {
        let slots = std::array::from_fn(|_| Slot {
            context: Context::default(),
            purpose: Purpose::None,
        });
        let chunk = NonNull::from(Box::leak(Box::new(slots)));
        self.chunks.push(chunk);
        self.free.reserve(self.chunks.len() * SLOTS_PER_CHUNK);
        self.free.extend(Self::slots(chunk));
        self.next_context()
    }

    fn slots(chunk: NonNull<[Slot; SLOTS_PER_CHUNK]>) -> impl Iterator<Item = NonNull<Slot>> {
        // SAFETY: each index is within the chunk.
        (0..SLOTS_PER_CHUNK).map(move |index| unsafe { chunk.cast::<Slot>().add(index) })
    }

    /// Takes the context that [`Operations::next_context`] gave.
    #[inline]
    pub fn start(&mut self, purpose: Purpose) -> Started {
        let started = Started(self.free.pop().expect("`next_context` came first"));
        *self.purpose(started) = purpose;
        started
    }

    #[inline]
    pub fn purpose(&mut self, Started(slot): Started) -> &mut Purpose {
        // SAFETY: the slot lives as long as the table, and the provider has only its context.
        unsafe { &mut (*slot.as_ptr()).purpose }
    }

    #[inline]
    pub fn free(&mut self, started: Started) {
        *self.purpose(started) = Purpose::None;
        self.free.push(started.0);
    }

    /// The operation that a failure names. Providers also report contexts of their own.
    pub fn find(&mut self, context: NonNull<Context>) -> Option<Started> {
        let slot = self.chunks.iter().find_map(|&chunk| {
            let offset = context.addr().get().wrapping_sub(chunk.addr().get());
            let slot = Self::slots(chunk).nth(offset / size_of::<Slot>());
            slot.filter(|_| offset.is_multiple_of(size_of::<Slot>()))
        });
        (slot.map(Started)).filter(|&started| !matches!(self.purpose(started), Purpose::None))
    }

    /// The operations for whose purpose `picks` is true.
    pub fn select(&mut self, picks: impl Fn(&Purpose) -> bool) -> Vec<Started> {
        let slots = self.chunks.clone().into_iter().flat_map(Self::slots);
        (slots.map(Started).filter(|&it| picks(self.purpose(it)))).collect()
    }

    /// Gives up the contexts, because an endpoint that failed to close may write to them.
    pub fn leak(&mut self) {
        (self.chunks, self.free) = Default::default();
    }
}

impl Drop for Operations {
    fn drop(&mut self) {
        for chunk in self.chunks.drain(..) {
            // SAFETY: `grow` leaked this box. The endpoints have closed, or `leak` was called.
            drop(unsafe { Box::from_raw(chunk.as_ptr()) });
        }
    }
}
