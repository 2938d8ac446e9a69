//! What an engine does as time passes. No call does more than a little of it.

use std::time::Duration;

use super::closing::closed_for;
use super::core::Core;
use super::dead_peers;
use super::route::Peer;
use crate::error::Error;
use crate::fabric::Fabric;
use crate::protocol::{Notice, PeerId};

/// No tick counts for more, so a pause of our own process is not held against its peers.
const LONGEST_TICK: Duration = Duration::from_millis(250);

/// How many peers' timers one call runs. On tcp each heartbeat is a system call.
const TIMERS_PER_CALL: usize = 2;

/// How many channels catch up on their advertisements in one tick.
const CHANNELS_PER_TICK: usize = 64;

/// How long a write to a lost peer may hold up a queue that all peers share.
const JAM_TIME: Duration = Duration::from_secs(1);

impl<F: Fabric> Core<F> {
    /// Moves the clock on. Poll first, or a peer whose packets lie unread would be found silent.
    pub fn tick(&mut self, elapsed: Duration) {
        if self.network.rails.are_closed() {
            return;
        }
        let before = self.common.now;
        self.common.now += elapsed.min(LONGEST_TICK);
        let mut events = Vec::new();
        for rail in 0..self.network.rails.endpoints.len() {
            self.network.rails.endpoints[rail].poll_events(&mut events);
            events
                .drain(..)
                .for_each(|event| self.handle_completion(event, rail));
        }
        if before.as_secs() != self.common.now.as_secs() {
            self.look_for_local_fault();
        }
        self.advertise_put_off();
        self.tidy_memory();
        self.note_tick();
    }

    /// Queues the advertisements that were put off. A receiving program that pauses must not keep
    /// its sender from the buffers that it has posted.
    fn advertise_put_off(&mut self) {
        for _ in 0..CHANNELS_PER_TICK {
            let Some(id) = self.common.put_off.pop_front() else {
                return;
            };
            if let Some(peer) = self.peers.table.get_mut(id.peer)
                && let Some(receiver) = peer.channels.receivers.get_mut(id.entry)
            {
                receiver.advertise_put_off(&mut peer.outbox, &mut self.common);
                self.transmitter.list(peer);
            }
        }
    }

    /// Looks for a resource limit that this process has reached. A provider that cannot accept a
    /// connection reports nothing, so otherwise only the peer would notice.
    fn look_for_local_fault(&mut self) {
        let fault = self.network.rails.endpoints[0].diagnose();
        if let Some(fault) = fault.as_ref().filter(|_| self.common.local_fault.is_none()) {
            self.common.warn(fault);
        }
        self.common.local_fault = fault;
    }

    fn tidy_memory(&mut self) {
        let (regions, turn) = (&self.common.regions, self.common.now.as_micros() as usize);
        let region = turn
            .checked_rem(regions.retiring().len())
            .map(|it| regions.retiring()[it]);
        if let Some(region) = region.filter(|&region| regions.has_few_users(region)) {
            self.fence_region(region, false);
        }
        self.shrink_blocks();
        let rails = &mut self.network.rails;
        self.memory.free_unused(rails, &mut self.common);
        let receives = self.receives.per_rail() * rails.endpoints.len();
        if std::mem::replace(&mut self.network.traffic_at_tick, self.network.traffic)
            == self.network.traffic
            && let Err(error) = self.network.pool.shrink(receives, rails)
        {
            self.common.warn(&error);
        }
    }

    /// Runs the timers of a few peers, or looks at a few requests. Returns whether more is due.
    pub fn run_timers(&mut self) -> bool {
        match self.common.has_due_timer() {
            true => self.run_peer_timers() || self.is_watch_due(),
            false => self.watch_requests(),
        }
    }

    fn run_peer_timers(&mut self) -> bool {
        for _ in 0..TIMERS_PER_CALL {
            match self.peers.poll_timer(&mut self.common) {
                Some(id) if !self.network.rails.are_closed() => self.run_timers_of(id),
                _ => return false,
            }
        }
        self.post_copies();
        self.common.has_due_timer()
    }

    fn run_timers_of(&mut self, id: PeerId) {
        let (network, common) = (&mut self.network, &mut self.common);
        let peer = &mut self.peers.table[id];
        let is_gone = dead_peers::probe(network, peer, common);
        if network.rails.capabilities.writes_share_a_queue
            && peer.route.write_bytes > 0
            && (is_gone || (peer.is_over() && peer.liveness.silence(common.now) >= JAM_TIME))
        {
            // An error for every channel is better than a hang for every later write.
            let error = jammed(peer, &common.local.provider);
            common.warn(&error);
            self.begin_shutdown(&error);
            return self.finish_shutdown();
        } else if is_gone {
            dead_peers::fence(network, peer, common);
        }
        peer.handle_timer(dead_peers::seeks_proof(peer), common);
        self.transmitter.serve(network, peer, common);
        if peer.is_finished(common.now) && peer.route.in_flight == 0 {
            // The provider may still use the address of a peer whose operations never completed, so
            // that address stays.
            let addresses = peer
                .route
                .addresses
                .iter()
                .filter(|_| !peer.route.has_orphans);
            for (endpoint, &address) in network.rails.endpoints.iter_mut().zip(addresses) {
                common
                    .notices
                    .extend(endpoint.remove(address).err().map(Notice::Detail));
            }
            self.peers.remove(id, common);
        }
    }
}

fn jammed(peer: &Peer, provider: &str) -> Error {
    closed_for(format_args!(
        "peer {} was lost with a write under way, after which `{provider}` completes no other. \
         Open a new engine, or use libfabric 2.6",
        peer.outbox.terms.name
    ))
}
