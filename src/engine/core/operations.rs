//! The contexts of posted operations. They never move, and their addresses name them.

use std::ptr::NonNull;

use super::loopback::StepId;
use super::packets::Packet;
use super::writes::WriteId;
use crate::error::Result;
use crate::fabric::{Context, Posted};
use crate::protocol::LinkId;

/// What to do when an operation ends.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Receive {
        rail: usize,
        packet: Packet,
    },
    Send {
        link: LinkId,
        packet: Packet,
    },
    Write {
        link: LinkId,
        write: WriteId,
        len: usize,
    },
    Loopback(StepId),
}

/// The provider writes to `context` at any time, so no reference to a whole record is made.
#[repr(C)]
struct Record {
    context: Context,
    purpose: Option<Purpose>,
}

#[derive(Default)]
pub(super) struct Operations {
    all: Vec<NonNull<Record>>,
    free: Vec<NonNull<Record>>,
}

// SAFETY: the records are plain data that only this pool and its endpoints refer to.
unsafe impl Send for Operations {}

impl Operations {
    /// Calls `post` with a context, which stays in use if the provider took the operation.
    #[inline(always)]
    pub fn post(
        &mut self,
        purpose: Purpose,
        post: impl FnOnce(NonNull<Context>) -> Result<Posted>,
    ) -> Result<Posted> {
        let record = self.free.pop().unwrap_or_else(|| self.grow());
        let posted = post(record.cast());
        match posted {
            // SAFETY: the record is live, and the provider does not touch this field.
            Ok(Posted::Yes) => unsafe { (*record.as_ptr()).purpose = Some(purpose) },
            _ => self.free.push(record),
        }
        posted
    }

    #[cold]
    fn grow(&mut self) -> NonNull<Record> {
        let record = NonNull::from(Box::leak(Box::new(Record {
            context: Context::default(),
            purpose: None,
        })));
        self.all.push(record);
        self.free.reserve(self.all.len());
        record
    }

    /// Error completions may carry a provider's own contexts.
    pub fn owns(&self, context: NonNull<Context>) -> bool {
        self.all.contains(&context.cast())
    }

    /// Frees a context. None if it was not in use.
    ///
    /// # Safety
    /// `context` must come from this pool.
    #[inline(always)]
    pub unsafe fn end(&mut self, context: NonNull<Context>) -> Option<Purpose> {
        let record = context.cast::<Record>();
        // SAFETY: it is a record of this pool, which lives until the pool is dropped.
        let purpose = unsafe { (*record.as_ptr()).purpose.take() }?;
        self.free.push(record);
        Some(purpose)
    }

    /// Gives the records up for good, because an endpoint that failed to close may use them.
    pub fn leak(&mut self) {
        self.all.clear();
        self.free.clear();
    }
}

impl Drop for Operations {
    fn drop(&mut self) {
        for record in self.all.drain(..) {
            // SAFETY: it came from a box, and `Core` closes its endpoints before this runs.
            drop(unsafe { Box::from_raw(record.as_ptr()) });
        }
    }
}
