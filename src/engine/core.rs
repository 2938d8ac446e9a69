//! One engine's state, and its data calls: send, receive and flush.

use std::ptr::NonNull;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::blocks::Blocks;
use super::device_copy::Failed;
use super::memory::Memory;
use super::network::Network;
use super::rails::Rails;
use super::receive::{self, Receives};
use super::route::{Peer, Peers};
use super::stalls::Watch;
use super::transmit::Transmitter;
use super::watchers::Watchers;
use super::writes;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::Fabric;
use crate::protocol::close::Shutdown;
use crate::protocol::limits::{CONTROL_PACKET_SIZE, MAX_GROUP};
use crate::protocol::{
    Address, Caller, Common, Handle, Identity, LONGEST_GATHERED, Local, PeerId, Range, ReceiverId,
    Request, Requests, SenderId, Span,
};
use crate::stats::EngineStats;

/// Where frames are gathered, a packet has room for this many messages at the eager limit.
const MESSAGES_PER_PACKET: usize = 8;

pub(crate) struct Settings {
    pub caller: Caller,
    pub eager_max_size: usize,
    pub peer_timeout: Option<Duration>,
    pub stall_warning: Option<Duration>,
    pub force_write_done: bool,
    pub profile: bool,
    pub identity: Identity,
    pub device_names: Vec<String>,
    /// Two random numbers: the engine's id, and the seed of its nonces and tokens.
    pub random: [u64; 2],
}

/// The network comes first, so that the endpoints are dropped before the memory that they use.
pub(crate) struct Core<F: Fabric> {
    pub(super) network: Network<F>,
    pub(super) transmitter: Transmitter,
    pub(super) receives: Receives,
    pub(super) memory: Memory,
    pub(super) flushes: Requests,
    pub(super) blocks: Blocks,
    pub(super) watchers: Watchers,
    pub(super) shutdown: Option<Shutdown>,
    pub(super) watch: Watch,
    pub common: Common,
    pub peers: Peers,
}

impl<F: Fabric> Core<F> {
    /// Takes from 1 to `MAX_RAILS` endpoints of one provider.
    pub fn new(endpoints: Vec<F>, settings: Settings) -> Result<Self> {
        let rails = Rails::new(endpoints);
        let capabilities = rails.capabilities.clone();
        let messages = if capabilities.gathers {
            MESSAGES_PER_PACKET
        } else {
            1
        };
        let packet_size = (CONTROL_PACKET_SIZE + messages * settings.eager_max_size)
            .min(capabilities.packet_size.max(CONTROL_PACKET_SIZE));
        let mut network = Network::new(rails, packet_size);
        let receives = Receives::new(&mut network).inspect_err(|_| drop(network.close()))?;
        let addresses = network
            .rails
            .endpoints
            .iter()
            .map(|it| Address::new(it.address()));
        let local = Local {
            engine: settings.random[0],
            seed: settings.random[1],
            identity: settings.identity,
            addresses: addresses.collect(),
            device_names: settings.device_names,
            eager_max_size: settings.eager_max_size,
            peer_timeout: settings.peer_timeout,
            packet_size,
            window: receives.window(capabilities.gathers),
            gathers: capabilities.gathers,
            caller: settings.caller,
            writes: writes::limits(&capabilities, !settings.force_write_done),
            provider: capabilities.provider,
        };
        let common = Common::new(local, settings.profile);
        Ok(Self {
            network,
            transmitter: Transmitter::default(),
            receives,
            memory: Memory::default(),
            flushes: Requests::default(),
            blocks: Blocks::default(),
            watchers: Watchers::default(),
            shutdown: None,
            watch: Watch::new(settings.stall_warning),
            peers: Peers::new(&common),
            common,
        })
    }

    pub fn stats(&self) -> EngineStats {
        let mut stats = self.stats_without_channels();
        for channels in self.peers.table.values().map(|peer| &peer.channels) {
            channels
                .senders
                .values()
                .for_each(|it| stats.sent += it.stats());
            channels
                .receivers
                .values()
                .for_each(|it| stats.received += it.stats());
            stats.channels += channels.len() as u64;
        }
        stats.eager_pool_bytes += stats.received.eager_pool_bytes;
        stats
    }

    /// The engine's counters, without the counts of the channels that still exist.
    pub(super) fn stats_without_channels(&self) -> EngineStats {
        let mut stats = self.common.stats;
        let pools = self.common.spare_payloads.bytes() + self.network.pool.eager_bytes();
        stats.eager_pool_bytes = pools as u64;
        stats.registrations = self.memory.ranges() as u64;
        stats
    }

    /// Changes whenever more than a heartbeat is sent or received.
    pub fn traffic(&self) -> u64 {
        self.network.traffic
    }

    /// Whether something waits to be posted.
    #[inline]
    pub fn holds_back(&self) -> bool {
        self.transmitter.backlog() != 0
    }

    /// Whether something of ours is on its way, so that polling soon would help.
    pub fn is_transmitting(&self) -> bool {
        self.holds_back() || self.network.in_flight > 0
    }

    /// Runs `change` on a peer, and posts what that gives it to send.
    pub(super) fn with_peer<T>(
        &mut self,
        id: PeerId,
        change: impl FnOnce(&mut Peer, &mut Common) -> T,
    ) -> T {
        let peer = &mut self.peers.table[id];
        let result = change(peer, &mut self.common);
        if !self.network.rails.are_closed() {
            self.transmitter
                .serve(&mut self.network, peer, &mut self.common);
        }
        result
    }

