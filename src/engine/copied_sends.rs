//! Sends from unregistered memory, through a copy in registered blocks of the engine's own.

use std::ptr::NonNull;

use super::core::Core;
use crate::error::Result;
use crate::fabric::Fabric;
use crate::protocol::{Range, Request, SenderId};

/// The most blocks that one tick deregisters.
const RETIRED_PER_TICK: usize = 8;

impl<F: Fabric> Core<F> {
    /// Sends a copy of at most `BLOCK_LEN` bytes. Gives `None` if that needs another block.
    pub(super) fn send_copy(
        &mut self,
        id: SenderId,
        bytes: &[u8],
        tag: u32,
    ) -> Option<Result<NonNull<Request>>> {
        let regions = &self.common.regions;
        let source = self.blocks.take(bytes.len(), |it| regions.uses(it) == 0)?;
        let start = std::ptr::with_exposed_provenance_mut::<u8>(source.address);
        // SAFETY: the promise given to `add_block`, and no send uses this part of the block.
        unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Some(self.send(id, source, tag))
    }

    /// Frees the blocks that a burst has left, a few at a time.
    pub(super) fn shrink_blocks(&mut self) {
        for _ in 0..RETIRED_PER_TICK {
            let regions = &self.common.regions;
            let Some(block) = self.blocks.pop_surplus(|it| regions.uses(it) == 0) else {
                return;
            };
            self.retire(block.region);
        }
    }

    /// # Safety
    /// `block` is `BLOCK_LEN` bytes of host memory that nothing else uses, and that live until
    /// their region is retired.
    pub(super) unsafe fn add_block(&mut self, block: Range) {
        self.blocks.add(block);
    }
}
