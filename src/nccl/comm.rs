//! One end of a channel, which NCCL calls a comm: its regions, and the posting of its requests.

use std::collections::HashMap;
use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::abi::{Opaque, PTR_CUDA, PTR_HOST};
use super::context::Home;
use super::failure::{Logged, Reporter, misuse};
use super::nic::MAX_MESSAGE_LEN;
use crate::engine::raw;
use crate::protocol::{Range, RegionId, Request};
use crate::{Access, Error, ErrorKind, MemoryKind, Region, Result};

/// The memory handle of an empty registration. It is not null, and names no region.
const EMPTY_HANDLE: usize = 1;

pub(super) enum Channel {
    Send(raw::Sender),
    Receive(raw::Receiver),
}

/// The fields are dropped in this order: the memory is withdrawn from the network, the channel
/// closes, and the engine goes last.
pub(super) struct Comm {
    /// By NCCL's memory handles, which are the regions' ids. Data calls do not look here.
    regions: Mutex<HashMap<usize, Region>>,
    channel: Channel,
    /// The same engine as in `home`, kept here to save following two pointers.
    engine: raw::Engine,
    reporter: Reporter,
    pub home: Home,
}

/// One buffer of a data call, as NCCL describes it.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub data: Opaque,
    pub len: usize,
    pub tag: c_int,
    /// NCCL's memory handle. It means nothing for an empty buffer.
    pub handle: Opaque,
}

impl Span {
    #[inline(always)]
    fn to_range(self) -> Option<Range> {
        (self.len <= MAX_MESSAGE_LEN).then_some(Range {
            region: RegionId::from_bits(self.handle.addr() as u64),
            address: self.data.addr(),
            len: self.len,
        })
    }

    fn range(self) -> Result<Range> {
        self.to_range().ok_or_else(|| too_long(self.len))
    }
}

#[cold]
fn too_long(len: usize) -> Error {
    // A negative `int` of an old version is shown as it was passed.
    let len = len as isize;
    let why = format!("a size of {len} bytes: NCCL can be told of 0 to {MAX_MESSAGE_LEN}");
    Error::new(ErrorKind::TooLong, why)
}

impl Comm {
    pub fn new(channel: Channel, home: Home) -> Self {
        Self {
            regions: Mutex::default(),
            channel,
            engine: home.engine.raw.clone(),
            reporter: Reporter::default(),
            home,
        }
    }

    /// Returns a memory handle.
    ///
    /// # Safety
    /// The range is memory of that kind until it is deregistered or the comm is closed.
    pub unsafe fn register(&self, data: Opaque, len: usize, kind: MemoryKind) -> Result<Opaque> {
        let needed = match kind {
            MemoryKind::Host => PTR_HOST,
            // RCCL passes dma-bufs whether or not they are offered.
            MemoryKind::Cuda | MemoryKind::DmaBuf { .. } => PTR_CUDA,
        };
        if self.home.nic.ptr_support & needed == 0 {
            let name = self.home.nic.name.to_string_lossy();
            return Err(misuse(format!(
                "cannot register {kind:?} memory: device {name} does not offer it in ptrSupport"
            )));
        }
        let access = match self.channel {
            Channel::Send(_) => Access::Send,
            Channel::Receive(_) => Access::SendAndReceive,
        };
        // SAFETY: the caller's promise; the region is dropped at either of those events.
        let region = unsafe { (self.home.engine).register_foreign(data.cast(), len, kind, access) };
        let region = region?;
        let handle = (region.id().to_bits() as usize).max(EMPTY_HANDLE);
        self.regions.lock().insert(handle, region);
        Ok(ptr::without_provenance_mut(handle))
    }

    /// Returns once the network cannot touch the range. An unknown or null handle is ignored.
    pub fn deregister(&self, handle: Opaque) {
        // This may wait for the peer, so it happens outside the lock.
        let region = self.regions.lock().remove(&handle.addr());
        drop(region);
    }

    /// Turns the outcome of a data call into NCCL's request pointer.
    #[inline(always)]
    fn hand_out(&self, outcome: Result<NonNull<Request>>) -> Result<Opaque, Logged> {
        match outcome {
            Ok(request) => Ok(self.own(request)),
            Err(error) => self.refuse(error),
        }
    }

