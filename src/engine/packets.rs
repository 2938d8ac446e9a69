//! Builds the packets for one peer in the buffers that are posted, and posts them.

use std::ptr::NonNull;

use zerocopy::IntoBytes;

use super::device_copy::DeviceCopies;
use super::network::{Network, local, source_bytes};
use super::operations::{Purpose, SendPart};
use super::packet_pool::Packet;
use super::route::{Built, Peer, Staged, next_rail};
use crate::error::Result;
use crate::fabric::{Fabric, Local, Operation, Posted};
use crate::protocol::{Common, EAGER_OVERHEAD, HEADER_LEN, Id, Payload, Request, SenderKey, Span};

/// A longer payload goes from its own registration, as a second part of the send, unless copying
/// it lets more frames share the packet.
const LONGEST_COPIED: usize = 4 << 10;

/// No longer payload is copied to share a packet.
const LONGEST_SHARING: usize = 16 << 10;

/// How many packets of one peer may wait for their reads from device memory.
const MOST_STAGED: usize = 16;

/// The way of a lone, short eager send from host memory: straight into a packet, past the queues.
/// `None` if anything is in its way. The caller finishes the request's only part.
#[inline]
pub(super) fn send_at_once<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    (entry, source, tag): (Id<SenderKey>, Span, u32),
    common: &mut Common,
) -> Option<(NonNull<Request>, Result<Posted>)> {
    const PAYLOAD_START: usize = HEADER_LEN + EAGER_OVERHEAD;
    let (size, end) = (peer.outbox.terms.packet_size, PAYLOAD_START + source.len);
    let is_clear = peer.takes_data() && !peer.route.holds_packets();
    if !(source.len <= LONGEST_COPIED && !source.on_device && end <= size && is_clear)
        || !network.has_room_for_data(&peer.route)
    {
        return None;
    }
    let packet = network.pool.take_free()?;
    // SAFETY: the packet was free, and the agreed size is at most the pool's.
    let (frame, rest) = unsafe { packet.bytes(size) }.split_at_mut(end);
    let (start, payload) = frame[HEADER_LEN..].split_at_mut(EAGER_OVERHEAD);
    let (sender, outbox) = (&mut peer.channels.senders[entry], &mut peer.outbox);
    let Some(request) = sender.send_at_once((source.len, tag), start, outbox, common) else {
        network.pool.give_back(packet);
        return None;
    };
    // SAFETY: the span is checked host memory, and its send is open.
    payload.copy_from_slice(unsafe { source_bytes(source) });
    let request = NonNull::from(request);
    let len = end
        + if outbox.has_control() {
            outbox.take_control(rest)
        } else {
            0
        };
    let built = Built {
        packet,
        len,
        payload: None,
    };
    Some((request, post(network, peer, built, common)))
}

/// Posts packets of frames until the peer has none left, or has had its share. [`Posted::Later`]
/// means that the provider refused one.
#[inline]
pub(super) fn post_all<F: Fabric>(
    (network, copies): (&mut Network<F>, &mut DeviceCopies),
    peer: &mut Peer,
    common: &mut Common,
) -> Result<Posted> {
    while peer.outbox.has_control() || !peer.outbox.packing.is_empty() || peer.route.holds_packets()
    {
        let built = match peer.route.holds_packets() || !peer.outbox.packing.is_empty() {
            true => next_with_data((network, copies), peer, common)?,
            false => build_control(network, peer)?,
        };
        match built {
            Some(built) if post(network, peer, built, common)? == Posted::Later => {
                return Ok(Posted::Later);
            }
            Some(_) => {}
            None => break,
        }
    }
    Ok(Posted::Yes)
}

#[inline]
fn build_control<F: Fabric>(network: &mut Network<F>, peer: &mut Peer) -> Result<Option<Built>> {
    if !(peer.takes_control() && network.has_room_for_control(&peer.route)) {
        return Ok(None);
    }
    let packet = network.pool.take(&mut network.rails)?;
    // SAFETY: the packet was free, and the agreed size is at most the pool's.
    let room = unsafe { packet.bytes(peer.outbox.terms.packet_size) };
    Ok(Some(Built {
        packet,
        len: HEADER_LEN + peer.outbox.take_control(&mut room[HEADER_LEN..]),
        payload: None,
    }))
}

