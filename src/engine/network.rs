//! The endpoints with the buffers and contexts that they work on, and each peer's share of them.

use super::operations::Operations;
use super::packet_pool::PacketPool;
use super::rails::Rails;
use super::route::Route;
use crate::error::Result;
use crate::fabric::{Descriptor, Fabric, Local, Remote};
use crate::protocol::{Common, Span, Target};

/// A peer's share is the provider's free transmit entries divided by this. So peers that have
/// stopped leave room for the others, as long as there is an entry for each.
const SHARE_DIVISOR: usize = 32;

/// The most operations of one peer on each rail.
const LARGEST_SHARE: usize = 64;

/// Control packets may exceed a peer's share by this many.
const CONTROL_ALLOWANCE: usize = 8;

/// The endpoints come first, so that they are dropped before the memory that they use.
pub(super) struct Network<F> {
    pub rails: Rails<F>,
    pub pool: PacketPool,
    pub operations: Operations,
    /// How many sends and writes the provider has, for all peers together.
    pub in_flight: usize,
    /// Changes with each write and each packet with a body, sent or received.
    pub traffic: u64,
    pub traffic_at_tick: u64,
}

impl<F: Fabric> Network<F> {
    pub fn new(rails: Rails<F>, packet_size: usize) -> Self {
        Self {
            rails,
            pool: PacketPool::new(packet_size),
            operations: Operations::default(),
            in_flight: 0,
            traffic: 0,
            traffic_at_tick: 0,
        }
    }

    #[inline(never)]
    fn share(&self) -> usize {
        let rails = self.rails.endpoints.len().max(1);
        let entries = self.rails.capabilities.transmit_depth.saturating_mul(rails);
        (entries.saturating_sub(self.in_flight) / SHARE_DIVISOR).clamp(1, LARGEST_SHARE * rails)
    }

    #[inline]
    pub fn has_room_for_data(&self, route: &Route) -> bool {
        route.in_flight == 0 || route.in_flight < self.share()
    }

    #[inline]
    pub fn has_room_for_control(&self, route: &Route) -> bool {
        route.in_flight <= CONTROL_ALLOWANCE || route.in_flight < self.share() + CONTROL_ALLOWANCE
    }

    #[inline]
    pub fn count_posted(&mut self, route: &mut Route) {
        self.in_flight += 1;
        route.in_flight += 1;
    }

    #[inline]
    pub fn count_ended(&mut self, route: &mut Route) {
        self.in_flight -= 1;
        route.in_flight -= 1;
    }

    /// Closes the endpoints. After an error they may still touch what was posted, so the contexts
    /// and the packet buffers are leaked.
    pub fn close(&mut self) -> Result<()> {
        self.rails.close().inspect_err(|_| {
            self.operations.leak();
            self.pool.clear(true);
        })
    }
}

/// The address and descriptor of a span for the provider of `rail`. The span must not be empty.
#[inline]
pub(super) fn local(span: Span, rail: usize, common: &mut Common) -> Local {
    Local {
        address: span.address,
        len: span.len,
        descriptor: Descriptor(common.regions.keys(span.region)[rail].descriptor),
    }
}

#[inline]
pub(super) fn remote(target: Target) -> Remote {
    Remote {
        address: target.address.get(),
        key: target.key.get(),
    }
}

/// The bytes of a send.
///
/// # Safety
/// `span` is host memory that has passed `Regions::check`, and its send is open during `'a`.
#[inline]
pub(super) unsafe fn source_bytes<'a>(span: Span) -> &'a [u8] {
    // SAFETY: the region is still registered, and nothing writes to the source of an open send.
    unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(span.address), span.len) }
}
