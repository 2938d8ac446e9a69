//! The [`Fabric`] that is real: one libfabric endpoint, with a domain of its own.

use std::ffi::{c_int, c_void};
use std::mem;
use std::ptr::NonNull;
use std::sync::{Arc, Once};
use std::time::Instant;

use arrayvec::ArrayVec;

use super::addresses::Addresses;
use super::device::Device;
use super::efa::{self, Tickets};
use super::failure::{closed, failed};
use super::interface::{
    Capabilities, Completion, Context, Fabric, Found, Local, MAX_WRITE_PARTS, MemoryKind,
    Operation, PeerAddress, Posted, Registrar, Registration, Remote, Rights, Signal, Sleep,
    Suspect,
};
use super::limits::require_descriptors;
use super::objects::Objects;
use super::provider::Family;
use super::queue::{self, AGAIN};
use super::sys;
use crate::error::{Error, Result};

/// Completions read by one poll.
const BATCH: usize = 32;

pub(crate) struct Endpoint {
    /// `None` once closed.
    objects: Option<Objects>,
    addresses: Addresses,
    capabilities: Capabilities,
    /// On `efa` only.
    tickets: Option<Box<Tickets>>,
    /// The endpoint of `objects`, unless operations must go through [`Endpoint::post_guarded`].
    unguarded: Option<Part<sys::fid_ep>>,
    /// The completion queue of `objects`.
    queue: Option<Part<sys::fid_cq>>,
    /// Whether a peer's write with CQ data uses up a posted receive (`FI_RX_CQ_DATA`).
    writes_use_receives: bool,
    /// The process that opened the endpoint.
    owner: u32,
    /// What the last read of the completion queue gave: entries, or else a failure.
    batch: Batch,
    failure: Option<Completion>,
}

/// One of the [`Objects`], at hand for the data path.
#[derive(Clone, Copy)]
struct Part<T>(NonNull<T>);

// SAFETY: as for `Objects`, which owns the object.
unsafe impl<T> Send for Part<T> {}

struct Batch([sys::fi_cq_data_entry; BATCH]);

// SAFETY: the pointers of an entry are only handed back, never dereferenced.
unsafe impl Send for Batch {}

impl Endpoint {
    /// An endpoint for a caller that polls.
    #[cfg(any(test, feature = "cli"))]
    pub fn open(device: &Device) -> Result<Self> {
        Self::open_with(device, false)
    }

    /// Opens an endpoint. With `may_sleep`, it has a wait descriptor if the provider offers one.
    pub fn open_with(device: &Device, may_sleep: bool) -> Result<Self> {
        static WARNED: Once = Once::new();
        let info = device.info();
        let objects = Objects::open_with(info, may_sleep)?;
        let (provider, addresses) = (&objects.provider, Addresses::new(&objects, info)?);
        if provider.family == Family::Other {
            WARNED.call_once(|| {
                log::warn!(
                    "fabwire has never been tested on the provider {provider}, and uses only its \
                     plainest and slowest operations. It knows efa, cxi, verbs, tcp and shm"
                );
            });
        }
        let tickets = provider.is_efa_protocol().then(Box::default);
        let mut this = Self {
            unguarded: (NonNull::new(objects.endpoint).map(Part))
                .filter(|_| tickets.is_none() && !addresses.watches_owners()),
            queue: NonNull::new(objects.queue).map(Part),
            addresses,
            capabilities: provider.capabilities(objects.reported()),
            tickets,
            writes_use_receives: (info.general().mode | info.receive().mode) & sys::FI_RX_CQ_DATA
                != 0,
            owner: std::process::id(),
            // SAFETY: an entry is made of integers and raw pointers.
            batch: Batch(unsafe { mem::zeroed() }),
            failure: None,
            objects: Some(objects),
        };
        if this.tickets.is_some() {
            // `efa` gives the NIC its receives in the first poll. Until then, peers must resend.
            let mut completions = Vec::new();
            this.poll(&mut completions);
            this.poll_events(&mut completions);
            if let Some(Completion::Failed { error, .. }) = completions.pop() {
                return Err(error);
            }
        }
        Ok(this)
    }

    /// What the provider reports of the endpoint, before [`Capabilities`] narrows that.
    #[cfg(feature = "cli")]
    pub(super) fn reported(&self) -> Result<super::provider::Reported> {
        self.objects
            .as_ref()
            .map(Objects::reported)
            .ok_or_else(closed)
    }

