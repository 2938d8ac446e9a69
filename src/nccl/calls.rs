//! The plugin's functions, each in its newest form. Here NCCL's pointers become references.
//!
//! "The contract" below is that of `ffi/nccl_net.h`: a pointer argument is null or valid for its
//! use, an object has not been closed, and one thread at a time makes a comm's data calls.
//! Every output is written first, so that it is defined after a failure too.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::slice;

use super::abi::{
    Code, CommConfig, HANDLE_LEN, Logger, MAX_GROUP, MembersV12, Opaque, PTR_CUDA, PTR_HOST, Slot,
};
use super::comm::{Comm, Span};
use super::context::{Home, Listener, Scope};
use super::failure::{Logged, guard, misuse};
use super::logger;
use super::nic::Nic;
use super::process::{PROCESS, ignore_traffic_class};
use crate::{MemoryKind, Result};

/// A size as some version of the ABI passes it.
pub(super) trait Size: Copy {
    /// A negative size becomes one that is too large for any use.
    fn widen(self) -> usize;
}

impl Size for usize {
    fn widen(self) -> usize {
        self
    }
}

impl Size for c_int {
    fn widen(self) -> usize {
        self as usize
    }
}

#[inline(always)]
fn required<T>(pointer: *mut T, name: &str) -> Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(|| null_argument(name))
}

#[cold]
fn null_argument(name: &str) -> crate::Error {
    misuse(format!("the argument {name} is null"))
}

/// Sets an output to `initial`, and returns it for the real value.
///
/// # Safety
/// `pointer` is null or writable, and nothing else uses it during `'a`.
#[inline(always)]
unsafe fn output<'a, T>(pointer: *mut T, name: &str, initial: T) -> Result<&'a mut T> {
    let mut pointer = required(pointer, name)?;
    // SAFETY: the caller's promise, and the write initialises the output.
    unsafe {
        pointer.write(initial);
        Ok(pointer.as_mut())
    }
}

/// Runs `body` on the object that NCCL passed, and stores the pointer that it gives, or null.
///
/// # Safety
/// `object` is null or a live `T`, and `out` is null or writable.
#[inline(always)]
unsafe fn make_from<T>(
    object: Opaque,
    out: Slot,
    body: impl FnOnce(&T) -> Result<Opaque, Logged>,
) -> Code {
    guard(|| {
        // SAFETY: the caller's promise.
        let out = unsafe { output(out, "for the result", ptr::null_mut()) }?;
        // SAFETY: the caller's promise.
        *out = body(unsafe { required(object.cast::<T>(), "comm")?.as_ref() })?;
        Ok(())
    })
}

/// Checks the arrays of a call, and returns their buffers.
///
/// # Safety
/// Each array is null or has `count` entries, which live for `'a`.
#[inline(always)]
unsafe fn spans<'a, S: Size + 'a>(
    count: c_int,
    data: Slot,
    sizes: *mut S,
    tags: *const c_int,
    handles: Slot,
) -> Result<impl ExactSizeIterator<Item = Span> + Clone + 'a> {
    let len = count as usize;
    if !(1..=MAX_GROUP).contains(&len) {
        return Err(wrong_count(count));
    }
    // SAFETY: the caller's promise.
    let (data, sizes, tags, handles) = unsafe {
        (
            slice::from_raw_parts(required(data, "data")?.as_ptr(), len),
            slice::from_raw_parts(required(sizes, "sizes")?.as_ptr(), len),
            slice::from_raw_parts(required(tags.cast_mut(), "tags")?.as_ptr(), len),
            slice::from_raw_parts(required(handles, "mhandles")?.as_ptr(), len),
        )
    };
    Ok((0..len).map(|index| Span {
        data: data[index],
        len: sizes[index].widen(),
        tag: tags[index],
        handle: handles[index],
    }))
}

#[cold]
fn wrong_count(count: c_int) -> crate::Error {
    misuse(format!(
        "a receive has 1 to {MAX_GROUP} buffers, not {count}"
    ))
}

/// # Safety
/// `config` is null or valid.
unsafe fn traffic_class(config: *const CommConfig) -> Option<c_int> {
    // SAFETY: the caller's promise.
    let number = unsafe { config.as_ref() }?.traffic_class;
    (number >= 0).then_some(number)
}

/// The `init` of the versions without contexts.
pub(super) extern "C" fn init_shared(log: Option<Logger>) -> Code {
    guard(|| {
        logger::install(log);
        PROCESS.lock().init(Scope::Thread, None)?;
        Ok(())
    })
}

