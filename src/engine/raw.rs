//! Engines, listeners and channels over plain address ranges. The public API adds buffers that
//! safe code can own; the NCCL plugin needs nothing more.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam::atomic::AtomicCell;

pub(crate) use super::blocks::BLOCK_LEN;
use super::closing::{ClosedSender, closed_for};
pub(crate) use super::core::Caller;
use super::core::Settings;
pub(crate) use super::memory::Extent;
use super::rails::Registrations;
use super::registering::Begun;
use super::shared::{Core, LEAST_WAIT, Shared};
use super::storage::zeroed_pages;
pub(crate) use super::watchers::{Subject, Until};
use super::{identity, progress_thread, survey};
use crate::config::Values;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Access, AnyFabric, MemoryKind, random};
use crate::protocol::{
    Handle, Identity, Lifetime, ListenerId, PeerId, Place, Range, ReceiverId, RecvChannel,
    RegionId, Request, SendChannel, SenderId,
};
use crate::stats::EngineStats;
use crate::stats::recorder::Recording;

/// Clones are the same engine, which closes with the last of them.
#[derive(Clone)]
pub(crate) struct Engine {
    pub(super) shared: Arc<Shared>,
    owner: Arc<Owner>,
}

/// Closes the engine when the last [`Engine`] is dropped. [`Shared`] cannot do that, because the
/// progress thread holds it too.
struct Owner {
    shared: Arc<Shared>,
    id: u64,
    forks: u64,
    /// The engine's place in the stats file, until it has closed.
    recording: Arc<AtomicCell<Option<Box<Recording>>>>,
}

impl Owner {
    /// Whether this is a forked child's copy. The parent owns the endpoints, and a thread that
    /// the child does not have may own the lock.
    fn is_inherited(&self) -> bool {
        self.forks != progress_thread::forks()
    }

    /// Closes the engine on another thread, which also waits for the last write of the stats file.
    fn close_in_background(&self, then: impl Fn() + Clone + Send + 'static) {
        let recording = self.recording.clone();
        progress_thread::close_in_background(&self.shared, move || {
            drop(recording.take());
            then();
        });
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        match self.is_inherited() {
            true => std::mem::forget(self.shared.clone()),
            false if self.shared.may_block() => progress_thread::close(&self.shared),
            false => self.close_in_background(|| ()),
        }
    }
}

impl Engine {
    /// Takes one endpoint for each rail, with the name of its device.
    pub fn open(caller: Caller, rails: Vec<(AnyFabric, String)>, values: &Values) -> Result<Self> {
        let (endpoints, device_names) = rails.into_iter().unzip();
        let settings = Settings {
            caller,
            eager_max_size: values.eager_max_size,
            peer_timeout: values.peer_timeout,
            stall_warning: values.stall_warning,
            force_write_done: values.force_write_done,
            profile: values.stats_file.is_some(),
            identity: identity::of_this_process(),
            device_names,
            random: [random()?, random()?],
        };
        let id = settings.random[0];
        let core = Core::new(endpoints, settings)?;
        let recording = Recording::start(&core.common.local.provider, values)?;
        let shared = Arc::new(Shared::new(core));
        let recording = recording.map(|(mut recording, first_write)| {
            let shared = shared.clone();
            recording.watch(Arc::new(move || survey::snapshot(&shared)));
            first_write.map(|()| Box::new(recording))
        });
        let recording = Arc::new(recording.transpose()?.into());
        progress_thread::add(shared.clone())?;
        let owner = Arc::new(Owner {
            shared: shared.clone(),
            id,
            forks: progress_thread::forks(),
            recording,
        });
        Ok(Self { shared, owner })
    }

    #[inline]
    pub fn id(&self) -> u64 {
        self.owner.id
    }

    /// The engine, or `None` in a forked child. This is for destructors, which run there too.
    pub(super) fn unless_inherited(&self) -> Option<&Shared> {
        (!self.owner.is_inherited()).then_some(&self.shared)
    }

    /// Runs a destructor's `call` under the lock, except in a forked child.
    fn clean_up(&self, call: impl FnOnce(&mut Core)) {
        if let Some(shared) = self.unless_inherited() {
            shared.with(call);
        }
    }

