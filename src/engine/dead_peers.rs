//! Finds a dead peer sooner than the timeout would, and decides what that proves.
//!
//! shm can see that a process has ended, and EFA's NIC says that a queue pair does not exist. Those
//! are proof, which frees every buffer. On tcp a refused connection may be a firewall's work: the
//! peer is lost, but no buffer is freed while its region's key is open.

use std::time::Duration;

use super::network::Network;
use super::operations::{Purpose, Started};
use super::route::{Peer, Verdict};
use super::{packets, writes};
use crate::fabric::{Fabric, Posted, Suspect};
use crate::protocol::{Common, Loss};

/// A rail that refuses connections while another works is named after this long. The rails of a
/// dead process all fall silent sooner.
const ONE_RAIL_GRACE: Duration = Duration::from_secs(1);

/// How long a NIC gets to fail the operations that it holds for a peer that is gone. Until then it
/// may read their sources, which must stay registered. What is left after this time is queued in
/// the provider, and was never started.
const NIC_FLUSH_TIME: Duration = Duration::from_millis(300);

/// Whether learning that a lost peer is gone would free a buffer or an operation.
pub(super) fn seeks_proof(peer: &Peer) -> bool {
    peer.route.verdict == Verdict::None
        && (!peer.channels.are_settled() || peer.route.in_flight > 0)
}

/// Notes that the peer's endpoint on `rail` is closed, or on tcp that it seems so.
pub(super) fn note_gone(peer: &mut Peer, rail: usize, common: &mut Common) {
    let route = &mut peer.route;
    route.gone |= 1 << rail;
    if route.gone.count_ones() as usize == route.addresses.len() && route.all_gone_at.is_none() {
        route.all_gone_at = Some(common.now);
        // The verdict waits for the next tick, so that all that the peer sent is polled first.
        peer.schedule(common.now + Duration::from_nanos(1), common);
    }
}

/// Probes the rails on which the peer is suspect. Returns whether the peer is now proved to be
/// gone.
pub(super) fn probe<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    common: &mut Common,
) -> bool {
    if peer.route.verdict != Verdict::None || (peer.is_over() && !seeks_proof(peer)) {
        return false;
    }
    let (now, can_lie) = (common.now, network.rails.capabilities.probe_can_lie);
    let (ours, theirs) = (&common.local.identity, peer.identity());
    let is_local = ours.pid_space != 0 && ours.pid_space == theirs.pid_space;
    let local_pid = is_local.then_some(theirs.pid.get());
    let (mut any_works, mut dead_rail) = (false, None);
    for rail in 0..peer.route.addresses.len() {
        let suspect_for = peer.liveness.suspect_for(rail, now);
        let is_suspect = suspect_for.is_some() || peer.is_over();
        let suspect = Suspect {
            address: peer.route.addresses[rail],
            local_pid,
            refusing_for: peer.liveness.refusing_for(rail, now),
        };
        if !is_suspect {
            any_works = true;
            peer.route.gone &= !(1 << rail);
            peer.route.all_gone_at = None;
        } else if peer.route.gone & 1 << rail != 0 {
            dead_rail = dead_rail.or(Some(rail).filter(|_| suspect_for >= Some(ONE_RAIL_GRACE)));
        } else if network.rails.endpoints[rail].is_gone(suspect) {
            note_gone(peer, rail, common);
        }
    }
    let is_in_nic = !network.rails.capabilities.gathers && peer.route.in_flight > 0;
    let grace = if is_in_nic {
        NIC_FLUSH_TIME
    } else {
        Duration::ZERO
    };
    if (peer.route.all_gone_at).is_some_and(|since| since + grace < now) {
        peer.lose(if can_lie { Loss::Refused } else { Loss::Gone }, common);
        peer.route.verdict = if can_lie {
            Verdict::CutOff
        } else {
            Verdict::Gone
        };
    } else if let Some(rail) = dead_rail.filter(|_| any_works) {
        peer.lose(Loss::RailRefused(rail), common);
    }
    peer.route.verdict == Verdict::Gone
}

/// Whether the provider has no connection to a peer that is cut off. No write of that peer is under
/// way then, and a later write cannot land once the region's key is closed.
pub(super) fn is_disconnected<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    common: &mut Common,
) -> bool {
    peer.route.verdict == Verdict::CutOff
        && (0..peer.route.addresses.len()).all(|rail| {
            matches!(
                packets::post_signal(network, peer, rail, common),
                Ok(Posted::Later)
            )
        })
}

/// Lets go of all that a peer holds, once its endpoints or ours are closed for certain. Some
/// providers never complete what was posted to a dead peer, so the engine stops waiting for those
/// operations.
pub(super) fn fence<F: Fabric>(network: &mut Network<F>, peer: &mut Peer, common: &mut Common) {
    let id = peer.id();
    let is_its =
        |it: &Purpose| matches!(it, Purpose::Send(to, ..) | Purpose::Write(to, ..) if *to == id);
    peer.route.has_orphans |= peer.route.in_flight > 0;
    if peer.route.in_flight > 0 {
        for started in network.operations.select(is_its) {
            orphan(network, started, peer, common);
        }
    }
    packets::drop_held(network, peer, common);
    peer.fence(common);
}

/// Stops waiting for a send or a write to `peer`: the operation's part of its request ends. Its
/// context and its packet stay taken, because the provider may still have them.
pub(super) fn orphan<F: Fabric>(
    network: &mut Network<F>,
    started: Started,
    peer: &mut Peer,
    common: &mut Common,
) {
    network.count_ended(&mut peer.route);
    let purpose = network.operations.purpose(started);
    match std::mem::replace(purpose, Purpose::Orphaned(None)) {
        Purpose::Send(_, packet, payload) => {
            *purpose = Purpose::Orphaned(Some(packet));
            if let Some(part) = payload {
                peer.channels.finish_payload(part, &mut peer.outbox, common);
            }
        }
        Purpose::Write(_, entry, write) => writes::end(peer, (entry, &write), common),
        _ => unreachable!("only sends and writes have a peer"),
    }
}
