//! The narrow trait through which the engine reaches one endpoint, real or simulated.

use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Error, Result};

/// The longest endpoint address that fits a handle.
pub(crate) const MAX_ADDRESS_LEN: usize = 56;

/// The most buffers that one write may gather.
pub(crate) const MAX_WRITE_PARTS: usize = 4;

/// Where a range of memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary memory, which the CPU may read and write.
    Host,
    /// Memory of a CUDA device. The CPU never touches it. As in RCCL, it stands for an AMD GPU's
    /// memory on a host that has ROCm and not CUDA; that has never been run.
    Cuda,
    /// GPU memory that is exported as a dma-buf. A NIC that takes no dma-bufs registers the memory
    /// by its address.
    DmaBuf {
        /// The dma-buf. It may be closed once the registration has returned.
        fd: RawFd,
        /// Where the range starts within the dma-buf.
        offset: u64,
    },
}

/// What may be done with a registered range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// The range is only read, as the source of sends.
    Send,
    /// The range may be sent from and received into.
    SendAndReceive,
}

/// Who may touch a registered range, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Rights {
    /// Our own sends and writes read the range.
    Source,
    /// As [`Rights::Source`], and an RDMA read may too. That is how the engine fetches a payload
    /// from device memory.
    ReadableSource,
    /// As [`Rights::Local`], and peers may write and read the range too.
    Target,
    /// Our own operations read and write the range, and no peer may. This is for packet buffers.
    Local,
}

/// What the engine must know about an endpoint. Provider names stay out of the engine.
#[derive(Clone, Debug)]
pub(crate) struct Capabilities {
    /// The provider's name. Peers must agree on it.
    pub provider: String,
    /// The longest send, and the longest write, that may be injected. With 0, nothing may be.
    pub inject_size: usize,
    /// The longest packet worth sending: the provider's maximum, or less where a longer
    /// send takes a slower route.
    pub packet_size: usize,
    /// The longest write.
    pub max_write_size: usize,
    /// How many buffers one write may gather and scatter, from 1 to [`MAX_WRITE_PARTS`].
    /// 1 where gathering gains nothing.
    pub write_parts: usize,
    /// How many receives may be posted at once.
    pub receive_depth: usize,
    /// How many sends, writes and reads may be under way at once, to all peers together.
    pub transmit_depth: usize,
    /// Whether a post costs so much, as a system call does, that messages should be gathered into
    /// one. Such a provider also queues a packet that finds no receive. False on a NIC.
    pub gathers: bool,
    /// Whether a send may have a payload in host memory as a second part.
    pub sends_host_payloads: bool,
    /// Whether a send may have a payload in device memory as a second part, while its first part is
    /// host memory.
    pub sends_device_payloads: bool,
    /// Whether [`Fabric::is_gone`] may be true of a peer that is alive behind a firewall.
    pub probe_can_lie: bool,
    /// Whether writes can carry 4 bytes of remote CQ data, reported with their true length.
    pub write_data: bool,
    /// Whether the target fetches the bytes of a write that is not injected. The target may then
    /// fetch after our endpoint has closed, so such a write carries no CQ data: only our `Done`
    /// frame can vouch for its bytes.
    pub target_fetches: bool,
    /// Whether a write that never completes holds up every later one, to any peer.
    pub writes_share_a_queue: bool,
    /// Whether [`Fabric::deregister`] stops the peers' writes into a range, also those under
    /// way. It makes memory safe to free where a silent peer gives no proof of its death.
    pub deregistration_fences: bool,
    /// How long to go on polling between the last packet and [`Fabric::close`], so that both sides
    /// have polled every packet before their connection ends.
    pub quiet_before_close: Duration,
    /// Whether [`MemoryKind::Cuda`] can be registered.
    pub cuda: bool,
    /// Whether [`MemoryKind::DmaBuf`] can be registered.
    pub dmabuf: bool,
}

/// A peer's entry in an endpoint's address vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PeerAddress(pub u64);

/// A provider's local descriptor of a registration. It may be null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Descriptor(pub usize);

/// A live registration.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Registration {
    /// Names the registration to [`Fabric::deregister`].
    pub handle: usize,
    pub descriptor: Descriptor,
    pub key: u64,
    /// The address at which a peer reaches the range's first byte: its virtual address, or 0 where
    /// the provider uses offsets.
    pub remote_base: u64,
}

