//! Asks libfabric what it offers, and owns the answers.

use std::ffi::{CString, c_int};
use std::net::SocketAddr;
use std::ptr::{self, NonNull};
use std::slice;

use super::failure::{failed, text};
use super::gpu::Driver;
use super::provider::{EFA_DIRECT, Family, Provider};
use super::{socket, sys};
use crate::error::Result;

/// The newest version of libfabric's API whose rules we follow: the one that brought dma-bufs.
const NEWEST_API: (u32, u32) = (1, 20);

/// The major and minor version of the libfabric that is really loaded, which need not be the one
/// that fabwire was built on.
pub fn libfabric_version() -> (u32, u32) {
    // SAFETY: the call has no precondition.
    let version = unsafe { sys::fi_version() };
    (version >> 16, version & 0xffff)
}

/// One `fi_info`. libfabric allocated it, so it has the size that the loaded library expects,
/// and none of its attribute pointers is null.
pub(super) struct Info(NonNull<sys::fi_info>);

// SAFETY: an `fi_info` is plain heap data, and is only read once it is shared.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

/// What we would rather have, but can do without.
#[derive(Clone, Copy)]
struct Wishes {
    device_memory: bool,
    no_provider_threads: bool,
    /// Whether the hints leave out `FI_RX_CQ_DATA`. Once hints allow that mode, it is in force on
    /// EFA even where it is not needed.
    writes_use_no_receive: bool,
}

impl Info {
    /// The endpoints that `wanted` offers on our terms. A provider of exactly that name comes
    /// before one that is layered on it.
    pub fn query(wanted: &Provider) -> Vec<Self> {
        let device_memory = wanted.may_reach_device_memory() && Driver::get().is_ok();
        let memories: &[bool] = if device_memory {
            &[true, false]
        } else {
            &[false]
        };
        let concessions = [(true, true), (false, true), (true, false), (false, false)];
        for &device_memory in memories {
            for (no_provider_threads, writes_use_no_receive) in concessions {
                let wishes = Wishes {
                    device_memory,
                    no_provider_threads,
                    writes_use_no_receive,
                };
                let Some(hints) = Self::hints(wanted, wishes) else {
                    return Vec::new();
                };
                let offers = of_one_provider(Self::get(Some(&hints)), wanted, device_memory);
                if !offers.is_empty() {
                    return offers;
                }
            }
        }
        Vec::new()
    }

    /// The providers that have a reliable unconnected endpoint here, on any terms.
    pub fn providers() -> Vec<Provider> {
        let mut providers: Vec<Provider> = Vec::new();
        for info in Self::get(None) {
            let provider = info.provider();
            let is_new = providers.iter().all(|known| known.name != provider.name);
            if is_new && info.endpoint().type_ == sys::fi_ep_type_FI_EP_RDM {
                providers.push(provider);
            }
        }
        providers
    }

    fn get(hints: Option<&Self>) -> Vec<Self> {
        let (major, minor) = libfabric_version().min(NEWEST_API);
        let hints = hints.map_or(ptr::null_mut(), Self::as_ptr);
        let (none, mut next) = (ptr::null(), ptr::null_mut());
        // SAFETY: the hints are null or valid, and `next` is a place for the answer.
        if unsafe { sys::fi_getinfo(major << 16 | minor, none, none, 0, hints, &mut next) } != 0 {
            return Vec::new();
        }
        let mut offers = Vec::new();
        while let Some(mut entry) = NonNull::new(next) {
            // SAFETY: the list is ours. Cut off from the rest, each entry is freed on its own.
            next = std::mem::replace(unsafe { &mut entry.as_mut().next }, ptr::null_mut());
            offers.push(Self(entry));
        }
        offers
    }

