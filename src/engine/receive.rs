//! Keeps receives posted, and takes the packets that arrive in them to the protocol.

use super::copy::copy_in_order;
use super::device_copy::DeviceCopies;
use super::network::Network;
use super::operations::{Purpose, Started};
use super::packet_pool::Packet;
use super::route::{Peer, Peers};
use crate::error::Result;
use crate::fabric::{Fabric, Operation, Posted};
use crate::protocol::limits::{MAX_WINDOW, MIN_WINDOW};
use crate::protocol::{Arrival, Common, Delivery, Frame, HEADER_LEN, Loss, RecvChannel, Violation};

/// How much to post on each rail, within [`FEWEST`] buffers and a full window.
const BYTES_PER_RAIL: usize = 1 << 20;
const FEWEST: usize = 16;

/// A receive keeps its buffer and its context for the engine's life.
pub(super) struct Receives {
    per_rail: usize,
    /// With their rails.
    unposted: Vec<(Started, Packet, usize)>,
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
                network.operations.next_context();
                let started = network.operations.start(Purpose::Receive(packet));
                receives.unposted.push((started, packet, rail));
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

    #[inline]
    pub fn are_unposted(&self) -> bool {
        !self.unposted.is_empty()
    }

    /// Takes a receive that has ended. Posting it is left to the next poll, which keeps that off
    /// the way from a message to its answer.
    #[inline]
    pub fn recycle(&mut self, receive: (Started, Packet, usize)) {
        self.unposted.push(receive);
    }

    pub fn clear(&mut self) {
        self.unposted.clear();
    }

    /// What the provider does not take stays in line.
    #[inline]
    pub fn post<F: Fabric>(&mut self, network: &mut Network<F>) -> Result<()> {
        for position in (0..self.unposted.len()).rev() {
            let (started, packet, rail) = self.unposted[position];
            let operation = Operation::Receive {
                buffer: network.pool.local(packet, (0, network.pool.size()), rail),
                context: started.context(),
            };
            // SAFETY: the buffer and the context are not used again before the completion.
            if unsafe { network.rails.endpoints[rail].post(operation) }? == Posted::Yes {
                self.unposted.swap_remove(position);
            }
        }
        Ok(())
    }
}

/// Takes any bytes at all. Returns the peer that they were from.
#[inline]
pub(super) fn handle_packet<'a, F: Fabric>(
    (network, copies): (&mut Network<F>, &mut DeviceCopies),
    peers: &'a mut Peers,
    (packet, rail): (&[u8], usize),
    common: &mut Common,
) -> Option<&'a mut Peer> {
    network.traffic += u64::from(packet.len() > HEADER_LEN);
    let (peer, frames) = peers.handle_packet(packet, rail, common)?;
    handle_frames((network, copies), peer, frames, common);
    if peer.has_held_packets() {
        handle_held((network, copies), peer, common);
    }
    Some(peer)
}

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
        let frame = Frame::take(&mut frames);
        if let Err(violation) =
            frame.and_then(|it| handle_frame((network, copies), peer, it, common))
        {
            peer.lose(Loss::Violation(violation), common);
        }
    }
}

#[inline(always)]
fn handle_frame<F: Fabric>(
    (network, copies): (&mut Network<F>, &mut DeviceCopies),
    peer: &mut Peer,
    frame: Frame<'_>,
    common: &mut Common,
) -> Result<(), Violation> {
    if frame.is_eager() {
        if let Some(arrival) = peer.handle_eager(frame, common)? {
            deliver((network, copies), arrival, common);
        }
    } else if let Some((entry, delivery, payload)) = peer.handle_frame(frame, common)? {
        let receiver = &peer.channels.receivers[entry];
        deliver_copy((network, copies), (receiver, delivery, payload), common);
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
#[inline]
fn deliver<F: Fabric>(
    (network, copies): (&mut Network<F>, &mut DeviceCopies),
    Arrival {
        receiver,
        delivery,
        payload,
    }: Arrival<'_>,
    common: &mut Common,
) {
    let Delivery { request, target } = delivery;
    assert!(
        payload.len() == target.len,
        "the receiver checks the length"
    );
    if target.on_device && !payload.is_empty() {
        return copies.place(network, (receiver, delivery), payload, common);
    }
    // SAFETY: the target lies in host memory that is registered for receiving and belongs to this
    // receive alone, or is empty. The payload is in a buffer of the engine's own.
    unsafe {
        copy_in_order(
            payload,
            std::ptr::with_exposed_provenance_mut(target.address),
        )
    };
    receiver.finish(request, target.region, common);
}
