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
