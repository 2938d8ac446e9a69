//! `isend`, `irecv` and `test` in their usual cases, with no work that only an error would need.
//! Any other call goes on to the function of the same name in [`calls`], which starts afresh.
//!
//! "The contract" is the one that [`calls`] describes.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};

use super::abi::{Code, Opaque, Slot};
use super::calls;
use super::comm::{Comm, Span};
use super::failure::report_panic;
use crate::protocol::Request;

/// Runs `usual`, and gives the call's result code. `None` means that the case was not the usual
/// one. A panic is caught, and becomes an error code.
#[inline(always)]
fn attempt(usual: impl FnOnce() -> Option<()>) -> Option<Code> {
    match catch_unwind(AssertUnwindSafe(usual)) {
        Ok(outcome) => outcome.map(|()| Code::SUCCESS),
        Err(panic) => Some(report_panic(&*panic)),
    }
}

/// Sets an output to its default, and returns it for the real value.
///
/// # Safety
/// `pointer` is null or writable, and nothing else uses it during `'a`.
#[inline(always)]
unsafe fn cleared<'a, T: Default>(pointer: *mut T) -> Option<&'a mut T> {
    let mut pointer = NonNull::new(pointer)?;
    // SAFETY: the caller's promise, and the write initialises the output.
    unsafe {
        pointer.write(T::default());
        Some(pointer.as_mut())
    }
}

/// # Safety
/// The contract.
pub(super) unsafe extern "C" fn isend(
    comm: Opaque,
    data: Opaque,
    len: usize,
    tag: c_int,
    handle: Opaque,
    _profiler: Opaque,
    request: Slot,
) -> Code {
    let usual = || {
        // SAFETY: the contract.
        let (request, comm) = unsafe { (cleared(request)?, comm.cast::<Comm>().as_ref()?) };
        *request = comm.send_at_once(Span {
            data,
            len,
            tag,
            handle,
        })?;
        Some(())
    };
    match attempt(usual) {
        Some(code) => code,
        // SAFETY: the contract.
        None => unsafe { calls::isend(comm, data, len, tag, handle, request) },
    }
}

/// # Safety
/// The contract.
pub(super) unsafe extern "C" fn irecv(
    comm: Opaque,
    count: c_int,
    data: Slot,
    sizes: *mut usize,
    tags: *mut c_int,
    handles: Slot,
    _profilers: Slot,
    request: Slot,
) -> Code {
    // SAFETY: the contract.
    unsafe {
        let only_span = || {
            (count == 1).then_some(())?;
            Some(Span {
                data: *data.as_ref()?,
                len: *sizes.as_ref()?,
                tag: *tags.as_ref()?,
                handle: *handles.as_ref()?,
            })
        };
        let Some(span) = only_span() else {
            return calls::irecv(comm, count, data, sizes, tags, handles, request);
        };
        let usual = || {
            let (request, comm) = (cleared(request)?, comm.cast::<Comm>().as_ref()?);
            *request = comm.receive_at_once(span)?;
            Some(())
        };
        match attempt(usual) {
            Some(code) => code,
            None => irecv_one(comm, span.data, span.len, span.tag, span.handle, request),
        }
    }
}

/// # Safety
/// The contract.
#[cold]
#[inline(never)]
unsafe extern "C" fn irecv_one(
    comm: Opaque,
    mut data: Opaque,
    mut len: usize,
    mut tag: c_int,
    mut handle: Opaque,
    request: Slot,
) -> Code {
    // SAFETY: the contract, with arrays of one.
    unsafe { calls::irecv(comm, 1, &mut data, &mut len, &mut tag, &mut handle, request) }
}

/// # Safety
/// The contract.
pub(super) unsafe extern "C" fn test(request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Code {
    // SAFETY: the contract.
    unsafe {
        match (request.cast::<Request>().as_ref(), cleared(done)) {
            (Some(request), Some(done)) if request.is_pending() => {
                test_pending(request, done, sizes)
            }
            (Some(request), Some(done)) => {
                let is_unusual = !request.is_held() || Comm::of(request).holds_back();
                test_ended(request, done, sizes, is_unusual)
            }
            _ => calls::test(request, done, sizes),
        }
    }
}

/// # Safety
/// The contract.
#[inline(never)]
unsafe extern "C" fn test_pending(request: &Request, done: &mut c_int, sizes: *mut c_int) -> Code {
    // SAFETY: the contract.
    let comm = unsafe { Comm::of(request) };
    match attempt(|| (!comm.drive(request) || request.is_pending()).then_some(())) {
        Some(code) => code,
        // SAFETY: the contract.
        None => unsafe { test_ended(request, done, sizes, false) },
    }
}

/// # Safety
/// The contract.
#[inline(always)]
unsafe fn test_ended(
    request: &Request,
    done: &mut c_int,
    sizes: *mut c_int,
    is_unusual: bool,
) -> Code {
    let Some(size) = (!is_unusual && request.is_done())
        .then(|| request.only_size())
        .flatten()
    else {
        // SAFETY: the contract.
        return unsafe { calls::test(ptr::from_ref(request).cast_mut().cast(), done, sizes) };
    };
    request.release();
    *done = 1;
    if !sizes.is_null() {
        // SAFETY: the contract. Longer buffers than an `int` can describe are never posted.
        unsafe { sizes.write(size as c_int) };
    }
    Code::SUCCESS
}
