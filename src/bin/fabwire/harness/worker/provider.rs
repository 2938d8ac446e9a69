//! The libfabric provider that this process really uses, whichever code chose it.
//!
//! The plugin ABI does not say which provider a plugin took. But every user of libfabric calls
//! `fi_fabric`, and the loader binds that call to the executable's definition if there is one.
//! The definition here passes the call on to libfabric, and notes the provider.

use std::ffi::{CStr, c_char, c_int, c_void};

use parking_lot::Mutex;

/// libfabric lists this mode under the provider `efa`, as the name of a fabric.
pub const EFA_DIRECT: &str = "efa-direct";

static LAST_OPENED: Mutex<Option<String>> = Mutex::new(None);

/// The provider of the fabric that was opened last. `None` if this libfabric has opened none.
pub fn in_use() -> Option<String> {
    LAST_OPENED.lock().clone()
}

/// The start of `struct fi_fabric_attr`, which is the same in every version.
#[repr(C)]
struct FabricAttributes {
    _fabric: *const c_void,
    name: *const c_char,
    provider: *const c_char,
}

type OpenFabric = unsafe extern "C" fn(*const FabricAttributes, *mut c_void, *mut c_void) -> c_int;

/// # Safety
/// As for libfabric's `fi_fabric`.
#[unsafe(no_mangle)]
unsafe extern "C" fn fi_fabric(
    attributes: *const FabricAttributes,
    fabric: *mut c_void,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the next definition of this name is libfabric's, which has this signature.
    let next: Option<OpenFabric> =
        unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"fi_fabric".as_ptr())) };
    // SAFETY: the caller's promise.
    let status = next.map_or(-libc::ENOSYS, |open| unsafe {
        open(attributes, fabric, context)
    });
    if status == 0 {
        // SAFETY: libfabric refuses attributes that are null or lack either name.
        let [name, provider] = unsafe {
            [(*attributes).name, (*attributes).provider].map(|text| CStr::from_ptr(text))
        };
        let is_efa_direct = name.to_bytes() == EFA_DIRECT.as_bytes();
        let provider = if is_efa_direct { name } else { provider };
        // A layered provider, such as rxm, opens the one below it during its own call. So the
        // outer call returns last, and its name stays.
        let (provider, mut last) = (
            provider.to_string_lossy().to_lowercase(),
            LAST_OPENED.lock(),
        );
        // `efa` opens shm for itself later, in `fi_domain`, whether or not it will use it.
        if !(provider == "shm" && last.as_deref() == Some("efa")) {
            *last = Some(provider);
        }
    }
    status
}