/// Scratch space that a provider owns from an operation's post to its completion
/// (`FI_CONTEXT2`). Its address names the operation.
#[repr(C)]
#[derive(Debug, Default)]
pub(crate) struct Context(pub [usize; 8]);

/// A range of registered local memory. It is never empty.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Local {
    pub address: usize,
    pub len: usize,
    pub descriptor: Descriptor,
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Remote {
    pub address: u64,
    pub key: u64,
}

/// How the end of a write becomes known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Signal {
    /// The target gets [`Completion::Written`]. Our own completion only means that the source is
    /// free.
    Data(u32),
    /// The target gets nothing. Our completion means that the bytes are in its memory.
    Delivery,
}

/// Something to ask of an endpoint. An operation with a context ends in exactly one completion,
/// except that some providers never complete one whose peer has died.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation<'a> {
    /// Offers a buffer for one packet from any peer.
    Receive {
        buffer: Local,
        context: NonNull<Context>,
    },
    /// Sends a packet. Its last bytes may be a `payload` in another registration.
    Send {
        to: PeerAddress,
        packet: Local,
        payload: Option<Local>,
        context: NonNull<Context>,
    },
    /// Sends a packet, which is copied before the call returns.
    Inject { to: PeerAddress, packet: &'a [u8] },
    /// Writes each local range to its remote place.
    Write {
        to: PeerAddress,
        parts: &'a [(Local, Remote)],
        signal: Signal,
        context: NonNull<Context>,
    },
    /// Writes bytes with remote CQ data. They are copied before the call returns.
    InjectWrite {
        to: PeerAddress,
        bytes: &'a [u8],
        target: Remote,
        data: u32,
    },
    /// Reads a peer's memory.
    Read {
        from: PeerAddress,
        source: Remote,
        into: Local,
        context: NonNull<Context>,
    },
}

impl Operation<'_> {
    /// The peer of a send, write or read, and its context unless it is injected. `None` for a
    /// receive.
    pub fn transmission(&mut self) -> Option<(PeerAddress, Option<&mut NonNull<Context>>)> {
        match self {
            Self::Receive { .. } => None,
            Self::Inject { to, .. } | Self::InjectWrite { to, .. } => Some((*to, None)),
            Self::Send { to, context, .. }
            | Self::Write { to, context, .. }
            | Self::Read {
                from: to, context, ..
            } => Some((*to, Some(context))),
        }
    }
}

/// Whether the provider took an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
// As wide as an error, so that a `Result` of it travels in two registers.
#[repr(usize)]
pub(crate) enum Posted {
    Yes,
    /// `-FI_EAGAIN`: poll, then try again.
    Later,
}

/// An entry of the completion queue.
#[derive(Debug)]
pub(crate) enum Completion {
    /// A posted operation ended well. `len` has a meaning for receives only.
    Done {
        context: NonNull<Context>,
        len: usize,
    },
    /// A peer's write with [`Signal::Data`] has landed.
    Written {
        data: u32,
        len: usize,
        /// The receive that the write used up, under `FI_RX_CQ_DATA`.
        consumed: Option<NonNull<Context>>,
    },
    /// An operation failed. Providers also report errors that belong to no operation.
    Failed {
        context: Option<NonNull<Context>>,
        error: Error,
        /// Whether the peer's NIC said that the endpoint addressed does not exist. That is proof:
        /// this endpoint of the peer will not touch our memory again. Other operations on it may
        /// still fail later, or never end.
        peer_gone: bool,
    },
}

// SAFETY: a completion only names its context; whoever owns the endpoint dereferences it.
unsafe impl Send for Completion {}

/// What is known of a peer that has gone quiet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Suspect {
    pub address: PeerAddress,
    /// The peer's process id, if it runs on this host and in our pid namespace.
    pub local_pid: Option<u32>,
    /// How long every post to the peer has come back with [`Posted::Later`], once that is long
    /// enough to be suspicious.
    pub refusing_for: Option<Duration>,
}

/// Registers memory for an endpoint, from any thread and while the endpoint is in use.
pub(crate) trait Registrar: Send + Sync {
    /// As [`Fabric::register`]. The registration ends with [`Fabric::deregister`] or
    /// [`Fabric::close`], which waits for this call. After that close, this call fails.
    ///
    /// # Safety
    /// As for [`Fabric::register`].
    unsafe fn register(
        &self,
        address: usize,
        len: usize,
        kind: MemoryKind,
        rights: Rights,
    ) -> Result<Registration>;
}

