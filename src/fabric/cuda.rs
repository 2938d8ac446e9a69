//! The little that we need of the CUDA driver, loaded at run time.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;
use std::{ptr, slice};

use libloading::Library;

use super::failure::text;
use super::sys;
use crate::error::{Error, ErrorKind, Result};

/// `cuPointerGetAttribute`.
type GetAttribute = unsafe extern "C" fn(*mut c_void, c_int, u64) -> c_int;

/// `CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL`.
const DEVICE_ORDINAL: c_int = 9;

struct Driver {
    get_attribute: GetAttribute,
    /// Keeps the function loaded.
    _library: Library,
}

static DRIVER: LazyLock<Option<Driver>> = LazyLock::new(|| {
    if !libfabric_has_cuda() {
        return None;
    }
    // SAFETY: the driver may be loaded at any time, and the symbol has this signature.
    unsafe {
        let library = Library::new("libcuda.so.1").ok()?;
        Some(Driver {
            get_attribute: *library.get(b"cuPointerGetAttribute\0").ok()?,
            _library: library,
        })
    }
});

/// Whether both libfabric and this host can deal with CUDA memory.
pub(super) fn is_usable() -> bool {
    DRIVER.is_some()
}

/// Providers offer `FI_HMEM` even in a libfabric built without CUDA, and then refuse to register.
/// Only a build with CUDA defines this parameter.
fn libfabric_has_cuda() -> bool {
    let (mut list, mut count) = (ptr::null_mut(), 0);
    // SAFETY: on success the list holds `count` entries with C strings, until it is freed.
    unsafe {
        if sys::fi_getparams(&mut list, &mut count) != 0 || list.is_null() {
            return false;
        }
        let mut parameters = slice::from_raw_parts(list, count as usize).iter();
        let found = parameters.any(|p| text(p.name) == "FI_HMEM_CUDA_USE_GDRCOPY");
        sys::fi_freeparams(list);
        found
    }
}

/// The number of the device that holds `address`.
pub(super) fn device_of(address: usize) -> Result<c_int> {
    let refuse = |why: String| {
        let message = format!("cannot register {address:#x} as CUDA memory: {why}");
        Error::new(ErrorKind::InvalidInput, message)
    };
    let driver = DRIVER.as_ref();
    let driver = driver.ok_or_else(|| refuse("the CUDA driver is not loaded".into()))?;
    let mut ordinal: c_int = 0;
    // SAFETY: this attribute is an `int`, and the driver only looks the address up.
    match unsafe {
        (driver.get_attribute)((&raw mut ordinal).cast(), DEVICE_ORDINAL, address as u64)
    } {
        0 => Ok(ordinal),
        code => Err(refuse(format!("cuPointerGetAttribute gave error {code}"))),
    }
}