    pub fn eager_max_size(&self) -> usize {
        self.shared.with(|core| core.common.local.eager_max_size)
    }

    pub fn stats(&self) -> EngineStats {
        self.shared.with(|core| core.stats())
    }

    /// Whether the engine still takes new channels. The endpoints may stay open for a while after
    /// this turns false.
    #[cfg(feature = "nccl")]
    pub fn is_open(&self) -> bool {
        self.shared.with(|core| core.common.check_open().is_ok())
    }

    /// Whether the endpoints have closed.
    pub fn is_closed(&self) -> bool {
        self.shared.with(|core| core.network.rails.are_closed())
    }

    pub fn close(&self) {
        self.unless_inherited().map(progress_thread::close);
        drop(self.owner.recording.take());
    }

    /// Closes the engine on another thread, which then calls `then`.
    pub fn close_in_background(&self, then: impl Fn() + Clone + Send + 'static) {
        self.shared.forbid_blocking();
        match self.unless_inherited() {
            Some(_) => self.owner.close_in_background(then),
            None => then(),
        }
    }

    /// Drives the engine once.
    pub fn poll(&self) {
        self.shared.with(|core| self.shared.poll(core));
    }

    /// Drives the engine, and tells whether `request`, which is one of this engine's, is done.
    pub fn test(&self, request: &Request) -> Result<bool> {
        match request.is_pending() {
            true if !self.drive(request) => return Ok(false),
            false if self.holds_back() => self.send_held_back(),
            _ => {}
        }
        request.outcome()
    }

    /// Drives the engine for a pending request. Returns false if the request cannot have changed.
    #[inline(always)]
    pub fn drive(&self, request: &Request) -> bool {
        self.shared.drive(request)
    }

    /// Whether something waits to be posted, which even the test of a completed request must send.
    #[inline(always)]
    pub fn holds_back(&self) -> bool {
        self.shared.holds_back()
    }

    #[inline(never)]
    fn send_held_back(&self) {
        self.shared.with(|core| core.transmit(false));
    }

    /// Registers foreign memory. An empty extent needs no registration, and gets
    /// [`Range::NO_REGION`].
    ///
    /// # Safety
    /// The extent must be memory of its kind until [`Engine::deregister`] has returned, or the
    /// engine has closed.
    pub unsafe fn register(&self, extent: Extent) -> Result<RegionId> {
        if extent.len == 0 {
            return self
                .shared
                .with(|core| core.common.check_open())
                .map(|()| Range::NO_REGION);
        }
        // SAFETY: the caller's promise.
        let begin = |core: &mut Core| unsafe { core.begin_registration(extent) };
        let registrars = match self.shared.with(begin)? {
            Begun::Done(region) => return Ok(region),
            Begun::Concurrently(registrars) => registrars,
        };
        let (address, len, kind) = (extent.address, extent.len, extent.kind);
        let mut made = Registrations::new();
        let outcome = registrars.iter().try_for_each(|registrar| {
            // SAFETY: the caller's promise.
            made.push(unsafe { registrar.register(address, len, kind, extent.rights()) }?);
            Ok(())
        });
        self.shared
            .with(|core| core.finish_registration(extent, (made, outcome)))
    }

    /// Like [`Engine::adopt`], for `len` zeroes that start on a page.
    pub fn allocate(&self, len: usize) -> Result<Range> {
        let (mut bytes, part) = zeroed_pages(len)?;
        self.adopt_part(&mut bytes, part)
    }

    /// Registers a vector's bytes, and takes them over until the region is
    /// [retired](Engine::retire) and unused. On failure, `bytes` is left as it was.
    pub fn adopt(&self, bytes: &mut Vec<u8>) -> Result<Range> {
        self.adopt_part(bytes, 0..bytes.len())
    }

    fn adopt_part(&self, bytes: &mut Vec<u8>, part: std::ops::Range<usize>) -> Result<Range> {
        assert!(part.end <= bytes.len());
        let (address, len) = (
            bytes.as_mut_ptr().expose_provenance() + part.start,
            part.len(),
        );
        let (kind, access) = (MemoryKind::Host, Access::SendAndReceive);
        // SAFETY: the engine takes the allocation just below.
        let region = unsafe {
            self.register(Extent {
                address,
                len,
                kind,
                access,
            })
        }?;
        if len == 0 {
            let address = std::ptr::dangling::<u8>().expose_provenance();
            return Ok(Range {
                region,
                address,
                len,
            });
        }
        self.shared
            .with(|core| core.memory.adopt(region, std::mem::take(bytes)));
        Ok(Range {
            region,
            address,
            len,
        })
    }

