//! Keeps receives posted, and takes the packets that arrive in them to the protocol.

use super::copy::copy_in_order;
use super::device_copy::DeviceCopies;
use super::network::Network;
use super::operations::{Purpose, ReceiveBuffer, Started};
use super::route::{Peer, Peers};
use super::transmit::Transmitter;
use crate::error::{Error, Result};
use crate::fabric::{Fabric, Local, Operation, Posted};
use crate::protocol::limits::{MAX_WINDOW, MIN_WINDOW};
use crate::protocol::{
    Arrival, Common, Delivery, Frame, HEADER_LEN, Loss, RecvChannel, Span, Violation,
};

/// How many bytes of packet buffers to post on each rail. The number of buffers stays between
/// [`FEWEST`] and a full window.
const BYTES_PER_RAIL: usize = 1 << 20;
const FEWEST: usize = 16;

/// The libfabric receives that packets arrive in. Each keeps its buffer and its context for the
/// engine's life.
pub(super) struct Receives {
    per_rail: usize,
    unposted: Vec<Started>,
}

impl Receives {
    pub fn new<F: Fabric>(network: &mut Network<F>) -> Result<Self> {
        let wanted = (BYTES_PER_RAIL / network.pool.size()).clamp(FEWEST, MAX_WINDOW as usize);
        let mut receives = Self {
            per_rail: wanted.min(network.rails.capabilities.receive_depth),
            unposted: Vec::new(),
        };
        for rail in 0..network.rails.endpoints.len() {
            for _ in 0..receives.per_rail {
                let packet = network.pool.take(&mut network.rails)?;
                let local = network.pool.local(packet, (0, network.pool.size()), rail);
                network.operations.next_context();
                let purpose = Purpose::Receive(ReceiveBuffer { local, rail });
                receives.unposted.push(network.operations.start(purpose));
            }
        }
        receives.post(network)?;
        Ok(receives)
    }

    pub fn per_rail(&self) -> usize {
        self.per_rail
    }

    /// How many packets a peer may have on the way here. A NIC drops a packet that finds no
    /// receive, and resends it after a pause. tcp and shm queue it.
    pub fn window(&self, is_queued: bool) -> u32 {
        if is_queued {
            MAX_WINDOW
        } else {
            (self.per_rail as u32).max(MIN_WINDOW)
        }
    }

    #[inline(always)]
    pub fn unposted(&self) -> usize {
        self.unposted.len()
    }

    /// Posts a receive again, once its packet has been handled.
    #[inline(always)]
    pub fn repost(&mut self, endpoint: &mut impl Fabric, started: Started, buffer: Local) {
        let context = started.context();
        // SAFETY: the buffer and the context are not used again before the completion.
        match unsafe { endpoint.post(Operation::Receive { buffer, context }) } {
            Ok(Posted::Yes) => {}
            Ok(Posted::Later) => self.recycle(started),
            Err(error) => self.recycle_after(started, error),
        }
    }

    /// [`Receives::post`] reports the error if it comes again.
    #[cold]
    #[inline(never)]
    fn recycle_after(&mut self, receive: Started, _: Error) {
        self.recycle(receive);
    }

    /// Queues a receive that is not posted, for [`Receives::post`].
    #[cold]
    pub fn recycle(&mut self, receive: Started) {
        self.unposted.push(receive);
    }

    pub fn clear(&mut self) {
        self.unposted.clear();
    }

    /// Posts the queued receives. Those that the provider refuses stay queued.
    pub fn post<F: Fabric>(&mut self, network: &mut Network<F>) -> Result<()> {
        for position in (0..self.unposted.len()).rev() {
            let started = self.unposted[position];
            let &mut Purpose::Receive(slot) = network.operations.purpose(started) else {
                unreachable!("only receives are recycled");
            };
            let (buffer, context) = (slot.local, started.context());
            let endpoint = &mut network.rails.endpoints[slot.rail];
            // SAFETY: the buffer and the context are not used again before the completion.
            if unsafe { endpoint.post(Operation::Receive { buffer, context }) }? == Posted::Yes {
                self.unposted.swap_remove(position);
            }
        }
        Ok(())
    }
}

/// Handles a received packet, whatever its bytes. If the peer then has something to send, it is
/// queued at the transmitter.
#[inline(always)]
pub(super) fn handle_packet<F: Fabric>(
    (network, transmitter): (&mut Network<F>, &mut Transmitter),
    peers: &mut Peers,
    (packet, rail): (&[u8], usize),
    common: &mut Common,
) {
    let Some((peer, frames)) = peers.handle_packet_in_order(packet, rail, common) else {
        return handle_other_packet((network, transmitter), peers, packet, rail, common);
    };
    network.traffic += 1;
    #[allow(clippy::redundant_closure, reason = "a function item is not inlined")]
    match peer.meet_at_once(
        frames,
        #[inline(always)]
        |payload, target| copy_to_host(payload, target),
        common,
    ) {
        Some([]) => transmitter.list(peer),
        rest => handle_other_frames(network, transmitter, peer, rest.unwrap_or(frames), common),
    }
}

