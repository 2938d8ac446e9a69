//! Opens and closes the libfabric objects behind one endpoint.

use std::ffi::c_int;
use std::mem;
use std::ptr::null_mut;
use std::sync::Arc;

use super::domain::Domain;
use super::failure::{check, make};
use super::gpu_reach::{self, Facts, Host, Reach};
use super::info::{Info, libfabric_version};
use super::interface::Sleep;
use super::limits::Shortage;
use super::memory::{Home, Regions};
use super::provider::{Family, Provider, Reported};
use super::sys::{self, newer};
use super::{efa, shm};
use crate::error::Result;

/// Each pointer is null or open. Every libfabric object starts with its `fid`.
pub(super) struct Objects {
    pub provider: Provider,
    /// `None` once closed.
    domain: Option<Domain>,
    pub queue: *mut sys::fid_cq,
    /// Readable when `queue` needs a read. The queue owns the descriptor.
    wait_descriptor: Option<c_int>,
    /// The event queue, on EFA only. EFA aborts the process if it has an event to report and no
    /// queue for it.
    pub events: *mut sys::fid_eq,
    pub vector: *mut sys::fid_av,
    pub endpoint: *mut sys::fid_ep,
    pub regions: Arc<Regions>,
    /// Whether the provider promises that each aligned 128 bytes of a write land in order.
    pub promises_order: bool,
    /// How GPU memory is registered, or why it cannot be.
    pub gpu: Result<Reach, String>,
    /// Some providers keep pointers into this `fi_info`.
    info: Info,
}

// SAFETY: under FI_THREAD_DOMAIN any thread may call, one at a time, and the domain is ours alone.
unsafe impl Send for Objects {}

impl Objects {
    pub fn open(offer: &Info) -> Result<Self> {
        Self::open_with(offer, false)
    }

    /// With `may_sleep`, the completion queue gets a wait descriptor where that is known to work.
    pub fn open_with(offer: &Info, may_sleep: bool) -> Result<Self> {
        let provider = offer.provider();
        if provider.family == Family::Shm
            && let Some(shortage) = Shortage::of_shared_memory(1)
        {
            return Err(shortage.error("cannot open an shm endpoint"));
        }
        let mut info = offer.duplicate()?;
        if provider.is_efa_protocol() {
            info.limit_queues(efa::QUEUE_SIZE, ["FI_EFA_TX_SIZE", "FI_EFA_RX_SIZE"]);
        }
        let mut this = Self {
            domain: None,
            queue: null_mut(),
            wait_descriptor: None,
            events: null_mut(),
            vector: null_mut(),
            endpoint: null_mut(),
            regions: Arc::new(Regions::new(&info)?),
            // verbs writes are the same RC writes on which NCCL's own transport runs LL128.
            promises_order: provider.family == Family::Verbs,
            gpu: Err(gpu_reach::not_offered(&provider)),
            provider,
            info,
        };
        let domain = this.create(may_sleep && this.provider.has_wait_descriptor())?;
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
        let home = Home {
            domain,
            endpoint: this.binds_regions().then_some(this.endpoint),
            gpu: this.gpu.clone(),
        };
        // SAFETY: `close` seals the regions first.
        unsafe { this.regions.settle(home) };
        Ok(this)
    }

    fn binds_regions(&self) -> bool {
        self.info.has_memory_mode(sys::FI_MR_ENDPOINT)
    }

    /// Opens and binds the objects, and gives their domain.
    fn create(&mut self, can_sleep: bool) -> Result<*mut sys::fid_domain> {
        let &mut Domain { fabric, domain, .. } = self.domain.insert(Domain::open(&self.info)?);
        let (by, info, none) = (&self.provider, self.info.as_ptr(), null_mut());
        // SAFETY: zero is the default of every attribute, and each call gets objects that the
        // calls before it have opened.
        unsafe {
            let mut queue: sys::fi_cq_attr = mem::zeroed();
            queue.format = sys::fi_cq_format_FI_CQ_FORMAT_DATA;
            queue.wait_obj = match can_sleep {
                true => sys::fi_wait_obj_FI_WAIT_FD,
                false => sys::fi_wait_obj_FI_WAIT_NONE,
            };
            queue.size = (self.info.transmit().size + self.info.receive().size).clamp(1024, 16384);
            let mut vector: sys::fi_av_attr = mem::zeroed();
            vector.type_ = sys::fi_av_type_FI_AV_TABLE;

            self.queue = make(by, "fi_cq_open", |out| {
                sys::fi_cq_open(domain, &mut queue, out, none)
            })?;
            if can_sleep {
                let (mut descriptor, command) = (-1, sys::FI_GETWAIT as c_int);
                let result =
                    sys::fi_control(self.queue.cast(), command, (&raw mut descriptor).cast());
                check(by, "fi_control(FI_GETWAIT)", result)?;
                self.wait_descriptor = Some(descriptor);
            }
            self.vector = make(by, "fi_av_open", |out| {
                sys::fi_av_open(domain, &mut vector, out, none)
            })?;
            self.endpoint = make(by, "fi_endpoint", |out| {
                sys::fi_endpoint(domain, info, out, none)
            })?;
            if by.family == Family::Efa {
                // EFA's event queue is a list, which has no size to overflow.
                let mut events: sys::fi_eq_attr = mem::zeroed();
                events.wait_obj = sys::fi_wait_obj_FI_WAIT_NONE;
                self.events = make(by, "fi_eq_open", |out| {
                    sys::fi_eq_open(fabric, &mut events, out, none)
                })?;
            }
            let bind =
                |fid, flags| check(by, "fi_ep_bind", sys::fi_ep_bind(self.endpoint, fid, flags));
            if !self.events.is_null() {
                bind(self.events.cast(), 0)?;
            }
            bind(self.vector.cast(), 0)?;
            bind(self.queue.cast(), sys::FI_SEND | sys::FI_RECV)?;
        }
        Ok(domain)
    }

