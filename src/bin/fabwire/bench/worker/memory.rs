//! The one mapping from which every contender sends, and into which it receives.

use std::ops::Range;

use anyhow::{Context, bail};

use crate::bench::workload::{WINDOW, receive_capacity};

const PAGE: usize = 4096;
const CACHE_LINE: usize = 64;

/// Messages start at this many places in the source, in turn. So a message differs from its
/// neighbours, and from the one before it in its slot, though nothing is written per message.
pub const STARTS: u64 = 61;

/// Fixed random bytes to send, followed by [`WINDOW`] slots to receive into.
pub struct Memory {
    base: *mut u8,
    len: usize,
    source_len: usize,
}

impl Memory {
    /// Room for messages of up to `largest` bytes.
    pub fn new(largest: usize) -> anyhow::Result<Self> {
        let source_len = (largest + STARTS as usize * CACHE_LINE).next_multiple_of(PAGE);
        let len = source_len + WINDOW * stride(receive_capacity(largest));
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping touches no existing memory.
        let base = unsafe { libc::mmap(std::ptr::null_mut(), len, protection, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            let error = std::io::Error::last_os_error();
            return Err(error).context(format!("cannot map {len} bytes for messages"));
        }
        let base = base.cast();
        // SAFETY: the source lies in the mapping, which nobody else knows yet.
        let source = unsafe { std::slice::from_raw_parts_mut(base, source_len) };
        // Both ends hold the same source, so each knows what must arrive.
        fastrand::Rng::with_seed(1).fill(source);
        Ok(Self {
            base,
            len,
            source_len,
        })
    }

    pub fn base(&self) -> *mut u8 {
        self.base
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The payload of the message with this serial number.
    #[inline]
    pub fn payload(&self, serial: u64, len: usize) -> Range<usize> {
        let start = (serial % STARTS) as usize * CACHE_LINE;
        start..start + len
    }

    #[inline]
    pub fn slot(&self, slot: usize, capacity: usize) -> Range<usize> {
        let start = self.source_len + slot * stride(capacity);
        start..start + capacity
    }

    /// Checks that `slot` starts with the bytes of `payload`.
    ///
    /// # Safety
    /// No receive may be pending on the slot.
    pub unsafe fn check(&self, slot: Range<usize>, payload: Range<usize>) -> anyhow::Result<()> {
        let len = payload.len();
        assert!(slot.start + len <= self.len && payload.end <= self.source_len);
        // SAFETY: both lie in the mapping. The source is never written, and the slot not now.
        let bytes = |start| unsafe { std::slice::from_raw_parts(self.base.add(start), len) };
        let (got, sent) = (bytes(slot.start), bytes(payload.start));
        if got != sent {
            let at = got.iter().zip(sent).take_while(|(a, b)| a == b).count();
            let (got, sent) = (got[at], sent[at]);
            bail!("a message of {len} bytes is corrupt: byte {at} is {got:#04x}, not {sent:#04x}");
        }
        Ok(())
    }
}

/// The extra page keeps slots of a power of two from sharing their cache sets.
fn stride(capacity: usize) -> usize {
    capacity.next_multiple_of(PAGE) + PAGE
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `new`, and links borrow it while they use it.
        unsafe { libc::munmap(self.base.cast(), self.len) };
    }
}
