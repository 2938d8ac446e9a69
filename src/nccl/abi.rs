//! NCCL's net plugin ABI, versions 6 to 12, for both the plugin and the loader.
//!
//! Every version has its functions in the same order, and later versions only append. So there
//! is one [`Table`], and a slot whose signature changed is a union. Each signature and each
//! struct is named after the first version that has it. `ffi/nccl_net.h` describes the calls.

#![allow(
    missing_docs,
    reason = "the fields are NCCL's, and the C header explains them"
)]

use std::ffi::{c_char, c_int, c_ulong, c_void};
use std::mem::offset_of;
use std::ops::RangeInclusive;

/// The versions of the ABI that are described here.
pub const VERSIONS: RangeInclusive<u32> = 6..=12;
/// The size of the buffer that `listen` fills and `connect` reads.
pub const HANDLE_LEN: usize = 128;
/// The most buffers that NCCL puts in one receive.
pub const MAX_GROUP: usize = 8;

pub const PTR_HOST: c_int = 1;
pub const PTR_CUDA: c_int = 2;
pub const PTR_DMABUF: c_int = 4;

pub const LOG_WARN: c_int = 2;
pub const LOG_INFO: c_int = 3;
pub const SUBSYSTEM_INIT: c_ulong = 0x1;
pub const SUBSYSTEM_NET: c_ulong = 0x10;
pub const SUBSYSTEM_ALL: c_ulong = !0;

/// `ncclResult_t`. It is no enum, because a foreign plugin may return any number.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub c_int);

impl Code {
    pub const SUCCESS: Self = Self(0);
    pub const SYSTEM_ERROR: Self = Self(2);
    pub const INTERNAL_ERROR: Self = Self(3);
    pub const INVALID_USAGE: Self = Self(5);
    pub const REMOTE_ERROR: Self = Self(6);
}

/// A context, listener, comm, registration or request: only its maker looks inside.
pub type Opaque = *mut c_void;
/// Where a call stores an [`Opaque`], or an array of them.
pub type Slot = *mut Opaque;

pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

/// The type of a plugin function with these arguments.
macro_rules! call {
    ($($argument:ty),*) => { unsafe extern "C" fn($($argument),*) -> Code };
}

/// Defines a union of the signatures that one slot has had.
macro_rules! slots {
    ($($name:ident { $($version:ident($($argument:ty),*),)* })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub union $name {
            $(pub $version: call!($($argument),*),)*
        }
    )*};
}

slots! {
    Init {
        v6(Option<Logger>),
        v10(Option<Logger>, Opaque),
        v11(Slot, u64, *mut CommConfig, Option<Logger>, Opaque),
    }
    GetProperties {
        v6(c_int, *mut PropertiesV6),
        v7(c_int, *mut PropertiesV7),
        v8(c_int, *mut PropertiesV8),
        v9(c_int, *mut PropertiesV9),
        v11(c_int, *mut PropertiesV11),
        v12(c_int, *mut PropertiesV12),
    }
    Listen {
        v6(c_int, Opaque, Slot),
        v11(Opaque, c_int, Opaque, Slot),
    }
    Connect {
        v6(c_int, Opaque, Slot),
        v7(c_int, Opaque, Slot, Slot),
        v10(c_int, *mut CommConfig, Opaque, Slot, Slot),
        v11(Opaque, c_int, Opaque, Slot, Slot),
    }
    Accept {
        v6(Opaque, Slot),
        v7(Opaque, Slot, Slot),
    }
    RegMr {
        v6(Opaque, Opaque, c_int, c_int, Slot),
        v8(Opaque, Opaque, usize, c_int, Slot),
    }
    Isend {
        v6(Opaque, Opaque, c_int, c_int, Opaque, Slot),
        v9(Opaque, Opaque, usize, c_int, Opaque, Slot),
        v10(Opaque, Opaque, usize, c_int, Opaque, Opaque, Slot),
    }
    Irecv {
        v6(Opaque, c_int, Slot, *mut c_int, *mut c_int, Slot, Slot),
        v9(Opaque, c_int, Slot, *mut usize, *mut c_int, Slot, Slot),
        v10(Opaque, c_int, Slot, *mut usize, *mut c_int, Slot, Slot, Slot),
    }
}

