//! Engines, listeners and channels over plain address ranges. The public API adds buffers that
//! safe code can own; the NCCL plugin needs nothing more.

use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use super::closing::closed_for;
pub(crate) use super::core::Caller;
use super::core::Settings;
pub(crate) use super::memory::Extent;
use super::rails::Registrations;
use super::registering::Begun;
use super::shared::{Core, LEAST_WAIT, Shared};
pub(crate) use super::storage::zeroed;
use super::{identity, progress_thread};
use crate::config::Values;
use crate::error::Result;
use crate::fabric::{Access, AnyFabric, MemoryKind, random};
use crate::protocol::{
    Handle, ListenerId, PeerId, Range, ReceiverId, RecvChannel, RegionId, Request, SendChannel,
    SenderId,
};
use crate::stats::EngineStats;

/// Clones are the same engine, which closes with the last of them.
#[derive(Clone)]
pub(crate) struct Engine {
    shared: Arc<Shared>,
    owner: Arc<Owner>,
}

/// Closes the engine. The progress thread holds the [`Shared`] too, so that cannot.
struct Owner {
    shared: Arc<Shared>,
    id: u64,
    forks: u64,
}

impl Owner {
    /// Whether this is a forked child's copy. The parent owns the endpoints, and a thread that
    /// the child does not have may own the lock.
    fn is_inherited(&self) -> bool {
        self.forks != progress_thread::forks()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        match self.is_inherited() {
            true => std::mem::forget(self.shared.clone()),
            false => progress_thread::close(&self.shared),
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
            force_write_done: values.force_write_done,
            profile: caller == Caller::Nccl && values.stats_file.is_some(),
            identity: identity::of_this_process(),
            device_names,
            random: [random()?, random()?],
        };
        let id = settings.random[0];
        let shared = Arc::new(Shared::new(Core::new(endpoints, settings)?));
        progress_thread::add(shared.clone())?;
        let owner = Arc::new(Owner {
            shared: shared.clone(),
            id,
            forks: progress_thread::forks(),
        });
        Ok(Self { shared, owner })
    }

    #[inline]
    pub fn id(&self) -> u64 {
        self.owner.id
    }

    /// The engine for destructors, which also run in a forked child.
    fn unless_inherited(&self) -> Option<&Shared> {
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

    #[cfg(feature = "nccl")]
    pub fn profile(&self) -> Option<crate::stats::Profile> {
        self.shared
            .with(|core| core.common.profile.as_deref().cloned())
    }

    /// Whether the counters can be read. At exit, the exiting thread itself may hold the lock.
    #[cfg(feature = "nccl")]
    pub fn is_reachable(&self) -> bool {
        self.shared.is_reachable()
    }

    /// Whether the engine still takes new channels. Closing may take a while after that.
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
    }

    /// Calls `test`, which polls, until it has an answer or `timeout` has passed.
    #[inline]
    pub fn wait<T>(
        &self,
        timeout: Duration,
        what: &str,
        test: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        self.shared.wait(timeout, what, test)
    }

    /// Drives the engine, and tells whether a request of it is done.
    pub fn test(&self, request: &Request) -> Result<bool> {
        match request.is_pending() {
            true if !self.drive(request) => return Ok(false),
            false if self.holds_back() => self.send_held_back(),
            _ => {}
        }
        request.outcome()
    }

    /// Drives the engine for a pending request. Returns false if that cannot have changed.
    #[inline(always)]
    pub fn drive(&self, request: &Request) -> bool {
        self.shared.drive(request)
    }

    /// Whether the test of a request that has ended has something to send.
    #[inline(always)]
    pub fn holds_back(&self) -> bool {
        self.shared.holds_back()
    }

    #[inline(never)]
    fn send_held_back(&self) {
        self.shared.with(|core| core.transmit(false));
    }

    /// An empty extent needs no registration, and gets [`Range::NO_REGION`].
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

