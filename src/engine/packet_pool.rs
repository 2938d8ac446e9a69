//! Registered buffers for packets. No peer can write to them.

use super::rails::{Rails, Registrations};
use super::storage::zeroed;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Fabric, Local, MemoryKind, Rights};
use crate::protocol::limits::CONTROL_PACKET_SIZE;

/// The pool grows by this many buffers at a time.
const PACKETS_PER_CHUNK: usize = 16;

/// How many chunks stay after a burst, besides those of the posted receives.
const SPARE_CHUNKS: usize = 4;

const CACHE_LINE: usize = 64;

/// A packet buffer of the pool. Whoever took the buffer is its only user.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Packet {
    address: usize,
    chunk: usize,
}

impl Packet {
    /// The first `len` bytes.
    ///
    /// # Safety
    /// `len` is at most the pool's size. During `'a` the packet stays taken, and neither the
    /// provider nor another slice uses it.
    #[inline]
    pub unsafe fn bytes<'a>(self, len: usize) -> &'a mut [u8] {
        let start = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: the caller's promise. The pool has initialised the bytes.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }
}

struct Chunk {
    _storage: Vec<u8>,
    registrations: Registrations,
}

pub(super) struct PacketPool {
    size: usize,
    chunks: Vec<Chunk>,
    free: Vec<Packet>,
}

impl PacketPool {
    pub fn new(size: usize) -> Self {
        let (chunks, free) = Default::default();
        Self { size, chunks, free }
    }

    /// The length of each buffer.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// How much larger the pool is than it would be with eager off.
    pub fn eager_bytes(&self) -> usize {
        self.chunks.len() * PACKETS_PER_CHUNK * (self.size - CONTROL_PACKET_SIZE)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.free.is_empty()
    }

    /// A free buffer that stays in the pool, so it may be used only until the next call on the
    /// pool. [`PacketPool::keep_lent`] takes it out.
    #[inline(always)]
    pub fn lend(&self) -> Option<Packet> {
        self.free.last().copied()
    }

    #[inline(always)]
    pub fn keep_lent(&mut self) {
        self.free.pop();
    }

    #[inline]
    pub fn take(&mut self, rails: &mut Rails<impl Fabric>) -> Result<Packet> {
        self.free.pop().map_or_else(|| self.grow(rails), Ok)
    }

    #[cold]
    fn grow(&mut self, rails: &mut Rails<impl Fabric>) -> Result<Packet> {
        // An odd number of lines, so that the buffers' starts do not share a cache set.
        let stride = (self.size.div_ceil(CACHE_LINE) | 1) * CACHE_LINE;
        let mut storage = zeroed(stride * PACKETS_PER_CHUNK + CACHE_LINE)?;
        let range = (storage.as_mut_ptr().expose_provenance(), storage.len());
        if rails.are_closed() {
            return Err(Error::new(ErrorKind::Closed, "the engine is closed"));
        }
        // SAFETY: the chunk keeps the storage until it is deregistered or the endpoints close.
        let registrations = unsafe { rails.register(range, MemoryKind::Host, Rights::Local) }?;
        let (first, chunk) = (range.0.next_multiple_of(CACHE_LINE), self.chunks.len());
        self.chunks.push(Chunk {
            _storage: storage,
            registrations,
        });
        let packet = |index| Packet {
            address: first + index * stride,
            chunk,
        };
        self.free.reserve(self.chunks.len() * PACKETS_PER_CHUNK);
        self.free.extend((1..PACKETS_PER_CHUNK).rev().map(packet));
        Ok(packet(0))
    }

    #[inline]
    pub fn give_back(&mut self, packet: Packet) {
        self.free.push(packet);
    }

    /// The address and descriptor, for the provider of `rail`, of `len` bytes of a packet from
    /// `offset` on.
    #[inline]
    pub fn local(&self, packet: Packet, (offset, len): (usize, usize), rail: usize) -> Local {
        Local {
            address: packet.address + offset,
            len,
            descriptor: self.chunks[packet.chunk].registrations[rail].descriptor,
        }
    }

    /// Frees a few of the chunks that a burst has left. It does nothing while any buffer is in use
    /// but those of the `receives`, which lie in the first chunks.
    pub fn shrink(&mut self, receives: usize, rails: &mut Rails<impl Fabric>) -> Result<()> {
        let needed = receives.div_ceil(PACKETS_PER_CHUNK) + SPARE_CHUNKS;
        let kept = needed.max(self.chunks.len().saturating_sub(SPARE_CHUNKS));
        if self.free.len() + receives != self.chunks.len() * PACKETS_PER_CHUNK {
            return Ok(());
        }
        self.free.retain(|packet| packet.chunk < kept);
        while self.chunks.len() > kept
            && let Some(chunk) = self.chunks.pop()
        {
            rails.deregister(&chunk.registrations)?;
        }
        Ok(())
    }

    /// Lets go of the buffers. If an endpoint failed to close, they must be leaked.
    pub fn clear(&mut self, leak: bool) {
        let chunks = std::mem::take(&mut self.chunks);
        self.free.clear();
        if leak {
            std::mem::forget(chunks);
        }
    }
}