/// # Safety
/// The contract.
pub(super) unsafe extern "C" fn init(
    context: Slot,
    _communicator: u64,
    config: *mut CommConfig,
    log: Option<Logger>,
    _profiler: Opaque,
) -> Code {
    guard(|| {
        logger::install(log);
        // SAFETY: the contract.
        let context = unsafe { output(context, "ctx", ptr::null_mut()) }?;
        // SAFETY: the contract.
        let traffic_class = unsafe { traffic_class(config) };
        *context = PROCESS.lock().init(Scope::Context, traffic_class)?;
        Ok(())
    })
}

pub(super) extern "C" fn finalize(context: Opaque) -> Code {
    guard(|| {
        let context = PROCESS.lock().remove_context(context);
        if let Some(context) = context {
            context.finalize();
        }
        Ok(())
    })
}

/// # Safety
/// The contract.
pub(super) unsafe extern "C" fn devices(count: *mut c_int) -> Code {
    guard(|| {
        // SAFETY: the contract.
        unsafe { output(count, "ndev", PROCESS.lock().nic_count()) }?;
        // Before version 11, only this call tells that another communicator starts.
        PROCESS.lock().prepare_communicator();
        Ok(())
    })
}

/// # Safety
/// The contract.
pub(super) unsafe extern "C" fn get_properties<P: From<&'static Nic>>(
    device: c_int,
    properties: *mut P,
) -> Code {
    guard(|| {
        let nic = PROCESS.lock().nic(device)?;
        // SAFETY: the contract.
        unsafe { output(properties, "props", nic.into()) }?;
        Ok(())
    })
}

/// # Safety
/// The contract, and `members` has room for `N` devices.
pub(super) unsafe extern "C" fn make_v_device<const N: usize>(
    device: *mut c_int,
    members: Opaque,
) -> Code {
    guard(|| {
        let members = required(members.cast::<MembersV12>(), "props")?.as_ptr();
        // SAFETY: the contract. The list differs between versions only in its room.
        let (device, numbers) = unsafe {
            let count = usize::try_from((*members).count).ok().filter(|&n| n <= N);
            let count = count.ok_or_else(|| misuse(format!("ndevs is not from 0 to {N}")))?;
            let first = (&raw const (*members).devices).cast();
            (
                output(device, "d", -1)?,
                slice::from_raw_parts(first, count),
            )
        };
        *device = PROCESS.lock().fuse(numbers)?;
        Ok(())
    })
}

/// # Safety
/// The contract.
pub(super) unsafe fn listen(
    context: Option<Opaque>,
    device: c_int,
    handle: Opaque,
    listener: Slot,
) -> Code {
    guard(|| {
        // SAFETY: the contract.
        let (listener, handle) = unsafe {
            let listener = output(listener, "listenComm", ptr::null_mut())?;
            (listener, output(handle.cast(), "handle", [0; HANDLE_LEN])?)
        };
        let nic = PROCESS.lock().nic(device)?;
        let context = PROCESS.lock().context(context)?;
        let (pointer, name) = context.listen(nic)?;
        (*listener, *handle) = (pointer, name.to_bytes());
        Ok(())
    })
}

/// # Safety
/// The contract.
pub(super) unsafe fn connect(
    context: Option<Opaque>,
    device: c_int,
    handle: Opaque,
    comm: Slot,
) -> Code {
    guard(|| {
        // SAFETY: the contract.
        let (comm, handle) = unsafe {
            let comm = output(comm, "sendComm", ptr::null_mut())?;
            (comm, required(handle.cast(), "handle")?.as_ref())
        };
        let nic = PROCESS.lock().nic(device)?;
        let context = PROCESS.lock().context(context)?;
        *comm = context.connect(nic, handle)?;
        Ok(())
    })
}

/// Version 10 names a traffic class only here, when the communicator's endpoints may be open.
///
/// # Safety
/// The contract.
pub(super) unsafe fn connect_in_class(
    device: c_int,
    config: *mut CommConfig,
    handle: Opaque,
    comm: Slot,
) -> Code {
    guard(|| {
        // SAFETY: the contract.
        if let Some(number) = unsafe { traffic_class(config) } {
            ignore_traffic_class(
                number,
                "NCCL before 2.28 passes it after endpoints have opened",
            );
        }
        Ok(())
    });
    // SAFETY: the contract.
    unsafe { connect(None, device, handle, comm) }
}

/// # Safety
/// The contract.
pub(super) unsafe extern "C" fn accept(listener: Opaque, comm: Slot) -> Code {
    // SAFETY: the contract.
    unsafe { make_from(listener, comm, Listener::accept) }
}

