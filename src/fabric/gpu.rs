//! Finds this host's GPU driver, and makes the few calls to it that we need. None of them waits
//! for a kernel.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::path::Path;
use std::sync::LazyLock;
use std::{ptr, slice};

use libloading::Library;

use super::failure::text;
use super::sys;
use crate::error::{Error, ErrorKind, Result};

/// `CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL`.
const DEVICE_ORDINAL: c_int = 9;
/// `CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED`.
const DMA_BUF_SUPPORTED: c_int = 124;
/// `CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD`.
const DMA_BUF_FD: c_uint = 1;

/// The driver whose memory libfabric can register.
pub(super) enum Driver {
    Cuda(Cuda),
    /// AMD's driver. This path has never been run.
    Rocm,
}

pub(super) struct Cuda {
    pointer_attribute: unsafe extern "C" fn(*mut c_void, c_int, u64) -> c_int,
    device_attribute: unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int,
    /// `cuMemGetHandleForAddressRange`, from CUDA 11.7.
    export: Option<unsafe extern "C" fn(*mut c_int, u64, usize, c_uint, u64) -> c_int>,
    /// Keeps the functions loaded.
    _library: Library,
}

impl Driver {
    /// The driver, or the reason why there is none, as a clause.
    pub fn get() -> Result<&'static Self, &'static str> {
        static FOUND: LazyLock<Result<Driver, &str>> = LazyLock::new(Driver::find);
        FOUND.as_ref().map_err(|reason| *reason)
    }

    /// Providers offer `FI_HMEM` even in a libfabric that was built without a GPU's library, and
    /// then refuse to register. So the build is told by its parameters: only a build with CUDA or
    /// ROCm defines the parameters for it.
    fn find() -> Result<Self, &'static str> {
        let parameters = libfabric_parameters();
        let [has_cuda, has_rocm] = ["FI_HMEM_CUDA_USE_GDRCOPY", "FI_ROCR_D2H_THRESHOLD"]
            .map(|name| parameters.iter().any(|parameter| parameter == name));
        if has_cuda && let Some(cuda) = Cuda::load() {
            return Ok(Self::Cuda(cuda));
        }
        if has_rocm && has_rocm_driver() {
            return Ok(Self::Rocm);
        }
        Err(match (has_cuda, has_rocm) {
            // libfabric does not start an interface that this variable leaves out.
            (false, false) if std::env::var_os("FI_HMEM").is_some() => {
                "FI_HMEM names no kind of GPU that this libfabric was built for"
            }
            (false, false) => "this libfabric was built with neither CUDA nor ROCm",
            (true, false) => "this libfabric was built with CUDA, and libcuda.so.1 does not load",
            (false, true) => {
                "this libfabric was built with ROCm, and /dev/kfd or libhsa-runtime64.so is missing"
            }
            (true, true) => "this host has neither CUDA's driver nor ROCm's",
        })
    }

    /// Whether the GPUs can export their memory as dma-bufs. Ask only once libfabric has started,
    /// which starts the driver.
    pub fn exports_dma_bufs(&self) -> bool {
        let Self::Cuda(cuda) = self else {
            return true;
        };
        let mut answer = 0;
        // SAFETY: the call writes one `int`. The first device's handle is its number.
        let result = unsafe { (cuda.device_attribute)(&mut answer, DMA_BUF_SUPPORTED, 0) };
        result == 0 && answer != 0
    }

    /// What `fi_mr_attr` calls the memory at `address`: its interface and its device's number.
    pub fn locate(&self, address: usize) -> Result<(sys::fi_hmem_iface, c_int)> {
        let Self::Cuda(cuda) = self else {
            // libfabric finds an AMD GPU by the address.
            return Ok((sys::fi_hmem_iface_FI_HMEM_ROCR, 0));
        };
        let mut ordinal: c_int = 0;
        let place = (&raw mut ordinal).cast();
        // SAFETY: this attribute is an `int`, and the driver only looks the address up.
        match unsafe { (cuda.pointer_attribute)(place, DEVICE_ORDINAL, address as u64) } {
            0 => Ok((sys::fi_hmem_iface_FI_HMEM_CUDA, ordinal)),
            code => {
                let message = format!(
                    "cannot register {address:#x} as CUDA memory: cuPointerGetAttribute gave \
                     error {code}"
                );
                Err(Error::new(ErrorKind::InvalidInput, message))
            }
        }
    }

    /// A dma-buf of the pages that hold a range, and where the range starts in it. For AMD's
    /// memory libfabric makes one itself.
    pub fn export(&self, address: usize, len: usize) -> Option<(OwnedFd, u64)> {
        let Self::Cuda(cuda) = self else {
            return None;
        };
        // SAFETY: the call has no precondition.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let (offset, mut fd) = (address % page, -1);
        let pages = offset.checked_add(len)?.checked_next_multiple_of(page)?;
        let start = (address - offset) as u64;
        // SAFETY: a handle of this type is an `int`, and the driver checks the range.
        let result = unsafe { cuda.export?(&mut fd, start, pages, DMA_BUF_FD, 0) };
        // SAFETY: the descriptor is new, and nobody else's.
        (result == 0).then(|| (unsafe { OwnedFd::from_raw_fd(fd) }, offset as u64))
    }
}

impl Cuda {
    fn load() -> Option<Self> {
        // SAFETY: the driver may be loaded at any time, and the symbols have these signatures.
        unsafe {
            let library = Library::new("libcuda.so.1").ok()?;
            let export = library.get(b"cuMemGetHandleForAddressRange\0").ok();
            Some(Self {
                pointer_attribute: *library.get(b"cuPointerGetAttribute\0").ok()?,
                device_attribute: *library.get(b"cuDeviceGetAttribute\0").ok()?,
                export: export.map(|symbol| *symbol),
                _library: library,
            })
        }
    }
}

fn has_rocm_driver() -> bool {
    // SAFETY: libfabric loads the same library, which does nothing until it is initialised.
    Path::new("/dev/kfd").exists() && unsafe { Library::new("libhsa-runtime64.so") }.is_ok()
}

fn libfabric_parameters() -> Vec<String> {
    let (mut list, mut count) = (ptr::null_mut(), 0);
    // SAFETY: on success the list holds `count` entries with C strings, until it is freed.
    unsafe {
        if sys::fi_getparams(&mut list, &mut count) != 0 || list.is_null() {
            return Vec::new();
        }
        let parameters = slice::from_raw_parts(list, count as usize).iter();
        let names = parameters.map(|parameter| text(parameter.name)).collect();
        sys::fi_freeparams(list);
        names
    }
}