    #[inline(always)]
    fn decode(&self, entry: &sys::fi_cq_data_entry) -> Option<Completion> {
        // `sockets` leaves FI_REMOTE_CQ_DATA on the writer's own completion, and shm 2.0 sets no
        // other flag on the target's. So a peer's write is known by having none of these flags.
        const OURS: u64 = sys::FI_SEND | sys::FI_WRITE | sys::FI_READ;
        let (context, len) = (NonNull::new(entry.op_context.cast()), entry.len);
        if entry.flags & (sys::FI_REMOTE_CQ_DATA | OURS) != sys::FI_REMOTE_CQ_DATA {
            return context.map(|context| Completion::Done { context, len });
        }
        Some(Completion::Written {
            data: entry.data as u32,
            len,
            consumed: context.filter(|_| self.writes_use_receives),
        })
    }

    /// Posts with the bookkeeping that the faults of `efa` and of an old shm need. On a closed
    /// endpoint it fails.
    ///
    /// # Safety
    /// As for [`Fabric::post`].
    #[cold]
    #[inline(never)]
    unsafe fn post_guarded(&mut self, operation: &mut Operation<'_>) -> Result<Posted> {
        let (endpoint, mut ticket) = (self.objects.as_ref().ok_or_else(closed)?.endpoint, None);
        if let Some((peer, context)) = operation.transmission() {
            if self.addresses.would_hang(peer) {
                return Ok(Posted::Later);
            }
            if let (Some(tickets), Some(context)) = (&mut self.tickets, context) {
                *context = tickets.issue(*context, peer)?;
                ticket = Some(*context);
            }
        }
        // SAFETY: the caller's promise. `efa` only hands a context back, so a ticket will do.
        let posted = unsafe { self.post_directly(endpoint, *operation) };
        if let (Some(tickets), Some(ticket)) = (&mut self.tickets, ticket)
            && !matches!(posted, Ok(Posted::Yes))
        {
            tickets.redeem(ticket);
        }
        posted
    }

    /// # Safety
    /// As for [`Fabric::post`], and `endpoint` is that of `objects`.
    #[inline(always)]
    unsafe fn post_directly(
        &mut self,
        endpoint: *mut sys::fid_ep,
        operation: Operation<'_>,
    ) -> Result<Posted> {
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
                    payload: None,
                    context,
                } => {
                    let ((start, len, descriptor), context) =
                        (packet.raw(), context.as_ptr().cast());
                    (
                        "fi_send",
                        sys::fi_send(endpoint, start, len, descriptor, to.0, context),
                    )
                }
                Operation::Send {
                    to,
                    packet,
                    payload: Some(payload),
                    context,
                } => {
                    let parts = [packet, payload].map(Local::raw);
                    let list =
                        parts.map(|(iov_base, iov_len, _)| libc::iovec { iov_base, iov_len });
                    let mut descriptors = parts.map(|(.., descriptor)| descriptor);
                    let (list, descriptors) = (list.as_ptr().cast(), descriptors.as_mut_ptr());
                    let context = context.as_ptr().cast();
                    (
                        "fi_sendv",
                        sys::fi_sendv(endpoint, list, descriptors, 2, to.0, context),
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
            _ => self.refusal(call, result).map_or(Ok(Posted::Later), Err),
        }
    }

    /// The error of a post that the provider has not taken. `None` for `-FI_EAGAIN`.
    #[cold]
    fn refusal(&self, call: &str, result: isize) -> Option<Error> {
        let objects = self.objects.as_ref().filter(|_| result != AGAIN)?;
        Some(failed(&objects.provider, call, result as c_int))
    }

    /// Replaces the tickets in the first `count` entries by their contexts. A repeated completion
    /// gets a null context.
    #[cold]
    #[inline(never)]
    fn redeem_tickets(&mut self, count: usize) {
        for index in 0..count.min(BATCH) {
            if let Some(mut done @ Completion::Done { .. }) = self.decode(&self.batch.0[index])
                && let Some(tickets) = &mut self.tickets
            {
                self.batch.0[index].op_context = match (tickets.translate(&mut done), done) {
                    (true, Completion::Done { context, .. }) => context.as_ptr().cast(),
                    _ => std::ptr::null_mut(),
                };
            }
        }
    }

    /// Keeps the failure that a read of the queue has reported. Returns 1, or 0 if there is no
    /// failure to pass on.
    #[cold]
    fn read_failure(&mut self, result: isize) -> usize {
        let objects = self.objects.as_ref();
        self.failure =
            objects.and_then(|it| queue::read_failure(it, result, self.writes_use_receives));
        if let Some(tickets) = &mut self.tickets {
            self.failure.take_if(|failure| !tickets.translate(failure));
        }
        (self.batch.0[0].op_context, self.batch.0[0].flags) = (std::ptr::null_mut(), 0);
        usize::from(self.failure.is_some())
    }

