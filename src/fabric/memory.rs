//! Registers host and device memory under each provider's rules.

use std::ffi::c_void;
use std::ptr;

use super::failure::check;
use super::info::Info;
use super::interface::{Access, Descriptor, MemoryKind, Registration};
use super::objects::Objects;
use super::sys::newer;
use super::{cuda, sys};
use crate::error::Result;

const SOURCE_ACCESS: u64 = sys::FI_SEND | sys::FI_WRITE;

pub(super) const EVERY_ACCESS: u64 =
    SOURCE_ACCESS | sys::FI_RECV | sys::FI_READ | sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE;

pub(super) struct Registrar {
    /// `FI_MR_VIRT_ADDR`: peers name our memory by address, and not by offset.
    uses_addresses: bool,
    /// The last key that we chose. Counting on puts off reuse for as long as the key's size
    /// allows, so that a late write finds no region.
    key: u64,
    key_mask: u64,
}

impl Registrar {
    pub fn new(info: &Info) -> Self {
        let key_bytes = info.domain().mr_key_size.clamp(1, 8);
        Self {
            uses_addresses: info.has_memory_mode(sys::FI_MR_VIRT_ADDR),
            key: 0,
            key_mask: u64::MAX >> (64 - 8 * key_bytes),
        }
    }

    /// # Safety
    /// As for [`Fabric::register`](super::Fabric::register).
    pub unsafe fn register(
        &mut self,
        objects: &mut Objects,
        address: usize,
        len: usize,
        kind: MemoryKind,
        access: Access,
    ) -> Result<Registration> {
        let span = libc::iovec {
            iov_base: address as *mut c_void,
            iov_len: len,
        };
        let dmabuf;
        let (range, flags) = match kind {
            MemoryKind::Host | MemoryKind::Cuda => ((&raw const span).cast(), 0),
            MemoryKind::DmaBuf { fd, offset } => {
                dmabuf = newer::DmaBuf {
                    fd,
                    offset,
                    len,
                    base_address: address.wrapping_sub(offset as usize),
                };
                ((&raw const dmabuf).cast(), newer::MR_DMABUF)
            }
        };
        let (interface, device) = match kind {
            MemoryKind::Host => (sys::fi_hmem_iface_FI_HMEM_SYSTEM, 0),
            _ => (sys::fi_hmem_iface_FI_HMEM_CUDA, cuda::device_of(address)?),
        };
        let mut attributes = newer::MemoryAttributes {
            range,
            range_count: 1,
            access: match access {
                Access::Send => SOURCE_ACCESS,
                Access::SendAndReceive => EVERY_ACCESS,
            },
            offset: 0,
            requested_key: 0,
            context_and_auth_key: [0; 3],
            interface,
            device: newer::Device([device, 0]),
            later_fields: [0; 8],
        };

        let (mut region, mut result) = (ptr::null_mut(), 0);
        // After a wrap, each live region can be in the way once.
        for _ in 0..=objects.regions.len() {
            self.key = self.key.wrapping_add(1) & self.key_mask;
            attributes.requested_key = self.key;
            let attributes = (&raw const attributes).cast();
            // SAFETY: the domain is open, and the caller vouches for the range.
            result = unsafe { sys::fi_mr_regattr(objects.domain, attributes, flags, &mut region) };
            if result != -(sys::FI_ENOKEY as i32) {
                break;
            }
        }
        if result < 0 {
            let call = format!("registering {len} bytes");
            check(&objects.provider, &call, result)?;
        }
        objects.regions.insert(region);
        if objects.binds_regions
            && let Err(error) = bind(objects, region)
        {
            return objects.close_region(region).and(Err(error));
        }
        // SAFETY: the region is open and enabled, which makes its key final.
        let (descriptor, key) = unsafe { (sys::fi_mr_desc(region), sys::fi_mr_key(region)) };
        Ok(Registration {
            handle: region as usize,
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

fn bind(objects: &Objects, region: *mut sys::fid_mr) -> Result<()> {
    // SAFETY: the caller has just opened the region, in the endpoint's domain.
    unsafe {
        let result = sys::fi_mr_bind(region, objects.endpoint.cast(), 0);
        check(&objects.provider, "fi_mr_bind", result)?;
        check(&objects.provider, "fi_mr_enable", sys::fi_mr_enable(region))
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::device;
    use super::*;

    #[test]
    fn keys_wrap_and_step_over_those_in_use() {
        let device = device("tcp");
        let mut objects = Objects::open(device.info()).unwrap();
        let mut registrar = Registrar::new(device.info());
        registrar.key_mask = 3;
        let memory = [0_u8; 8];
        let mut register = |objects: &mut Objects| {
            let address = memory.as_ptr() as usize;
            // SAFETY: nothing is posted, so the memory is never touched.
            unsafe {
                registrar.register(
                    objects,
                    address,
                    8,
                    MemoryKind::Host,
                    Access::SendAndReceive,
                )
            }
        };
        let all = [(); 4].map(|()| register(&mut objects).unwrap());
        assert_eq!(all.map(|registration| registration.key), [1, 2, 3, 0]);
        assert!(register(&mut objects).is_err());
        objects.close_region(all[0].handle as *mut _).unwrap();
        assert_eq!(register(&mut objects).unwrap().key, 1);
    }
}
