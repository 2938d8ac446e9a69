//! Registered packet buffers, and the way of packets to and from the provider.

use super::Core;
use super::memory::{Registrations, register_on_all};
use super::operations::Purpose;
use crate::error::{Error, Result};
use crate::fabric::{Fabric, Local, MemoryKind, Operation, Posted, Rights};
use crate::protocol::{CONTROL_PACKET_SIZE, LinkId};

/// The pool grows by this many buffers at a time.
const PACKETS_PER_CHUNK: usize = 16;

/// How much to post for receiving on each rail, within the bounds below.
const RECEIVE_BYTES: usize = 1 << 20;
const RECEIVE_COUNT: (usize, usize) = (16, 256);

/// The most packets in the provider's hands for one peer, so that a dead one holds few.
const MAX_SENDS_PER_PEER: usize = 64;

const CACHE_LINE: usize = 64;

/// A buffer of the pool. Whoever took it is its only user.
#[derive(Clone, Copy)]
pub(super) struct Packet {
    address: usize,
    chunk: usize,
}

struct Chunk {
    _storage: Vec<u8>,
    registrations: Registrations,
}

pub(super) struct PacketPool {
    size: usize,
    chunks: Vec<Chunk>,
    free: Vec<Packet>,
}

impl PacketPool {
    pub fn new(size: usize) -> Self {
        let (chunks, free) = Default::default();
        Self { size, chunks, free }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// How much larger the pool is than it would be with eager off.
    pub fn eager_bytes(&self) -> usize {
        self.chunks.len() * PACKETS_PER_CHUNK * (self.size - CONTROL_PACKET_SIZE)
    }

    #[inline(always)]
    pub fn take(&mut self, rails: &mut [impl Fabric]) -> Result<Packet> {
        loop {
            match self.free.pop() {
                Some(packet) => return Ok(packet),
                None => self.grow(rails)?,
            }
        }
    }

    /// Takes a buffer and copies `bytes` to its start.
    #[inline(always)]
    pub fn take_filled(&mut self, rails: &mut [impl Fabric], bytes: &[u8]) -> Result<Packet> {
        assert!(
            bytes.len() <= self.size,
            "packets are cut to the pool's size"
        );
        let packet = self.take(rails)?;
        let start = std::ptr::with_exposed_provenance_mut::<u8>(packet.address);
        // SAFETY: the buffer has `size` bytes, and no other user since it was free.
        unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(packet)
    }

    #[cold]
    fn grow(&mut self, rails: &mut [impl Fabric]) -> Result<()> {
        // An odd number of lines, so that the buffers' starts do not share a cache set.
        let stride = (self.size.div_ceil(CACHE_LINE) | 1) * CACHE_LINE;
        let mut storage = vec![0; stride * PACKETS_PER_CHUNK + CACHE_LINE];
        let start = storage.as_mut_ptr().expose_provenance();
        let (range, rights) = ((start, storage.len()), Rights::Local);
        // SAFETY: the chunk keeps the storage until the endpoints have closed.
        let registrations = unsafe { register_on_all(rails, range, MemoryKind::Host, rights) }?;
        let chunk = self.chunks.len();
        self.chunks.push(Chunk {
            _storage: storage,
            registrations,
        });
        self.free.reserve(self.chunks.len() * PACKETS_PER_CHUNK);
        self.free.extend((0..PACKETS_PER_CHUNK).map(|index| Packet {
            address: start.next_multiple_of(CACHE_LINE) + index * stride,
            chunk,
        }));
        Ok(())
    }

    #[inline(always)]
    pub fn give_back(&mut self, packet: Packet) {
        self.free.push(packet);
    }

    #[inline(always)]
    pub fn local(&self, packet: Packet, len: usize, rail: usize) -> Local {
        Local {
            address: packet.address,
            len,
            descriptor: self.chunks[packet.chunk].registrations[rail].descriptor,
        }
    }

    /// Lets go of the buffers. If an endpoint failed to close, they must be leaked.
    pub fn clear(&mut self, leak: bool) {
        let chunks = std::mem::take(&mut self.chunks);
        self.free.clear();
        if leak {
            std::mem::forget(chunks);
        }
    }
}

impl<F: Fabric> Core<F> {
    pub(super) fn post_first_receives(&mut self) -> Result<()> {
        let resources = &mut self.resources;
        let count =
            (RECEIVE_BYTES / resources.packets.size).clamp(RECEIVE_COUNT.0, RECEIVE_COUNT.1);
        for rail in 0..resources.rails.len() {
            for _ in 0..count.min(resources.capabilities.receive_depth) {
                let packet = resources.packets.take(&mut resources.rails)?;
                self.unposted.push((rail, packet));
            }
        }
        self.try_post_receives()
    }

