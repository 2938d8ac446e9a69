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

    /// Room for `len` bytes, or `None` if that needs another block. Blocks that are not needed any
    /// more go to `surplus`.
    pub fn take(
        &mut self,
        len: usize,
        is_free: impl Fn(RegionId) -> bool,
        surplus: &mut Vec<Range>,
    ) -> Option<Range> {
        if is_free(self.all.last()?.region) {
            self.filled = 0;
        } else if len > BLOCK_LEN - self.filled {
            let mut free = Vec::from_iter(self.all.extract_if(.., |it| is_free(it.region)));
            surplus.extend(free.drain(free.len().min(KEPT)..));
            self.filled = free.first().map(|_| 0)?;
            self.all.extend(free);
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
}
