//! Byte vectors that are kept for reuse, so that holding a copy of a message allocates nothing.

/// The most bytes that are kept.
const KEPT_BYTES: usize = 2 << 20;

#[derive(Default)]
pub(crate) struct Spares {
    vectors: Vec<Vec<u8>>,
    bytes: usize,
}

impl Spares {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A copy of `start`, with room for `len` bytes in all. `None` if memory has run out.
    pub(super) fn copy(&mut self, start: &[u8], len: usize) -> Option<Vec<u8>> {
        let mut copy = self.vectors.pop_if(|_| len > 0).unwrap_or_default();
        self.bytes -= copy.capacity();
        copy.clear();
        copy.try_reserve_exact(len).ok()?;
        copy.extend_from_slice(start);
        Some(copy)
    }

    pub fn recycle(&mut self, copy: Vec<u8>) {
        if copy.capacity() > 0 && self.bytes + copy.capacity() <= KEPT_BYTES {
            self.bytes += copy.capacity();
            self.vectors.push(copy);
        }
    }
}
