//! Reads the failures out of an endpoint's completion queue and event queue.

use std::ffi::c_int;
use std::mem;
use std::ptr::NonNull;

use super::efa;
use super::failure::{failed, text};
use super::interface::Completion;
use super::objects::Objects;
use super::provider::Family;
use super::sys::{self, newer};
use crate::error::Error;

pub(super) const AGAIN: isize = -(sys::FI_EAGAIN as isize);
const ERROR_AVAILABLE: isize = -(sys::FI_EAVAIL as isize);

/// The most events that one call reports. The rest say nothing new, and are dropped.
const MOST_EVENTS: usize = 8;

/// A failure that belongs to no operation.
pub(super) fn unowned(error: Error) -> Completion {
    Completion::Failed {
        context: None,
        error,
        peer_gone: false,
    }
}

/// What a read of the completion queue that gave `result` has to report.
#[cold]
pub(super) fn read_failure(
    objects: &Objects,
    result: isize,
    writes_use_receives: bool,
) -> Option<Completion> {
    let provider = &objects.provider;
    if result != ERROR_AVAILABLE {
        return Some(unowned(failed(provider, "fi_cq_read", result as c_int)));
    }
    // SAFETY: zeroes are valid, and ask the provider to lend its own error data.
    let mut padded: newer::ErrorEntry = unsafe { mem::zeroed() };
    // SAFETY: the queue is open, and the entry is large enough for any version.
    match unsafe { sys::fi_cq_readerr(objects.queue, (&raw mut padded).cast(), 0) } {
        AGAIN | 0 => return None,
        result @ ..0 => return Some(unowned(failed(provider, "fi_cq_readerr", result as c_int))),
        _ => {}
    }
    let entry = padded.entry;
    let mut error = failed(provider, "a transfer", entry.err);
    if entry.prov_errno != 0 && provider.is_rdma() {
        let mut room = [0; 256];
        let (code, data, len) = (entry.prov_errno, entry.err_data, room.len() - 1);
        let queue = objects.queue;
        // SAFETY: the error data lives until the next read, and `room` stays terminated.
        let detail = unsafe {
            text(sys::fi_cq_strerror(
                queue,
                code,
                data,
                room.as_mut_ptr(),
                len,
            ))
        };
        error = Error::new(error.kind(), format!("{error} ({detail})"));
    }
    // A peer's write has no context of ours, whatever the field holds.
    let is_ours = entry.flags & sys::FI_REMOTE_WRITE == 0 || writes_use_receives;
    Some(Completion::Failed {
        context: NonNull::new(entry.op_context.cast()).filter(|_| is_ours),
        error,
        peer_gone: provider.family == Family::Efa && entry.prov_errno == efa::NO_SUCH_QUEUE_PAIR,
    })
}

/// Empties the event queue, if there is one. EFA writes nothing but errors to it.
pub(super) fn read_events(objects: &Objects, completions: &mut Vec<Completion>) {
    if objects.events.is_null() {
        return;
    }
    let next = || {
        // SAFETY: zeroes are valid, and ask the provider to lend its own error data.
        let mut entry: sys::fi_eq_err_entry = unsafe { mem::zeroed() };
        // SAFETY: the queue is open, and the entry has one size in every version.
        let result = unsafe { sys::fi_eq_readerr(objects.events, &mut entry, 0) };
        (result > 0).then_some(entry)
    };
    for (count, entry) in std::iter::from_fn(next).enumerate() {
        if count < MOST_EVENTS {
            let error = failed(
                &objects.provider,
                "a transfer of the provider's own",
                entry.err,
            );
            let message = format!("{error} (provider error {})", entry.prov_errno);
            completions.push(unowned(Error::new(error.kind(), message)));
        }
    }
}
