//! Joins the protocol to a fabric. It has no lock, no thread and no clock, so the same code
//! runs on libfabric and on the simulated fabric.

mod copy;
mod loopback;
mod memory;
mod operations;
mod packets;
mod peers;
mod resources;
mod shutdown;
mod writes;

use std::time::Duration;

use arrayvec::ArrayVec;

pub(crate) use memory::{MemoryId, Range};
use operations::{Operations, Purpose};
use packets::Packet;
use peers::Peer;
use resources::Resources;
pub(crate) use shutdown::closed;
use writes::Write;

use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Access, Completion, Fabric};
use crate::protocol::{
    Address, CONTROL_PACKET_SIZE, Handle, Identity, LinkId, ListenerId, Local, MAX_GROUP, Protocol,
    ReceiverId, RequestId, SenderId, Started, Table,
};
use crate::stats::EngineStats;

/// A packet has room for this many messages at the eager limit, where the provider allows.
const MESSAGES_PER_PACKET: usize = 8;

pub(crate) struct Settings {
    pub eager_max_size: usize,
    pub peer_timeout: Option<Duration>,
    pub force_write_done: bool,
    pub profile: bool,
    pub identity: Identity,
    /// Two random numbers: the engine's id, and its first nonce.
    pub random: [u64; 2],
}

pub(crate) struct Core<F: Fabric> {
    /// For calls that only read, or that send nothing.
    pub protocol: Protocol,
    resources: Resources<F>,
    operations: Operations,
    /// Receive buffers that wait to be posted, with their rails.
    unposted: Vec<(usize, Packet)>,
    /// By the index of the peer's link.
    peers: Vec<Peer>,
    writes: Table<Write>,
    /// Links with writes that are not yet posted.
    writing: Vec<LinkId>,
    completions: Vec<Completion>,
    writes_posted: u64,
    /// Counts what the provider has been given to transmit.
    effort: u64,
}

impl<F: Fabric> Core<F> {
    /// Takes from 1 to `MAX_RAILS` endpoints of one provider.
    pub fn new(rails: Vec<F>, settings: &Settings) -> Result<Self> {
        let packet_size = CONTROL_PACKET_SIZE + MESSAGES_PER_PACKET * settings.eager_max_size;
        let resources = Resources::new(rails, packet_size);
        let capabilities = &resources.capabilities;
        let local = Local {
            engine: settings.random[0],
            first_nonce: settings.random[1],
            identity: settings.identity,
            provider: capabilities.provider.clone(),
            addresses: (resources.rails.iter().map(|r| Address::new(r.address()))).collect(),
            eager_max_size: settings.eager_max_size,
            packet_size: resources.packets.size(),
            write_data: capabilities.write_data && !settings.force_write_done,
            peer_timeout: settings.peer_timeout,
        };
        let mut core = Self {
            protocol: Protocol::new(local, settings.profile),
            resources,
            operations: Operations::default(),
            unposted: Vec::new(),
            peers: Vec::new(),
            writes: Table::default(),
            writing: Vec::new(),
            completions: Vec::with_capacity(64),
            writes_posted: 0,
            effort: 0,
        };
        core.post_first_receives()?;
        Ok(core)
    }

    pub fn stats(&self) -> EngineStats {
        let mut stats = self.protocol.stats();
        stats.eager_pool_bytes += self.resources.packets.eager_bytes() as u64;
        stats.writes_posted = self.writes_posted;
        stats.registrations = self.resources.memory.registrations() as u64;
        stats
    }

    /// Changes whenever something is transmitted.
    pub fn effort(&self) -> u64 {
        self.effort
    }

    /// Whether something of ours is on its way, so that polling soon would help.
    pub fn is_transmitting(&self) -> bool {
        self.writes.len() > 0 || self.is_ready()
    }

    pub fn close_listener(&mut self, id: ListenerId) {
        self.protocol.close_listener(&mut self.resources, id);
        self.transmit();
    }

    pub fn connect(&mut self, handle: &Handle) -> Result<SenderId> {
        let id = self.protocol.connect(&self.resources, handle)?;
        self.transmit();
        Ok(id)
    }

    pub fn close_sender(&mut self, id: SenderId) {
        self.protocol.close_sender(&mut self.resources, id);
        self.transmit();
    }

    pub fn close_receiver(&mut self, id: ReceiverId) {
        self.protocol.close_receiver(&mut self.resources, id);
        self.transmit();
    }

    #[inline(always)]
    pub fn send(&mut self, id: SenderId, source: Range, tag: u32) -> Result<RequestId> {
        let source = self.resources.memory.check(source, Access::Send)?;
        // A caller whose sends all complete at once never polls, and so sees no credits.
        if self.protocol.sender(id).lacks_credit_for(source.len) {
            self.poll();
        }
        let started = self.protocol.send(&mut self.resources, id, source, tag);
        self.start(started, source.len > writes::LONGEST_GATHERED)
    }

