//! Posts the RDMA writes of one peer's rendezvous messages, and ends them.

use arrayvec::ArrayVec;

use super::network::{Network, local, remote, source_bytes};
use super::operations::Purpose;
use super::packets;
use super::route::Peer;
use crate::error::Result;
use crate::fabric::{
    Capabilities, Fabric, Local, MAX_WRITE_PARTS, Operation, PeerAddress, Posted, Remote, Signal,
};
use crate::protocol::{Common, Id, PostedWrite, SenderKey, Span, Target, Write, WriteLimits};

/// How many full-length pieces one peer may have under way on each rail.
const PIECES_IN_FLIGHT: usize = 4;

pub(super) fn limits(capabilities: &Capabilities, use_write_data: bool) -> WriteLimits {
    // On tcp a heartbeat waits behind a piece, and must get through a slow link in time.
    let longest = if capabilities.gathers {
        1 << 20
    } else {
        4 << 20
    };
    let longest = capabilities.max_write_size.min(longest);
    let longest_with_cq_data = match capabilities {
        _ if !(capabilities.write_data && use_write_data) => 0,
        // A longer write is fetched by its target, and our completion would not say that the target
        // has fetched the bytes.
        Capabilities {
            target_fetches: true,
            inject_size,
            ..
        } => *inject_size,
        _ => longest,
    };
    WriteLimits {
        longest,
        longest_with_cq_data,
        messages: capabilities.write_parts,
    }
}

/// Posts writes until the peer has none left, or has had its share. [`Posted::Later`] means that
/// the provider refused one.
#[inline(never)]
pub(super) fn post_all<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    common: &mut Common,
) -> Result<Posted> {
    while let Some(&entry) = peer.outbox.writing.front() {
        let sender = peer.channels.senders.get(entry);
        let Some(write) = sender.and_then(|sender| sender.next_write(&peer.outbox)) else {
            peer.outbox.writing.pop_front();
            continue;
        };
        if !has_room(network, peer) {
            break;
        }
        if post(network, peer, (entry, write), common)? == Posted::Later {
            peer.handle_refused(peer.route.write_rail, common);
            return Ok(Posted::Later);
        }
    }
    Ok(Posted::Yes)
}

#[inline(always)]
pub(super) fn has_room<F: Fabric>(network: &Network<F>, peer: &Peer) -> bool {
    if peer.route.in_flight == 0 {
        return true;
    }
    let terms = &peer.outbox.terms;
    // A provider with short writes would be starved by a bound of a few pieces.
    let most_bytes = PIECES_IN_FLIGHT * terms.rails * terms.writes.longest.max(1 << 20);
    peer.route.write_bytes < most_bytes && network.has_room_for_data(&peer.route)
}

#[inline]
fn post<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    (entry, write): (Id<SenderKey>, Write),
    common: &mut Common,
) -> Result<Posted> {
    let (rail, sender) = (peer.route.write_rail, &mut peer.channels.senders[entry]);
    let first = sender.piece(0, &write, rail);
    let injects = write.has_cq_data && write.messages == 1 && can_inject(network, first.0);
    let to = (peer.route.addresses[rail], rail);
    let posted = if injects {
        inject(network, to, first, write)
    } else {
        let pieces = (0..write.messages).map(|message| sender.piece(message, &write, rail));
        let parts = pieces.map(|(source, target)| (local(source, rail, common), remote(target)));
        start(
            network,
            to,
            &ArrayVec::<_, MAX_WRITE_PARTS>::from_iter(parts),
            write,
        )
    };
    if posted? == Posted::Later {
        return Ok(Posted::Later);
    }
    let posted = sender.handle_write_posted(write, &mut peer.outbox, common);
    common.count_write(rail, posted.bytes());
    count_posted(network, peer, common);
    match injects {
        true => (peer.channels).handle_write_end((entry, &posted), &mut peer.outbox, common),
        false => await_end(network, peer, (entry, posted)),
    }
    match write.has_cq_data {
        true => peer.liveness.handle_sent(rail, common.now),
        false => note_unnoticed(network, peer, (rail, write.len), common)?,
    }
    Ok(Posted::Yes)
}

#[inline(always)]
pub(super) fn can_inject<F: Fabric>(network: &Network<F>, source: Span) -> bool {
    source.len <= network.rails.capabilities.inject_size && !source.on_device
}

/// Posts a write for which [`can_inject`] holds. It has no completion.
#[inline(always)]
pub(super) fn inject<F: Fabric>(
    network: &mut Network<F>,
    (to, rail): (PeerAddress, usize),
    (source, target): (Span, Target),
    write: Write,
) -> Result<Posted> {
    // SAFETY: the source is checked host memory, and an injection keeps no reference to it.
    unsafe {
        network.rails.endpoints[rail].post(Operation::InjectWrite {
            to,
            bytes: source_bytes(source),
            target: remote(target),
            data: write.data.0,
        })
    }
}

/// Posts any other write. If the provider takes it, [`await_end`] must follow.
#[inline(always)]
pub(super) fn start<F: Fabric>(
    network: &mut Network<F>,
    (to, rail): (PeerAddress, usize),
    parts: &[(Local, Remote)],
    write: Write,
) -> Result<Posted> {
    let operation = Operation::Write {
        to,
        parts,
        signal: match write.has_cq_data {
            true => Signal::Data(write.data.0),
            false => Signal::Delivery,
        },
        context: network.operations.next_context(),
    };
    // SAFETY: the write becomes a part of each of its sends, and a send holds its region until its
    // last part has ended.
    unsafe { network.rails.endpoints[rail].post(operation) }
}

#[inline(always)]
pub(super) fn await_end<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    (entry, posted): (Id<SenderKey>, PostedWrite),
) {
    (network.operations).start(Purpose::Write(peer.id(), entry, posted));
    network.count_posted(&mut peer.route);
    peer.route.write_bytes += posted.bytes();
}

/// Counts a posted write, and passes the turn to the next rail.
#[inline(always)]
pub(super) fn count_posted<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    common: &mut Common,
) {
    peer.route.write_rail = peer.route.rail_after(peer.route.write_rail);
    common.stats.writes_posted += 1;
    network.traffic += 1;
}

/// Notes a write without CQ data. Such a write shows the peer no sign of life, and on tcp and shm
/// it may hold up heartbeats for long. So a heartbeat follows there whenever half a full piece has
/// been written.
#[inline(never)]
fn note_unnoticed<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    (rail, len): (usize, usize),
    common: &mut Common,
) -> Result<()> {
    peer.liveness.handle_taken(rail);
    peer.route.unnoticed_bytes += len;
    if common.local.gathers && peer.route.unnoticed_bytes >= peer.outbox.terms.writes.longest / 2 {
        peer.route.unnoticed_bytes = 0;
        peer.request_heartbeat(rail);
        let _: Posted = packets::post_signal(network, peer, rail, common)?;
    }
    Ok(())
}

/// Ends a write that has completed, or that the engine has stopped waiting for. If the write
/// failed, the caller must lose the peer first.
#[inline]
pub(super) fn end(peer: &mut Peer, write: (Id<SenderKey>, &PostedWrite), common: &mut Common) {
    peer.route.write_bytes -= write.1.bytes();
    peer.channels
        .handle_write_end(write, &mut peer.outbox, common);
}
