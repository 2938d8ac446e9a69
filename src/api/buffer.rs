//! Registered host memory that safe code can own.
//!
//! The engine owns each allocation, and frees it only when its last [`Buffer`] or [`Frozen`] is
//! gone and no request uses it. So dropping or forgetting a request frees nothing early.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::engine::Engine;
use super::request::Refused;
use crate::engine::raw;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{Range, RegionId};

pub(super) mod sealed {
    /// A range of one engine's memory.
    #[derive(Clone, Copy, Debug)]
    pub struct View {
        pub(in crate::api) engine: u64,
        pub(in crate::api) range: super::Range,
    }

    pub trait Viewable {
        fn view(&self) -> View;

        /// Makes the buffer safe to use while the network may still use its present bytes, by
        /// giving it fresh storage if need be. Returns false if that cannot be done.
        fn renew(&mut self) -> bool;

        /// Whether the engine owns the memory, and this is the only buffer that has these bytes.
        fn is_exclusive(&self) -> bool {
            false
        }
    }
}
use sealed::{View, Viewable};

/// What [`Sender::send`](crate::Sender::send) takes: a [`Buffer`], a [`Frozen`] or a
/// [`RegionSlice`](crate::RegionSlice).
pub trait SendBuffer: Viewable {}

/// What [`Receiver::recv`](crate::Receiver::recv) takes: a [`Buffer`] or a
/// [`RegionSlice`](crate::RegionSlice).
pub trait RecvBuffer: Viewable {}

/// The range and the tag of a receive buffer, if the engine owns its memory. Only then can a
/// message be copied out after the buffer has been dropped.
pub(super) fn owned(buffer: &impl RecvBuffer, tag: u32) -> Option<(Range, u32)> {
    buffer.is_exclusive().then(|| (buffer.view().range, tag))
}

impl View {
    /// The range, if `engine` may use it.
    #[inline]
    pub(super) fn on(self, engine: u64) -> Result<Range> {
        if self.engine != engine && self.range.len > 0 {
            let message = "the buffer is registered with another engine than the channel's";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(self.range)
    }

    /// A part of the view, by offsets.
    #[inline]
    pub(super) fn slice(mut self, part: std::ops::Range<usize>) -> Result<Self> {
        if part.start > part.end || part.end > self.range.len {
            let message = format!(
                "bytes {part:?} are outside a buffer of {} bytes",
                self.range.len
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.range.address += part.start;
        self.range.len = part.len();
        Ok(self)
    }

    fn expect_slice(self, part: std::ops::Range<usize>) -> Self {
        self.slice(part).unwrap_or_else(|error| panic!("{error}"))
    }
}

/// Keeps an allocation for the buffers cut from it.
struct Allocation {
    engine: raw::Engine,
    region: RegionId,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.engine.retire(self.region);
    }
}

/// Registered host memory with one owner. It derefs to `[u8]`.
///
/// A send or a receive takes the buffer by value and gives it back at the end, so the program
/// cannot touch it while the network does:
///
/// ```compile_fail,E0382
/// # fn f(receiver: fabwire::Receiver, mut buffer: fabwire::Buffer) {
/// let request = receiver.recv(buffer, 0);
/// buffer[0] = 1;
/// # }
/// ```
pub struct Buffer {
    allocation: Arc<Allocation>,
    view: View,
}

impl Engine {
    /// Allocates and registers `len` zeroed bytes that start on a page. Registering is slow on RDMA
    /// hardware, so keep buffers and use them again.
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        Ok(Buffer::new(&self.raw, self.raw.allocate(len)?))
    }

    /// Registers a vector's bytes in place.
    pub fn register(&self, mut bytes: Vec<u8>) -> Result<Buffer, Refused<Vec<u8>>> {
        match self.raw.adopt(&mut bytes) {
            Ok(range) => Ok(Buffer::new(&self.raw, range)),
            Err(error) => Err(Refused::new(error, bytes)),
        }
    }
}

impl Buffer {
    /// Takes over a new allocation of the engine.
    fn new(engine: &raw::Engine, range: Range) -> Self {
        let view = View {
            engine: engine.id(),
            range,
        };
        let (engine, region) = (engine.clone(), range.region);
        let allocation = Arc::new(Allocation { engine, region });
        Self { allocation, view }
    }

    /// Keeps the first `at` bytes and returns the rest. The two share one registration and
    /// can be in different requests at once.
    ///
    /// # Panics
    /// If `at` is past the end.
    #[must_use]
    pub fn split_off(&mut self, at: usize) -> Self {
        let view = self.view.expect_slice(at..self.len());
        self.view.range.len = at;
        let allocation = self.allocation.clone();
        Self { allocation, view }
    }

    /// Takes back the bytes that follow this buffer, as [`Buffer::split_off`] gave them.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if `rest` is of another allocation, or does not start where this
    /// buffer ends.
    pub fn unsplit(&mut self, rest: Self) -> Result<(), Refused<Self>> {
        let (ours, theirs) = (&mut self.view.range, rest.view.range);
        if !Arc::ptr_eq(&self.allocation, &rest.allocation)
            || ours.address + ours.len != theirs.address
        {
            let message =
                "the second buffer does not start where the first ends, in one allocation";
            return Err(Refused::new(
                Error::new(ErrorKind::InvalidInput, message),
                rest,
            ));
        }
        ours.len += theirs.len;
        Ok(())
    }

    /// Makes the bytes read-only, so that they can feed many sends at once.
    pub fn freeze(self) -> Frozen {
        Frozen(self)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let Range { address, len, .. } = self.view.range;
        // SAFETY: the allocation lives as long as `self`, and no request writes to this part
        // of it: a receive owns its buffer until the network is done with it.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let Range { address, len, .. } = self.view.range;
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: as for `deref`, and no other buffer or request has this part. `Frozen`
        // shares parts, and never lends its buffer mutably.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }
}

/// Registered host memory that is read-only and cheap to clone. It derefs to `[u8]`.
///
/// It cannot be received into:
///
/// ```compile_fail,E0277
/// # fn f(receiver: fabwire::Receiver, frozen: fabwire::Frozen) {
/// let request = receiver.recv(frozen, 0);
/// # }
/// ```
pub struct Frozen(Buffer);

impl Frozen {
    /// A part of the same bytes.
    ///
    /// # Panics
    /// If `range` is not within the buffer.
    #[must_use]
    pub fn slice(&self, range: std::ops::Range<usize>) -> Self {
        Self(Buffer {
            allocation: self.0.allocation.clone(),
            view: self.0.view.expect_slice(range),
        })
    }
}

impl Clone for Frozen {
    fn clone(&self) -> Self {
        self.slice(0..self.len())
    }
}

impl Deref for Frozen {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl AsRef<[u8]> for Frozen {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Viewable for Buffer {
    #[inline]
    fn view(&self) -> View {
        self.view
    }

    fn renew(&mut self) -> bool {
        let engine = &self.allocation.engine;
        let fresh = engine
            .allocate(self.len())
            .map(|range| Self::new(engine, range));
        fresh.map(|fresh| *self = fresh).is_ok()
    }

    fn is_exclusive(&self) -> bool {
        true
    }
}

impl Viewable for Frozen {
    #[inline]
    fn view(&self) -> View {
        self.0.view
    }

    /// Nobody writes to frozen bytes, so they need no fresh storage.
    fn renew(&mut self) -> bool {
        true
    }
}

impl SendBuffer for Buffer {}
impl SendBuffer for Frozen {}
impl RecvBuffer for Buffer {}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}

impl fmt::Debug for Frozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Frozen({} bytes)", self.len())
    }
}
