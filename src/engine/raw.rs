//! Engines, listeners and channels over plain address ranges. The public API adds buffers that
//! safe code can own; the NCCL plugin needs nothing more.
//!
//! This file opens, drives and closes an engine.

mod channels;
mod lease;
mod memory;

use std::ptr::NonNull;
use std::sync::Arc;

use crossbeam::atomic::AtomicCell;

pub(crate) use self::channels::{Listener, Receiver, Sender};
pub(crate) use self::lease::Lease;
pub(crate) use super::blocks::BLOCK_LEN;
use super::core::Settings;
pub(crate) use super::memory::Extent;
use super::shared::{Core, Shared};
pub(crate) use super::watchers::{Subject, Until};
use super::{identity, progress_thread, survey};
use crate::config::Values;
use crate::error::Result;
use crate::fabric::{AnyFabric, random};
pub(crate) use crate::protocol::Caller;
use crate::protocol::{Identity, PeerId, Range, Request};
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

    /// Makes received data in device memory visible to the GPU. `None` if no range is device
    /// memory. The request lives until it is released, or the engine dropped.
    pub fn flush(
        &self,
        ranges: impl Iterator<Item = Result<Range>> + Clone,
    ) -> Result<Option<NonNull<Request>>> {
        self.shared.with(|core| core.flush(ranges))
    }

    /// The identity of a peer that has a channel, and its first address.
    pub fn describe_peer(&self, id: PeerId) -> (Identity, String) {
        self.shared.with(|core| {
            let peer = &core.peers.table[id];
            (*peer.identity(), peer.address_name().into())
        })
    }
}
