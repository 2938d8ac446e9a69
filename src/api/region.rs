//! Memory that someone else owns: NCCL's, or a GPU's.

use super::buffer::sealed::{View, Viewable};
use super::buffer::{RecvBuffer, SendBuffer};
use super::engine::Engine;
use super::request::{Request, Returns};
use crate::engine::raw::Extent;
use crate::error::Result;
use crate::fabric::{Access, MemoryKind};
use crate::protocol::Range;

/// A registration of memory that the engine does not own.
///
/// Dropping the region fails the channels that still have a request on it, and returns when the
/// network cannot touch the memory any more. That needs each such peer's confirmation, proof of its
/// death, or a provider that can shut the peer out. If a peer has missed its heartbeats, or has not
/// confirmed after 5 s, and there is no other way, the whole engine is [closed](Engine::is_closed).
#[derive(Debug)]
pub struct Region {
    engine: Engine,
    view: View,
}

/// A part of a [`Region`], to send from or receive into. Once the region is dropped, requests
/// on it are refused.
#[derive(Clone, Copy, Debug)]
pub struct RegionSlice(View);

impl Engine {
    /// Registers memory that the caller owns. Regions of equal range, kind and access share one
    /// registration at the provider, except on tcp. With a `len` of 0, `start` is ignored.
    ///
    /// # Safety
    /// - The `len` bytes at `start` must be memory of this `kind`, writable unless `access` is
    ///   [`Access::Send`], until the region is dropped or the engine is closed. If the region is
    ///   forgotten, that is until the engine closes, at `exit` at the latest.
    /// - The bytes of a receive must not be used by Rust code or by another request until it
    ///   has completed, and those of a send not written. A request that was dropped or has
    ///   failed may use its bytes until the region is dropped.
    pub unsafe fn register_foreign(
        &self,
        start: *mut u8,
        len: usize,
        kind: MemoryKind,
        access: Access,
    ) -> Result<Region> {
        let address = start.expose_provenance();
        let extent = Extent {
            address,
            len,
            kind,
            access,
        };
        // SAFETY: the caller keeps the memory until `Region::drop`, which waits until the network
        // cannot touch it.
        let region = unsafe { self.raw.register(extent) }?;
        Ok(Region {
            engine: self.clone(),
            view: View {
                engine: self.raw.id(),
                range: Range {
                    region,
                    address,
                    len,
                },
            },
        })
    }

    /// Makes received data in device memory visible to the GPU, by reading it back through
    /// each rail. Empty slices and host memory need no flush; with only those there is no
    /// request.
    pub fn flush(&self, slices: &[RegionSlice]) -> Result<Option<Request<()>>> {
        let record = self
            .raw
            .flush(slices.iter().map(|slice| slice.0.on(self.raw.id())))?;
        let returns = Returns::unchanged(|_| false);
        // SAFETY: the request is new, and of the lease's engine.
        Ok(record.map(|record| unsafe { Request::new(self.raw.lease(), record, (), returns) }))
    }
}

impl Region {
    #[cfg(feature = "nccl")]
    pub(crate) fn id(&self) -> crate::protocol::RegionId {
        self.view.range.region
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.view.range.address)
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.view.range.len
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The part between two offsets.
    #[inline]
    pub fn slice(&self, range: std::ops::Range<usize>) -> Result<RegionSlice> {
        self.view.slice(range).map(RegionSlice)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.engine.raw.deregister(self.view.range.region);
    }
}

impl RegionSlice {
    /// No bytes, of no region. It suits an empty send or receive on any engine.
    pub const EMPTY: Self = Self(View {
        engine: 0,
        range: Range {
            region: Range::NO_REGION,
            address: 0,
            len: 0,
        },
    });
}

impl Viewable for RegionSlice {
    #[inline]
    fn view(&self) -> View {
        self.0
    }

    /// The memory is not ours to replace.
    fn renew(&mut self) -> bool {
        false
    }
}

impl SendBuffer for RegionSlice {}
impl RecvBuffer for RegionSlice {}
