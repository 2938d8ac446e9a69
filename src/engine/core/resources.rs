//! The endpoints and the memory, as the protocol sees them.

use super::copy::copy_in_order;
use super::loopback::Loopback;
use super::memory::Registry;
use super::packets::PacketPool;
use crate::fabric::{Capabilities, Fabric};
use crate::protocol::{CONTROL_PACKET_SIZE, Host, SlotId, Span, Target};

/// The endpoints come first, so that they are dropped before the memory that they use.
pub(super) struct Resources<F> {
    /// Empty once closed.
    pub rails: Vec<F>,
    /// What every rail can do.
    pub capabilities: Capabilities,
    pub memory: Registry,
    pub packets: PacketPool,
    pub loopback: Loopback,
}

impl<F: Fabric> Resources<F> {
    /// Packets get `wanted_size`, or the longest that the rails like.
    pub fn new(rails: Vec<F>, wanted_size: usize) -> Self {
        let mut common = rails[0].capabilities().clone();
        for rail in rails.iter().map(F::capabilities) {
            common.inject_size = common.inject_size.min(rail.inject_size);
            common.packet_size = common.packet_size.min(rail.packet_size);
            common.max_write_size = common.max_write_size.min(rail.max_write_size);
            common.write_parts = common.write_parts.min(rail.write_parts);
            common.receive_depth = common.receive_depth.min(rail.receive_depth);
            common.write_data &= rail.write_data;
            common.cuda &= rail.cuda;
            common.dmabuf &= rail.dmabuf;
        }
        Self {
            rails,
            packets: PacketPool::new(wanted_size.min(common.packet_size.max(CONTROL_PACKET_SIZE))),
            capabilities: common,
            memory: Registry::default(),
            loopback: Loopback::default(),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.rails.is_empty()
    }
}

impl<F: Fabric> Host for Resources<F> {
    #[inline(always)]
    fn hold(&mut self, span: Span) {
        self.memory.hold(span);
    }

    #[inline(always)]
    fn release(&mut self, span: Span) {
        self.memory.release(&mut self.rails, span);
    }

    #[inline(always)]
    fn read(&self, span: Span) -> Option<&[u8]> {
        self.memory.read(span)
    }

    #[inline(always)]
    fn place(&mut self, slot: SlotId, span: Span, bytes: &[u8]) -> bool {
        assert!(bytes.len() <= span.len, "the receiver checks the length");
        if bytes.is_empty() {
            return true;
        }
        if !self.memory.of(span).is_host() {
            self.queue_placement(slot, span, bytes);
            return false;
        }
        // SAFETY: the span lies in host memory that is registered for receiving and belongs to
        // this receive alone. `bytes` is in a buffer of the engine's own.
        unsafe { copy_in_order(bytes, std::ptr::with_exposed_provenance_mut(span.address)) };
        true
    }

    #[inline(always)]
    fn target(&self, span: Span, rail: usize) -> Target {
        let (mut address, mut key) = (0, 0);
        if span.len > 0 {
            let memory = self.memory.of(span);
            address = memory.remote_address(span.address, rail);
            key = memory.registration(rail).key;
        }
        Target {
            address: address.into(),
            key: key.into(),
        }
    }

    fn describe(&self, address: &[u8]) -> String {
        (self.rails.first()).map_or_else(String::new, |rail| rail.describe(address))
    }
}
