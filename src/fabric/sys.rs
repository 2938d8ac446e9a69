//! The raw libfabric bindings: our own, or upstream's with the `libfabric-sys` feature.

#[cfg(not(feature = "libfabric-sys"))]
#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
#[allow(unsafe_op_in_unsafe_fn)]
mod bindings {
    include!(concat!(env!("OUT_DIR"), "/libfabric.rs"));
}

#[cfg(feature = "libfabric-sys")]
use libfabric_sys::bindgen as bindings;

pub(super) use bindings::*;

/// bindgen types a flag as `u32` or `u64` by its value, and the calls take `u64`.
macro_rules! flags {
    ($($name:ident)*) => {
        $(#[allow(clippy::unnecessary_cast)]
        pub(super) const $name: u64 = bindings::$name as u64;)*
    };
}

flags! {
    FI_MSG FI_RMA FI_SEND FI_RECV FI_READ FI_WRITE FI_REMOTE_READ FI_REMOTE_WRITE FI_HMEM
    FI_CONTEXT FI_CONTEXT2 FI_RX_CQ_DATA FI_ORDER_RMA_WAW
    FI_COMPLETION FI_REMOTE_CQ_DATA FI_DELIVERY_COMPLETE
}

/// bindgen leaves out macros with casts.
pub(super) const NO_ADDRESS: fi_addr_t = u64::MAX;

/// What libfabric has gained since 1.17, whose headers we may be built on while a later
/// library runs. Its ABI fixes these values and layouts.
pub(super) mod newer {
    use std::ffi::{c_int, c_void};
    use std::mem::offset_of;

    use super::bindings;

    pub const MR_DMABUF: u64 = 1 << 40;

    pub const OPT_CUDA_API_PERMITTED: c_int = 10;
    pub const OPT_SHARED_MEMORY_PERMITTED: c_int = 11;
    pub const OPT_MAX_MSG_SIZE: c_int = 12;
    pub const OPT_MAX_RMA_SIZE: c_int = 14;
    pub const OPT_INJECT_MSG_SIZE: c_int = 16;
    pub const OPT_INJECT_RMA_SIZE: c_int = 18;
    pub const OPT_EFA_EMULATED_READ: c_int = -(0xefa << 16) + 1;
    pub const OPT_EFA_EMULATED_WRITE: c_int = -(0xefa << 16) + 2;
    pub const OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES: c_int = -(0xefa << 16) + 6;

    /// `fi_mr_dmabuf`.
    #[repr(C)]
    pub struct DmaBuf {
        pub fd: c_int,
        pub offset: u64,
        pub len: usize,
        pub base_address: usize,
    }

    /// `fi_mr_attr`, whose first field became a union and whose end keeps growing.
    #[repr(C)]
    pub struct MemoryAttributes {
        /// An `iovec`, or a [`DmaBuf`] under [`MR_DMABUF`].
        pub range: *const c_void,
        pub range_count: usize,
        pub access: u64,
        pub offset: u64,
        pub requested_key: u64,
        pub context_and_auth_key: [usize; 3],
        pub interface: bindings::fi_hmem_iface,
        /// A union of 8 bytes, whose first `int` is the CUDA device.
        pub device: Device,
        pub later_fields: [u64; 8],
    }

    #[repr(C, align(8))]
    pub struct Device(pub [c_int; 2]);

    /// `fi_cq_err_entry`, with room for the fields that a later library writes.
    #[repr(C)]
    pub struct ErrorEntry {
        pub entry: bindings::fi_cq_err_entry,
        pub later_fields: [u64; 4],
    }

    const _: () = {
        use bindings::fi_mr_attr as Theirs;
        assert!(offset_of!(MemoryAttributes, access) == offset_of!(Theirs, access));
        assert!(offset_of!(MemoryAttributes, requested_key) == offset_of!(Theirs, requested_key));
        assert!(offset_of!(MemoryAttributes, interface) == offset_of!(Theirs, iface));
        assert!(size_of::<MemoryAttributes>() >= size_of::<Theirs>());
    };

    // Upstream's bindings come from headers that have these names.
    #[cfg(feature = "libfabric-sys")]
    const _: () = {
        assert!(MR_DMABUF == bindings::FI_MR_DMABUF);
        assert!(OPT_CUDA_API_PERMITTED == bindings::FI_OPT_CUDA_API_PERMITTED as c_int);
        assert!(OPT_SHARED_MEMORY_PERMITTED == bindings::FI_OPT_SHARED_MEMORY_PERMITTED as c_int);
        assert!(OPT_MAX_MSG_SIZE == bindings::FI_OPT_MAX_MSG_SIZE as c_int);
        assert!(OPT_MAX_RMA_SIZE == bindings::FI_OPT_MAX_RMA_SIZE as c_int);
        assert!(OPT_INJECT_MSG_SIZE == bindings::FI_OPT_INJECT_MSG_SIZE as c_int);
        assert!(OPT_INJECT_RMA_SIZE == bindings::FI_OPT_INJECT_RMA_SIZE as c_int);
        assert!(
            OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES
                == bindings::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES
        );
        assert!(OPT_EFA_EMULATED_READ == bindings::FI_OPT_EFA_EMULATED_READ);
        assert!(OPT_EFA_EMULATED_WRITE == bindings::FI_OPT_EFA_EMULATED_WRITE);
        assert!(offset_of!(DmaBuf, base_address) == offset_of!(bindings::fi_mr_dmabuf, base_addr));
    };
}
