//! Registering memory with an engine, and taking it out of the network's reach again.

use super::{Engine, Extent};
use crate::engine::closing::closed_for;
use crate::engine::rails::Registrations;
use crate::engine::registering::Begun;
use crate::engine::shared::{Core, LEAST_WAIT};
use crate::engine::storage::zeroed_pages;
use crate::error::Result;
use crate::fabric::{Access, MemoryKind};
use crate::protocol::{Range, RegionId};

impl Engine {
    /// Registers foreign memory. An empty extent needs no registration, and gets
    /// [`Range::NO_REGION`].
    ///
    /// # Safety
    /// The extent must be memory of its kind until [`Engine::deregister`] has returned, or the
    /// engine has closed.
    pub unsafe fn register(&self, extent: Extent) -> Result<RegionId> {
        if extent.len == 0 {
            return self
                .shared
                .with(|core| core.common.check_open())
                .map(|()| Range::NO_REGION);
        }
        // SAFETY: the caller's promise.
        let begin = |core: &mut Core| unsafe { core.begin_registration(extent) };
        let registrars = match self.shared.with(begin)? {
            Begun::Done(region) => return Ok(region),
            Begun::Concurrently(registrars) => registrars,
        };
        let (address, len, kind) = (extent.address, extent.len, extent.kind);
        let mut made = Registrations::new();
        let outcome = registrars.iter().try_for_each(|registrar| {
            // SAFETY: the caller's promise.
            made.push(unsafe { registrar.register(address, len, kind, extent.rights()) }?);
            Ok(())
        });
        self.shared
            .with(|core| core.finish_registration(extent, (made, outcome)))
    }

    /// Like [`Engine::adopt`], for `len` zeroes that start on a page.
    pub fn allocate(&self, len: usize) -> Result<Range> {
        let (mut bytes, part) = zeroed_pages(len)?;
        self.adopt_part(&mut bytes, part)
    }

    /// Registers a vector's bytes, and takes them over until the region is
    /// [retired](Engine::retire) and unused. On failure, `bytes` is left as it was.
    pub fn adopt(&self, bytes: &mut Vec<u8>) -> Result<Range> {
        self.adopt_part(bytes, 0..bytes.len())
    }

    fn adopt_part(&self, bytes: &mut Vec<u8>, part: std::ops::Range<usize>) -> Result<Range> {
        assert!(part.end <= bytes.len());
        let (address, len) = (
            bytes.as_mut_ptr().expose_provenance() + part.start,
            part.len(),
        );
        let (kind, access) = (MemoryKind::Host, Access::SendAndReceive);
        // SAFETY: the engine takes the allocation just below.
        let region = unsafe {
            self.register(Extent {
                address,
                len,
                kind,
                access,
            })
        }?;
        if len == 0 {
            let address = std::ptr::dangling::<u8>().expose_provenance();
            return Ok(Range {
                region,
                address,
                len,
            });
        }
        self.shared
            .with(|core| core.memory.adopt(region, std::mem::take(bytes)));
        Ok(Range {
            region,
            address,
            len,
        })
    }

    /// Allows no new request on a region, and deregisters it when the last has ended.
    pub fn retire(&self, region: RegionId) {
        self.clean_up(|core| core.retire(region));
    }

    /// Fails the channels with a request on a region, and returns once the network cannot touch the
    /// region. The last resort is to close the engine.
    pub fn deregister(&self, region: RegionId) {
        let Some(shared) = self.unless_inherited() else {
            return;
        };
        let withdrawal = shared.with(|core| core.withdraw(region));
        shared.linger(LEAST_WAIT, |core| core.withdrawal_wait(&withdrawal));
        let last_resort = shared.with(|core| {
            core.fence_region(region, true);
            let cause =
                "memory was deregistered while a peer that does not answer could still reach it";
            let is_exposed = core.is_registered(region) && !core.network.rails.are_closed();
            is_exposed
                .then(|| closed_for(cause))
                .inspect(|error| core.common.warn(error))
        });
        if let Some(error) = last_resort {
            shared.close(&error);
        }
    }
}