    /// Registers a vector's bytes, and keeps them until the region is [retired](Engine::retire)
    /// and unused. On failure, `bytes` is left as it was.
    pub fn adopt(&self, bytes: &mut Vec<u8>) -> Result<Range> {
        let (address, len) = (bytes.as_mut_ptr().expose_provenance(), bytes.len());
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

    /// Fails the channels with a request on a region, and returns once the network cannot touch it.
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

    /// Makes received data in device memory visible to the GPU. `None` if there is none. The
    /// request lives until it is released, or the engine dropped.
    pub fn flush(
        &self,
        ranges: impl Iterator<Item = Result<Range>> + Clone,
    ) -> Result<Option<NonNull<Request>>> {
        self.shared.with(|core| core.flush(ranges))
    }

    /// What keeps the requests of [`Engine::flush`] alive.
    pub fn lease(&self) -> Arc<Lease> {
        self.lease_on(End::None)
    }

    fn lease_on(&self, end: End) -> Arc<Lease> {
        let engine = self.clone();
        Arc::new(Lease { engine, end })
    }

    pub fn listen(&self) -> Result<(Listener, Handle)> {
        let nonce = random()?;
        let (id, handle) = self.shared.with(|core| core.common.listen(nonce))?;
        let engine = self.clone();
        Ok((Listener { engine, id }, handle))
    }

    /// The sender must not send before it [is connected](Sender::poll_connected).
    pub fn connect(&self, handle: &Handle) -> Result<Sender> {
        let id = self.shared.with(|core| core.connect(handle))?;
        Ok(Sender {
            shared: self.shared.clone(),
            id,
            lease: self.lease_on(End::Sender(id)),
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
}

impl Lease {
    /// Drives the engine, and tells whether the channel's peer has failed. The peer will then
    /// never confirm that it has stopped writing.
    pub fn poll_peer_lost(&self) -> bool {
        let peer: Option<PeerId> = match self.end {
            End::Sender(id) => Some(id.peer),
            End::Receiver(id) => Some(id.peer),
            End::None => None,
        };
        self.engine.shared.with(|core| {
            self.engine.shared.poll(core);
            peer.is_some_and(|id| core.peers.table[id].is_over())
        })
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

/// Dropping a sender closes the channel, and waits until completed sends are known to have arrived.
pub(crate) struct Sender {
    /// The same as the lease's, one pointer nearer.
    shared: Arc<Shared>,
    pub id: SenderId,
    pub lease: Arc<Lease>,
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

    /// Sends in the usual case. After `None`, [`Sender::send`] does it or says why not.
    #[inline(always)]
    pub fn send_at_once(&self, source: Range, tag: u32) -> Option<NonNull<Request>> {
        self.shared.at_once(
            #[inline(always)]
            |core| core.send_at_once(&self.id, source, tag),
        )
    }

    /// The request lives until it is released, or the lease dropped.
    #[inline(never)]
    pub fn send(&self, source: Range, tag: u32) -> Result<NonNull<Request>> {
        self.shared.with(|core| core.send(self.id, source, tag))
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        if let Some(shared) = self.lease.engine.unless_inherited() {
            let closed = shared.with(|core| core.close_sender(self.id));
            shared.linger(Duration::ZERO, |core| core.sender_wait(closed));
            shared.with(|core| core.stop_waiting_for(closed));
        }
    }
}

/// Dropping a receiver closes the channel at once.
pub(crate) struct Receiver {
    /// The same as the lease's, one pointer nearer.
    shared: Arc<Shared>,
    pub id: ReceiverId,
    pub lease: Arc<Lease>,
}

impl Receiver {
    pub fn with_channel<T>(&self, call: impl FnOnce(&RecvChannel) -> T) -> T {
        let id = self.id;
        (self.shared).with(|core| call(&core.peers.table[id.peer].channels.receivers[id.entry]))
    }

    /// Posts one buffer in the usual case. After `None`, [`Receiver::recv`] does so or says why.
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