    fn hints(provider: &Provider, wishes: Wishes) -> Option<Self> {
        let name = CString::new(provider.libfabric_name()).ok()?;
        // SAFETY: a null argument asks for a new, zeroed entry.
        let mut hints = Self(NonNull::new(unsafe { sys::fi_dupinfo(ptr::null()) })?);
        // SAFETY: the entry is ours alone, and each attribute is an allocation of its own.
        let (info, domain, transmit) = unsafe {
            let info = hints.0.as_mut();
            (*info.ep_attr).type_ = sys::fi_ep_type_FI_EP_RDM;
            (*info.fabric_attr).prov_name = libc::strdup(name.as_ptr());
            let (domain, transmit) = (&mut *info.domain_attr, &mut *info.tx_attr);
            (info, domain, transmit)
        };
        info.caps = sys::FI_MSG | sys::FI_RMA | super::memory::EVERY_ACCESS;
        info.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2;
        domain.threading = sys::fi_threading_FI_THREAD_DOMAIN;
        domain.resource_mgmt = sys::fi_resource_mgmt_FI_RM_ENABLED;
        domain.mr_mode = (sys::FI_MR_LOCAL
            | sys::FI_MR_VIRT_ADDR
            | sys::FI_MR_ALLOCATED
            | sys::FI_MR_PROV_KEY
            | sys::FI_MR_ENDPOINT) as c_int;
        // cxi may offer no remote CQ data, and the engine can do without.
        domain.cq_data_size = if provider.family == Family::Cxi { 0 } else { 4 };
        if provider.family == Family::Shm {
            // Without RMA ordering, shm lets the initiator copy to and from the target's memory
            // itself, which closing the target's endpoint would not stop.
            transmit.msg_order = sys::FI_ORDER_RMA_WAW;
        }
        if wishes.device_memory {
            info.caps |= sys::FI_HMEM;
            domain.mr_mode |= sys::FI_MR_HMEM as c_int;
        }
        if !wishes.writes_use_no_receive {
            info.mode |= sys::FI_RX_CQ_DATA;
        }
        if wishes.no_provider_threads {
            // `data_progress` follows `control_progress`, in 2.0 inside an anonymous union.
            let offset = std::mem::offset_of!(sys::fi_domain_attr, control_progress);
            let manual = [sys::fi_progress_FI_PROGRESS_MANUAL; 2];
            // SAFETY: both fields lie within the attributes, and have this type.
            unsafe { *ptr::from_mut(domain).byte_add(offset).cast() = manual };
        }
        Some(hints)
    }

    /// A copy for calls that take a mutable pointer.
    pub fn duplicate(&self) -> Result<Self> {
        // SAFETY: the entry is valid, and only read.
        let copy = NonNull::new(unsafe { sys::fi_dupinfo(self.as_ptr()) });
        (copy.map(Self)).ok_or_else(|| failed(&self.provider(), "fi_dupinfo", libc::ENOMEM))
    }

    /// Shortens the transmit and receive queues, except one whose variable the user has set.
    pub fn limit_queues(&mut self, size: usize, variables: [&str; 2]) {
        // SAFETY: the entry is ours alone, and each attribute is an allocation of its own.
        let sizes = unsafe {
            let info = self.0.as_mut();
            [&mut (*info.tx_attr).size, &mut (*info.rx_attr).size]
        };
        for (current, variable) in sizes.into_iter().zip(variables) {
            if std::env::var_os(variable).is_none_or(|value| value.is_empty()) {
                *current = size.min(*current);
            }
        }
    }

    /// Removes `FI_HMEM`, under which providers call the GPU's driver.
    #[cfg(feature = "nccl")]
    pub fn forgo_device_memory(&mut self) {
        // SAFETY: the entry is ours alone, and each attribute is an allocation of its own.
        unsafe {
            let info = self.0.as_mut();
            info.caps &= !sys::FI_HMEM;
            (*info.tx_attr).caps &= !sys::FI_HMEM;
            (*info.rx_attr).caps &= !sys::FI_HMEM;
            (*info.domain_attr).mr_mode &= !(sys::FI_MR_HMEM as c_int);
        }
    }

    #[cfg(feature = "nccl")]
    pub fn set_traffic_class(&mut self, class: super::TrafficClass) {
        // SAFETY: the entry is ours alone.
        unsafe { (*self.0.as_mut().tx_attr).tclass = class.label() };
    }