/// How to sleep until an endpoint needs a poll.
pub(crate) enum Sleep {
    /// Until this descriptor is readable.
    On(std::os::fd::RawFd),
    /// The endpoint needs a poll already.
    NotNow,
    /// The endpoint has no wait descriptor.
    Blindly,
}

/// What a read of the completion queue returned, as `fi_cq_read` would put it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Found(pub(super) isize);

impl Found {
    pub const NOTHING: Self = Self(-(libc::EAGAIN as isize));
}

/// One reliable, unconnected endpoint that promises no ordering. The caller serialises calls.
///
/// No method logs, so the caller may hold a lock.
pub(crate) trait Fabric: Send {
    fn capabilities(&self) -> &Capabilities;

    /// This endpoint's address, of at most [`MAX_ADDRESS_LEN`] bytes.
    fn address(&self) -> &[u8];

    /// Any address as a person would write it. The bytes may be garbage.
    fn describe(&self, address: &[u8]) -> String;

    /// Makes a peer reachable. The bytes come from the wire and may be garbage. Entries are
    /// counted: an address inserted twice stays until it is removed twice.
    fn insert(&mut self, address: &[u8]) -> Result<PeerAddress>;

    /// Forgets a peer to which no operation is outstanding.
    fn remove(&mut self, peer: PeerAddress) -> Result<()>;

    /// Whether the peer's endpoint is closed. The peer will then not touch our memory again, and
    /// neither will the operations that were posted to it, completed or not. On tcp this is only a
    /// hint: a firewall refuses connections too. The call never blocks, and finding out may take
    /// several calls.
    fn is_gone(&mut self, suspect: Suspect) -> bool;

    /// Registers a range that is not empty.
    ///
    /// # Safety
    /// The range must be memory of the given kind, and stay so until it is deregistered.
    unsafe fn register(
        &mut self,
        address: usize,
        len: usize,
        kind: MemoryKind,
        rights: Rights,
    ) -> Result<Registration>;

    /// A way to register without holding up the endpoint, where registering is slow.
    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        None
    }

    /// Ends a registration that no operation of ours uses. A peer's write that is under way
    /// goes on, except under [`Capabilities::deregistration_fences`].
    fn deregister(&mut self, registration: Registration) -> Result<()>;

    /// Hands an operation to the provider.
    ///
    /// # Safety
    /// Its local ranges must lie in the registrations that their descriptors name. After
    /// [`Posted::Yes`], they and the context must stay valid, and the context untouched,
    /// until the operation's completion is polled or the endpoint is closed.
    unsafe fn post(&mut self, operation: Operation<'_>) -> Result<Posted>;

    /// Drives the provider once, and reads its completion queue. Anything but [`Found::NOTHING`]
    /// must go to [`Fabric::count_entries`].
    fn read_queue(&mut self) -> Found;

    /// How many entries the last read gave. Each must be taken with [`Fabric::completion`], in
    /// order, before the next read.
    fn count_entries(&mut self, found: Found) -> usize;

    /// Takes one entry of the last read. `None` for an entry that means nothing to us.
    fn completion(&mut self, index: usize) -> Option<Completion>;

    /// Drives the provider once and appends a batch of completions.
    fn poll(&mut self, completions: &mut Vec<Completion>) {
        let found = self.read_queue();
        completions.extend((0..self.count_entries(found)).filter_map(|at| self.completion(at)));
    }

    /// Readies the wait descriptor, after a poll that has found nothing.
    fn prepare_sleep(&mut self) -> Sleep {
        Sleep::Blindly
    }

    /// Appends the failures that the provider reports apart from its completions, which belong to
    /// no operation. The provider queues them without limit, so a call on each timer tick is
    /// enough.
    fn poll_events(&mut self, _completions: &mut Vec<Completion>) {}

    /// A resource limit that this process is at just now, and that keeps peers from connecting to
    /// the endpoint. The check costs a few system calls.
    fn diagnose(&self) -> Option<Error> {
        None
    }

    /// Closes the endpoint and ends every registration, in bounded time whatever the peers do.
    /// No other call may follow.
    ///
    /// After `Ok`, no memory is touched again. After an error, everything that was posted
    /// or advertised must be leaked.
    fn close(&mut self) -> Result<()>;
}
