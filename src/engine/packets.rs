//! Builds the packets for one peer in buffers of the pool, and posts them.

use zerocopy::FromBytes;

use super::device_copy::DeviceCopies;
use super::network::{Network, local, source_bytes};
use super::operations::{Purpose, SendPart};
use super::packet_pool::Packet;
use super::route::{Built, Peer, Staged};
use crate::error::Result;
use crate::fabric::{Fabric, Local, Operation, Posted};
use crate::protocol::{Common, HEADER_LEN, Header, Id, Payload, SenderKey};

/// A payload longer than this goes from its own region, as a second part of the send, unless
/// copying it lets more frames share the packet.
pub(super) const LONGEST_COPIED: usize = 4 << 10;

/// The longest payload that is copied so that other frames can share its packet.
const LONGEST_SHARING: usize = 16 << 10;

/// How many packets of one peer may wait for their reads from device memory.
const MOST_STAGED: usize = 16;

/// What the provider did with a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
pub(super) enum Sent {
    /// The provider has copied the bytes, so the buffer is free again.
    Copied,
    /// The provider keeps the buffer until the send completes.
    Kept,
    Later,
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
    } else if let Some(refused) = peer.route.refused.take() {
        return Ok(Some(refused));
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

/// Where one send cannot mix host and device memory, the NIC first reads a device payload into its
/// packet. This queues those reads for the frames that are next in line.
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

/// Throws away the refused and staged packets of a peer that is over, except those that a read from
/// device memory still writes to.
#[cold]
pub(super) fn drop_held<F: Fabric>(network: &mut Network<F>, peer: &mut Peer, common: &mut Common) {
    if let Some(built) = peer.route.refused.take() {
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

/// Posts a packet of frames. If the provider does not take the packet, it becomes the peer's
/// refused packet.
fn post<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    built: Built,
    common: &mut Common,
) -> Result<Posted> {
    let rail = peer.route.packet_rail;
    let payload = (built.payload).map(|(part, source)| (part, local(source, rail, common)));
    let sent = send_frames(network, peer, (built.packet, built.len), payload, common);
    match sent {
        Ok(Sent::Copied) => network.pool.give_back(built.packet),
        Ok(Sent::Kept) => {}
        Ok(Sent::Later) | Err(_) => {
            keep_refused(peer, built, common);
            return sent.map(|_| Posted::Later);
        }
    }
    peer.end_if_answered(common);
    Ok(Posted::Yes)
}

/// Holds a packet that the provider has not taken. The next rail gets the next try.
#[cold]
pub(super) fn keep_refused(peer: &mut Peer, built: Built, common: &mut Common) {
    let rail = peer.route.packet_rail;
    (peer.route.refused, peer.route.packet_rail) = (Some(built), peer.route.rail_after(rail));
    peer.handle_refused(rail, common);
}

/// Gives a packet of frames its header, and offers it to the provider of the rail whose turn it is.
#[inline(always)]
pub(super) fn send_frames<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    (packet, len): (Packet, usize),
    payload: Option<(SendPart, Local)>,
    common: &mut Common,
) -> Result<Sent> {
    write_header(peer, packet);
    let rail = peer.route.packet_rail;
    let sent = send(network, peer, rail, (packet, len), payload)?;
    if sent != Sent::Later {
        common.count_packet(rail, len + payload.map_or(0, |(_, local)| local.len));
        count_sent(network, peer, common);
    }
    Ok(sent)
}

/// Like [`send_frames`], but only as an injection, which the provider copies at once. Returns
/// whether the packet was sent.
#[inline(always)]
pub(super) fn inject_frames<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    (packet, len): (Packet, usize),
    common: &mut Common,
) -> bool {
    write_header(peer, packet);
    let is_sent = len <= network.rails.capabilities.inject_size
        && matches!(
            inject(network, peer, peer.route.packet_rail, (packet, len)),
            Ok(Posted::Yes)
        );
    if is_sent {
        count_sent(network, peer, common);
    }
    is_sent
}

#[inline(always)]
fn write_header(peer: &Peer, packet: Packet) {
    // SAFETY: the packet is the caller's, and starts with room for a header.
    let header = Header::mut_from_bytes(unsafe { packet.bytes(HEADER_LEN) });
    peer.write_header(header.expect("the length is a header's"));
}

#[inline(always)]
fn count_sent<F: Fabric>(network: &mut Network<F>, peer: &mut Peer, common: &mut Common) {
    let rail = peer.route.packet_rail;
    network.traffic += 1;
    peer.route.packet_rail = peer.route.rail_after(rail);
    peer.handle_frames_sent(rail, common);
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
    let sent = send(network, peer, rail, (packet, len), None);
    if !matches!(sent, Ok(Sent::Kept)) {
        network.pool.give_back(packet);
    }
    if let Ok(Sent::Later) | Err(_) = sent {
        peer.handle_refused(rail, common);
        return sent.map(|_| Posted::Later);
    }
    common.count_packet(rail, len);
    peer.handle_signal_sent(rail, common);
    Ok(Posted::Yes)
}

#[inline(always)]
fn send<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    rail: usize,
    (packet, len): (Packet, usize),
    payload: Option<(SendPart, Local)>,
) -> Result<Sent> {
    if len > network.rails.capabilities.inject_size || payload.is_some() {
        return start_send(network, peer, rail, packet, len, payload.as_ref());
    }
    Ok(match inject(network, peer, rail, (packet, len))? {
        Posted::Yes => Sent::Copied,
        Posted::Later => Sent::Later,
    })
}

#[inline(always)]
fn inject<F: Fabric>(
    network: &mut Network<F>,
    peer: &Peer,
    rail: usize,
    (packet, len): (Packet, usize),
) -> Result<Posted> {
    let (to, endpoint) = (
        peer.route.addresses[rail],
        &mut network.rails.endpoints[rail],
    );
    // SAFETY: the packet is the caller's, and an injection keeps no reference to it.
    unsafe {
        let packet = packet.bytes(len);
        endpoint.post(Operation::Inject { to, packet })
    }
}

#[cold]
#[inline(never)]
fn start_send<F: Fabric>(
    network: &mut Network<F>,
    peer: &mut Peer,
    rail: usize,
    packet: Packet,
    len: usize,
    payload: Option<&(SendPart, Local)>,
) -> Result<Sent> {
    let payload = payload.copied();
    let operation = Operation::Send {
        to: peer.route.addresses[rail],
        packet: network.pool.local(packet, (0, len), rail),
        payload: payload.map(|(_, local)| local),
        context: network.operations.next_context(),
    };
    // SAFETY: the packet and the context stay taken until the completion, and so does the part of
    // the send that holds the payload's region.
    if unsafe { network.rails.endpoints[rail].post(operation) }? == Posted::Later {
        return Ok(Sent::Later);
    }
    let part = payload.map(|(part, _)| part);
    (network.operations).start(Purpose::Send(peer.id(), packet, part));
    network.count_posted(&mut peer.route);
    Ok(Sent::Kept)
}

/// Ends a packet and its payload, which the provider is done with. If the send failed, the caller
/// must lose the peer first.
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