    /// Allows no new request on a region, and deregisters it when the last has ended.
    pub fn retire(&self, region: RegionId) {
        self.clean_up(|core| core.retire(region));
    }

    /// Fails the channels with a request on a region, and returns once the network cannot touch the
    /// region. The last resort is to close the engine.
    pub fn deregister(&self, region: RegionId) {
        let Some(shared) = self.unless_inherited() else {
            return;
        };
        let withdrawal = shared.with(|core| core.withdraw(region));
        shared.linger(LEAST_WAIT, |core| core.withdrawal_wait(&withdrawal));
        let last_resort = shared.with(|core| {
            core.fence_region(region, true);
            let cause =
                "memory was deregistered while a peer that does not answer could still reach it";
            let is_exposed = core.is_registered(region) && !core.network.rails.are_closed();
            is_exposed
                .then(|| closed_for(cause))
                .inspect(|error| core.common.warn(error))
        });
        if let Some(error) = last_resort {
            shared.close(&error);
        }
    }

    /// Makes received data in device memory visible to the GPU. `None` if no range is device
    /// memory. The request lives until it is released, or the engine dropped.
    pub fn flush(
        &self,
        ranges: impl Iterator<Item = Result<Range>> + Clone,
    ) -> Result<Option<NonNull<Request>>> {
        self.shared.with(|core| core.flush(ranges))
    }

    /// A lease that keeps the requests of [`Engine::flush`] alive.
    pub fn lease(&self) -> Arc<Lease> {
        self.lease_on(End::None)
    }

    fn lease_on(&self, end: End) -> Arc<Lease> {
        let engine = self.clone();
        let receives = AtomicU64::new(0);
        Arc::new(Lease {
            engine,
            end,
            receives,
        })
    }

    /// The identity of a peer that has a channel, and its first address.
    pub fn describe_peer(&self, id: PeerId) -> (Identity, String) {
        self.shared.with(|core| {
            let peer = &core.peers.table[id];
            (*peer.identity(), peer.address_name().into())
        })
    }

    pub fn listen(&self) -> Result<(Listener, Handle)> {
        let nonce = random()?;
        let (id, handle) = self.shared.with(|core| core.common.listen(nonce))?;
        let engine = self.clone();
        Ok((Listener { engine, id }, handle))
    }

    /// Starts to connect. The sender must not send before it [is
    /// connected](Sender::poll_connected).
    pub fn connect(&self, handle: &Handle) -> Result<Sender> {
        let id = self.shared.with(|core| core.connect(handle))?;
        Ok(Sender {
            shared: self.shared.clone(),
            id,
            lease: self.lease_on(End::Sender(id)),
            is_closed: false,
        })
    }
}

enum End {
    Sender(SenderId),
    Receiver(ReceiverId),
    None,
}

/// Keeps a channel's requests at their addresses, also after the channel has been closed.
pub(crate) struct Lease {
    pub engine: Engine,
    end: End,
    /// How many receives have been [counted](Lease::count_receive).
    receives: AtomicU64,
}

impl Lease {
    /// If `error` is the timeout of a wait, adds to it what `request` still waits for. Other errors
    /// stay as they are.
    #[cold]
    pub fn explain(&self, request: &Request, error: Error) -> Error {
        let cause = |core: &mut Core| match self.end {
            End::Sender(id) => core.peers.explain_send(id, request, core.common.now),
            End::Receiver(id) => core.peers.explain_receive(id, request, core.common.now),
            End::None => None,
        };
        let is_timeout = error.kind() == ErrorKind::TimedOut;
        match is_timeout.then(|| self.engine.shared.with(cause)).flatten() {
            Some(cause) => Error::new(ErrorKind::TimedOut, format!("{error}: {cause}")),
            None => error,
        }
    }

