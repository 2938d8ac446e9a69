//! The pages from which messages are sent, and into which they are received.

use std::ops::Range;
use std::{io, ptr, slice};

use anyhow::{Context, Result, bail};

use super::payload::Content;

const PAGE: usize = 4096;
const CACHE_LINE: usize = 64;

/// Messages start at this many places in the source, in turn. So a message differs from its
/// neighbours, and from the one before it in its slot, though nothing is written per message.
pub const STARTS: u64 = 61;

/// A range of pages that stay mapped until the process ends, whatever a plugin does with them.
#[derive(Clone, Copy)]
pub struct Area {
    pub data: *mut u8,
    pub len: usize,
}

impl Area {
    /// Maps zeroed pages.
    pub fn new(len: usize) -> Result<Self> {
        // SAFETY: the kernel chooses the address.
        unsafe { Self::map(ptr::null_mut(), len, 0) }
    }

    /// # Safety
    /// With `MAP_FIXED`, the range is ours to replace.
    unsafe fn map(address: *mut u8, len: usize, flags: i32) -> Result<Self> {
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the caller's promise.
        let data = unsafe { libc::mmap(address.cast(), len, access, flags, -1, 0) };
        if data == libc::MAP_FAILED {
            let error = io::Error::last_os_error();
            return Err(error).context(format!("cannot map {len} bytes for messages"));
        }
        let data = data.cast();
        Ok(Self { data, len })
    }

    /// Unmaps the pages and maps zeroed ones in their place, as `free` and `malloc` may. A late
    /// access then shows in the data, where the kernel would hide one to a hole behind `EFAULT`.
    pub fn replace(self) -> Result<()> {
        // SAFETY: this range came from `new`, and nothing holds a reference into it.
        unsafe { Self::map(self.data, self.len, libc::MAP_FIXED) }.map(drop)
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len, "a part lies within its whole");
        let data = self.data.wrapping_add(offset);
        Self { data, len }
    }

    /// # Safety
    /// No request is open on the range, and nothing else refers to it, while the result lives.
    pub unsafe fn bytes<'a>(self) -> &'a mut [u8] {
        // SAFETY: the range is mapped for good, and the caller has it alone.
        unsafe { slice::from_raw_parts_mut(self.data, self.len) }
    }

    pub fn fill(self, content: Content) {
        // SAFETY: callers fill a range between its requests.
        content.fill(unsafe { self.bytes() });
    }

    /// The offset of the first byte that is not as `content` has it.
    pub fn first_difference(self, content: Content) -> Option<usize> {
        // SAFETY: callers check a range between its requests.
        content.first_difference(unsafe { self.bytes() })
    }

    /// Like a GPU, it may look during a transfer.
    pub fn byte(self, offset: usize) -> u8 {
        // SAFETY: the byte is mapped, and any value is valid.
        unsafe { self.part(offset, 1).data.read_volatile() }
    }
}

/// The one area that a link registers: a source of noise to send, followed by slots.
#[derive(Clone, Copy)]
pub struct Memory {
    pub area: Area,
    source_len: usize,
}

impl Memory {
    /// A source for messages of up to `largest` bytes, and `room` bytes of slots.
    pub fn new(largest: usize, room: usize) -> Result<Self> {
        let source_len = (largest + STARTS as usize * CACHE_LINE).next_multiple_of(PAGE);
        let area = Area::new(source_len + room)?;
        area.part(0, source_len).fill(Content::Noise(0));
        Ok(Self { area, source_len })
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

    /// Checks that `slot`, on which no receive is open, starts with the bytes of `payload`.
    pub fn check(&self, slot: Range<usize>, payload: Range<usize>) -> Result<()> {
        let (len, content) = (payload.len(), Content::Noise(payload.start));
        let received = self.area.part(slot.start, len);
        if let Some(at) = received.first_difference(content) {
            let (got, sent) = (received.byte(at), content.byte(at));
            bail!("a message of {len} bytes is corrupt: byte {at} is {got:#04x}, not {sent:#04x}");
        }
        Ok(())
    }
}

/// The room that one slot takes. The extra page keeps slots of a power of two from sharing their
/// cache sets.
#[inline]
pub fn stride(capacity: usize) -> usize {
    capacity.next_multiple_of(PAGE) + PAGE
}
