//! One end of a connection: its registrations, and the posting of its requests.

use std::collections::HashMap;
use std::ffi::c_int;
use std::mem;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use arrayvec::ArrayVec;
use parking_lot::Mutex;

use super::abi::{MAX_GROUP, Opaque, PTR_CUDA, PTR_HOST};
use super::context::Home;
use super::failure::{Logged, Reporter, misuse};
use super::nic::MAX_MESSAGE_LEN;
use super::requests::{Group, Operation, Pool};
use crate::{
    Access, Error, ErrorKind, MemoryKind, Message, Receiver, Refused, Region, RegionSlice, Result,
    Sender,
};

pub(super) enum Channel {
    Send(Sender),
    Receive(Receiver),
}

/// The fields are dropped in this order: requests are discarded, the memory is withdrawn from the
/// network, the channel closes, and the engine goes last.
pub(super) struct Comm {
    pub requests: Pool,
    /// Owns what NCCL's memory handles point to, by those pointers. Data calls do not look here.
    regions: Mutex<HashMap<usize, Arc<Region>>>,
    channel: Channel,
    pub reporter: Reporter,
    pub home: Home,
}

/// One buffer of a data call, as NCCL describes it.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    pub data: Opaque,
    pub len: usize,
    pub tag: c_int,
    /// `None` for a null handle, and for an empty span, whose handle means nothing.
    pub region: Option<&'a Region>,
}

impl Span<'_> {
    #[inline(always)]
    fn slice(self) -> Result<RegionSlice> {
        if self.len == 0 {
            return Ok(RegionSlice::EMPTY);
        }
        let region = self.region.filter(|_| self.len <= MAX_MESSAGE_LEN);
        let range = region.and_then(|region| {
            let start = self.data.addr().checked_sub(region.as_ptr().addr())?;
            Some(start..start.checked_add(self.len)?)
        });
        match region.zip(range) {
            Some((region, range)) => region.slice(range),
            None => Err(self.refusal()),
        }
    }

    #[cold]
    fn refusal(self) -> Error {
        let Self { data, len, .. } = self;
        if len > MAX_MESSAGE_LEN {
            // A negative `int` of an old version is shown as it was passed.
            let len = len as isize;
            let why = format!("a size of {len} bytes: NCCL can be told of 0 to {MAX_MESSAGE_LEN}");
            return Error::new(ErrorKind::TooLong, why);
        }
        misuse(format!(
            "the {len} bytes at {data:p} are not in the registration that came with them"
        ))
    }

    #[inline(always)]
    fn message(self) -> Result<Message<RegionSlice>> {
        Ok(Message::new(self.slice()?, self.tag as u32))
    }
}

impl Comm {
    pub fn new(channel: Channel, home: Home) -> Self {
        Self {
            requests: Pool::default(),
            regions: Mutex::default(),
            channel,
            reporter: Reporter::default(),
            home,
        }
    }

    /// Returns a pointer to a [`Region`].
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
        let region = Arc::new(region?);
        let pointer = Arc::as_ptr(&region).cast_mut();
        self.regions.lock().insert(pointer.addr(), region);
        Ok(pointer.cast())
    }

    /// Returns once the network cannot touch the range. An unknown or null handle is ignored.
    pub fn deregister(&self, handle: Opaque) {
        // This may wait for the peer, so it happens outside the lock.
        let region = self.regions.lock().remove(&handle.addr());
        drop(region);
    }

    /// Returns a pointer to a slot, or null if nothing was posted.
    ///
    /// # Safety
    /// No other thread is in a data call of this comm.
    #[inline(always)]
    pub unsafe fn post(
        &self,
        post: impl FnOnce(&mut Group) -> Result<Option<Operation>>,
    ) -> Result<Opaque, Logged> {
        // SAFETY: the caller's promise.
        match unsafe { self.requests.post(self, post) } {
            Ok(slot) => Ok(slot.map_or(ptr::null_mut(), NonNull::as_ptr).cast()),
            Err(error) => Err(self.reporter.report(error)),
        }
    }

    #[inline(always)]
    pub fn send(&self, span: Span) -> Result<Option<Operation>> {
        let Channel::Send(sender) = &self.channel else {
            return Err(misuse("isend was called on a receiving comm"));
        };
        let posted = unless_busy(sender.send(span.slice()?, span.len, span.tag as u32), drop)?;
        Ok(posted.map(|request| Operation::Send(request, span.len)))
    }

    /// `span` gives each of `count` buffers. `room` is the list to use for a group.
    #[inline(always)]
    pub fn receive<'a>(
        &self,
        count: usize,
        span: impl Fn(usize) -> Span<'a>,
        room: &mut Group,
    ) -> Result<Option<Operation>> {
        let Channel::Receive(receiver) = &self.channel else {
            return Err(misuse("irecv was called on a sending comm"));
        };
        if count == 1 {
            let Message { buffer, tag, .. } = span(0).message()?;
            return Ok(unless_busy(receiver.recv(buffer, tag), drop)?.map(Operation::Receive));
        }
        room.clear();
        room.reserve(MAX_GROUP);
        for index in 0..count {
            room.push(span(index).message()?);
        }
        let posted = unless_busy(receiver.recv_group(mem::take(room)), |group| *room = group)?;
        Ok(posted.map(Operation::ReceiveGroup))
    }

    /// Gives nothing if no buffer needs a flush, which NCCL takes as flushed.
    pub fn flush<'a>(
        &self,
        count: usize,
        span: impl Fn(usize) -> Span<'a>,
    ) -> Result<Option<Operation>> {
        let filled = (0..count).map(span).filter(|span| span.len > 0);
        let slices: ArrayVec<_, MAX_GROUP> = filled.map(Span::slice).collect::<Result<_>>()?;
        Ok(self.home.engine.flush(&slices)?.map(Operation::Flush))
    }
}

/// A full channel is no error to NCCL: it gets no request, and tries again.
#[inline(always)]
fn unless_busy<R, B>(posted: Result<R, Refused<B>>, keep: impl FnOnce(B)) -> Result<Option<R>> {
    posted.map(Some).or_else(|Refused { error, buffer }| {
        keep(buffer);
        match error.kind() {
            ErrorKind::Busy => Ok(None),
            _ => Err(error),
        }
    })
}