    #[inline(always)]
    pub(super) fn post_receives(&mut self) {
        if !self.unposted.is_empty()
            && let Err(error) = self.try_post_receives()
        {
            // The buffers stay in line. Should it never work, the peers' timeouts report it.
            log::debug!("a receive could not be posted: {error}");
        }
    }

    fn try_post_receives(&mut self) -> Result<()> {
        for position in (0..self.unposted.len()).rev() {
            let (rail, packet) = self.unposted[position];
            let pool = &self.resources.packets;
            let (buffer, fabric) = (
                pool.local(packet, pool.size, rail),
                &mut self.resources.rails[rail],
            );
            let posted = self
                .operations
                .post(Purpose::Receive { rail, packet }, |context| {
                    // SAFETY: the buffer and the context stay taken until the completion.
                    unsafe { fabric.post(Operation::Receive { buffer, context }) }
                })?;
            if posted == Posted::Yes {
                self.unposted.swap_remove(position);
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn handle_received(&mut self, rail: usize, packet: Packet, outcome: Result<usize>) {
        match outcome {
            Ok(len) if len <= self.resources.packets.size => {
                let start = std::ptr::with_exposed_provenance(packet.address);
                // SAFETY: the provider is done with the buffer, and it is posted again only
                // after the slice is gone.
                let bytes = unsafe { std::slice::from_raw_parts(start, len) };
                self.protocol.handle_packet(&mut self.resources, bytes);
            }
            _ => self.protocol.count_dropped(),
        }
        self.unposted.push((rail, packet));
    }

    #[inline(always)]
    pub(super) fn post_packets(&mut self, only_urgent: bool) {
        let mut position = 0;
        while let Some(link) = self.protocol.ready_link(position) {
            if (!only_urgent || self.protocol.links()[link].is_urgent())
                && let Err(error) = self.post_packets_of(link)
            {
                self.handle_post_error(link, &error);
            }
            if !self.protocol.unlist_if_drained(position) {
                position += 1;
            }
        }
    }

    #[inline(always)]
    fn post_packets_of(&mut self, link: LinkId) -> Result<()> {
        if !self.reach(link)? {
            return Ok(());
        }
        let (peer, resources) = (&mut self.peers[link.index() as usize], &mut self.resources);
        while peer.sends < MAX_SENDS_PER_PEER
            && let Some(transmit) = self.protocol.poll_transmit(link)
        {
            let (bytes, rail) = (transmit.bytes, transmit.rail);
            let to = peer.addresses[rail];
            let posted = if bytes.len() <= resources.capabilities.inject_size {
                // SAFETY: an injection keeps no reference to memory.
                unsafe { resources.rails[rail].post(Operation::Inject { to, packet: bytes }) }
            } else {
                let packet = resources.packets.take_filled(&mut resources.rails, bytes)?;
                let local = resources.packets.local(packet, bytes.len(), rail);
                let posted = self
                    .operations
                    .post(Purpose::Send { link, packet }, |context| {
                        let packet = local;
                        // SAFETY: the buffer and the context stay taken until the completion.
                        unsafe {
                            resources.rails[rail].post(Operation::Send {
                                to,
                                packet,
                                context,
                            })
                        }
                    });
                match posted {
                    Ok(Posted::Yes) => peer.sends += 1,
                    _ => resources.packets.give_back(packet),
                }
                posted
            };
            if !peer.note(posted)? {
                break;
            }
            self.effort += 1;
            self.protocol.handle_sent(link);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn handle_sent(&mut self, link: LinkId, packet: Packet, failure: Option<Error>) {
        self.resources.packets.give_back(packet);
        if self.protocol.links().get(link).is_some() {
            self.peers[link.index() as usize].sends -= 1;
            if let Some(error) = failure {
                self.handle_transfer_error(link, &error);
            }
        }
    }
}