    #[inline(always)]
    pub fn recv(
        &mut self,
        id: ReceiverId,
        buffers: impl ExactSizeIterator<Item = Result<(Range, u32)>>,
    ) -> Result<RequestId> {
        if !(1..=MAX_GROUP).contains(&buffers.len()) {
            let count = buffers.len();
            let message = format!("a receive takes 1 to {MAX_GROUP} buffers, not {count}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let mut spans = ArrayVec::<_, MAX_GROUP>::new();
        for buffer in buffers {
            let (range, tag) = buffer?;
            let span = self.resources.memory.check(range, Access::SendAndReceive)?;
            spans.push((span, tag));
        }
        let started = self.protocol.recv(&mut self.resources, id, &spans);
        self.start(started, false)
    }

    #[inline(always)]
    fn start(&mut self, started: Result<Started>, large: bool) -> Result<RequestId> {
        match started {
            Ok(Started { request, urgent }) => {
                if urgent || large {
                    self.transmit();
                }
                Ok(request)
            }
            Err(error) => {
                // A caller that is told to retry may have nothing else to poll.
                self.poll();
                Err(error)
            }
        }
    }

    /// Makes what progress can be made without waiting. Returns the number of completions.
    #[inline]
    pub fn poll(&mut self) -> usize {
        self.transmit();
        if self.resources.is_closed() {
            return 0;
        }
        // Posting these is left until now to keep it off the path from a message to its answer.
        self.post_receives();
        for rail in &mut self.resources.rails {
            rail.poll(&mut self.completions);
        }
        let count = self.completions.len();
        if count > 0 {
            self.handle_completions();
        }
        count
    }

    #[inline(never)]
    fn handle_completions(&mut self) {
        let mut completions = std::mem::take(&mut self.completions);
        (completions.drain(..)).for_each(|completion| self.handle_completion(completion));
        self.completions = completions;
        if self.is_ready() {
            self.post_ready(true);
        }
    }

    /// Gives the provider everything that is ready, and tells whether anything was.
    #[inline(always)]
    pub fn transmit(&mut self) -> bool {
        let ready = self.is_ready();
        if ready {
            self.post_ready(false);
        }
        ready
    }

    #[inline(always)]
    fn is_ready(&self) -> bool {
        self.protocol.ready_link(0).is_some()
            | self.protocol.has_orders()
            | !self.writing.is_empty()
            | self.resources.loopback.is_busy()
    }

    #[inline(never)]
    fn post_ready(&mut self, only_urgent: bool) {
        if self.resources.is_closed() {
            return;
        }
        if self.protocol.has_orders() || !self.writing.is_empty() {
            self.post_writes();
        }
        self.post_packets(only_urgent);
        if self.resources.loopback.is_busy() {
            self.post_loopback();
        }
    }

    #[inline(always)]
    fn handle_completion(&mut self, completion: Completion) {
        let peer_gone = matches!(
            completion,
            Completion::Failed {
                peer_gone: true,
                ..
            }
        );
        let (context, outcome) = match completion {
            Completion::Done { context, len } => (context, Ok(len)),
            Completion::Written {
                data,
                len,
                consumed,
            } => {
                self.protocol.handle_write(&mut self.resources, data, len);
                let Some(context) = consumed else { return };
                // SAFETY: the provider gives back a context that was posted.
                let purpose = unsafe { self.operations.end(context) };
                if let Some(Purpose::Receive { rail, packet }) = purpose {
                    self.unposted.push((rail, packet));
                }
                return;
            }
            Completion::Failed { context, error, .. } => {
                match context.filter(|&context| self.operations.owns(context)) {
                    Some(context) => (context, Err(error)),
                    // If a peer lost something by it, its link's timeouts will tell.
                    None => return log::debug!("an error that belongs to no operation: {error}"),
                }
            }
        };
        // SAFETY: a success gives back a context that was posted, and a failure's was checked.
        let purpose = unsafe { self.operations.end(context) };
        if let Some(Purpose::Send { link, .. } | Purpose::Write { link, .. }) = purpose
            && peer_gone
            && self.protocol.links().get(link).is_some()
        {
            self.protocol.handle_gone(&mut self.resources, link);
        }
        match purpose {
            Some(Purpose::Receive { rail, packet }) => self.handle_received(rail, packet, outcome),
            Some(Purpose::Send { link, packet }) => self.handle_sent(link, packet, outcome.err()),
            Some(Purpose::Write { link, write, len }) => {
                self.handle_piece_end(link, write, len, outcome.err());
            }
            Some(Purpose::Loopback(step)) => self.handle_step_end(step, outcome.err()),
            None => {}
        }
    }
}