    pub fn place(&self) -> Place {
        match self.end {
            End::Sender(id) => Place::Sender(id),
            End::Receiver(id) => Place::Receiver(id),
            End::None => Place::Engine,
        }
    }

    /// Gives a receive its number, for [`Lease::abandon`].
    #[inline]
    pub fn count_receive(&self) -> u64 {
        self.receives.fetch_add(1, Relaxed)
    }

    /// See [`Core::cancel`].
    pub fn cancel(&self, request: &Request) {
        if let End::Receiver(id) = self.end {
            (self.engine.shared).with(|core| core.cancel(id, std::ptr::from_ref(request).addr()));
        }
    }

    /// Takes the place of [`Request::release`] for a receive whose messages must go to later
    /// receives. `posted` is its number from [`Lease::count_receive`].
    ///
    /// # Safety
    /// As for [`Core::abandon`].
    pub unsafe fn abandon(&self, (request, posted): (&Request, u64), buffers: &[(Range, u32)]) {
        if let End::Receiver(id) = self.end {
            let abandoned = self.receives.load(Relaxed);
            let request = (
                std::ptr::from_ref(request).addr(),
                Lifetime { posted, abandoned },
            );
            // SAFETY: the caller's promise.
            self.engine
                .clean_up(|core| unsafe { core.abandon(id, request, buffers) });
        }
    }

    /// See [`Core::is_peer_lost`].
    pub fn is_peer_lost(&self) -> bool {
        (self.engine.shared).with(|core| core.is_peer_lost(self.place()))
    }

    /// Drives the engine, and then answers as [`Lease::is_peer_lost`] does.
    pub fn poll_peer_lost(&self) -> bool {
        self.engine.poll();
        self.is_peer_lost()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        match self.end {
            End::Sender(id) => self.engine.clean_up(|core| core.forget_sender(id)),
            End::Receiver(id) => self.engine.clean_up(|core| core.forget_receiver(id)),
            End::None => {}
        }
    }
}

pub(crate) struct Listener {
    pub engine: Engine,
    id: ListenerId,
}

impl Listener {
    /// The subject of a wait for a channel to accept.
    pub fn next_channel(&self) -> Subject {
        (Place::Listener(self.id), Until::Ready)
    }

    /// Drives the engine, and returns the oldest waiting channel, if any.
    pub fn accept(&self) -> Result<Option<Receiver>> {
        let shared = &self.engine.shared;
        let accepted = shared.with(|core| {
            shared.poll(core);
            core.common
                .check_open()
                .map(|()| core.common.listeners.accept(self.id))
        });
        Ok(accepted?.map(|id| Receiver {
            shared: shared.clone(),
            id,
            lease: self.engine.lease_on(End::Receiver(id)),
        }))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.engine.clean_up(|core| core.close_listener(self.id));
    }
}

/// A close of a sender that is under way, and when it began.
#[derive(Clone, Copy)]
pub(crate) struct Closing(ClosedSender, Instant);

/// Dropping a sender [closes](Sender::close) the channel. On an engine with futures or a wait set,
/// the drop only begins the close, and does not wait.
pub(crate) struct Sender {
    /// The same engine as the lease's, kept here to save following a pointer.
    shared: Arc<Shared>,
    pub id: SenderId,
    pub lease: Arc<Lease>,
    is_closed: bool,
}

impl Sender {
    pub fn with_channel<T>(&self, call: impl FnOnce(&mut SendChannel) -> T) -> T {
        let id = self.id;
        (self.shared).with(|core| call(&mut core.peers.table[id.peer].channels.senders[id.entry]))
    }

    /// Drives the engine, and tells whether the peer's engine has accepted the channel.
    pub fn poll_connected(&self) -> Result<bool> {
        self.shared.with(|core| self.shared.poll(core));
        self.with_channel(|channel| channel.is_connected())
    }

    /// Sends in the usual case. After `None` nothing was sent, and [`Sender::send`] sends the
    /// message or gives the error.
    #[inline(always)]
    pub fn send_at_once(&self, source: Range, tag: u32) -> Option<NonNull<Request>> {
        self.shared.at_once(
            #[inline(always)]
            |core| core.send_at_once(&self.id, source, tag),
        )
    }