    pub fn prepare_sleep(&self) -> Sleep {
        let (Some(domain), Some(descriptor)) = (&self.domain, self.wait_descriptor) else {
            return Sleep::Blindly;
        };
        let mut queue = self.queue.cast();
        // SAFETY: the fabric and its queue are open while the domain is.
        match unsafe { sys::fi_trywait(domain.fabric, &raw mut queue, 1) } {
            0 => Sleep::On(descriptor),
            result if result == -(sys::FI_EAGAIN as c_int) => Sleep::NotNow,
            _ => Sleep::Blindly,
        }
    }

    fn set_options(&mut self) {
        if let (true, Ok(host)) = (self.info.offers_device_memory(), Host::get()) {
            // NCCL may hold the GPU driver's locks while it waits for us, so the provider must
            // not copy through that driver.
            let without_copies = match host.is_cuda {
                true => self.set(newer::OPT_CUDA_API_PERMITTED, false),
                false => self.set(sys::FI_OPT_FI_HMEM_P2P as c_int, sys::FI_HMEM_P2P_REQUIRED),
            };
            let facts = Facts {
                host,
                without_copies,
                emulates_reads: self.emulates(newer::OPT_EFA_EMULATED_READ),
            };
            self.gpu = gpu_reach::judge(&self.provider, facts);
        }
        if self.provider.family == Family::Efa {
            // A flush must pass through the NIC, and a closed endpoint must stop local peers too.
            self.set(newer::OPT_SHARED_MEMORY_PERMITTED, false);
            self.promises_order =
                self.set(newer::OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES, true) == 0;
        }
    }

    /// Sets an option that takes a `bool` or an `int`.
    fn set<T: Copy>(&mut self, option: c_int, value: T) -> c_int {
        let (level, value) = (sys::FI_OPT_ENDPOINT as c_int, (&raw const value).cast());
        // SAFETY: the endpoint is open, and the provider checks the length.
        unsafe { sys::fi_setopt(self.endpoint.cast(), level, option, value, size_of::<T>()) }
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

    /// Whether `efa` emulates an operation. A version that does not say is assumed to.
    fn emulates(&self, option: c_int) -> bool {
        self.provider.is_efa_protocol() && self.efa_option::<u8>(option) != Some(0)
    }

    pub fn reported(&self) -> Reported {
        let (transmit, longest) = (self.info.transmit(), self.info.endpoint().max_msg_size);
        // efa-direct's sends are far shorter than its writes, and `fi_info` has one field for both.
        let size = |option, otherwise| self.efa_option(option).unwrap_or(otherwise);
        let inject = |option| size(option, transmit.inject_size);
        Reported {
            version: libfabric_version(),
            inject_size: inject(newer::OPT_INJECT_MSG_SIZE).min(inject(newer::OPT_INJECT_RMA_SIZE)),
            max_send_size: size(newer::OPT_MAX_MSG_SIZE, longest),
            max_write_size: size(newer::OPT_MAX_RMA_SIZE, longest),
            write_parts: transmit.iov_limit.min(transmit.rma_iov_limit),
            send_parts: transmit.iov_limit,
            receive_depth: self.info.receive().size,
            transmit_depth: transmit.size,
            cq_data_size: self.info.domain().cq_data_size,
            cxi_write_data: self.info.has_memory_mode(sys::FI_MR_PROV_KEY)
                && super::is_switched_on("FI_CXI_ENABLE_WRITEDATA"),
            shares_receive_queue: super::is_switched_on("FI_OFI_RXM_USE_SRX"),
            emulates_writes: self.emulates(newer::OPT_EFA_EMULATED_WRITE),
            cuda: self.gpu.is_ok(),
        }
    }

    /// Closes each object before those that it refers to. After a failure the rest is leaked,
    /// because what failed to close still refers to it.
    pub fn close(&mut self) -> Result<()> {
        let Some(domain) = self.domain.take() else {
            return Ok(());
        };
        let [endpoint, rest @ ..] = self.take_all();
        // An endpoint cannot be closed while regions are bound to it. Where they are not bound, the
        // endpoint closes first, because its operations still use their regions.
        if self.binds_regions() {
            self.regions.close_all()?;
        }
        let close_endpoint = match self.provider.is_efa_protocol() {
            true => efa::close_endpoint,
            false => close,
        };
        self.close_one(endpoint, close_endpoint)?;
        self.regions.close_all()?;
        (rest.into_iter()).try_for_each(|object| self.close_one(object, close))?;
        domain.close()
    }

    /// Closes the regions, and leaks an endpoint whose `fi_close` might never return. The NIC
    /// then reaches no memory of ours, and neither does a provider that nobody calls again.
    pub fn abandon(&mut self) -> Result<()> {
        self.domain = None;
        self.take_all();
        self.regions.close_all()
    }

    /// The objects with their names, in the order of closing.
    fn take_all(&mut self) -> [(&'static str, *mut sys::fid); 4] {
        fn take<T>(object: &mut *mut T) -> *mut sys::fid {
            mem::replace(object, null_mut()).cast()
        }
        self.regions.seal();
        [
            ("the endpoint", take(&mut self.endpoint)),
            ("the address vector", take(&mut self.vector)),
            ("the completion queue", take(&mut self.queue)),
            ("the event queue", take(&mut self.events)),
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
        // SAFETY: the object is open, and no other pointer to it is left.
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
