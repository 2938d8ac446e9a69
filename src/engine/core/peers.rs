//! The fabric's side of each link: addresses, backing off, and finding peers that are gone.

use std::collections::VecDeque;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::Core;
use super::writes::WriteId;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Fabric, Operation, PeerAddress, Posted, Suspect};
use crate::protocol::{HEARTBEAT_INTERVAL, LinkId, MAX_RAILS};

/// A peer that takes nothing from us is looked into after this much silence, and any other
/// when its heartbeat is late by this much.
const SUSPICION: Duration = Duration::from_millis(100);

/// A finished link stays this long, so that forgetting its address cuts off no last packet.
const LINGER: Duration = Duration::from_secs(1);

/// The most attempts skipped after a refusal. On tcp each attempt at a dead peer opens a socket.
const MAX_BACKOFF: u32 = 1024;

#[derive(Default)]
pub(super) struct Peer {
    /// One for each rail of the link, once [`Core::reach`] has run.
    pub addresses: ArrayVec<PeerAddress, MAX_RAILS>,
    /// Packets in the provider's hands.
    pub sends: usize,
    /// Bytes of writes in the provider's hands.
    pub write_bytes: usize,
    /// Writes with pieces left to post.
    pub queue: VecDeque<WriteId>,
    /// Whether it is on the list of links with such writes.
    pub listed: bool,
    pub next_rail: usize,
    /// Attempts in a row that the provider did not take.
    refusals: u32,
    /// Ticks since the first of them.
    refusing_ticks: u32,
    backoff: u32,
    inquest: Inquest,
}

/// What is known of a silent peer, for each rail.
#[derive(Default)]
struct Inquest {
    /// Whether one rail's endpoint seems closed, which makes the others worth trying.
    opened: bool,
    refusing: [bool; MAX_RAILS],
    gone: [bool; MAX_RAILS],
}

impl Peer {
    /// Records how an attempt went, and returns whether the provider took it.
    #[inline(always)]
    pub fn note(&mut self, posted: Result<Posted>) -> Result<bool> {
        if let Ok(Posted::Yes) = posted {
            (self.refusals, self.refusing_ticks) = (0, 0);
            return Ok(true);
        }
        self.refusals = self.refusals.saturating_add(1);
        self.backoff = (self.refusals / 16).min(MAX_BACKOFF);
        posted.map(|_| false)
    }

    /// Each rail needs its own proof: on tcp a dead process's kernel goes on delivering a write
    /// on one connection after another has ended. `refusing` does not say which rail refuses.
    fn seek_proof(&mut self, rails: &mut [impl Fabric], refusing: bool, local_pid: Option<u32>) {
        let inquest = &mut self.inquest;
        let suspect = |address, refusing| Suspect {
            address,
            local_pid,
            refusing,
        };
        if !inquest.opened {
            inquest.opened = rails[0].is_gone(suspect(self.addresses[0], refusing));
            inquest.gone[0] = inquest.opened && self.addresses.len() == 1;
            return;
        }
        for (index, (rail, &to)) in rails.iter_mut().zip(&self.addresses).enumerate() {
            inquest.gone[index] =
                inquest.gone[index] || rail.is_gone(suspect(to, inquest.refusing[index]));
            if !inquest.gone[index] && rail.capabilities().inject_size > 0 {
                // SAFETY: an injection keeps no reference to memory.
                let posted = unsafe { rail.post(Operation::Inject { to, packet: &[0] }) };
                inquest.refusing[index] = !matches!(posted, Ok(Posted::Yes));
            }
        }
    }
}

impl<F: Fabric> Core<F> {
    /// Makes sure that the link's peer is in the address vectors. False while it backs off.
    #[inline(always)]
    pub(super) fn reach(&mut self, link: LinkId) -> Result<bool> {
        let addresses = self.protocol.links()[link].addresses();
        let peer = peer_of(&mut self.peers, link);
        if peer.backoff > 0 {
            peer.backoff -= 1;
            return Ok(false);
        }
        if peer.addresses.len() < addresses.len() {
            self.insert_addresses(link)?;
        }
        Ok(true)
    }

    #[cold]
    fn insert_addresses(&mut self, link: LinkId) -> Result<()> {
        let addresses = self.protocol.links()[link].addresses();
        let peer = peer_of(&mut self.peers, link);
        while let Some(address) = addresses.get(peer.addresses.len()) {
            let rail = &mut self.resources.rails[peer.addresses.len()];
            let inserted = rail.insert(address.bytes());
            peer.addresses
                .push(inserted.inspect_err(|_| peer.backoff = u32::MAX)?);
        }
        Ok(())
    }