    /// Sends on the general path. The request lives until it is released, or the lease is dropped.
    #[inline(never)]
    pub fn send(&self, source: Range, tag: u32) -> Result<NonNull<Request>> {
        self.shared.with(|core| core.send(self.id, source, tag))
    }

    /// Like [`Sender::send`], for a copy of at most [`BLOCK_LEN`] bytes.
    pub fn send_copy(&self, bytes: &[u8], tag: u32) -> Result<NonNull<Request>> {
        loop {
            if let Some(outcome) = self.shared.with(|core| core.send_copy(self.id, bytes, tag)) {
                return outcome;
            }
            let block = self.lease.engine.allocate(BLOCK_LEN)?;
            // SAFETY: the block is new, and the engine owns it.
            self.shared.with(|core| unsafe { core.add_block(block) });
        }
    }

    /// The subject of a wait for the peer to accept or reject the channel.
    pub fn answer(&self) -> Subject {
        (Place::Sender(self.id), Until::Ready)
    }

    /// The subject of a wait for anything that may end a close: a change of the channel, or a tick.
    pub fn change(&self) -> Subject {
        (Place::Sender(self.id), Until::Changed)
    }

    /// Starts to close the channel. `None` if the close has begun before, and in a forked child.
    pub fn begin_close(&mut self) -> Option<Closing> {
        let was_closed = std::mem::replace(&mut self.is_closed, true);
        let shared = self
            .lease
            .engine
            .unless_inherited()
            .filter(|_| !was_closed)?;
        Some(Closing(
            shared.with(|core| core.close_sender(self.id)),
            Instant::now(),
        ))
    }

    /// Drives the engine, and tells whether the wait of a close is over.
    pub fn poll_close(&self, Closing(closed, start): Closing) -> bool {
        let is_over =
            (self.shared).poll_close((start, Duration::ZERO), |core| core.sender_wait(closed));
        if is_over {
            self.shared.with(|core| core.stop_waiting_for(closed));
        }
        is_over
    }

    /// Closes the channel, and waits until completed sends are known to have arrived.
    pub fn close(&mut self) {
        if let Some(Closing(closed, _)) = self.begin_close() {
            self.shared
                .linger(Duration::ZERO, |core| core.sender_wait(closed));
            self.shared.with(|core| core.stop_waiting_for(closed));
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        match self.shared.may_block() {
            true => self.close(),
            false => _ = self.begin_close(),
        }
    }
}

/// Dropping a receiver closes the channel at once.
pub(crate) struct Receiver {
    /// The same engine as the lease's, kept here to save following a pointer.
    shared: Arc<Shared>,
    pub id: ReceiverId,
    pub lease: Arc<Lease>,
}

impl Receiver {
    pub fn with_channel<T>(&self, call: impl FnOnce(&RecvChannel) -> T) -> T {
        let id = self.id;
        (self.shared).with(|core| call(&core.peers.table[id.peer].channels.receivers[id.entry]))
    }

    /// See [`Core::probe`]. This also drives the engine, unless a message waits already.
    pub fn probe(&self) -> Result<Option<(u32, usize)>> {
        let probe = || self.shared.with(|core| core.probe(self.id));
        match probe()? {
            None => self.lease.engine.poll(),
            found => return Ok(found),
        }
        probe()
    }

    /// The subject of a wait for a message that a probe would find.
    pub fn next_message(&self) -> Subject {
        (Place::Receiver(self.id), Until::Ready)
    }

    /// Posts one buffer in the usual case. After `None` nothing was posted, and [`Receiver::recv`]
    /// posts the buffer or gives the error.
    #[inline(always)]
    pub fn recv_at_once(&self, target: Range, tag: u32) -> Option<NonNull<Request>> {
        self.shared.at_once(
            #[inline(always)]
            |core| core.recv_at_once(&self.id, target, tag),
        )
    }

    /// Posts a group of buffers, each with its tag. The request lives as a send's does.
    #[inline(never)]
    pub fn recv(
        &self,
        buffers: impl ExactSizeIterator<Item = Result<(Range, u32)>>,
    ) -> Result<NonNull<Request>> {
        self.shared.with(|core| core.recv(self.id, buffers))
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        (self.lease.engine).clean_up(|core| core.close_receiver(self.id));
    }
}
