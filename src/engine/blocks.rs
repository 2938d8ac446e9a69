//! Registered blocks of the engine's own, for the copies of sends from unregistered memory.

use crate::protocol::{Range, RegionId};

/// The length of a block, and so of the longest message.
pub(crate) const BLOCK_LEN: usize = 64 << 10;

/// How many unused blocks are kept after a burst.
const KEPT: usize = 4;

/// Copies fill the last block from its start. A block that no send uses is free.
#[derive(Default)]
pub(super) struct Blocks {
    all: Vec<Range>,
    /// How much of the last block is filled.
    filled: usize,
}

impl Blocks {
    pub fn add(&mut self, block: Range) {
        self.all.push(block);
        self.filled = 0;
    }

    /// Room for `len` bytes, or `None` if that needs another block.
    pub fn take(&mut self, len: usize, is_free: impl Fn(RegionId) -> bool) -> Option<Range> {
        if is_free(self.all.last()?.region) {
            self.filled = 0;
        } else if len > BLOCK_LEN - self.filled {
            let position = self.all.iter().position(|it| is_free(it.region))?;
            let block = self.all.swap_remove(position);
            self.add(block);
        }
        let block = *self.all.last()?;
        let address = block.address + self.filled;
        self.filled += len;
        Some(Range {
            address,
            len,
            ..block
        })
    }

    /// Removes a free block that is not needed. The last block stays, and so do `KEPT - 1` other
    /// free ones.
    pub fn pop_surplus(&mut self, is_free: impl Fn(RegionId) -> bool) -> Option<Range> {
        let (_, others) = self.all.split_last()?;
        let position = (0..others.len())
            .filter(|&at| is_free(others[at].region))
            .nth(KEPT - 1)?;
        Some(self.all.remove(position))
    }
}