/// Defines C structs, and asserts the size of each and the offset of each field.
macro_rules! layouts {
    ($($(#[$meta:meta])* $name:ident = $size:literal {
        $($offset:literal $field:ident: $type:ty,)*
    })*) => {$(
        $(#[$meta])*
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub struct $name {
            $(pub $field: $type,)*
        }

        const _: () = {
            assert!(size_of::<$name>() == $size);
            $(assert!(offset_of!($name, $field) == $offset);)*
        };
    )*};
}

layouts! {
    /// `ncclNet_vN_t`. A version has only the first [`Table::size`] bytes of it.
    Table = 176 {
        0 name: *const c_char,
        8 init: Init,
        16 devices: call!(*mut c_int),
        24 get_properties: GetProperties,
        32 listen: Listen,
        40 connect: Connect,
        48 accept: Accept,
        56 reg_mr: RegMr,
        64 reg_mr_dma_buf: Option<call!(Opaque, Opaque, usize, c_int, u64, c_int, Slot)>,
        72 dereg_mr: call!(Opaque, Opaque),
        80 isend: Isend,
        88 irecv: Irecv,
        96 iflush: Option<call!(Opaque, c_int, Slot, *mut c_int, Slot, Slot)>,
        104 test: call!(Opaque, *mut c_int, *mut c_int),
        112 close_send: call!(Opaque),
        120 close_recv: call!(Opaque),
        128 close_listen: call!(Opaque),
        136 get_device_mr: Option<call!(Opaque, Opaque, Slot)>,
        144 irecv_consumed: Option<call!(Opaque, c_int, Opaque)>,
        152 make_v_device: Option<call!(*mut c_int, Opaque)>,
        160 finalize: Option<call!(Opaque)>,
        168 set_net_attr: Option<call!(Opaque, Opaque)>,
    }

    CommConfig = 4 {
        0 traffic_class: c_int,
    }

    /// The devices that one virtual device is made of.
    MembersV9 = 20 {
        0 count: c_int,
        4 devices: [c_int; 4],
    }

    MembersV12 = 36 {
        0 count: c_int,
        4 devices: [c_int; 8],
    }

    /// Five properties that every version keeps together.
    Link = 20 {
        0 speed: c_int,
        4 port: c_int,
        8 latency: f32,
        12 max_comms: c_int,
        16 max_recvs: c_int,
    }

    /// The kind of device-side networking. All zeroes mean none.
    Offload = 8 {
        0 kind: c_int,
        4 version: c_int,
    }

    /// The strings belong to the plugin, and live for as long as it is loaded.
    Identity = 24 {
        0 name: *const c_char,
        8 pci_path: *const c_char,
        16 guid: u64,
    }

    PropertiesV6 = 48 {
        0 identity: Identity,
        24 ptr_support: c_int,
        28 link: Link,
    }

    PropertiesV7 = 56 {
        0 v6: PropertiesV6,
        48 offload: Offload,
    }

    PropertiesV8 = 64 {
        0 identity: Identity,
        24 ptr_support: c_int,
        28 reg_is_global: c_int,
        32 link: Link,
        52 offload: Offload,
    }

    /// What versions 9 and later have before their list of members.
    PropertiesHead = 64 {
        0 identity: Identity,
        24 ptr_support: c_int,
        28 reg_is_global: c_int,
        32 force_flush: c_int,
        36 link: Link,
        56 offload: Offload,
    }

    PropertiesV9 = 104 {
        0 head: PropertiesHead,
        64 members: MembersV9,
        88 max_p2p_bytes: usize,
        96 max_coll_bytes: usize,
    }

    PropertiesV11 = 112 {
        0 v9: PropertiesV9,
        104 max_multi_request_size: c_int,
    }

    PropertiesV12 = 128 {
        0 head: PropertiesHead,
        64 members: MembersV12,
        104 max_p2p_bytes: usize,
        112 max_coll_bytes: usize,
        120 max_multi_request_size: c_int,
        124 rail_id: i16,
        126 plane_id: i16,
    }
}

// SAFETY: a table is immutable, and its one data pointer leads to a constant string.
unsafe impl Sync for Table {}
// SAFETY: as above.
unsafe impl Send for Table {}

impl Table {
    /// How many bytes of a table exist in `version`.
    pub const fn size(version: u32) -> usize {
        match version {
            ..=6 => offset_of!(Self, get_device_mr),
            7..=8 => offset_of!(Self, make_v_device),
            9..=10 => offset_of!(Self, finalize),
            11.. => size_of::<Self>(),
        }
    }
}