    /// Marks a request that has just been opened as this comm's, and returns NCCL's pointer to it.
    #[inline(always)]
    fn own(&self, request: NonNull<Request>) -> Opaque {
        // SAFETY: a request lives until it is released.
        let owner = &unsafe { request.as_ref() }.owner;
        owner.store(ptr::from_ref(self).cast_mut().cast(), Relaxed);
        request.as_ptr().cast()
    }

    /// A full channel is no error to NCCL: it gets no request, and tries again.
    #[cold]
    fn refuse(&self, error: Error) -> Result<Opaque, Logged> {
        match error.kind() {
            ErrorKind::Busy => Ok(ptr::null_mut()),
            _ => Err(self.reporter.report(error)),
        }
    }

    /// Sends in the usual case. After `None` nothing was sent, and [`Comm::send`] sends the message
    /// or gives the error.
    #[inline(always)]
    pub fn send_at_once(&self, span: Span) -> Option<Opaque> {
        let Channel::Send(sender) = &self.channel else {
            return None;
        };
        Some(self.own(sender.send_at_once(span.to_range()?, span.tag as u32)?))
    }

    pub fn send(&self, span: Span) -> Result<Opaque, Logged> {
        self.hand_out(match &self.channel {
            Channel::Send(sender) => span.range().and_then(|it| sender.send(it, span.tag as u32)),
            Channel::Receive(_) => Err(misuse("isend was called on a receiving comm")),
        })
    }

    /// Posts one buffer in the usual case. After `None` nothing was posted, and [`Comm::receive`]
    /// posts the buffer or gives the error.
    #[inline(always)]
    pub fn receive_at_once(&self, span: Span) -> Option<Opaque> {
        let Channel::Receive(receiver) = &self.channel else {
            return None;
        };
        Some(self.own(receiver.recv_at_once(span.to_range()?, span.tag as u32)?))
    }

    pub fn receive(&self, spans: impl ExactSizeIterator<Item = Span>) -> Result<Opaque, Logged> {
        self.hand_out(match &self.channel {
            Channel::Receive(receiver) => {
                receiver.recv(spans.map(|it| Ok((it.range()?, it.tag as u32))))
            }
            Channel::Send(_) => Err(misuse("irecv was called on a sending comm")),
        })
    }

    /// Gives null if no buffer needs a flush, which NCCL takes as flushed.
    pub fn flush(&self, spans: impl Iterator<Item = Span> + Clone) -> Result<Opaque, Logged> {
        let outcome = self.engine.flush(spans.map(Span::range)).transpose();
        outcome.map_or(Ok(ptr::null_mut()), |outcome| self.hand_out(outcome))
    }

    /// # Safety
    /// A comm that is still open has handed the request out, and stays open during `'a`.
    #[inline(always)]
    pub unsafe fn of<'a>(request: &Request) -> &'a Self {
        // SAFETY: the caller's promise, and `own` has stored the comm.
        unsafe { &*request.owner.load(Relaxed).cast::<Self>() }
    }

    /// Drives the engine for a pending request. Returns false if the request cannot have changed.
    #[inline(always)]
    pub fn drive(&self, request: &Request) -> bool {
        self.engine.drive(request)
    }

    /// Whether something waits to be posted, which even the test of a completed request must send.
    #[inline(always)]
    pub fn holds_back(&self) -> bool {
        self.engine.holds_back()
    }

    /// Whether a request is done. If so, `report` gets each buffer's index and size, and the
    /// request is released. A failed request stays, so that it can be tested again.
    pub fn test(&self, request: &Request, report: impl Fn(usize, c_int)) -> Result<bool, Logged> {
        let is_done = self.engine.test(request);
        if !is_done.map_err(|error| self.reporter.report(error))? {
            return Ok(false);
        } else if !request.is_held() {
            return Err(self
                .reporter
                .report(misuse("a done request was tested again")));
        }
        // Longer buffers than an `int` can describe are never posted.
        (request.sizes().enumerate()).for_each(|(index, len)| report(index, len as c_int));
        request.release();
        Ok(true)
    }
}
