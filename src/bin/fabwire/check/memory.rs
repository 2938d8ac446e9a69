//! Memory for the cases, and the bytes that they fill it with.

use std::sync::LazyLock;
use std::{io, ptr, slice};

use anyhow::{Result, ensure};

/// A prime, so that a misplaced piece of any usual size does not match.
const PERIOD: usize = 65_521;

/// Two periods of bytes that are never 0, which is what untouched memory holds.
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let byte = |index: u32| (index.wrapping_mul(0x9E37_79B1) >> 24) as u8 | 1;
    (0..PERIOD as u32).map(byte).collect::<Vec<_>>().repeat(2)
});
static ZEROES: [u8; PERIOD] = [0; PERIOD];

/// What a range should hold.
#[derive(Clone, Copy)]
pub enum Content {
    Zeroes,
    /// The payload of the message with this number.
    Message(usize),
}

impl Content {
    fn period(self) -> &'static [u8] {
        match self {
            Self::Zeroes => &ZEROES,
            Self::Message(number) => &PATTERN[number * 251 % PERIOD..][..PERIOD],
        }
    }
}

/// Zeroed pages. They stay mapped until the process ends, whatever the plugin does with them.
#[derive(Clone, Copy)]
pub struct Memory {
    pub data: *mut u8,
    pub len: usize,
}

impl Memory {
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
        ensure!(data != libc::MAP_FAILED, io::Error::last_os_error());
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

    pub fn fill(self, content: Content) {
        // SAFETY: the range is mapped, and no request is open on it.
        let bytes = unsafe { slice::from_raw_parts_mut(self.data, self.len) };
        for chunk in bytes.chunks_mut(PERIOD) {
            chunk.copy_from_slice(&content.period()[..chunk.len()]);
        }
    }

    /// The offset of the first byte that is not as `content` has it.
    pub fn first_difference(self, content: Content) -> Option<usize> {
        // SAFETY: the range is mapped, and no request is open on it.
        let bytes = unsafe { slice::from_raw_parts(self.data, self.len) };
        let expected = content.period();
        let mut chunks = bytes.chunks(PERIOD).enumerate();
        let (index, chunk) = chunks.find(|(_, chunk)| **chunk != expected[..chunk.len()])?;
        let within = chunk.iter().zip(expected).position(|(a, b)| a != b);
        Some(index * PERIOD + within.unwrap_or(0))
    }

    /// Whether a payload has reached this byte. Like a GPU, it may look during the transfer.
    pub fn is_written(self, offset: usize) -> bool {
        // SAFETY: the byte is mapped, and any value is valid.
        unsafe { self.part(offset, 1).data.read_volatile() != 0 }
    }
}