    /// Fails a link because the provider would not take something for it.
    #[cold]
    pub(super) fn handle_post_error(&mut self, link: LinkId, error: &Error) {
        if let kind @ (ErrorKind::Exhausted | ErrorKind::System) = error.kind() {
            let name = self.protocol.links()[link].name();
            let error = Error::new(kind, format!("cannot send to peer {name}: {error}"));
            self.protocol.fail_link(&mut self.resources, link, &error);
        } else {
            self.handle_transfer_error(link, error);
        }
    }

    /// Fails a link for an operation's failure. After one, what has arrived is unknown.
    #[cold]
    pub(super) fn handle_transfer_error(&mut self, link: LinkId, error: &Error) {
        let cause = format_args!("{error}; check that process and the network");
        self.protocol.lose_link(&mut self.resources, link, cause);
    }

    /// Runs the timers, given the time since the last tick. Poll first: only a peer that
    /// has been listened to can be found silent.
    pub fn tick(&mut self, elapsed: Duration) {
        if self.resources.is_closed() {
            return;
        }
        for rail in &mut self.resources.rails {
            rail.poll_events(&mut self.completions);
        }
        self.handle_completions();
        for index in 0..self.protocol.links().span() {
            if let Some(link) = self.protocol.links().id_at(index) {
                self.protocol
                    .handle_tick(&mut self.resources, link, elapsed);
                self.look_into(link);
                self.drop_cancelled_writes(link);
                if self.close_if_jammed(link) {
                    return;
                }
                self.remove_if_finished(link);
            }
        }
        self.transmit();
    }

    /// Finds a dead peer sooner than the timeout would, and with proof that it writes no more.
    fn look_into(&mut self, id: LinkId) {
        let (link, peer) = (&self.protocol.links()[id], peer_of(&mut self.peers, id));
        peer.backoff = 0;
        peer.refusing_ticks += u32::from(peer.refusals > 0);
        let refusing = peer.refusing_ticks > 1;
        let allowed = match link.is_open() && !refusing {
            true => HEARTBEAT_INTERVAL + SUSPICION,
            false => SUSPICION,
        };
        let over = link.is_fenced() || (link.is_finished() && peer.write_bytes == 0);
        if over || peer.addresses.is_empty() {
            return;
        }
        if link.silence() < allowed {
            peer.inquest = Inquest::default();
        } else if peer.inquest.gone[..peer.addresses.len()]
            .iter()
            .all(|&gone| gone)
        {
            // This comes a tick after the last proof, so that all that it sent is polled first.
            self.protocol.handle_gone(&mut self.resources, id);
            self.abandon_writes(Some(id));
        } else {
            let (ours, theirs) = (self.protocol.local().identity, link.identity());
            let is_local = ours.pid_space != 0 && ours.pid_space == theirs.pid_space;
            let local_pid = is_local.then_some(theirs.pid.get());
            peer.seek_proof(&mut self.resources.rails, refusing, local_pid);
        }
    }

    /// An error for every channel is better than a hang for every later write.
    fn close_if_jammed(&mut self, id: LinkId) -> bool {
        let (link, peer) = (&self.protocol.links()[id], peer_of(&mut self.peers, id));
        let jammed = self.resources.capabilities.writes_share_a_queue
            && peer.write_bytes > 0
            && !link.is_talking()
            && (link.is_fenced() || link.silence() >= LINGER);
        if jammed {
            let message = format!(
                "the engine was closed: peer {} was lost with a write under way, after which \
                 `{}` completes no other. Open a new engine, or use libfabric 2.6",
                link.name(),
                self.resources.capabilities.provider
            );
            log::warn!("{message}");
            self.begin_shutdown(&Error::new(ErrorKind::Closed, message));
            self.finish_shutdown();
        }
        jammed
    }

    fn remove_if_finished(&mut self, id: LinkId) {
        let (link, peer) = (&self.protocol.links()[id], peer_of(&mut self.peers, id));
        let idle = peer.sends == 0 && peer.write_bytes == 0;
        if !link.is_finished() || link.silence() < LINGER || !(idle || link.is_fenced()) {
            return;
        }
        // Some providers never complete what was posted to a dead peer. Its entry must stay.
        let addresses = std::mem::take(peer).addresses.into_iter().filter(|_| idle);
        for (rail, address) in self.resources.rails.iter_mut().zip(addresses) {
            if let Err(error) = rail.remove(address) {
                log::debug!("{error}");
            }
        }
        self.writing.retain(|&other| other != id);
        self.protocol.remove_link(id);
    }
}

#[inline(always)]
pub(super) fn peer_of(peers: &mut Vec<Peer>, link: LinkId) -> &mut Peer {
    let index = link.index() as usize;
    if peers.len() <= index {
        peers.resize_with(index + 1, Peer::default);
    }
    &mut peers[index]
}
