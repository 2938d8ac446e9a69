//! Memory that someone else owns: NCCL's, or a GPU's.

use super::Engine;
use super::buffer::sealed::{View, Viewable};
use super::buffer::{RecvBuffer, SendBuffer};
use super::core::Range;
use super::request::Request;
use crate::error::Result;
use crate::fabric::{Access, MemoryKind};

/// A registration of memory that the engine does not own.
///
/// Dropping it fails the channels that still have a request on it, and returns when the network
/// cannot touch the memory any more. That needs each such peer's confirmation, or proof of its
/// death. If a peer is silent for 1.5 s, or has not confirmed after 5 s, the only way left is
/// taken: the whole engine is [closed](Engine::is_closed).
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
    /// Registers memory that the caller owns. Equal registrations share one with the provider.
    /// With a `len` of 0, `start` is ignored.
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
        // SAFETY: the caller keeps the memory until `Region::drop`, which waits for its end.
        let memory = unsafe { self.shared().lock().register(address, len, kind, access) }?;
        Ok(Region {
            engine: self.clone(),
            view: View {
                engine: self.shared().id,
                range: Range {
                    memory,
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
        let shared = self.shared();
        let ranges = slices.iter().map(|slice| slice.0.on(shared.id));
        let id = shared.lock().flush(ranges)?;
        Ok(id.map(|id| Request::new(self, id, (), |_, _| {})))
    }
}

impl Region {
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
    #[inline(always)]
    pub fn slice(&self, range: std::ops::Range<usize>) -> Result<RegionSlice> {
        self.view.slice(range).map(RegionSlice)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let shared = self.engine.shared();
        if let Some(id) = self.view.range.memory.filter(|_| !shared.is_inherited()) {
            shared.deregister(id);
        }
    }
}

impl RegionSlice {
    /// No bytes, of no region. It suits an empty send or receive on any engine.
    pub const EMPTY: Self = Self(View {
        engine: 0,
        range: Range {
            memory: None,
            address: 0,
            len: 0,
        },
    });
}

impl Viewable for RegionSlice {
    #[inline(always)]
    fn view(&self) -> View {
        self.0
    }
}

impl SendBuffer for RegionSlice {}
impl RecvBuffer for RegionSlice {}
