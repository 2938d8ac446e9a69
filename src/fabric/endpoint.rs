//! The [`Fabric`] that is real: one libfabric endpoint, with a domain of its own.

use std::ffi::{c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::ptr::NonNull;

use arrayvec::ArrayVec;

use super::addresses::Addresses;
use super::device::Device;
use super::failure::{failed, text};
use super::interface::{
    Access, Capabilities, Completion, Context, Fabric, Local, MAX_WRITE_PARTS, MemoryKind,
    Operation, PeerAddress, Posted, Registration, Remote, Signal, Suspect,
};
use super::memory::Registrar;
use super::objects::Objects;
use super::sys::{self, newer};
use crate::error::{Error, ErrorKind, Result};

/// Completions read by one poll.
const BATCH: usize = 32;

const AGAIN: isize = -(sys::FI_EAGAIN as isize);
const ERROR_AVAILABLE: isize = -(sys::FI_EAVAIL as isize);

pub(crate) struct Endpoint {
    /// `None` once closed.
    objects: Option<Objects>,
    addresses: Addresses,
    registrar: Registrar,
    capabilities: Capabilities,
    /// `FI_RX_CQ_DATA`.
    writes_use_receives: bool,
    /// The process that opened it.
    owner: u32,
}

impl Endpoint {
    pub fn open(device: &Device) -> Result<Self> {
        let info = device.info();
        let objects = Objects::open(info)?;
        Ok(Self {
            addresses: Addresses::new(&objects, info)?,
            registrar: Registrar::new(info),
            capabilities: objects.provider.capabilities(objects.reported()),
            writes_use_receives: (info.general().mode | info.receive().mode) & sys::FI_RX_CQ_DATA
                != 0,
            owner: std::process::id(),
            objects: Some(objects),
        })
    }

    #[inline(always)]
    fn completion(&self, entry: &sys::fi_cq_data_entry) -> Option<Completion> {
        let (context, len) = (NonNull::new(entry.op_context.cast()), entry.len);
        // The other flags of a remote write differ between providers and versions.
        if entry.flags & sys::FI_REMOTE_CQ_DATA == 0 {
            return context.map(|context| Completion::Done { context, len });
        }
        Some(Completion::Written {
            data: entry.data as u32,
            len,
            consumed: context.filter(|_| self.writes_use_receives),
        })
    }

    /// What a read of the queue that gave `result` has to report.
    #[cold]
    fn failure(&self, objects: &Objects, result: isize) -> Option<Completion> {
        let unowned = |call, result: isize| Completion::Failed {
            context: None,
            error: failed(&objects.provider, call, result as c_int),
        };
        if result != ERROR_AVAILABLE {
            return Some(unowned("fi_cq_read", result));
        }
        // SAFETY: zeroes are valid, and ask the provider to lend its own error data.
        let mut padded: newer::ErrorEntry = unsafe { mem::zeroed() };
        // SAFETY: the queue is open, and the entry is large enough for any version.
        match unsafe { sys::fi_cq_readerr(objects.queue, (&raw mut padded).cast(), 0) } {
            AGAIN | 0 => return None,
            result @ ..0 => return Some(unowned("fi_cq_readerr", result)),
            _ => {}
        }
        let entry = padded.entry;
        let mut error = failed(&objects.provider, "a transfer", entry.err);
        if entry.prov_errno != 0 && objects.provider.is_rdma() {
            let mut room = [0; 256];
            let (code, data, len) = (entry.prov_errno, entry.err_data, room.len() - 1);
            // SAFETY: the error data lives until the next read, and `room` stays terminated.
            let detail = unsafe {
                text(sys::fi_cq_strerror(
                    objects.queue,
                    code,
                    data,
                    room.as_mut_ptr(),
                    len,
                ))
            };
            error = Error::new(error.kind(), format!("{error} ({detail})"));
        }
        // A peer's write has no context of ours, whatever the field holds.
        let is_ours = entry.flags & sys::FI_REMOTE_WRITE == 0 || self.writes_use_receives;
        let context = NonNull::new(entry.op_context.cast()).filter(|_| is_ours);
        Some(Completion::Failed { context, error })
    }

    /// rxm over verbs crashes in `fi_close` if a message has arrived that was never polled. It
    /// takes in few at a time, and not all of them complete, so one empty read proves nothing.
    fn drain(&mut self) {
        const QUIET_POLLS: usize = 64;
        const MOST_POLLS: usize = 8192;
        let (mut completions, mut quiet) = (Vec::new(), 0);
        for _ in 0..MOST_POLLS {
            self.poll(&mut completions);
            quiet = if completions.is_empty() { quiet + 1 } else { 0 };
            completions.clear();
            if quiet == QUIET_POLLS {
                break;
            }
        }
    }
}

#[cold]
fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint is closed")
}

