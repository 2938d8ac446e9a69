//! One engine's state, and its data calls: send, receive, flush and poll.

use std::ptr::NonNull;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::device_copy::Failed;
use super::memory::Memory;
use super::network::Network;
use super::operations::{Goal, Purpose, Started};
use super::packet_pool::Packet;
use super::rails::Rails;
use super::receive::{self, Receives};
use super::route::{Peer, Peers};
use super::transmit::Transmitter;
use super::{inquest, packets, writes};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Completion, Context, Fabric, Posted};
use crate::protocol::close::Shutdown;
use crate::protocol::limits::{CONTROL_PACKET_SIZE, MAX_GROUP};
use crate::protocol::{
    Address, Common, Handle, Identity, LONGEST_GATHERED, Local, Loss, Notice, PeerId, Range,
    ReceiverId, Request, Requests, SenderId, Span,
};
use crate::stats::EngineStats;

/// Where frames are gathered, a packet has room for this many messages at the eager limit.
const MESSAGES_PER_PACKET: usize = 8;

/// Who uses an engine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Program,
    /// It tests every request soon after making it.
    Nccl,
}

pub(crate) struct Settings {
    pub caller: Caller,
    pub eager_max_size: usize,
    pub peer_timeout: Option<Duration>,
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
    pub(super) shutdown: Option<Shutdown>,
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
            caller_tests_soon: settings.caller == Caller::Nccl,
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
            shutdown: None,
            peers: Peers::new(&common),
            common,
        })
    }

    pub fn stats(&self) -> EngineStats {
        let mut stats = self.common.stats;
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
        let pools = self.common.spare_payloads.bytes() + self.network.pool.eager_bytes();
        stats.eager_pool_bytes = stats.received.eager_pool_bytes + pools as u64;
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
        self.transmitter.has_ready_peers() || self.transmitter.copies.are_waiting()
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

    /// The request lives until it is released, or its channel forgotten.
    #[inline]
    pub fn send(&mut self, id: SenderId, source: Range, tag: u32) -> Result<NonNull<Request>> {
        let (network, common) = (&mut self.network, &mut self.common);
        let source = common.regions.check(source, false)?;
        let peer = &mut self.peers.table[id.peer];
        let waits = peer.channels.senders[id.entry].expects_company(common);
        if !waits
            && let Some((request, posted)) =
                packets::send_at_once(network, peer, (id.entry, source, tag), common)
        {
            if !matches!(posted, Ok(Posted::Yes)) {
                self.transmitter
                    .handle_setback(network, peer, posted, common);
            } else if peer.outbox.has_control() {
                self.transmitter.list(peer);
            }
            // SAFETY: the request was opened just now, and its channel is not forgotten.
            unsafe { request.as_ref() }.finish_part();
            return Ok(request);
        }
        self.queue_send(id, (source, tag), waits && source.len <= LONGEST_GATHERED)
    }

    #[inline(never)]
    fn queue_send(
        &mut self,
        id: SenderId,
        (source, tag): (Span, u32),
        waits: bool,
    ) -> Result<NonNull<Request>> {
        let sender = &self.peers.table[id.peer].channels.senders[id.entry];
        // Completions that nobody has read may be all that keeps the pool's buffers.
        if sender.could_use_news(source, tag) || self.network.pool.is_empty() {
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

    /// A caller that is told to retry may have nothing else to poll.
    #[cold]
    fn refuse(&mut self, error: Error) -> Error {
        self.poll();
        error
    }

    /// Posts a group of buffers, each with its tag, all or none.
    #[inline]
    pub fn recv(
        &mut self,
        id: ReceiverId,
        mut buffers: impl ExactSizeIterator<Item = Result<(Range, u32)>>,
    ) -> Result<NonNull<Request>> {
        let (count, regions) = (buffers.len(), &self.common.regions);
        let check = |buffer: Result<(Range, u32)>| {
            buffer.and_then(|(range, tag)| Ok((regions.check(range, true)?, tag)))
        };
        if count == 1
            && let Some(buffer) = buffers.next()
        {
            return self.post_buffers(id, &[check(buffer)?]);
        } else if !(1..=MAX_GROUP).contains(&count) {
            let message = format!("a receive takes 1 to {MAX_GROUP} buffers, not {count}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let group: ArrayVec<_, MAX_GROUP> = buffers.map(check).collect::<Result<_>>()?;
        self.post_buffers(id, &group)
    }

    #[inline(always)]
    fn post_buffers(
        &mut self,
        id: ReceiverId,
        buffers: &[(Span, u32)],
    ) -> Result<NonNull<Request>> {
        let (network, common) = (&mut self.network, &mut self.common);
        let peer = &mut self.peers.table[id.peer];
        let receiver = &mut peer.channels.receivers[id.entry];
        // An advertisement that waits goes behind the data that provokes its message.
        let waits = common.local.gathers
            && (common.local.caller_tests_soon || receiver.requests.newest_is_held());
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

    /// Reads a byte of each range of device memory through every rail. `None` if there is none.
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

    /// Makes what progress can be made without waiting. Returns whether anything completed.
    pub fn poll(&mut self) -> bool {
        if self.has_chores() {
            self.do_chores();
        }
        let found = self.read_queues(0);
        found.inspect(|&found| self.handle_found(found)).is_some()
    }

    #[inline]
    pub fn has_chores(&self) -> bool {
        self.receives.are_unposted() || self.holds_back()
    }

    #[inline]
    pub fn do_chores(&mut self) {
        self.transmit(false);
        if let Err(error) = self.receives.post(&mut self.network) {
            // The buffers stay in line. Should it never work, the peers' timeouts report it.
            self.common.local_fault = Some(error);
        }
    }

    /// Posts what waits. With `only_urgent`, frames that can wait for the next call do so.
    #[inline]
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
        if self.transmitter.copies.are_waiting() {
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

    /// The first rail from `first` on that has completions, and their number.
    #[inline]
    pub fn read_queues(&mut self, first: usize) -> Option<(usize, usize)> {
        let mut rails = self
            .network
            .rails
            .endpoints
            .iter_mut()
            .enumerate()
            .skip(first);
        rails.find_map(|(rail, endpoint)| Some((rail, endpoint.read_queue())).filter(|it| it.1 > 0))
    }

    /// Handles what [`Core::read_queues`] found, and what the later rails have.
    #[inline]
    pub fn handle_found(&mut self, found: (usize, usize)) {
        let mut next = Some(found);
        while let Some((rail, count)) = next {
            for index in 0..count {
                if let Some(completion) = self.network.rails.endpoints[rail].completion(index) {
                    self.handle_completion(completion, rail);
                }
            }
            next = self.read_queues(rail + 1);
        }
        self.transmit(true);
        if self.common.regions.has_unused() {
            self.memory
                .free_unused(&mut self.network.rails, &mut self.common);
        }
    }

    #[inline(always)]
    pub(super) fn handle_completion(&mut self, completion: Completion, rail: usize) {
        match completion {
            Completion::Done { context, len } => {
                // SAFETY: a success gives back a context that was posted, once.
                let started = unsafe { Started::from_context(context) };
                let &mut Purpose::Receive(packet) = self.network.operations.purpose(started) else {
                    return self.end_operation(started);
                };
                // SAFETY: the provider is done with the buffer, which is posted again only after
                // the slice is gone.
                let bytes = unsafe { packet.bytes(len.min(self.network.pool.size())) };
                let parts = (&mut self.network, &mut self.transmitter.copies);
                if let Some(peer) =
                    receive::handle_packet(parts, &mut self.peers, (bytes, rail), &mut self.common)
                {
                    self.transmitter.list(peer);
                }
                self.receives.recycle((started, packet, rail));
            }
            Completion::Written {
                data,
                len,
                consumed,
            } => self.handle_written((data, len), consumed, rail),
            Completion::Failed {
                context,
                error,
                peer_gone,
            } => self.handle_failure(context, (error, peer_gone), rail),
        }
    }

    #[inline(never)]
    fn handle_written(
        &mut self,
        write: (u32, usize),
        consumed: Option<NonNull<Context>>,
        rail: usize,
    ) {
        self.network.traffic += 1;
        if let Some(peer) = self.peers.handle_write(write, rail, &mut self.common) {
            self.transmitter.list(peer);
        }
        // SAFETY: the provider gives back the context of a receive that was posted.
        if let Some(started) = consumed.map(|context| unsafe { Started::from_context(context) })
            && let &mut Purpose::Receive(packet) = self.network.operations.purpose(started)
        {
            self.receives.recycle((started, packet, rail));
        }
    }

    /// Ends anything but a receive. If it failed, its peer has been failed first.
    #[inline(never)]
    fn end_operation(&mut self, started: Started) {
        let (network, common) = (&mut self.network, &mut self.common);
        let purpose = *network.operations.purpose(started);
        network.operations.free(started);
        match purpose {
            Purpose::Send(id, packet, payload) => {
                let peer = &mut self.peers.table[id];
                network.count_ended(&mut peer.route);
                packets::end(network, peer, (packet, payload), common);
                self.transmitter.list(peer);
            }
            Purpose::Write(id, entry, write) => {
                let peer = &mut self.peers.table[id];
                network.count_ended(&mut peer.route);
                writes::end(peer, (entry, &write), common);
                self.transmitter.list(peer);
            }
            Purpose::Copy(copy) => self.end_copy(copy.goal, Some(copy.packet), None),
            Purpose::Abandoned(Some(packet)) => network.pool.give_back(packet),
            Purpose::Abandoned(None) => {}
            Purpose::Receive(_) | Purpose::None => unreachable!("the callers take these"),
        }
    }

    #[cold]
    fn handle_failure(
        &mut self,
        context: Option<NonNull<Context>>,
        (error, peer_gone): (Error, bool),
        rail: usize,
    ) {
        let Some(started) = context.and_then(|context| self.network.operations.find(context))
        else {
            // If a peer lost something by it, that peer's timeouts will tell.
            return self.common.notices.push(Notice::Detail(error));
        };
        match *self.network.operations.purpose(started) {
            Purpose::Receive(packet) => {
                self.common.count_dropped();
                return self.receives.recycle((started, packet, rail));
            }
            Purpose::Copy(copy) => {
                self.network.operations.free(started);
                return self.end_copy(copy.goal, Some(copy.packet), Some(&error));
            }
            Purpose::Send(id, ..) | Purpose::Write(id, ..) if peer_gone => {
                self.peers.table[id].lose(Loss::Gone, &mut self.common);
                inquest::note_gone(&mut self.peers.table[id], rail, &mut self.common);
            }
            Purpose::Send(id, ..) | Purpose::Write(id, ..) => {
                self.peers.table[id].lose(Loss::Transfer(rail, &error), &mut self.common);
            }
            Purpose::Abandoned(_) | Purpose::None => {}
        }
        self.end_operation(started);
    }

    #[inline(never)]
    pub(super) fn end_copy(&mut self, goal: Goal, packet: Option<Packet>, failure: Option<&Error>) {
        let common = &mut self.common;
        match goal {
            Goal::Place(id, delivery) => {
                let peer = &mut self.peers.table[id.peer];
                (peer.channels).finish_delivery(
                    (id.entry, delivery),
                    failure,
                    &mut peer.outbox,
                    common,
                );
                self.transmitter.list(peer);
            }
            Goal::Flush(index, region) => {
                failure.inspect(|error| self.flushes.get(index).fail(error));
                common.regions.release(region);
                self.flushes.get(index).finish_part();
            }
            Goal::Stage(id) => {
                let peer = &mut self.peers.table[id];
                failure.inspect(|error| peer.lose(Loss::Post(error), common));
                let staged = peer.route.staged.iter_mut();
                (staged.filter(|it| Some(it.built.packet) == packet))
                    .for_each(|it| it.is_read = true);
                return self.transmitter.list(peer);
            }
        }
        packet
            .into_iter()
            .for_each(|packet| self.network.pool.give_back(packet));
    }
}