    /// Gives our last operations on `efa` a moment to end, and tells whether `fi_close` would wait
    /// for any. A frozen peer would block that call for ever, and a dead host until the NIC gives
    /// up.
    fn close_would_wait(&mut self) -> bool {
        let (start, mut completions) = (Instant::now(), Vec::new());
        // From libfabric 2.5, `fi_close` waits only for the acknowledgements of emulated
        // operations.
        let waits = self.objects.as_ref().map(Objects::reported);
        let waits = waits.is_some_and(|it| it.version < (2, 5) || it.emulates_writes);
        while waits && self.tickets.as_deref().is_some_and(Tickets::any_under_way) {
            if start.elapsed() > efa::FLUSH_TIME {
                return true;
            }
            std::thread::yield_now();
            self.poll(&mut completions);
            completions.clear();
        }
        false
    }

    /// Polls until the completion queue stays empty. rxm over verbs crashes in `fi_close` if a
    /// message has arrived that was never polled. rxm takes in few messages at a time, and not all
    /// of them give a completion, so one empty read proves nothing.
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

    fn remove(&mut self, peer: PeerAddress) -> Result<()> {
        let objects = self.objects.as_ref();
        objects.map_or(Ok(()), |objects| self.addresses.remove(objects, peer))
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
        rights: Rights,
    ) -> Result<Registration> {
        let objects = self.objects.as_ref().ok_or_else(closed)?;
        // SAFETY: the caller's promise.
        unsafe { objects.regions.register(address, len, kind, rights) }
    }

    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        let objects = self.objects.as_ref()?;
        let is_allowed = objects.provider.registers_concurrently();
        is_allowed.then(|| objects.regions.clone() as _)
    }

    fn deregister(&mut self, registration: Registration) -> Result<()> {
        let objects = self.objects.as_ref();
        objects.map_or(Ok(()), |it| it.regions.close(registration.handle))
    }

    #[inline(always)]
    unsafe fn post(&mut self, operation: Operation<'_>) -> Result<Posted> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.unguarded {
                Some(Part(endpoint)) => self.post_directly(endpoint.as_ptr(), operation),
                // A copy, so that only this arm needs the operation in memory.
                None => match self.post_guarded(&mut { operation }) {
                    Ok(Posted::Yes) => Ok(Posted::Yes),
                    Ok(Posted::Later) => Ok(Posted::Later),
                    Err(error) => Err(error),
                },
            }
        }
    }

    #[inline(always)]
    fn read_queue(&mut self) -> Found {
        let entries = self.batch.0.as_mut_ptr().cast();
        self.queue.map_or(Found::NOTHING, |Part(queue)| {
            // SAFETY: the queue is open, and has entries of this format.
            Found(unsafe { sys::fi_cq_read(queue.as_ptr(), entries, BATCH) })
        })
    }

    #[inline(always)]
    fn count_entries(&mut self, Found(result): Found) -> usize {
        match result {
            count @ 1.. => {
                if self.tickets.is_some() {
                    self.redeem_tickets(count as usize);
                }
                count as usize
            }
            0 | AGAIN => 0,
            _ => self.read_failure(result),
        }
    }

    #[inline(always)]
    fn completion(&mut self, index: usize) -> Option<Completion> {
        // `read_failure` leaves an empty entry, which stands for the failure that it kept.
        (self.decode(&self.batch.0[index % BATCH])).or_else(|| self.failure.take())
    }

    fn prepare_sleep(&mut self) -> Sleep {
        self.objects
            .as_ref()
            .map_or(Sleep::Blindly, Objects::prepare_sleep)
    }

    fn poll_events(&mut self, completions: &mut Vec<Completion>) {
        let Some(objects) = &self.objects else {
            return;
        };
        queue::read_events(objects, completions);
        if let Err(error) = self.addresses.make_room(objects) {
            completions.push(queue::unowned(error));
        }
    }

    fn diagnose(&self) -> Option<Error> {
        let objects = self.objects.as_ref()?;
        // The provider says nothing when it cannot accept a connection, or map a new peer.
        let needs_one = matches!(objects.provider.family, Family::Tcp | Family::Shm);
        needs_one.then(|| require_descriptors(1, "accept connections").err())?
    }

    fn close(&mut self) -> Result<()> {
        self.unguarded = None;
        // A forked child shares the parent's sockets and queues, and must leave them alone.
        if self.owner != std::process::id() {
            self.queue = None;
            mem::forget(self.objects.take());
        }
        self.drain();
        let would_wait = self.close_would_wait();
        self.queue = None;
        match self.objects.take() {
            Some(mut objects) if would_wait => objects.abandon(),
            Some(objects) => self.addresses.close(objects),
            None => Ok(()),
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            log::warn!("{error}");
        }
    }
}
