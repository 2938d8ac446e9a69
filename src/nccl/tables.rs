//! The exported tables. Each is the one before, with the slots that its version changed.

use std::ffi::c_int;
use std::ptr::null_mut;

use super::abi::{
    Accept, Code, CommConfig, Connect, GetProperties, Init, Irecv, Isend, Listen, Logger, Opaque,
    RegMr, Slot, Table,
};
use super::{at_once, calls};

/// Defines entry points that pass some of their arguments on to a function of `calls`.
macro_rules! adapters {
    ($(fn $name:ident($($argument:tt: $type:ty),*) => $call:expr;)*) => {$(
        /// # Safety
        /// That of the function it calls.
        #[allow(unused_unsafe, reason = "not every function it may call is unsafe")]
        unsafe extern "C" fn $name($($argument: $type),*) -> Code {
            // SAFETY: the arguments are passed on as they came.
            unsafe { $call }
        }
    )*};
}

adapters! {
    fn init_v10(log: Option<Logger>, _: Opaque) => calls::init_shared(log);

    fn listen_v6(device: c_int, handle: Opaque, out: Slot)
        => calls::listen(None, device, handle, out);
    fn listen_v11(context: Opaque, device: c_int, handle: Opaque, out: Slot)
        => calls::listen(Some(context), device, handle, out);

    fn connect_v6(device: c_int, handle: Opaque, out: Slot)
        => calls::connect(None, device, handle, out);
    fn connect_v7(device: c_int, handle: Opaque, out: Slot, _: Slot)
        => calls::connect(None, device, handle, out);
    fn connect_v10(device: c_int, config: *mut CommConfig, handle: Opaque, out: Slot, _: Slot)
        => calls::connect_in_class(device, config, handle, out);
    fn connect_v11(context: Opaque, device: c_int, handle: Opaque, out: Slot, _: Slot)
        => calls::connect(Some(context), device, handle, out);

    fn accept_v7(listener: Opaque, out: Slot, _: Slot) => calls::accept(listener, out);

    fn isend_v6(comm: Opaque, data: Opaque, len: c_int, tag: c_int, handle: Opaque, out: Slot)
        => at_once::isend(comm, data, len as usize, tag, handle, null_mut(), out);
    fn isend_v9(comm: Opaque, data: Opaque, len: usize, tag: c_int, handle: Opaque, out: Slot)
        => at_once::isend(comm, data, len, tag, handle, null_mut(), out);

    fn irecv_v6(
        comm: Opaque, count: c_int, data: Slot, sizes: *mut c_int, tags: *mut c_int,
        handles: Slot, out: Slot
    ) => match (count, sizes.as_ref()) {
        (1, Some(&size)) => irecv_v9(comm, 1, data, &mut (size as usize), tags, handles, out),
        _ => calls::irecv(comm, count, data, sizes, tags, handles, out),
    };
    fn irecv_v9(
        comm: Opaque, count: c_int, data: Slot, sizes: *mut usize, tags: *mut c_int,
        handles: Slot, out: Slot
    ) => at_once::irecv(comm, count, data, sizes, tags, handles, null_mut(), out);
}

#[rustfmt::skip]
const V6: Table = Table {
    name: c"fabwire".as_ptr(),
    init: Init { v6: calls::init_shared },
    devices: calls::devices,
    get_properties: GetProperties { v6: calls::get_properties },
    listen: Listen { v6: listen_v6 },
    connect: Connect { v6: connect_v6 },
    accept: Accept { v6: calls::accept },
    reg_mr: RegMr { v6: calls::reg_mr },
    reg_mr_dma_buf: Some(calls::reg_mr_dma_buf),
    dereg_mr: calls::dereg_mr,
    isend: Isend { v6: isend_v6 },
    irecv: Irecv { v6: irecv_v6 },
    iflush: Some(calls::iflush),
    test: at_once::test,
    close_send: calls::close_comm,
    close_recv: calls::close_comm,
    close_listen: calls::close_listen,
    get_device_mr: None,
    // NCCL would call this with requests that `test` has already released.
    irecv_consumed: None,
    make_v_device: None,
    finalize: None,
    set_net_attr: None,
};

/// Exports [`V6`], and then each later version as its changes to the one before.
macro_rules! versions {
    ($before:ident;) => {};
    ($before:ident; $name:ident { $($slot:ident: $value:expr,)* } $($later:tt)*) => {
        #[unsafe(no_mangle)]
        #[allow(non_upper_case_globals, reason = "NCCL looks for this name")]
        pub(super) static $name: Table = Table { $($slot: $value,)* ..$before };
        versions!($name; $($later)*);
    };
}

versions! {
    V6;
    ncclNetPlugin_v6 {}
    ncclNetPlugin_v7 {
        get_properties: GetProperties { v7: calls::get_properties },
        connect: Connect { v7: connect_v7 },
        accept: Accept { v7: accept_v7 },
    }
    ncclNetPlugin_v8 {
        get_properties: GetProperties { v8: calls::get_properties },
        reg_mr: RegMr { v8: calls::reg_mr },
    }
    ncclNetPlugin_v9 {
        get_properties: GetProperties { v9: calls::get_properties },
        isend: Isend { v9: isend_v9 },
        irecv: Irecv { v9: irecv_v9 },
        make_v_device: Some(calls::make_v_device::<4>),
    }
    ncclNetPlugin_v10 {
        init: Init { v10: init_v10 },
        connect: Connect { v10: connect_v10 },
        isend: Isend { v10: at_once::isend },
        irecv: Irecv { v10: at_once::irecv },
    }
    ncclNetPlugin_v11 {
        init: Init { v11: calls::init },
        get_properties: GetProperties { v11: calls::get_properties },
        listen: Listen { v11: listen_v11 },
        connect: Connect { v11: connect_v11 },
        finalize: Some(calls::finalize),
    }
    ncclNetPlugin_v12 {
        get_properties: GetProperties { v12: calls::get_properties },
        make_v_device: Some(calls::make_v_device::<8>),
    }
}

#[cfg(test)]
pub(super) use ncclNetPlugin_v12 as NEWEST;

/// The table of `version` that is linked into this program.
#[cfg(feature = "cli")]
pub fn linked_table(version: u32) -> Option<&'static Table> {
    Some(match version {
        6 => &ncclNetPlugin_v6,
        7 => &ncclNetPlugin_v7,
        8 => &ncclNetPlugin_v8,
        9 => &ncclNetPlugin_v9,
        10 => &ncclNetPlugin_v10,
        11 => &ncclNetPlugin_v11,
        12 => &ncclNetPlugin_v12,
        _ => return None,
    })
}
