//! The queue of peers that have something for the provider. They are served in turn.
//!
//! A peer that waits for its window or its share leaves the queue: the acknowledgement or the
//! completion brings it back. A peer whose posts the provider refuses stays, and is tried less and
//! less often.

use std::collections::VecDeque;
use std::time::Duration;

use super::device_copy::DeviceCopies;
use super::network::Network;
use super::route::{Peer, Peers, Refusals};
use super::{packets, writes};
use crate::error::Result;
use crate::fabric::{Fabric, Posted};
use crate::protocol::{Common, HEADER_LEN, Loss, PeerId};

/// The most peers that one round serves. On tcp each takes a system call.
const PEERS_PER_CALL: usize = 8;

/// The most turns skipped after a refusal. On tcp each attempt at a dead peer opens a socket.
const MOST_SKIPPED: u32 = 1024;

/// A peer whose posts have been refused for this long leaves the queue, and its timers try again.
const PARK_AFTER: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Transmitter {
    ready: VecDeque<PeerId>,
    pub copies: DeviceCopies,
}

impl Transmitter {
    #[inline]
    pub fn has_ready_peers(&self) -> bool {
        !self.ready.is_empty()
    }

    /// 0 unless a peer or a copy waits to be posted.
    #[inline(always)]
    pub fn backlog(&self) -> usize {
        self.ready.len() | self.copies.waiting()
    }

    /// Queues the peer if it has something to send.
    #[inline(always)]
    pub fn list(&mut self, peer: &mut Peer) {
        if peer.has_output() || peer.route.holds_packets() {
            self.enlist_apart(peer);
        }
    }

    #[cold]
    #[inline(never)]
    fn enlist_apart(&mut self, peer: &mut Peer) {
        self.enlist(peer);
    }

    /// Queues a peer that has something to send.
    #[inline(always)]
    pub fn enlist(&mut self, peer: &mut Peer) {
        if !std::mem::replace(&mut peer.route.is_listed, true) {
            self.ready.push_back(peer.id());
        }
    }

    /// Takes a peer that has sent everything off the queue, if it is the last there. That spares
    /// the next call a look at the peer.
    #[inline(always)]
    pub fn unlist(&mut self, peer: &mut Peer) {
        if peer.route.is_listed && self.ready.back() == Some(&peer.id()) {
            self.ready.pop_back();
            peer.route.is_listed = false;
        }
    }

    /// Serves the first few peers. With `only_urgent`, frames that can wait for the application's
    /// next call do so.
    #[inline(never)]
    pub fn serve_ready<F: Fabric>(
        &mut self,
        (network, peers): (&mut Network<F>, &mut Peers),
        only_urgent: bool,
        common: &mut Common,
    ) {
        for _ in 0..self.ready.len().min(PEERS_PER_CALL) {
            let peer = self
                .ready
                .pop_front()
                .and_then(|id| peers.table.get_mut(id));
            let Some(peer) = peer else { continue };
            peer.route.is_listed = false;
            let can_wait = only_urgent && !peer.has_urgent_output() && !peer.route.holds_packets();
            match &mut peer.route.refusals {
                Some(refusals) if refusals.skip > 0 => refusals.skip -= 1,
                None if can_wait => {}
                _ => {
                    self.serve(network, peer, common);
                    continue;
                }
            }
            self.list(peer);
        }
    }

    /// Gives the provider what it will take for one peer, now.
    #[cold]
    #[inline(never)]
    pub fn serve<F: Fabric>(
        &mut self,
        network: &mut Network<F>,
        peer: &mut Peer,
        common: &mut Common,
    ) {
        let traffic = network.traffic;
        match self.post_all(network, peer, common) {
            Ok(Posted::Yes) => peer.route.refusals = None,
            outcome => {
                // If any post went through, the provider is only full, so the back-off starts
                // afresh.
                peer.route.refusals.take_if(|_| network.traffic != traffic);
                self.handle_setback(network, peer, outcome, common);
            }
        }
    }

    #[inline]
    fn post_all<F: Fabric>(
        &mut self,
        network: &mut Network<F>,
        peer: &mut Peer,
        common: &mut Common,
    ) -> Result<Posted> {
        if peer.route.addresses.len() < peer.addresses().len() && peer.is_usable() {
            insert_addresses(network, peer)?;
        }
        let mut posted = Posted::Yes;
        if !peer.outbox.writing.is_empty() {
            posted = writes::post_all(network, peer, common)?;
        }
        if packets::post_all((network, &mut self.copies), peer, common)? == Posted::Later {
            posted = Posted::Later;
        }
        if peer.signals_due() != 0 && post_signals(network, peer, common)? == Posted::Later {
            posted = Posted::Later;
        }
        Ok(posted)
    }

    /// Deals with a post that the provider did not take. After an error the peer is lost. After a
    /// refusal it is tried again, less and less often.
    #[cold]
    pub fn handle_setback<F: Fabric>(
        &mut self,
        network: &mut Network<F>,
        peer: &mut Peer,
        outcome: Result<Posted>,
        common: &mut Common,
    ) {
        if let Err(error) = outcome {
            peer.lose(Loss::Post(&error), common);
            return packets::drop_held(network, peer, common);
        }
        let refusals = peer.route.refusals.get_or_insert(Refusals {
            since: common.now,
            count: 0,
            skip: 0,
        });
        refusals.count += 1;
        refusals.skip = (refusals.count / 16).min(MOST_SKIPPED);
        if common.now - refusals.since < PARK_AFTER {
            self.list(peer);
        }
    }
}

#[cold]
fn insert_addresses<F: Fabric>(network: &mut Network<F>, peer: &mut Peer) -> Result<()> {
    while let Some(&address) = peer.addresses().get(peer.route.addresses.len()) {
        let endpoint = &mut network.rails.endpoints[peer.route.addresses.len()];
        peer.name_address(endpoint.describe(address.bytes()));
        peer.route.addresses.push(endpoint.insert(address.bytes())?);
    }
    Ok(())
}

#[cold]
fn post_signals<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    common: &mut Common,
) -> Result<Posted> {
    let (due, mut posted) = (peer.signals_due(), Posted::Yes);
    let is_injected = network.rails.capabilities.inject_size >= HEADER_LEN;
    for rail in (0..peer.route.addresses.len()).filter(|rail| due & 1 << rail != 0) {
        if (is_injected || network.has_room_for_control(&peer.route))
            && packets::post_signal(network, peer, rail, common)? == Posted::Later
        {
            posted = Posted::Later;
        }
    }
    Ok(posted)
}
