//! The provider's registrations behind each region, and the allocations that the engine owns.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::rails::{Rails, Registrations};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Access, Capabilities, Fabric, MemoryKind, Rights};
use crate::protocol::{Common, Keys, Region, RegionId};

/// Memory that a caller wants registered. It is not empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Extent {
    pub address: usize,
    pub len: usize,
    pub kind: MemoryKind,
    pub access: Access,
}

impl Extent {
    /// Fails for what no provider could register, and for what this one cannot.
    pub(super) fn check(&self, capabilities: &Capabilities) -> Result<()> {
        let Self {
            address, len, kind, ..
        } = *self;
        let is_supported = match kind {
            MemoryKind::Host => true,
            MemoryKind::DmaBuf { .. } => capabilities.dmabuf,
            _ => capabilities.cuda,
        };
        let message = if address == 0 || address.checked_add(len).is_none() {
            format!("{len} bytes at {address:#x} are not memory")
        } else if !is_supported {
            let provider = &capabilities.provider;
            format!("provider `{provider}` cannot register {kind:?} memory here: use host memory")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidInput, message))
    }

    pub(super) fn rights(&self) -> Rights {
        match (self.access, self.kind) {
            (Access::SendAndReceive, _) => Rights::Target,
            (_, MemoryKind::Host) => Rights::Source,
            _ => Rights::ReadableSource,
        }
    }

    /// The extent as a key of [`Memory::ranges`]. Only equal ranges share a registration. One that
    /// merely covers a range may be stale there: its other users can keep it alive while that part
    /// is unmapped and mapped again.
    fn key(mut self) -> Self {
        // Each export of the same memory has a descriptor of its own.
        if let MemoryKind::DmaBuf { fd, .. } = &mut self.kind {
            *fd = -1;
        }
        self
    }
}

struct Held {
    key: Extent,
    /// `None` once the region's keys are closed.
    registrations: Option<Arc<Registrations>>,
    /// Whether the provider failed to close the keys.
    is_stuck: bool,
    /// The allocation, unless the memory is foreign.
    storage: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Memory {
    held: HashMap<RegionId, Held>,
    /// For each range, how many regions it has, and a registration that a new region may share.
    ranges: HashMap<Extent, (usize, Weak<Registrations>)>,
}

impl Memory {
    pub fn holds(&self, id: RegionId) -> bool {
        self.held.contains_key(&id)
    }

    /// How many different ranges are registered.
    pub fn ranges(&self) -> usize {
        self.ranges.len()
    }

    /// The registration of an equal range, if a new region may share it. None is shared on tcp,
    /// where a refused connection is all that we learn of a dead peer. Each region there needs a
    /// key of its own to close, and a registration is cheap.
    pub fn shareable(
        &self,
        extent: Extent,
        capabilities: &Capabilities,
    ) -> Option<Arc<Registrations>> {
        let (_, shared) = self.ranges.get(&extent.key())?;
        shared.upgrade().filter(|_| !capabilities.probe_can_lie)
    }

    pub fn insert(
        &mut self,
        extent: Extent,
        registrations: Arc<Registrations>,
        common: &mut Common,
    ) -> RegionId {
        let keys = std::array::from_fn(|rail| {
            registrations
                .get(rail)
                .map_or_else(Keys::default, |it| Keys {
                    descriptor: it.descriptor.0,
                    key: it.key,
                    remote_offset: it.remote_base.wrapping_sub(extent.address as u64),
                })
        });
        let on_device = extent.kind != MemoryKind::Host;
        let writable = extent.access == Access::SendAndReceive;
        let id = (common.regions).insert(Region::new(
            (extent.address, extent.len),
            on_device,
            writable,
            keys,
        ));
        let range = self.ranges.entry(extent.key()).or_default();
        *range = (range.0 + 1, Arc::downgrade(&registrations));
        let held = Held {
            key: extent.key(),
            registrations: Some(registrations),
            is_stuck: false,
            storage: Vec::new(),
        };
        self.held.insert(id, held);
        id
    }

    /// Keeps `storage` alive for as long as its region.
    pub fn adopt(&mut self, id: RegionId, storage: Vec<u8>) {
        self.held
            .entry(id)
            .and_modify(|held| held.storage = storage);
    }

    /// Ends a region's registration ahead of the region, so that no new write finds it. False if
    /// another region shares the registration, or the provider would not end it.
    pub fn close_keys(
        &mut self,
        id: RegionId,
        rails: &mut Rails<impl Fabric>,
        common: &mut Common,
    ) -> bool {
        let Some(held) = self.held.get_mut(&id) else {
            return false;
        };
        if let Some(own) = held.registrations.take_if(|it| Arc::strong_count(it) == 1)
            && let Err(error) = rails.deregister(&own)
        {
            common.warn(&error);
            held.is_stuck = true;
        }
        held.registrations.is_none() && !held.is_stuck
    }

    /// Deregisters and frees the retired regions that have lost their last use.
    #[inline(never)]
    pub fn free_unused(&mut self, rails: &mut Rails<impl Fabric>, common: &mut Common) {
        while let Some(id) = common.regions.poll_unused() {
            self.close_keys(id, rails, common);
            let Some(held) = self.held.remove(&id) else {
                continue;
            };
            self.ranges.entry(held.key).and_modify(|range| range.0 -= 1);
            if self.ranges.get(&held.key).is_some_and(|range| range.0 == 0) {
                self.ranges.remove(&held.key);
            }
        }
    }

    /// Gives up the allocations, because an endpoint that failed to close may write to them.
    pub fn leak(&mut self) {
        for held in self.held.values_mut() {
            std::mem::forget(std::mem::take(&mut held.storage));
        }
    }
}
