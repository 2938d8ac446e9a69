//! Opens and closes the libfabric objects behind one endpoint.

use std::ffi::c_int;
use std::mem;
use std::ptr::null_mut;
use std::sync::Arc;

use super::failure::{check, failed};
use super::info::{Info, libfabric_version};
use super::memory::{Home, Regions};
use super::provider::{Family, Provider, Reported};
use super::sys::{self, newer};
use super::{efa, shm};
use crate::error::Result;

/// Each pointer is null or open. Every libfabric object starts with its `fid`.
pub(super) struct Objects {
    pub provider: Provider,
    fabric: *mut sys::fid_fabric,
    pub domain: *mut sys::fid_domain,
    pub queue: *mut sys::fid_cq,
    /// On EFA only, which aborts the process if it has an event to report and no queue for it.
    pub events: *mut sys::fid_eq,
    pub vector: *mut sys::fid_av,
    pub endpoint: *mut sys::fid_ep,
    pub regions: Arc<Regions>,
    /// Whether each aligned 128 bytes of a write become visible in order.
    pub writes_in_order: bool,
    cuda: bool,
    /// Some providers keep pointers into it.
    info: Info,
}

// SAFETY: under FI_THREAD_DOMAIN any thread may call, one at a time, and the domain is ours alone.
unsafe impl Send for Objects {}

impl Objects {
    pub fn open(offer: &Info) -> Result<Self> {
        let provider = offer.provider();
        let info = offer.duplicate();
        let mut info = info.ok_or_else(|| failed(&provider, "fi_dupinfo", libc::ENOMEM))?;
        if provider.is_efa_protocol() {
            info.limit_queues(efa::QUEUE_SIZE, ["FI_EFA_TX_SIZE", "FI_EFA_RX_SIZE"]);
        }
        let mut this = Self {
            fabric: null_mut(),
            domain: null_mut(),
            queue: null_mut(),
            events: null_mut(),
            vector: null_mut(),
            endpoint: null_mut(),
            regions: Arc::new(Regions::new(&info)?),
            // verbs writes are the same RC writes on which NCCL's own transport runs LL128.
            writes_in_order: provider.family == Family::Verbs,
            cuda: info.offers_device_memory(),
            provider,
            info,
        };
        this.create()?;
        this.set_options();
        if this.provider.family == Family::Shm {
            let mut name = shm::new_address()?;
            // SAFETY: the endpoint is open, and the provider copies the terminated string.
            let result = unsafe {
                sys::fi_setname(this.endpoint.cast(), name.as_mut_ptr().cast(), name.len())
            };
            check(&this.provider, "fi_setname", result)?;
        }
        // SAFETY: the endpoint is open and bound.
        let result = unsafe { sys::fi_enable(this.endpoint) };
        check(&this.provider, "fi_enable", result)?;
        let capabilities = this.provider.capabilities(this.reported());
        let home = Home {
            domain: this.domain,
            endpoint: this.binds_regions().then_some(this.endpoint),
            cuda: capabilities.cuda,
            dmabuf: capabilities.dmabuf,
        };
        // SAFETY: `close` seals the regions first.
        unsafe { this.regions.settle(home) };
        Ok(this)
    }

    fn binds_regions(&self) -> bool {
        self.info.has_memory_mode(sys::FI_MR_ENDPOINT)
    }

    fn create(&mut self) -> Result<()> {
        /// A call that fails may leave a dangling pointer behind, so it gets a place of its own.
        fn make<T>(
            by: &Provider,
            name: &str,
            call: impl FnOnce(*mut *mut T) -> c_int,
        ) -> Result<*mut T> {
            let mut object = null_mut();
            check(by, name, call(&mut object)).map(|()| object)
        }
        let (by, info, none) = (&self.provider, self.info.as_ptr(), null_mut());
        // SAFETY: zero is the default of every attribute, and each call gets objects that the
        // calls before it have opened.
        unsafe {
            let mut queue: sys::fi_cq_attr = mem::zeroed();
            queue.format = sys::fi_cq_format_FI_CQ_FORMAT_DATA;
            queue.wait_obj = sys::fi_wait_obj_FI_WAIT_NONE;
            queue.size = (self.info.transmit().size + self.info.receive().size).clamp(1024, 16384);
            let mut vector: sys::fi_av_attr = mem::zeroed();
            vector.type_ = sys::fi_av_type_FI_AV_TABLE;

            self.fabric = make(by, "fi_fabric", |out| {
                sys::fi_fabric((*info).fabric_attr, out, none)
            })?;
            self.domain = make(by, "fi_domain", |out| {
                sys::fi_domain(self.fabric, info, out, none)
            })?;
            let domain = self.domain;
            self.queue = make(by, "fi_cq_open", |out| {
                sys::fi_cq_open(domain, &mut queue, out, none)
            })?;
            self.vector = make(by, "fi_av_open", |out| {
                sys::fi_av_open(domain, &mut vector, out, none)
            })?;
            self.endpoint = make(by, "fi_endpoint", |out| {
                sys::fi_endpoint(domain, info, out, none)
            })?;
            if by.family == Family::Efa {
                // It is a list, which has no size to overflow.
                let mut events: sys::fi_eq_attr = mem::zeroed();
                events.wait_obj = sys::fi_wait_obj_FI_WAIT_NONE;
                self.events = make(by, "fi_eq_open", |out| {
                    sys::fi_eq_open(self.fabric, &mut events, out, none)
                })?;
            }
            let bind =
                |fid, flags| check(by, "fi_ep_bind", sys::fi_ep_bind(self.endpoint, fid, flags));
            if !self.events.is_null() {
                bind(self.events.cast(), 0)?;
            }
            bind(self.vector.cast(), 0)?;
            bind(self.queue.cast(), sys::FI_SEND | sys::FI_RECV)
        }
    }