impl Local {
    #[inline(always)]
    fn raw(self) -> (*mut c_void, usize, *mut c_void) {
        (self.address as _, self.len, self.descriptor.0 as _)
    }
}

/// # Safety
/// As for [`Fabric::post`], on an open endpoint.
#[inline(always)]
unsafe fn write(
    endpoint: *mut sys::fid_ep,
    to: PeerAddress,
    parts: &[(Local, Remote)],
    signal: Signal,
    context: NonNull<Context>,
) -> isize {
    if !(1..=MAX_WRITE_PARTS).contains(&parts.len()) {
        return -(sys::FI_EINVAL as isize);
    }
    let mut sources = ArrayVec::<_, MAX_WRITE_PARTS>::new();
    let mut descriptors = ArrayVec::<_, MAX_WRITE_PARTS>::new();
    let mut targets = ArrayVec::<_, MAX_WRITE_PARTS>::new();
    for &(local, Remote { address, key }) in parts {
        let (iov_base, len, descriptor) = local.raw();
        sources.push(libc::iovec {
            iov_base,
            iov_len: len,
        });
        descriptors.push(descriptor);
        targets.push(sys::fi_rma_iov {
            addr: address,
            len,
            key,
        });
    }
    let (flags, data) = match signal {
        Signal::Data(data) => (sys::FI_REMOTE_CQ_DATA, data.into()),
        Signal::Delivery => (sys::FI_DELIVERY_COMPLETE, 0),
    };
    let message = sys::fi_msg_rma {
        msg_iov: sources.as_ptr().cast(),
        desc: descriptors.as_mut_ptr(),
        iov_count: parts.len(),
        addr: to.0,
        rma_iov: targets.as_ptr(),
        rma_iov_count: parts.len(),
        context: context.as_ptr().cast(),
        data,
    };
    // SAFETY: the caller's promise. The provider copies the lists before it returns.
    unsafe { sys::fi_writemsg(endpoint, &message, flags | sys::FI_COMPLETION) }
}

impl Fabric for Endpoint {
    #[inline(always)]
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn address(&self) -> &[u8] {
        self.addresses.own()
    }

    fn describe(&self, address: &[u8]) -> String {
        self.addresses.describe(address)
    }

    fn insert(&mut self, address: &[u8]) -> Result<PeerAddress> {
        let objects = self.objects.as_ref().ok_or_else(closed)?;
        self.addresses.insert(objects, address)
    }

    fn remove(&mut self, peer: PeerAddress) {
        if let Some(objects) = &self.objects {
            self.addresses.remove(objects, peer);
        }
    }

    fn is_gone(&mut self, suspect: Suspect) -> bool {
        let objects = self.objects.as_ref();
        objects.is_some_and(|objects| self.addresses.is_gone(objects.provider.family, suspect))
    }

    unsafe fn register(
        &mut self,
        address: usize,
        len: usize,
        kind: MemoryKind,
        access: Access,
    ) -> Result<Registration> {
        let objects = self.objects.as_mut().ok_or_else(closed)?;
        let missing = match kind {
            MemoryKind::Cuda if !self.capabilities.cuda => "CUDA memory",
            MemoryKind::DmaBuf { .. } if !self.capabilities.dmabuf => "a dma-buf",
            // SAFETY: the caller's promise.
            _ => return unsafe { self.registrar.register(objects, address, len, kind, access) },
        };
        let message = format!(
            "{} cannot register {missing} here. That takes the CUDA driver, a libfabric built \
             with CUDA (1.20 or newer for dma-bufs) and a provider that offers FI_HMEM",
            objects.provider
        );
        Err(Error::new(ErrorKind::InvalidInput, message))
    }

