//! Registers host and device memory under each provider's rules.

use std::collections::HashSet;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, RwLock};

use super::failure::{check, closed};
use super::gpu::Driver;
use super::gpu_reach::Reach;
use super::info::Info;
use super::interface::{Descriptor, MemoryKind, Registrar, Registration, Rights};
use super::provider::Provider;
use super::sys::{self, newer};
use crate::error::{Error, ErrorKind, Result};

const SOURCE_ACCESS: u64 = sys::FI_SEND | sys::FI_WRITE;
const LOCAL_ACCESS: u64 = SOURCE_ACCESS | sys::FI_RECV | sys::FI_READ;
pub(super) const EVERY_ACCESS: u64 = LOCAL_ACCESS | sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE;

/// The memory regions of one endpoint.
pub(super) struct Regions {
    provider: Provider,
    /// `FI_MR_VIRT_ADDR`: peers name our memory by address, and not by offset.
    uses_addresses: bool,
    /// The next key that we choose. Keys start at a random number, so that a write meant for
    /// another endpoint finds no region, and count up, so that a late write finds none either.
    key: AtomicU64,
    key_mask: u64,
    /// `None` unless the endpoint is open. A call that registers holds this lock for reading, so a
    /// close waits for such calls.
    home: RwLock<Option<Home>>,
    /// The address of each open `fid_mr`.
    open: Mutex<HashSet<usize>>,
}

/// Where regions are made.
pub(super) struct Home {
    pub domain: *mut sys::fid_domain,
    /// Under `FI_MR_ENDPOINT`, what each region must be bound to.
    pub endpoint: Option<*mut sys::fid_ep>,
    /// How GPU memory is registered, or why it cannot be.
    pub gpu: Result<Reach, String>,
}

/// A range to register.
#[derive(Clone, Copy)]
struct Range {
    address: usize,
    len: usize,
    rights: Rights,
    /// What libfabric calls the kind of memory, and the number of its device.
    place: (sys::fi_hmem_iface, c_int),
}

// SAFETY: the regions are handed to other threads only where the provider locks what a
// registration touches: see `Provider::registers_concurrently`.
unsafe impl Send for Home {}
// SAFETY: as above.
unsafe impl Sync for Home {}

impl Regions {
    pub fn new(info: &Info) -> Result<Self> {
        let key_bytes = info.domain().mr_key_size.clamp(1, 8);
        Ok(Self {
            provider: info.provider(),
            uses_addresses: info.has_memory_mode(sys::FI_MR_VIRT_ADDR),
            key: super::random()?.into(),
            key_mask: u64::MAX >> (64 - 8 * key_bytes),
            home: RwLock::default(),
            open: Mutex::default(),
        })
    }

    /// # Safety
    /// The objects stay open until [`Regions::seal`] has returned.
    pub unsafe fn settle(&self, home: Home) {
        *self.home.write() = Some(home);
    }

    /// Waits for the registrations under way, and refuses any more.
    pub fn seal(&self) {
        *self.home.write() = None;
    }

    /// Closes a region, unless it is closed already.
    pub fn close(&self, handle: usize) -> Result<()> {
        if !self.open.lock().remove(&handle) {
            return Ok(());
        }
        // SAFETY: the set held the handle, so the region is open.
        let result = unsafe { sys::fi_close(ptr::with_exposed_provenance_mut(handle)) };
        check(&self.provider, "fi_close of a memory region", result)
    }

    pub fn close_all(&self) -> Result<()> {
        let handles = self.open.lock().clone();
        let outcomes = handles.into_iter().map(|handle| self.close(handle));
        outcomes.fold(Ok(()), Result::and)
    }

    /// # Safety
    /// The attributes name memory that stays valid until the region is closed.
    unsafe fn create(
        &self,
        home: &Home,
        mut attributes: newer::MemoryAttributes,
        flags: u64,
        len: usize,
    ) -> Result<*mut sys::fid_mr> {
        let (mut region, mut result) = (ptr::null_mut(), 0);
        // Once the keys have wrapped round, each live region's key can be in the way once.
        let attempts = self.open.lock().len() + 1;
        for _ in 0..attempts {
            attributes.requested_key = self.key.fetch_add(1, Relaxed) & self.key_mask;
            let attributes = (&raw const attributes).cast();
            // SAFETY: the domain is open, and the caller vouches for the range.
            result = unsafe { sys::fi_mr_regattr(home.domain, attributes, flags, &mut region) };
            if result != -(sys::FI_ENOKEY as i32) {
                break;
            }
        }
        if result < 0 {
            check(&self.provider, &format!("registering {len} bytes"), result)?;
        }
        let handle = region.expose_provenance();
        self.open.lock().insert(handle);
        let Some(endpoint) = home.endpoint else {
            return Ok(region);
        };
        // SAFETY: the region has just been opened, in the endpoint's domain.
        let bound = unsafe {
            let result = sys::fi_mr_bind(region, endpoint.cast(), 0);
            check(&self.provider, "fi_mr_bind", result)
                .and_then(|()| check(&self.provider, "fi_mr_enable", sys::fi_mr_enable(region)))
        };
        match bound {
            Ok(()) => Ok(region),
            Err(error) => self.close(handle).and(Err(error)),
        }
    }

