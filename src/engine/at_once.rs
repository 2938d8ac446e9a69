//! The usual send and the usual receive, each as one straight run of code.
//!
//! These calls make no error and wait in no queue. Whenever anything is in the way, they leave
//! the request unmade and give `None`, and the caller turns to [`Core::send`] or [`Core::recv`].

use std::ptr::NonNull;

use super::core::Core;
use super::network::{Network, local, remote, source_bytes};
use super::packets::{self, LONGEST_COPIED, Sent};
use super::route::{Built, Peer};
use super::transmit::Transmitter;
use super::writes;
use crate::error::{Error, Result};
use crate::fabric::{Fabric, Found, Posted};
use crate::protocol::{
    Common, EAGER_OVERHEAD, HEADER_LEN, PeerId, Range, ReceiverId, RegionId, Request, SenderId,
};

/// A request that a call has opened.
pub(super) enum Opened {
    /// The call has queued nothing and left no notice, so the lock can simply be dropped.
    Quietly(NonNull<Request>),
    Otherwise(NonNull<Request>),
}

impl<F: Fabric> Core<F> {
    /// Copies a short message from host memory into a packet and posts that packet, or posts one
    /// write for a message whose buffer is on offer.
    #[inline(always)]
    pub(super) fn send_at_once(&mut self, id: &SenderId, range: Range, tag: u32) -> Option<Opened> {
        let (network, common) = (&mut self.network, &mut self.common);
        let peer = self.peers.table.at(id.peer.index())?;
        let sender = peer.channels.senders.at(id.entry.index())?;
        let is_eager = sender.is_within_limit(range.len) && !sender.targets_device();
        let source = is_eager
            .then(|| common.regions.find(range, false))
            .flatten();
        let Some(source) = source.filter(|source| !source.on_device) else {
            let Range {
                region,
                address,
                len,
            } = range;
            let request = match sender.has_offer() {
                true => self.write_at_once(id, region, address, len, tag),
                false => self.write_after_poll(id, region, address, len, tag),
            };
            return request.map(Opened::Otherwise);
        };
        let len = HEADER_LEN + EAGER_OVERHEAD + source.len;
        let fits = source.len <= LONGEST_COPIED && len <= peer.outbox.terms.packet_size;
        if !(fits && takes_packet(network, peer)) {
            return None;
        }
        let packet = network.pool.lend()?;
        // SAFETY: the packet is free, and the agreed size is at most the pool's.
        let frame = &mut unsafe { packet.bytes(len) }[HEADER_LEN..];
        let (start, payload) = frame.split_at_mut(EAGER_OVERHEAD);
        let sender = peer.channels.senders.at(id.entry.index())?;
        let request = sender.send_at_once((source.len, tag), start, &peer.outbox, common)?;
        // SAFETY: the span is checked host memory, which nothing writes to during its send.
        payload.copy_from_slice(unsafe { source_bytes(source) });
        let is_alone = !peer.outbox.has_control() && common.profile.is_none();
        if is_alone && packets::inject_frames(network, peer, (packet, len), common) {
            return Some(Opened::Quietly(request));
        }
        self.post_eager(id.peer, len);
        Some(Opened::Otherwise(request))
    }

    /// Posts the first `len` bytes of the lent packet, which are one eager message.
    #[inline(never)]
    fn post_eager(&mut self, id: PeerId, len: usize) {
        self.common.count_send(len - HEADER_LEN - EAGER_OVERHEAD);
        let (network, common) = (&mut self.network, &mut self.common);
        let peer = &mut self.peers.table[id];
        let rail = peer.route.packet_rail;
        // The usual packet comes here only if there is a profile, which keeps the counting out of
        // `send_at_once`.
        if common.profile.is_some()
            && !peer.outbox.has_control()
            && let Some(packet) = network.pool.lend()
            && packets::inject_frames(network, peer, (packet, len), common)
        {
            return common.count_packet(rail, len);
        }
        post_lent((&mut self.transmitter, network), peer, len, common);
    }

    /// Looks for an advertisement that has arrived unread, and writes the message if there is one.
    /// That saves the send a wait in two queues, and on a NIC a poll costs no system call.
    #[inline(never)]
    fn write_after_poll(
        &mut self,
        id: &SenderId,
        region: RegionId,
        address: usize,
        len: usize,
        tag: u32,
    ) -> Option<NonNull<Request>> {
        if !self.common.polls_at_once() {
            return None;
        }
        match self.read_only_queue() {
            Some(Found::NOTHING) => return None,
            Some(found) => self.handle_only_queue(found),
            None => self.poll_queues().then_some(())?,
        }
        self.write_at_once(id, region, address, len, tag)
    }