    fn set_options(&mut self) {
        // NCCL may hold CUDA's locks while it waits for us, so the provider must not call CUDA.
        // One that cannot move device memory without doing so says EOPNOTSUPP.
        if self.cuda && self.set(newer::OPT_CUDA_API_PERMITTED, false) == -libc::EOPNOTSUPP {
            self.cuda = false;
        }
        if self.provider.family == Family::Efa {
            // A flush must pass through the NIC, and a closed endpoint must stop local peers too.
            self.set(newer::OPT_SHARED_MEMORY_PERMITTED, false);
            self.writes_in_order =
                self.set(newer::OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES, true) == 0;
        }
    }

    fn set(&mut self, option: c_int, value: bool) -> c_int {
        let (level, value) = (sys::FI_OPT_ENDPOINT as c_int, (&raw const value).cast());
        // SAFETY: the endpoint is open, and these options take a `bool`.
        unsafe {
            sys::fi_setopt(
                self.endpoint.cast(),
                level,
                option,
                value,
                size_of::<bool>(),
            )
        }
    }

    /// An option that EFA states as a `size_t` or a `bool`.
    fn efa_option<T: Default>(&self, option: c_int) -> Option<T> {
        let (mut value, mut len) = (T::default(), size_of::<T>());
        let (level, place) = (sys::FI_OPT_ENDPOINT as c_int, (&raw mut value).cast());
        let is_known = self.provider.family == Family::Efa
            // SAFETY: the endpoint is open, and the provider writes at most `len` bytes.
            && unsafe { sys::fi_getopt(self.endpoint.cast(), level, option, place, &mut len) } == 0;
        is_known.then_some(value)
    }

    /// Whether `efa` emulates an operation. One that does not say may well do so.
    fn emulates(&self, option: c_int) -> bool {
        self.provider.is_efa_protocol() && self.efa_option::<u8>(option) != Some(0)
    }

    pub fn reported(&self) -> Reported {
        let (transmit, longest) = (self.info.transmit(), self.info.endpoint().max_msg_size);
        // efa-direct's sends are far shorter than its writes, and `fi_info` has one field for both.
        let size = |option, otherwise| self.efa_option(option).unwrap_or(otherwise);
        let inject = |option| size(option, transmit.inject_size);
        let opt_in = std::env::var("FI_CXI_ENABLE_WRITEDATA").unwrap_or_default();
        Reported {
            version: libfabric_version(),
            inject_size: inject(newer::OPT_INJECT_MSG_SIZE).min(inject(newer::OPT_INJECT_RMA_SIZE)),
            max_send_size: size(newer::OPT_MAX_MSG_SIZE, longest),
            max_write_size: size(newer::OPT_MAX_RMA_SIZE, longest),
            write_parts: transmit.iov_limit.min(transmit.rma_iov_limit),
            receive_depth: self.info.receive().size,
            cq_data_size: self.info.domain().cq_data_size,
            cxi_write_data: self.info.has_memory_mode(sys::FI_MR_PROV_KEY)
                && ["1", "on", "yes", "true"].contains(&opt_in.to_ascii_lowercase().as_str()),
            emulates_writes: self.emulates(newer::OPT_EFA_EMULATED_WRITE),
            cuda: self.cuda,
        }
    }

    /// Closes each object before those that it refers to. After a failure the rest is leaked,
    /// because what failed to close still refers to it.
    pub fn close(&mut self) -> Result<()> {
        if self.fabric.is_null() {
            return Ok(());
        }
        let [endpoint, rest @ ..] = self.take_all();
        // An endpoint stays busy while regions are bound to it. Elsewhere its operations still
        // use their regions, so it goes first.
        if self.binds_regions() {
            self.regions.close_all()?;
        }
        let close_endpoint = match self.provider.is_efa_protocol() {
            true => efa::close_endpoint,
            false => close,
        };
        self.close_one(endpoint, close_endpoint)?;
        self.regions.close_all()?;
        (rest.into_iter()).try_for_each(|object| self.close_one(object, close))
    }

    /// Closes the regions, and leaks an endpoint whose `fi_close` might never return. The NIC
    /// then reaches no memory of ours, and neither does a provider that nobody calls again.
    pub fn abandon(&mut self) -> Result<()> {
        self.take_all();
        self.regions.close_all()
    }

    /// The objects with their names, in the order of closing.
    fn take_all(&mut self) -> [(&'static str, *mut sys::fid); 6] {
        fn take<T>(object: &mut *mut T) -> *mut sys::fid {
            mem::replace(object, null_mut()).cast()
        }
        self.regions.seal();
        [
            ("the endpoint", take(&mut self.endpoint)),
            ("the address vector", take(&mut self.vector)),
            ("the completion queue", take(&mut self.queue)),
            ("the event queue", take(&mut self.events)),
            ("the domain", take(&mut self.domain)),
            ("the fabric", take(&mut self.fabric)),
        ]
    }

    fn close_one(
        &self,
        (what, object): (&str, *mut sys::fid),
        close: unsafe fn(*mut sys::fid) -> c_int,
    ) -> Result<()> {
        if object.is_null() {
            return Ok(());
        }
        // SAFETY: it is open, and no other pointer to it is left.
        let result = unsafe { close(object) };
        check(&self.provider, &format!("fi_close of {what}"), result)
    }
}

/// # Safety
/// The object is open, and is not used again.
unsafe fn close(object: *mut sys::fid) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { sys::fi_close(object) }
}

impl Drop for Objects {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            log::warn!("{error}");
        }
    }
}