    pub fn as_ptr(&self) -> *mut sys::fi_info {
        self.0.as_ptr()
    }

    pub fn general(&self) -> &sys::fi_info {
        // SAFETY: the entry lives as long as `self`.
        unsafe { self.0.as_ref() }
    }

    pub fn domain(&self) -> &sys::fi_domain_attr {
        // SAFETY: the type's invariant.
        unsafe { &*self.general().domain_attr }
    }

    pub fn endpoint(&self) -> &sys::fi_ep_attr {
        // SAFETY: the type's invariant.
        unsafe { &*self.general().ep_attr }
    }

    pub fn transmit(&self) -> &sys::fi_tx_attr {
        // SAFETY: the type's invariant.
        unsafe { &*self.general().tx_attr }
    }

    pub fn receive(&self) -> &sys::fi_rx_attr {
        // SAFETY: the type's invariant.
        unsafe { &*self.general().rx_attr }
    }

    pub fn has_memory_mode(&self, mode: u32) -> bool {
        self.domain().mr_mode as u32 & mode != 0
    }

    pub fn offers_device_memory(&self) -> bool {
        self.general().caps & sys::FI_HMEM != 0
    }

    pub fn provider(&self) -> Provider {
        // SAFETY: the type's invariant, and libfabric's names are C strings.
        let (fabric, provider) = unsafe {
            let attributes = &*self.general().fabric_attr;
            (text(attributes.name), text(attributes.prov_name))
        };
        Provider::new(if fabric == EFA_DIRECT {
            &fabric
        } else {
            &provider
        })
    }

    /// The device's name as the kernel has it, without the suffix for the kind of endpoint.
    pub fn device_name(&self) -> String {
        // SAFETY: libfabric's names are C strings.
        let domain = unsafe { text(self.domain().name) };
        let mut suffixes = ["-rdm", "-xrc", "-dgram"].into_iter();
        let stripped = suffixes.find_map(|suffix| domain.strip_suffix(suffix));
        let name = stripped.filter(|_| self.provider().is_rdma());
        name.unwrap_or(&domain).to_owned()
    }

    /// The endpoint's IP address, if the provider uses one.
    pub fn socket_address(&self) -> Option<SocketAddr> {
        let info = self.general();
        if !self.uses_socket_addresses() || info.src_addr.is_null() {
            return None;
        }
        // SAFETY: `src_addr` points to `src_addrlen` bytes.
        socket::decode(unsafe { slice::from_raw_parts(info.src_addr.cast(), info.src_addrlen) })
    }

    pub fn uses_socket_addresses(&self) -> bool {
        let formats = [sys::FI_SOCKADDR, sys::FI_SOCKADDR_IN, sys::FI_SOCKADDR_IN6];
        formats.contains(&self.general().addr_format)
    }

    /// The link's speed in Mbit/s, if the provider knows it.
    pub fn speed_mbps(&self) -> Option<u64> {
        // SAFETY: both pointers are null or part of this entry.
        let link = unsafe { self.general().nic.as_ref()?.link_attr.as_ref()? };
        Some(link.speed as u64 / 1_000_000).filter(|&speed| speed > 0)
    }
}

fn of_one_provider(mut offers: Vec<Info>, wanted: &Provider, device_memory: bool) -> Vec<Info> {
    offers.retain(|offer| {
        let provider = offer.provider();
        let is_other_mode = (provider.name == EFA_DIRECT) != (wanted.name == EFA_DIRECT);
        !is_other_mode && (!device_memory || provider.may_reach_device_memory())
    });
    let names: Vec<_> = offers.iter().map(|offer| offer.provider().name).collect();
    let chosen = names.iter().find(|name| **name == wanted.name);
    let chosen = chosen.or(names.first());
    offers.retain(|offer| Some(&offer.provider().name) == chosen);
    offers
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the entry is ours, and links to no other.
        unsafe { sys::fi_freeinfo(self.as_ptr()) }
    }
}
