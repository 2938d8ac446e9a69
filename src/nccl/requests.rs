//! The requests of one comm, at the fixed addresses that NCCL knows them by.
//!
//! NCCL makes all data calls of a comm from one thread, so the pool needs no lock and no atomic.
//! It grows to the most requests that were ever open at once, and then allocates no more.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::NonNull;

use super::comm::Comm;
use crate::{Message, RegionSlice, Request, Result};

pub(super) type Group = Vec<Message<RegionSlice>>;

/// Something posted to the engine.
pub(super) enum Operation {
    Send(Request<RegionSlice>, usize),
    Receive(Request<Message<RegionSlice>>),
    ReceiveGroup(Request<Group>),
    Flush(Request<()>),
}

/// What NCCL's request pointer leads to.
pub(super) struct Slot {
    pub comm: NonNull<Comm>,
    /// `None` while the slot is free.
    pub operation: Option<Operation>,
    /// Room for the next grouped receive, kept from the last.
    pub group: Group,
    next_free: Option<NonNull<Slot>>,
    /// Chains all slots, free or not.
    older: Option<NonNull<Slot>>,
}

#[derive(Default)]
pub(super) struct Pool {
    free: Cell<Option<NonNull<Slot>>>,
    newest: Cell<Option<NonNull<Slot>>>,
}

// SAFETY: the pool owns its slots, and their requests may move between threads.
unsafe impl Send for Pool {}
// SAFETY: the methods that take `&self` are unsafe, and are for one thread at a time.
unsafe impl Sync for Pool {}

impl Pool {
    /// Fills a free slot with what `post` gives. If it gives nothing, the slot stays free.
    ///
    /// # Safety
    /// `comm` owns this pool, and no other thread is using the pool or a slot of it.
    #[inline(always)]
    pub unsafe fn post(
        &self,
        comm: &Comm,
        post: impl FnOnce(&mut Group) -> Result<Option<Operation>>,
    ) -> Result<Option<NonNull<Slot>>> {
        let mut pointer = self.free.get().unwrap_or_else(|| self.grow(comm));
        // SAFETY: nothing else refers to a free slot.
        let slot = unsafe { pointer.as_mut() };
        slot.operation = post(&mut slot.group)?;
        Ok(slot.operation.is_some().then(|| {
            self.free.set(slot.next_free);
            pointer
        }))
    }

    #[cold]
    fn grow(&self, comm: &Comm) -> NonNull<Slot> {
        let slot = NonNull::from(Box::leak(Box::new(Slot {
            comm: comm.into(),
            operation: None,
            group: Vec::new(),
            next_free: None,
            older: self.newest.get(),
        })));
        self.newest.set(Some(slot));
        self.free.set(Some(slot));
        slot
    }

    /// # Safety
    /// `slot` is of this pool and not free, and no other thread is using the pool or a slot of it.
    #[inline(always)]
    pub unsafe fn recycle(&self, mut slot: NonNull<Slot>) {
        let next_free = self.free.replace(Some(slot));
        // SAFETY: the caller's promise.
        let slot = unsafe { slot.as_mut() };
        (slot.operation, slot.next_free) = (None, next_free);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        while let Some(slot) = self.newest.get() {
            // SAFETY: `grow` leaked this box, and the chain holds it once.
            let slot = unsafe { Box::from_raw(slot.as_ptr()) };
            self.newest.set(slot.older);
        }
    }
}

impl Slot {
    /// Says whether the request is done, and if so gives each buffer's index and size to `report`.
    #[inline(always)]
    pub fn test(&mut self, mut report: impl FnMut(usize, c_int)) -> Result<bool> {
        // Longer buffers than an `int` can describe are never posted.
        let mut report = |index, len: usize| report(index, len as c_int);
        let done = match &mut self.operation {
            Some(Operation::Send(request, len)) => request.test()?.map(|_| report(0, *len)),
            Some(Operation::Receive(request)) => request.test()?.map(|it| report(0, it.len)),
            Some(Operation::ReceiveGroup(request)) => request.test()?.map(|group| {
                for (index, message) in group.iter().enumerate() {
                    report(index, message.len);
                }
                self.group = group;
            }),
            Some(Operation::Flush(request)) => request.test()?,
            None => return Err(super::failure::misuse("a done request was tested again")),
        };
        Ok(done.is_some())
    }
}