#[inline(never)]
fn next_with_data<F: Fabric>(
    (network, copies): (&mut Network<F>, &mut DeviceCopies),
    peer: &mut Peer,
    common: &mut Common,
) -> Result<Option<Built>> {
    if !peer.is_talking() {
        drop_held(network, peer, common);
        return Ok(None);
    } else if let Some(stalled) = peer.route.stalled.take() {
        return Ok(Some(stalled));
    }
    if !network.rails.capabilities.sends_device_payloads {
        stage((network, copies), peer)?;
    }
    let takes_data = peer.takes_data() && network.has_room_for_data(&peer.route);
    if takes_data && let Some(staged) = peer.route.pop_read() {
        let (channels, outbox) = (&mut peer.channels, &mut peer.outbox);
        channels.senders[staged.part.0].note_sequenced(outbox, common);
        channels.finish_payload(staged.part, outbox, common);
        return Ok(Some(staged.built));
    }
    let packs = takes_data && peer.route.staged.is_empty() && next_sender(peer).is_some();
    if !(packs || peer.outbox.has_control()) {
        return Ok(None);
    }
    let mut built = build_control(network, peer)?;
    if let Some(built) = built.as_mut().filter(|_| packs) {
        pack(network, peer, built, common);
    }
    Ok(built)
}

/// The sender whose turn it is to put a frame into a packet.
#[inline]
fn next_sender(peer: &mut Peer) -> Option<Id<SenderKey>> {
    loop {
        let entry = *peer.outbox.packing.front()?;
        if (peer.channels.senders.get(entry)).is_some_and(|it| it.frames_queued() > 0) {
            return Some(entry);
        }
        peer.outbox.packing.pop_front();
    }
}

/// Puts the start of the next frame behind what `built` holds, and passes the turn on.
#[inline]
fn take_frame(peer: &mut Peer, entry: Id<SenderKey>, built: &mut Built) -> Option<Option<Payload>> {
    // SAFETY: the packet is being built, and the agreed size is at most the pool's.
    let room = unsafe { built.packet.bytes(peer.outbox.terms.packet_size) };
    let sender = &mut peer.channels.senders[entry];
    let (len, payload) = sender.take_frame(&mut room[built.len..], &peer.outbox)?;
    built.len += len;
    peer.outbox.packing.pop_front();
    if sender.frames_queued() > 0 {
        peer.outbox.packing.push_back(entry);
    }
    Some(payload)
}

/// Fills the rest of a packet with the senders' frames, in turn.
#[inline]
fn pack<F: Fabric>(network: &Network<F>, peer: &mut Peer, built: &mut Built, common: &mut Common) {
    let capabilities = &network.rails.capabilities;
    while let Some(entry) = next_sender(peer)
        && (capabilities.sends_device_payloads || !peer.channels.senders[entry].next_is_on_device())
        && let Some(payload) = take_frame(peer, entry, built)
    {
        peer.channels.senders[entry].note_sequenced(&mut peer.outbox, common);
        let Some(Payload { request, source }) = payload else {
            continue;
        };
        let longest = if peer.outbox.packing.is_empty() {
            LONGEST_COPIED
        } else {
            LONGEST_SHARING
        };
        if source.on_device || (source.len > longest && capabilities.sends_host_payloads) {
            return built.payload = Some(((entry, request), source));
        }
        // SAFETY: `take_frame` has left room for the payload, whose send is open.
        let (room, bytes) = unsafe {
            (
                built.packet.bytes(built.len + source.len),
                source_bytes(source),
            )
        };
        room[built.len..].copy_from_slice(bytes);
        built.len += source.len;
        (peer.channels).finish_payload((entry, request), &mut peer.outbox, common);
    }
}

/// Where one send cannot mix host and device memory, the NIC first reads a device payload into
/// its packet. Starts that for the frames that are next in line.
#[inline]
fn stage<F: Fabric>(
    (network, copies): (&mut Network<F>, &mut DeviceCopies),
    peer: &mut Peer,
) -> Result<()> {
    while peer.route.staged.len() < MOST_STAGED
        && let Some(entry) = next_sender(peer)
        && peer.channels.senders[entry].next_is_on_device()
    {
        let mut built = Built {
            packet: network.pool.take(&mut network.rails)?,
            len: HEADER_LEN,
            payload: None,
        };
        let payload = take_frame(peer, entry, &mut built).flatten();
        let Payload { request, source } = payload.expect("an empty packet has room for a fragment");
        copies.stage(peer.id(), source, (built.packet, built.len));
        built.len += source.len;
        peer.route.staged.push_back(Staged {
            built,
            part: (entry, request),
            is_read: false,
        });
    }
    Ok(())
}