/// # Safety
/// The contract.
pub(super) unsafe extern "C" fn reg_mr<S: Size>(
    comm: Opaque,
    data: Opaque,
    len: S,
    pointer_type: c_int,
    handle: Slot,
) -> Code {
    let register = |comm: &Comm| {
        let kind = match pointer_type {
            PTR_HOST => MemoryKind::Host,
            PTR_CUDA => MemoryKind::Cuda,
            other => return Err(misuse(format!("regMr got the unknown type {other}")).into()),
        };
        // SAFETY: the contract.
        Ok(unsafe { comm.register(data, len.widen(), kind) }?)
    };
    // SAFETY: the contract.
    unsafe { make_from(comm, handle, register) }
}

/// # Safety
/// The contract.
pub(super) unsafe extern "C" fn reg_mr_dma_buf(
    comm: Opaque,
    data: Opaque,
    len: usize,
    _pointer_type: c_int,
    offset: u64,
    fd: c_int,
    handle: Slot,
) -> Code {
    let kind = MemoryKind::DmaBuf { fd, offset };
    // SAFETY: the contract.
    unsafe {
        make_from(comm, handle, |comm: &Comm| {
            Ok(comm.register(data, len, kind)?)
        })
    }
}

/// Like the close calls, this accepts null and reports no error: an error would make NCCL skip the
/// rest of its clean-up.
///
/// # Safety
/// The contract.
pub(super) unsafe extern "C" fn dereg_mr(comm: Opaque, handle: Opaque) -> Code {
    guard(|| {
        // SAFETY: the contract.
        if let Some(comm) = unsafe { comm.cast::<Comm>().as_ref() } {
            comm.deregister(handle);
        }
        Ok(())
    })
}

/// # Safety
/// The contract.
#[cold]
#[inline(never)]
pub(super) unsafe extern "C" fn isend(
    comm: Opaque,
    data: Opaque,
    len: usize,
    tag: c_int,
    handle: Opaque,
    request: Slot,
) -> Code {
    let span = Span {
        data,
        len,
        tag,
        handle,
    };
    // SAFETY: the contract.
    unsafe { make_from(comm, request, |comm: &Comm| comm.send(span)) }
}

/// NCCL may mark a receive's completion as optional. It tests the request all the same, so the
/// mark is ignored.
///
/// # Safety
/// The contract.
#[cold]
#[inline(never)]
pub(super) unsafe extern "C" fn irecv<S: Size>(
    comm: Opaque,
    count: c_int,
    data: Slot,
    sizes: *mut S,
    tags: *mut c_int,
    handles: Slot,
    request: Slot,
) -> Code {
    // SAFETY: the contract.
    unsafe {
        make_from(comm, request, |comm: &Comm| {
            comm.receive(spans(count, data, sizes, tags, handles)?)
        })
    }
}

/// # Safety
/// The contract.
pub(super) unsafe extern "C" fn iflush(
    comm: Opaque,
    count: c_int,
    data: Slot,
    sizes: *mut c_int,
    handles: Slot,
    request: Slot,
) -> Code {
    let no_tags = [0; MAX_GROUP];
    // SAFETY: the contract.
    unsafe {
        make_from(comm, request, |comm: &Comm| {
            comm.flush(spans(count, data, sizes, no_tags.as_ptr(), handles)?)
        })
    }
}

/// # Safety
/// The contract.
#[cold]
#[inline(never)]
pub(super) unsafe extern "C" fn test(request: Opaque, done: *mut c_int, sizes: *mut c_int) -> Code {
    let report = |index, size| {
        if !sizes.is_null() {
            // SAFETY: by the contract there is an entry for each buffer of the request.
            unsafe { sizes.add(index).write(size) };
        }
    };
    // SAFETY: by the contract the request is one that an open comm has handed out.
    guard(|| unsafe {
        let done = output(done, "done", 0)?;
        let request = required(request.cast(), "request")?.as_ref();
        if Comm::of(request).test(request, report)? {
            *done = 1;
        }
        Ok(())
    })
}

/// # Safety
/// The contract.
pub(super) unsafe extern "C" fn close_comm(comm: Opaque) -> Code {
    // SAFETY: the contract.
    unsafe { close(comm, |comm: &Comm| &comm.home) }
}

/// # Safety
/// The contract.
pub(super) unsafe extern "C" fn close_listen(listener: Opaque) -> Code {
    // SAFETY: the contract.
    unsafe { close(listener, |listener: &Listener| &listener.home) }
}

/// # Safety
/// `object` is null or a live `T`, which nothing uses now or later.
unsafe fn close<T>(object: Opaque, home: fn(&T) -> &Home) -> Code {
    guard(|| {
        // SAFETY: the caller's promise. The reference ends before the object is freed.
        let context = unsafe { object.cast::<T>().as_ref() }.map(|it| home(it).context.clone());
        if let Some(context) = context {
            context.release(object);
        }
        Ok(())
    })
}