    /// A kernel may take GPU memory only by its address, or only as a dma-buf, and NCCL has no
    /// second try. So if the way that the caller chose fails, the other way is tried.
    ///
    /// # Safety
    /// As for [`Regions::add`].
    unsafe fn add_gpu_memory(
        &self,
        home: &Home,
        range: Range,
        dma_buf: Option<(RawFd, u64)>,
    ) -> Result<Registration> {
        let refuse = |why: &str| {
            let message = format!("{} cannot register GPU memory: {why}", self.provider);
            Error::new(ErrorKind::InvalidInput, message)
        };
        let reach = home.gpu.as_ref().map_err(|why| refuse(why))?;
        let driver = Driver::get().map_err(refuse)?;
        let place = driver.locate(range.address)?;
        // SAFETY: the caller's promise. A dma-buf that we export is the same memory.
        let add = |dma_buf| unsafe { self.add(home, Range { place, ..range }, dma_buf) };
        if !reach.takes_dma_bufs {
            return add(None);
        }
        add(dma_buf).or_else(|error| {
            let second = match dma_buf {
                Some(_) => Some(add(None)),
                None => (driver.export(range.address, range.len))
                    .map(|(file, offset)| add(Some((file.as_raw_fd(), offset)))),
            };
            second.and_then(Result::ok).ok_or(error)
        })
    }

    /// Registers a range by its address, or by a dma-buf and its offset in that.
    ///
    /// # Safety
    /// The range stays valid until the region is closed.
    unsafe fn add(
        &self,
        home: &Home,
        range: Range,
        dma_buf: Option<(RawFd, u64)>,
    ) -> Result<Registration> {
        let Range {
            address,
            len,
            rights,
            place: (interface, device),
        } = range;
        let span = libc::iovec {
            iov_base: address as *mut c_void,
            iov_len: len,
        };
        let dmabuf;
        let (range, flags) = match dma_buf {
            None => ((&raw const span).cast(), 0),
            Some((fd, offset)) => {
                dmabuf = newer::DmaBuf {
                    fd,
                    offset,
                    len,
                    base_address: address.wrapping_sub(offset as usize),
                };
                ((&raw const dmabuf).cast(), newer::MR_DMABUF)
            }
        };
        let attributes = newer::MemoryAttributes {
            range,
            range_count: 1,
            access: match rights {
                Rights::Source => SOURCE_ACCESS,
                Rights::ReadableSource => SOURCE_ACCESS | sys::FI_REMOTE_READ,
                Rights::Local => LOCAL_ACCESS,
                Rights::Target => EVERY_ACCESS,
            },
            offset: 0,
            requested_key: 0,
            context_and_auth_key: [0; 3],
            interface,
            device: newer::Device([device, 0]),
            later_fields: [0; 8],
        };
        // SAFETY: the caller's promise.
        let region = unsafe { self.create(home, attributes, flags, len) }?;
        // SAFETY: the region is open and enabled, which makes its key final.
        let (descriptor, key) = unsafe { (sys::fi_mr_desc(region), sys::fi_mr_key(region)) };
        Ok(Registration {
            handle: region.addr(),
            descriptor: Descriptor(descriptor as usize),
            key,
            remote_base: if self.uses_addresses {
                address as u64
            } else {
                0
            },
        })
    }
}

impl Registrar for Regions {
    unsafe fn register(
        &self,
        address: usize,
        len: usize,
        kind: MemoryKind,
        rights: Rights,
    ) -> Result<Registration> {
        let home = self.home.read();
        let home = home.as_ref().ok_or_else(closed)?;
        let range = Range {
            address,
            len,
            rights,
            place: (sys::fi_hmem_iface_FI_HMEM_SYSTEM, 0),
        };
        // SAFETY: the caller's promise.
        unsafe {
            match kind {
                MemoryKind::Host => self.add(home, range, None),
                MemoryKind::Cuda => self.add_gpu_memory(home, range, None),
                MemoryKind::DmaBuf { fd, offset } => {
                    self.add_gpu_memory(home, range, Some((fd, offset)))
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Barrier};

    use super::super::objects::Objects;
    use super::super::tests::device;
    use super::*;

    fn register(regions: &Regions) -> Result<Registration> {
        static MEMORY: [u8; 8] = [0; 8];
        // SAFETY: the memory is static, and nothing is posted.
        unsafe { regions.register(MEMORY.as_ptr().addr(), 8, MemoryKind::Host, Rights::Source) }
    }

    #[test]
    fn keys_wrap_and_step_over_those_in_use() {
        let mut objects = Objects::open(device("tcp").info()).unwrap();
        let regions = Arc::get_mut(&mut objects.regions).unwrap();
        (regions.key, regions.key_mask) = (1.into(), 3);
        let all = [(); 4].map(|()| register(regions).unwrap());
        assert_eq!(all.map(|registration| registration.key), [1, 2, 3, 0]);
        assert!(register(regions).is_err());
        regions.close(all[0].handle).unwrap();
        assert_eq!(register(regions).unwrap().key, 1);
    }

    #[test]
    fn two_endpoints_choose_keys_that_are_far_apart() {
        let first_key = |()| {
            let objects = Objects::open(device("tcp").info()).unwrap();
            register(&objects.regions).unwrap().key
        };
        let [one, other] = [(); 2].map(first_key);
        assert!(one.abs_diff(other) > 1 << 32, "{one:#x} {other:#x}");
    }

    #[test]
    fn a_close_ends_the_registrations_of_another_thread() {
        let mut objects = Objects::open(device("tcp").info()).unwrap();
        let (regions, started) = (objects.regions.clone(), Barrier::new(2));
        std::thread::scope(|scope| {
            let registering = scope.spawn(|| {
                register(&regions).unwrap();
                started.wait();
                std::iter::repeat_with(|| register(&regions)).find_map(Result::err)
            });
            started.wait();
            // A region that was left open would make the domain busy.
            objects.close().unwrap();
            let refusal = registering.join().unwrap().unwrap();
            assert_eq!(refusal.kind(), ErrorKind::Closed);
        });
    }
}
