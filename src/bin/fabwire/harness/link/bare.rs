//! The baseline: plain `fi_send` and `fi_recv`, with the same buffers, depth and loops.

use std::ops::Range;

use anyhow::Result;
use fabwire::internal::Bare;
use fabwire::{Config, Device};

use super::{Exchange, Link};
use crate::harness::memory::Memory;
use crate::harness::workload::WINDOW;

/// Sends take the first [`WINDOW`] slots, and receives those after them.
pub struct BareLink {
    bare: Bare,
    device: Device,
}

impl BareLink {
    pub fn open(Memory { area, .. }: Memory, exchange: Exchange) -> Result<Self> {
        let device = Device::discover(&Config::from_env()?)?.swap_remove(0);
        // SAFETY: an area stays mapped for good.
        let mut bare = unsafe { Bare::open(&device, area.data, area.len, 2 * WINDOW) }?;
        bare.connect(&exchange(bare.address())?)?;
        Ok(Self { bare, device })
    }

    /// Drives the provider only for a request that is not known to be done.
    #[inline]
    fn test(&mut self, slot: usize) -> Result<Option<usize>> {
        if self.bare.finished(slot).is_none() {
            self.bare.poll()?;
        }
        Ok(self.bare.finished(slot))
    }

    #[inline]
    fn poll_unless(&mut self, is_posted: bool) -> Result<bool> {
        if !is_posted {
            self.bare.poll()?;
        }
        Ok(is_posted)
    }
}

impl Link for BareLink {
    // The endpoint asks for no ordering, and efa then gives none.
    const KEEPS_ORDER: bool = false;

    fn description(&self) -> String {
        format!("fi_send and fi_recv on {}", self.device.name())
    }

    fn longest_message(&self) -> usize {
        self.bare.longest_send()
    }

    #[inline]
    fn post_send(&mut self, slot: usize, payload: Range<usize>) -> Result<bool> {
        // SAFETY: the traffic leaves a range alone while it is posted.
        let is_posted = unsafe { self.bare.post_send(slot, payload) }?;
        self.poll_unless(is_posted)
    }

    #[inline]
    fn post_receive(&mut self, slot: usize, buffer: Range<usize>) -> Result<bool> {
        // SAFETY: as in `post_send`.
        let is_posted = unsafe { self.bare.post_recv(WINDOW + slot, buffer) }?;
        self.poll_unless(is_posted)
    }

    #[inline]
    fn test_send(&mut self, slot: usize) -> Result<bool> {
        Ok(self.test(slot)?.is_some())
    }

    #[inline]
    fn test_receive(&mut self, slot: usize) -> Result<Option<usize>> {
        self.test(WINDOW + slot)
    }
}