    pub fn connect(&mut self, handle: &Handle) -> Result<SenderId> {
        let id = self.peers.connect(handle, &mut self.common)?;
        self.with_peer(id.peer, |_, _| ());
        Ok(id)
    }

    /// Starts a send on the general path. The request lives until it is released, or its channel is
    /// forgotten.
    pub fn send(&mut self, id: SenderId, source: Range, tag: u32) -> Result<NonNull<Request>> {
        let source = self.common.regions.check(source, false)?;
        let sender = &mut self.peers.table[id.peer].channels.senders[id.entry];
        let waits = sender.should_gather(&self.common) && source.len <= LONGEST_GATHERED;
        // An empty pool may only mean that completions lie unread, so poll before the pool grows.
        if sender.could_use_news((source, tag), &self.common) || self.network.pool.is_empty() {
            self.poll();
        }
        let (peer, common) = (&mut self.peers.table[id.peer], &mut self.common);
        let sender = &mut peer.channels.senders[id.entry];
        let request = match sender.send((source, tag), &mut peer.outbox, common) {
            Ok(request) => NonNull::from(sender.requests.get(request)),
            Err(error) => return Err(self.refuse(error)),
        };
        match waits {
            true => self.transmitter.list(peer),
            false => self.transmitter.serve(&mut self.network, peer, common),
        }
        self.post_copies();
        Ok(request)
    }

    /// Polls before it returns `error`: a caller that is told to retry may have no request to test,
    /// and nothing else would drive the engine.
    #[cold]
    fn refuse(&mut self, error: Error) -> Error {
        self.poll();
        error
    }

    /// Posts a group of buffers, each with its tag, all or none.
    pub fn recv(
        &mut self,
        id: ReceiverId,
        buffers: impl ExactSizeIterator<Item = Result<(Range, u32)>>,
    ) -> Result<NonNull<Request>> {
        let count = buffers.len();
        if !(1..=MAX_GROUP).contains(&count) {
            let message = format!("a receive takes 1 to {MAX_GROUP} buffers, not {count}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let mut group = ArrayVec::<_, MAX_GROUP>::new();
        for buffer in buffers {
            let (range, tag) = buffer?;
            group.push((self.common.regions.check(range, true)?, tag));
        }
        self.post_buffers(id, &group)
    }

    fn post_buffers(
        &mut self,
        id: ReceiverId,
        buffers: &[(Span, u32)],
    ) -> Result<NonNull<Request>> {
        let (network, common) = (&mut self.network, &mut self.common);
        let peer = &mut self.peers.table[id.peer];
        let receiver = &mut peer.channels.receivers[id.entry];
        let waits = common
            .local
            .holds_adverts(receiver.requests.newest_is_held());
        let (index, request) = match receiver.open(buffers.len(), common) {
            Ok((index, request)) => (index, NonNull::from(request)),
            Err(error) => return Err(self.refuse(error)),
        };
        for (part, &buffer) in (0..).zip(buffers) {
            if let Some((delivery, payload)) =
                receiver.post((index, part), buffer, &mut peer.outbox, common)
            {
                let parts = (&mut *network, &mut self.transmitter.copies);
                receive::deliver_copy(parts, (receiver, delivery, payload), common);
            }
        }
        match peer.outbox.has_control() {
            true if waits => self.transmitter.list(peer),
            true => self.transmitter.serve(network, peer, common),
            false => {}
        }
        self.post_copies();
        Ok(request)
    }

    /// Reads a byte of each range of device memory through every rail. `None` if no range is device
    /// memory.
    pub fn flush(
        &mut self,
        ranges: impl Iterator<Item = Result<Range>> + Clone,
    ) -> Result<Option<NonNull<Request>>> {
        self.common.check_open()?;
        let mut any_on_device = false;
        for range in ranges.clone() {
            any_on_device |= self.common.regions.check(range?, true)?.on_device;
        }
        if !any_on_device {
            return Ok(None);
        }
        let (index, request) = self.flushes.open(0);
        for range in ranges {
            let span = self.common.regions.check(range?, true)?;
            for rail in (0..self.network.rails.endpoints.len()).filter(|_| span.on_device) {
                request.add_part();
                self.common.regions.hold(span.region);
                self.transmitter
                    .copies
                    .flush(&mut self.network, index, span, rail);
            }
        }
        let request = NonNull::from(request);
        self.post_copies();
        Ok(Some(request))
    }

    /// Posts what waits. With `only_urgent`, frames that can wait for the next call do so.
    #[inline(never)]
    pub fn transmit(&mut self, only_urgent: bool) {
        if self.transmitter.has_ready_peers() {
            let parts = (&mut self.network, &mut self.peers);
            self.transmitter
                .serve_ready(parts, only_urgent, &mut self.common);
        }
        self.post_copies();
    }

    #[inline]
    pub(super) fn post_copies(&mut self) {
        if self.transmitter.copies.waiting() > 0 {
            self.post_waiting_copies();
        }
    }

    #[inline(never)]
    fn post_waiting_copies(&mut self) {
        while let Some::<Failed>((goal, packet, error)) =
            (self.transmitter.copies).post(&mut self.network, &mut self.common)
        {
            self.end_copy(goal, packet, Some(&error));
        }
    }
}