#[cold]
#[inline(never)]
fn handle_other_packet<F: Fabric>(
    (network, transmitter): (&mut Network<F>, &mut Transmitter),
    peers: &mut Peers,
    packet: &[u8],
    rail: usize,
    common: &mut Common,
) {
    network.traffic += u64::from(packet.len() > HEADER_LEN);
    if let Some(peer) = peers.handle_other_packet(packet, rail, common) {
        handle_held((network, &mut transmitter.copies), peer, common);
        transmitter.list(peer);
    }
}

#[cold]
#[inline(never)]
fn handle_other_frames<F: Fabric>(
    network: &mut Network<F>,
    transmitter: &mut Transmitter,
    peer: &mut Peer,
    frames: &[u8],
    common: &mut Common,
) {
    handle_frames((network, &mut transmitter.copies), peer, frames, common);
    transmitter.list(peer);
}

#[cold]
#[inline(never)]
fn handle_held<F: Fabric>(
    (network, copies): (&mut Network<F>, &mut DeviceCopies),
    peer: &mut Peer,
    common: &mut Common,
) {
    while let Some(frames) = peer.poll_held() {
        handle_frames((network, copies), peer, &frames, common);
        common.spare_packets.recycle(frames);
    }
}

#[inline(always)]
fn handle_frames<F: Fabric>(
    (network, copies): (&mut Network<F>, &mut DeviceCopies),
    peer: &mut Peer,
    mut frames: &[u8],
    common: &mut Common,
) {
    while !frames.is_empty() && peer.is_open() {
        let outcome = match Frame::take(&mut frames) {
            Ok(frame) => match peer.handle_advert(frame, common) {
                Some(outcome) => outcome,
                None => handle_frame((network, copies), peer, frame, common),
            },
            Err(violation) => Err(violation),
        };
        if let Err(violation) = outcome {
            peer.lose(Loss::Violation(violation), common);
        }
    }
}

#[cold]
#[inline(never)]
fn handle_frame<F: Fabric>(
    parts: (&mut Network<F>, &mut DeviceCopies),
    peer: &mut Peer,
    frame: Frame<'_>,
    common: &mut Common,
) -> Result<(), Violation> {
    if frame.is_eager() {
        if let Some(arrival) = peer.handle_eager(frame, common)? {
            deliver(parts, arrival, common);
        }
    } else if let Some((entry, delivery, payload)) = peer.handle_frame(frame, common)? {
        let receiver = &peer.channels.receivers[entry];
        deliver_copy(parts, (receiver, delivery, payload), common);
    } else if peer.route.refused.is_none() {
        peer.end_if_answered(common);
    }
    Ok(())
}

/// Like [`deliver`], for a payload that had to be held.
#[inline(never)]
pub(super) fn deliver_copy<F: Fabric>(
    parts: (&mut Network<F>, &mut DeviceCopies),
    (receiver, delivery, payload): (&RecvChannel, Delivery, Vec<u8>),
    common: &mut Common,
) {
    let arrival = Arrival {
        receiver,
        delivery,
        payload: &payload,
    };
    deliver(parts, arrival, common);
    common.spare_payloads.recycle(payload);
}

/// Puts an eager message into its buffer.
fn deliver<F: Fabric>(
    (network, copies): (&mut Network<F>, &mut DeviceCopies),
    arrival: Arrival<'_>,
    common: &mut Common,
) {
    let Arrival {
        receiver,
        delivery,
        payload,
    } = arrival;
    let Delivery {
        request, target, ..
    } = delivery;
    match (target.on_device, payload.is_empty()) {
        (true, false) => return copies.place(network, (receiver, delivery), payload, common),
        (true, true) => {}
        (false, _) => copy_to_host(payload, target),
    }
    receiver.finish(request, target.region, common);
}

/// Copies an eager payload into host memory. `target` is the start of a posted buffer.
#[inline(always)]
fn copy_to_host(payload: &[u8], target: Span) {
    assert!(payload.len() == target.len && !target.on_device);
    // SAFETY: the target lies in host memory that is registered for receiving and belongs to this
    // receive alone, or is empty. The payload is in a buffer of the engine's own.
    unsafe {
        copy_in_order(
            payload,
            std::ptr::with_exposed_provenance_mut(target.address),
        )
    };
}
