//! Registering memory, and taking it out of the network's reach again.

use std::sync::Arc;

use super::core::Core;
use super::dead_peers;
use super::memory::Extent;
use super::rails::Registrations;
use super::route::{Peer, Verdict};
use crate::error::Result;
use crate::fabric::{Fabric, Registrar};
use crate::protocol::close::{Users, Wait};
use crate::protocol::{Loss, PeerId, RegionId};

/// How a registration goes on after [`Core::begin_registration`].
pub(super) enum Begun {
    Done(RegionId),
    /// Register with each registrar, outside the lock, and then call [`Core::finish_registration`].
    Concurrently(Vec<Arc<dyn Registrar>>),
}

/// A region whose memory is about to be freed, with the peers that could still reach it.
pub(super) struct Withdrawal {
    region: RegionId,
    peers: Vec<PeerId>,
}

impl<F: Fabric> Core<F> {
    /// # Safety
    /// The extent must be memory of its kind, and stay so while [`Core::is_registered`].
    pub(super) unsafe fn begin_registration(&mut self, extent: Extent) -> Result<Begun> {
        let rails = &mut self.network.rails;
        self.common.check_open()?;
        extent.check(&rails.capabilities)?;
        self.memory.free_unused(rails, &mut self.common);
        let registrations = match self.memory.shareable(extent, &rails.capabilities) {
            Some(shared) => shared,
            None => match rails.endpoints.iter().map(F::registrar).collect() {
                Some(registrars) => return Ok(Begun::Concurrently(registrars)),
                // SAFETY: the caller's promise. Every caller that comes to share the registration
                // makes that promise too.
                None => Arc::new(unsafe {
                    rails.register((extent.address, extent.len), extent.kind, extent.rights())
                }?),
            },
        };
        Ok(Begun::Done(self.memory.insert(
            extent,
            registrations,
            &mut self.common,
        )))
    }

    /// Makes the region of a registration that was done outside the lock. `registrations` has those
    /// of the rails that succeeded, and `outcome` is that of the last attempt.
    pub(super) fn finish_registration(
        &mut self,
        extent: Extent,
        (registrations, outcome): (Registrations, Result<()>),
    ) -> Result<RegionId> {
        if let Err(error) = self.common.check_open().and(outcome) {
            // The first error is the one that says what to do.
            drop(self.network.rails.deregister(&registrations));
            return Err(error);
        }
        Ok(self
            .memory
            .insert(extent, Arc::new(registrations), &mut self.common))
    }

    /// Allows no new request on the region, and deregisters it when the last has ended.
    pub(super) fn retire(&mut self, region: RegionId) {
        self.common.regions.retire(region);
        self.memory
            .free_unused(&mut self.network.rails, &mut self.common);
    }

    /// False once a retired region is out of the network's reach.
    pub(super) fn is_registered(&self, region: RegionId) -> bool {
        self.memory.holds(region)
    }

    /// Retires a region, and aborts the channels that have a request on it.
    pub(super) fn withdraw(&mut self, region: RegionId) -> Withdrawal {
        self.transmit(false);
        self.retire(region);
        let mut peers = Vec::new();
        if self.is_registered(region) {
            let users = Users::of(region, &mut self.peers, &self.common);
            users.abort(&mut self.peers, &mut self.common);
            peers.extend(users.peers());
            peers.dedup();
            peers.iter().for_each(|&id| self.with_peer(id, |_, _| ()));
        }
        Withdrawal { region, peers }
    }

    /// Whether it is worth waiting for the peers to let go of the region. If the region is still
    /// registered after the wait, [`Core::fence_region`] is the next resort, and closing the
    /// endpoints the last.
    pub(super) fn withdrawal_wait(&mut self, withdrawal: &Withdrawal) -> Wait {
        let peers = || {
            withdrawal
                .peers
                .iter()
                .filter_map(|&id| self.peers.table.get(id))
        };
        let is_awaited = |peer: &Peer| {
            let verdict_is_near = peer.route.all_gone_at.is_some() && dead_peers::seeks_proof(peer);
            verdict_is_near || !peer.liveness.is_unresponsive(self.common.now)
        };
        // With no peer, only copies to or from the device are left.
        let are_awaited = withdrawal.peers.is_empty() || peers().any(is_awaited);
        if peers().any(Peer::is_over) {
            self.fence_region(withdrawal.region, false);
        }
        self.memory
            .free_unused(&mut self.network.rails, &mut self.common);
        match self.is_registered(withdrawal.region)
            && are_awaited
            && !self.network.rails.are_closed()
        {
            true => Wait::Brief,
            false => Wait::Over,
        }
    }

    /// Frees a retired region that is only held by buffers advertised to lost peers, by closing its
    /// key. That is enough where the NIC checks the key of each packet. On tcp a write under way
    /// goes on, so there must be no connection either. With `gives_up`, and where closing the key
    /// is enough, peers that are only slow to answer are given up too.
    pub(super) fn fence_region(&mut self, region: RegionId, gives_up: bool) {
        if self.common.regions.uses(region) == 0 || self.network.rails.are_closed() {
            return;
        }
        let (network, common) = (&mut self.network, &mut self.common);
        let users = Users::of(region, &mut self.peers, common);
        let keys_fence = network.rails.capabilities.deregistration_fences;
        let may_be_fenced = |peer: &Peer| match keys_fence {
            true => gives_up || peer.is_over(),
            false => peer.route.verdict == Verdict::CutOff,
        };
        if !(users.only_advertise(region, common)
            && users.peers().all(|id| may_be_fenced(&self.peers.table[id]))
            && self.memory.close_keys(region, &mut network.rails, common))
        {
            return;
        }
        for id in users.peers() {
            let peer = &mut self.peers.table[id];
            peer.lose(
                Loss::Unanswered("memory that it could write to was deregistered"),
                common,
            );
            if !(keys_fence || dead_peers::is_disconnected(network, peer, common)) {
                return;
            }
        }
        users.fence(region, &mut self.peers, common);
        self.memory.free_unused(&mut network.rails, common);
    }
}