    fn deregister(&mut self, registration: Registration) {
        if let Some(objects) = &mut self.objects
            && let Err(error) = objects.close_region(registration.handle as *mut _)
        {
            log::warn!("{error}");
        }
    }

    #[inline(always)]
    unsafe fn post(&mut self, operation: Operation<'_>) -> Result<Posted> {
        let objects = self.objects.as_ref().ok_or_else(closed)?;
        if self.addresses.would_hang(&operation) {
            return Ok(Posted::Later);
        }
        let endpoint = objects.endpoint;
        // SAFETY: the endpoint is open, and the caller vouches for the memory and the context.
        let (call, result) = unsafe {
            match operation {
                Operation::Receive { buffer, context } => {
                    let ((start, len, descriptor), context) =
                        (buffer.raw(), context.as_ptr().cast());
                    let any = sys::NO_ADDRESS;
                    (
                        "fi_recv",
                        sys::fi_recv(endpoint, start, len, descriptor, any, context),
                    )
                }
                Operation::Send {
                    to,
                    packet,
                    context,
                } => {
                    let ((start, len, descriptor), context) =
                        (packet.raw(), context.as_ptr().cast());
                    (
                        "fi_send",
                        sys::fi_send(endpoint, start, len, descriptor, to.0, context),
                    )
                }
                Operation::Inject { to, packet } => {
                    let (start, len) = (packet.as_ptr().cast(), packet.len());
                    ("fi_inject", sys::fi_inject(endpoint, start, len, to.0))
                }
                Operation::Write {
                    to,
                    parts,
                    signal,
                    context,
                } => ("fi_writemsg", write(endpoint, to, parts, signal, context)),
                Operation::InjectWrite {
                    to,
                    bytes,
                    target,
                    data,
                } => {
                    let (start, len, data) = (bytes.as_ptr().cast(), bytes.len(), data.into());
                    let Remote { address, key } = target;
                    let result =
                        sys::fi_inject_writedata(endpoint, start, len, data, to.0, address, key);
                    ("fi_inject_writedata", result)
                }
                Operation::Read {
                    from,
                    source,
                    into,
                    context,
                } => {
                    let ((start, len, descriptor), context) = (into.raw(), context.as_ptr().cast());
                    let Remote { address, key } = source;
                    let result = sys::fi_read(
                        endpoint, start, len, descriptor, from.0, address, key, context,
                    );
                    ("fi_read", result)
                }
            }
        };
        match result {
            0 => Ok(Posted::Yes),
            AGAIN => Ok(Posted::Later),
            _ => Err(failed(&objects.provider, call, result as c_int)),
        }
    }

    #[inline(always)]
    fn poll(&mut self, completions: &mut Vec<Completion>) {
        let Some(objects) = &self.objects else {
            return;
        };
        let mut batch = [const { MaybeUninit::<sys::fi_cq_data_entry>::uninit() }; BATCH];
        // SAFETY: the queue is open, and has entries of this format.
        match unsafe { sys::fi_cq_read(objects.queue, batch.as_mut_ptr().cast(), BATCH) } {
            AGAIN => {}
            count @ 0.. => {
                for entry in batch.iter().take(count as usize) {
                    // SAFETY: the provider has filled the first `count` entries.
                    completions.extend(self.completion(unsafe { entry.assume_init_ref() }));
                }
            }
            result => completions.extend(self.failure(objects, result)),
        }
    }

    fn close(&mut self) -> Result<()> {
        // A forked child shares the parent's sockets and queues, and must leave them alone.
        if self.owner != std::process::id() {
            mem::forget(self.objects.take());
        }
        self.drain();
        let objects = self.objects.take();
        objects.map_or(Ok(()), |objects| self.addresses.close(objects))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            log::warn!("{error}");
        }
    }
}