/// Throws away the packets of a peer that is over, except those that a read still writes to.
#[cold]
pub(super) fn drop_held<F: Fabric>(network: &mut Network<F>, peer: &mut Peer, common: &mut Common) {
    if let Some(built) = peer.route.stalled.take() {
        end(
            network,
            peer,
            (built.packet, built.payload.map(|(part, _)| part)),
            common,
        );
    }
    while let Some(staged) = peer.route.pop_read() {
        end(
            network,
            peer,
            (staged.built.packet, Some(staged.part)),
            common,
        );
    }
}

/// Posts a packet of frames. One that the provider does not take becomes the stalled one.
#[inline]
fn post<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    built: Built,
    common: &mut Common,
) -> Result<Posted> {
    let rail = peer.route.packet_rail;
    peer.route.packet_rail = next_rail(rail, peer.outbox.terms.rails);
    // SAFETY: the packet is ours until it is posted, and starts with room for a header.
    unsafe { built.packet.bytes(HEADER_LEN) }.copy_from_slice(peer.header().as_bytes());
    let payload = built
        .payload
        .map(|(part, source)| (part, local(source, rail, common)));
    let posted = send(network, peer, rail, (built.packet, built.len), payload);
    if let Ok(Posted::Yes) = posted {
        network.traffic += 1;
        peer.handle_frames_sent(rail, common);
    } else {
        peer.route.stalled = Some(built);
        peer.handle_refused(rail, common);
    }
    posted
}

/// Posts the hello, heartbeat or abort that is due on `rail`.
#[inline(never)]
pub(super) fn post_signal<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    rail: usize,
    common: &mut Common,
) -> Result<Posted> {
    let packet = network.pool.take(&mut network.rails)?;
    // SAFETY: the packet was free.
    let len = peer.write_signal(rail, unsafe { packet.bytes(network.pool.size()) }, common);
    let posted = send(network, peer, rail, (packet, len), None);
    if let Ok(Posted::Yes) = posted {
        peer.handle_signal_sent(rail, common);
    } else {
        network.pool.give_back(packet);
        peer.handle_refused(rail, common);
    }
    posted
}

/// After [`Posted::Yes`], the packet is not the caller's any more.
#[inline]
fn send<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    rail: usize,
    (packet, len): (Packet, usize),
    payload: Option<(SendPart, Local)>,
) -> Result<Posted> {
    let (to, endpoint) = (
        peer.route.addresses[rail],
        &mut network.rails.endpoints[rail],
    );
    if len <= network.rails.capabilities.inject_size && payload.is_none() {
        // SAFETY: the packet is the caller's, and an injection keeps no reference to it.
        let posted = unsafe {
            endpoint.post(Operation::Inject {
                to,
                packet: packet.bytes(len),
            })
        }?;
        if posted == Posted::Yes {
            network.pool.give_back(packet);
        }
        return Ok(posted);
    }
    let operation = Operation::Send {
        to,
        packet: network.pool.local(packet, (0, len), rail),
        payload: payload.map(|(_, local)| local),
        context: network.operations.next_context(),
    };
    // SAFETY: the packet and the context stay taken until the completion, and so does the part of
    // the send that holds the payload's region.
    let posted = unsafe { endpoint.post(operation) }?;
    if posted == Posted::Yes {
        let part = payload.map(|(part, _)| part);
        network
            .operations
            .start(Purpose::Send(peer.id(), packet, part));
        network.count_posted(&mut peer.route);
    }
    Ok(posted)
}

/// The provider is done with a packet and its payload. If the send failed, fail the peer first.
#[inline]
pub(super) fn end<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    (packet, payload): (Packet, Option<SendPart>),
    common: &mut Common,
) {
    network.pool.give_back(packet);
    if let Some(part) = payload {
        peer.channels.finish_payload(part, &mut peer.outbox, common);
    }
}