    /// Writes a message into the buffer that is on offer for it. The [`Range`] comes in parts, so
    /// that those travel in registers.
    #[inline(never)]
    fn write_at_once(
        &mut self,
        id: &SenderId,
        region: RegionId,
        address: usize,
        len: usize,
        tag: u32,
    ) -> Option<NonNull<Request>> {
        let (network, common) = (&mut self.network, &mut self.common);
        let source = common.regions.find(
            Range {
                region,
                address,
                len,
            },
            false,
        )?;
        let peer = self.peers.table.at(id.peer.index())?;
        if !writes::has_room(network, peer) {
            return None;
        }
        let (rail, outbox) = (peer.route.write_rail, &mut peer.outbox);
        let sender = peer.channels.senders.at(id.entry.index())?;
        let (write, target) = sender.write_at_once((source, tag), rail, outbox, common)?;
        let to = (*peer.route.addresses.get(rail)?, rail);
        let request = if writes::can_inject(network, source) {
            was_taken(writes::inject(network, to, (source, target), write))?;
            sender
                .handle_write_injected((source, rail), write, outbox, common)
                .into()
        } else {
            let part = (local(source, rail, common), remote(target));
            was_taken(writes::start(network, to, &[part], write))?;
            let (request, posted) =
                sender.handle_write_started((source, rail), write, outbox, common);
            let request = request.into();
            writes::await_end(network, peer, (id.entry, posted));
            request
        };
        writes::count_posted(network, peer, common);
        peer.liveness.handle_sent(rail, common.now);
        if peer.outbox.has_control() {
            send_control((&mut self.transmitter, network), peer, common);
        }
        Some(request)
    }

    #[inline(always)]
    pub(super) fn recv_at_once(
        &mut self,
        id: &ReceiverId,
        target: Range,
        tag: u32,
    ) -> Option<Opened> {
        let peer = self.peers.table.at(id.peer.index())?;
        let receiver = peer.channels.receivers.at(id.entry.index())?;
        let post = receiver.post_at_once((target, tag), &mut self.common)?;
        if !post.may_advertise {
            return Some(Opened::Quietly(post.request));
        }
        self.advertise(id, post.on_device, post.in_burst);
        Some(Opened::Otherwise(post.request))
    }

    #[inline(never)]
    fn advertise(&mut self, id: &ReceiverId, on_device: bool, in_burst: bool) {
        let (peer, common) = (&mut self.peers.table[id.peer], &mut self.common);
        peer.channels.receivers[id.entry].advertise_at_once(on_device, &mut peer.outbox, common);
        match peer.outbox.has_control() {
            true if common.local.holds_adverts(in_burst) => self.transmitter.enlist(peer),
            true => send_control((&mut self.transmitter, &mut self.network), peer, common),
            false => {}
        }
    }
}

/// Whether the provider took a post. A refusal or an error is ignored here, because the general
/// path meets it again and deals with it.
#[inline(always)]
fn was_taken(outcome: Result<Posted>) -> Option<()> {
    #[cold]
    #[inline(never)]
    fn forget(_: Error) {}
    (outcome.map_err(forget) == Ok(Posted::Yes)).then_some(())
}

/// Whether a packet of data would be the next to go to the peer, and could go now.
#[inline(always)]
fn takes_packet<F: Fabric>(network: &Network<F>, peer: &Peer) -> bool {
    peer.takes_data() && !peer.route.holds_packets() && network.has_room_for_data(&peer.route)
}

#[inline(always)]
fn send_control<F: Fabric>(
    (transmitter, network): (&mut Transmitter, &mut Network<F>),
    peer: &mut Peer,
    common: &mut Common,
) {
    match takes_packet(network, peer) {
        true => post_lent((transmitter, network), peer, HEADER_LEN, common),
        false => transmitter.serve(network, peer, common),
    }
}

/// Posts the packet that the pool lends, after filling it from `len` on with the peer's control
/// frames. If the provider refuses the packet, it becomes the peer's refused packet.
#[inline(always)]
fn post_lent<F: Fabric>(
    (transmitter, network): (&mut Transmitter, &mut Network<F>),
    peer: &mut Peer,
    len: usize,
    common: &mut Common,
) {
    let Some(packet) = network.pool.lend() else {
        return transmitter.serve(network, peer, common);
    };
    // SAFETY: the packet is free, and the agreed size is at most the pool's.
    let room = unsafe { packet.bytes(peer.outbox.terms.packet_size) };
    let len = len + peer.outbox.take_control(&mut room[len..]);
    match packets::send_frames(network, peer, (packet, len), None, common) {
        Ok(Sent::Copied) => {}
        Ok(Sent::Kept) => network.pool.keep_lent(),
        refusal => {
            network.pool.keep_lent();
            let payload = None;
            packets::keep_refused(
                peer,
                Built {
                    packet,
                    len,
                    payload,
                },
                common,
            );
            return transmitter.handle_setback(
                network,
                peer,
                refusal.map(|_| Posted::Later),
                common,
            );
        }
    }
    match peer.has_output() {
        true => transmitter.serve(network, peer, common),
        false => transmitter.unlist(peer),
    }
}
