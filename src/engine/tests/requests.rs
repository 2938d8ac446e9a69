//! Sends and receives on a [`Cluster`], each in memory of its own between guard bytes.
//!
//! The memory is freed the moment that the engine lets go of it, which the simulated fabric
//! turns into a failure if anything could still touch it.

use std::ptr::NonNull;
use std::sync::LazyLock;

use super::cluster::{Channel, Cluster, End, TIMEOUT};
use crate::engine::at_once::Opened;
use crate::engine::memory::Extent;
use crate::engine::registering::Begun;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::simulated::Memory;
use crate::fabric::{Access, MemoryKind};
use crate::protocol::{self, Lifetime, Range, ReceiverId, RegionId, RegionIndex};

const GUARD: usize = 24;
const LONGEST: usize = 5 << 20;

/// None of its bytes is 0, which is what untouched memory holds.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut rng = fastrand::Rng::with_seed(0);
    // A prime period, so that no piece that lands in the wrong place looks right.
    let period: Vec<u8> = (0..65_521).map(|_| rng.u8(1..)).collect();
    period.repeat(2 + LONGEST / period.len())
});

/// The bytes of the message with this number.
pub(super) fn payload(number: usize, len: usize) -> &'static [u8] {
    &NOISE[number * 61 % 65_521..][..len]
}

/// The sizes of a request that is done. It must not have been released, nor its channel closed.
pub(super) fn sizes_if_done(request: NonNull<protocol::Request>) -> Option<Vec<usize>> {
    // SAFETY: such a request stays at its address.
    let request = unsafe { request.as_ref() };
    request
        .outcome()
        .unwrap()
        .then(|| request.sizes().collect())
}

fn opened(
    (Opened::Quietly(request) | Opened::Otherwise(request)): Opened,
) -> Result<NonNull<protocol::Request>> {
    Ok(request)
}

/// How many calls the code in the `at_once.rs` files has taken.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct AtOnce {
    pub eager_sends: usize,
    pub writes: usize,
    pub receives: usize,
}

/// A buffer to make: where it lives, its length and its tag.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub on_device: bool,
    pub len: usize,
    pub tag: u32,
}

pub(super) fn host(len: usize) -> Shape {
    Shape {
        on_device: false,
        len,
        tag: 0,
    }
}

pub(super) fn device(len: usize) -> Shape {
    Shape {
        on_device: true,
        ..host(len)
    }
}

impl Shape {
    pub fn tagged(self, tag: u32) -> Self {
        Self { tag, ..self }
    }
}

struct Block {
    memory: Memory,
    id: RegionId,
    len: usize,
}

impl Block {
    fn range(&self) -> Range {
        Range {
            region: self.id,
            address: self.memory.address() + GUARD,
            len: self.len,
        }
    }

    /// The first `len` bytes. All around them must be untouched.
    fn read(&self, len: usize) -> Vec<u8> {
        assert!(len <= self.len, "{len} bytes in a buffer of {}", self.len);
        for around in [0..GUARD, GUARD + len..self.len + 2 * GUARD] {
            let untouched = vec![0; around.len()];
            assert!(self.memory.read(around) == untouched, "a stray byte");
        }
        self.memory.read(GUARD..GUARD + len)
    }
}

/// What a send or receive ended with. A receive has the message of each buffer.
pub(super) type Outcome = Result<Vec<Vec<u8>>>;

/// Names a send or a receive of a cluster.
#[derive(Clone, Copy, Debug)]
pub(super) struct Request(usize);

pub(super) struct Record {
    host: usize,
    end: End,
    /// Until it is released.
    id: Option<NonNull<protocol::Request>>,
    blocks: Vec<Block>,
    outcome: Option<Outcome>,
    /// For each buffer of a receive that is done, whether it has a message.
    filled: Vec<bool>,
}

impl Record {
    fn request(&self) -> Option<&protocol::Request> {
        // SAFETY: the cluster forgets no channel that a record holds.
        self.id.map(|id| unsafe { id.as_ref() })
    }

    fn release(&mut self) {
        self.request().map(protocol::Request::release);
        self.id = None;
    }

    pub fn holds(&self, end: (usize, End)) -> bool {
        self.id.is_some() && (self.host, self.end) == end
    }
}

impl Cluster {
    /// Registers all of `memory` with a host.
    pub fn register(&mut self, host: usize, memory: &Memory, access: Access) -> Result<RegionId> {
        let kind = match memory.is_on_device() {
            true => MemoryKind::Cuda,
            false => MemoryKind::Host,
        };
        self.register_part(host, (memory, 0..memory.len()), kind, access)
            .map(|it| it.region)
    }

    pub fn register_part(
        &mut self,
        host: usize,
        (memory, part): (&Memory, std::ops::Range<usize>),
        kind: MemoryKind,
        access: Access,
    ) -> Result<Range> {
        assert!(part.end <= memory.len());
        let (address, len) = (memory.address() + part.start, part.len());
        // SAFETY: `Memory` panics, and leaks, rather than be freed while it is registered.
        match unsafe {
            self.core(host).begin_registration(Extent {
                address,
                len,
                kind,
                access,
            })
        }? {
            Begun::Done(region) => Ok(Range {
                region,
                address,
                len,
            }),
            Begun::Concurrently(_) => unreachable!("the simulator has no registrar"),
        }
    }

    fn allocate(&mut self, host: usize, shape: Shape, access: Access) -> Result<Block> {
        let memory = Memory::new(&self.network, shape.len + 2 * GUARD, shape.on_device);
        let id = loop {
            match self.register(host, &memory, access) {
                Err(error) if error.kind() == ErrorKind::System => {}
                other => break other?,
            }
        };
        let len = shape.len;
        Ok(Block { memory, id, len })
    }

    fn record(
        &mut self,
        (host, end): (usize, End),
        started: Result<NonNull<protocol::Request>>,
        blocks: Vec<Block>,
    ) -> Result<Request> {
        let request = Request(self.records.len());
        self.records.push(Record {
            host,
            end,
            id: started.as_ref().ok().copied(),
            blocks,
            outcome: None,
            filled: Vec::new(),
        });
        started.inspect_err(|_| self.free(request)).map(|_| request)
    }

    /// Sends the [`payload`] with this `number`.
    pub fn try_send(&mut self, channel: Channel, number: usize, shape: Shape) -> Result<Request> {
        let block = self.allocate(channel.from, shape, Access::Send)?;
        block.memory.write(GUARD, payload(number, shape.len));
        let (core, id, source) = (self.core(channel.from), channel.sender, block.range());
        let writes = core.common.stats.writes_posted;
        let at_once = core.send_at_once(&id, source, shape.tag);
        let was_taken = at_once.is_some();
        let started = at_once.map_or_else(|| core.send(id, source, shape.tag), opened);
        let has_written = core.common.stats.writes_posted > writes;
        self.at_once.writes += usize::from(was_taken && has_written);
        self.at_once.eager_sends += usize::from(was_taken && !has_written);
        self.record(
            (channel.from, End::Sender(channel.sender)),
            started,
            vec![block],
        )
    }

    pub fn try_recv(&mut self, channel: Channel, shapes: &[Shape]) -> Result<Request> {
        let allocate = |&shape| self.allocate(channel.to, shape, Access::SendAndReceive);
        let blocks = shapes.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let buffers = (blocks.iter().zip(shapes)).map(|(b, shape)| Ok((b.range(), shape.tag)));
        let (core, id) = (self.core(channel.to), channel.receiver);
        let at_once = match &blocks[..] {
            [only] => {
                // Programs use a region again and again, while each block is new.
                let receiver = &core.peers.table[id.peer].channels.receivers[id.entry];
                receiver.pretend_to_have_used(RegionIndex::of(only.id), &mut core.common);
                core.recv_at_once(&id, only.range(), shapes[0].tag)
            }
            _ => None,
        };
        let was_taken = at_once.is_some();
        let started = at_once.map_or_else(|| core.recv(id, buffers), opened);
        self.at_once.receives += usize::from(was_taken);
        self.record(
            (channel.to, End::Receiver(channel.receiver)),
            started,
            blocks,
        )
    }

    #[track_caller]
    pub fn send(&mut self, channel: Channel, number: usize, shape: Shape) -> Request {
        self.try_send(channel, number, shape).unwrap()
    }

    #[track_caller]
    pub fn recv(&mut self, channel: Channel, shape: Shape) -> Request {
        self.try_recv(channel, &[shape]).unwrap()
    }

    /// The outcome so far. It polls nothing.
    pub fn test(&mut self, request: Request) -> Option<&Outcome> {
        let record = &mut self.records[request.0];
        if let Some(state) = record.request() {
            let (outcome, quiet) = match state.outcome() {
                Ok(false) => (None, false),
                Err(error) => (Some(Err(error)), state.has_failed_quietly()),
                Ok(true) => {
                    let is_receive = matches!(record.end, End::Receiver(_));
                    let blocks = (0..).zip(&record.blocks).filter(|_| is_receive);
                    let read = |(part, block): (u8, &Block)| {
                        let len = state.message_len(part);
                        (len.is_some(), block.read(len.unwrap_or(0)))
                    };
                    let (filled, messages) = blocks.map(read).unzip();
                    record.filled = filled;
                    (Some(Ok(messages)), true)
                }
            };
            if let Some(Err(earlier)) = &record.outcome {
                let same = matches!(&outcome, Some(Err(e)) if e.to_string() == earlier.to_string());
                assert!(same, "{earlier:?} has turned into {outcome:?}");
            }
            record.outcome = outcome;
            if quiet {
                self.free(request);
            }
        }
        self.records[request.0].outcome.as_ref()
    }

    /// The message of each buffer of a receive that has ended. A cancelled buffer has none.
    pub fn messages(&mut self, request: Request) -> Option<Vec<Option<Vec<u8>>>> {
        let messages = self.test(request)?.clone().unwrap().into_iter();
        let filled = &self.records[request.0].filled;
        Some(
            messages
                .zip(filled)
                .map(|(bytes, filled)| filled.then_some(bytes))
                .collect(),
        )
    }

    /// The host, the channel and the address of a receive that has not been released.
    fn open_receive(&self, request: Request) -> (usize, ReceiverId, usize) {
        match self.records[request.0] {
            Record {
                host,
                end: End::Receiver(id),
                id: Some(record),
                ..
            } => (host, id, record.addr().get()),
            _ => panic!("it is no open receive"),
        }
    }

    pub fn cancel(&mut self, request: Request) {
        let (host, id, address) = self.open_receive(request);
        self.core(host).cancel(id, address);
        self.core(host).follow_changes();
    }

    /// Drops a receive as a future does. Its memory stays until the cluster ends.
    pub fn abandon(&mut self, request: Request, lifetime: Lifetime, tags: &[u32]) {
        let (host, id, address) = self.open_receive(request);
        let (record, core) = (&mut self.records[request.0], &mut self.hosts[host].core);
        let buffers = Vec::from_iter(
            record
                .blocks
                .iter()
                .map(Block::range)
                .zip(tags.iter().copied()),
        );
        // SAFETY: they are the receive's buffers, which nothing else uses.
        unsafe { core.abandon(id, (address, lifetime), &buffers) };
        core.follow_changes();
        record.id = None;
        record.blocks.iter().for_each(|block| core.retire(block.id));
    }

    /// Whether the network is done with a request that was not tested. Nothing is checked.
    pub fn has_ended(&self, request: Request) -> bool {
        (self.records[request.0].request()).is_some_and(|it| it.parts() == 0)
    }

    /// Whether the request's memory has been freed.
    pub fn is_freed(&mut self, request: Request) -> bool {
        self.test(request);
        self.records[request.0].blocks.is_empty()
    }

    /// Frees the memory of a request that the engine says it is done with.
    fn free(&mut self, request: Request) {
        let record = &mut self.records[request.0];
        let core = &mut self.hosts[record.host].core;
        record.release();
        for block in record.blocks.drain(..) {
            block.read(block.len);
            core.retire(block.id);
            assert!(!core.is_registered(block.id), "the memory is still held");
        }
        self.forget_closed();
    }

    /// Drops a request in any state, deregisters its memory and frees it at once.
    pub fn abort(&mut self, request: Request) {
        let record = &mut self.records[request.0];
        let (host, blocks) = (record.host, std::mem::take(&mut record.blocks));
        let aborted = Error::new(ErrorKind::Closed, "the test aborted it");
        record.outcome.get_or_insert(Err(aborted));
        record.release();
        self.forget_closed();
        for block in blocks {
            self.deregister(host, block.id);
        }
    }

    /// Runs until the request has an outcome, which must take no more than the peer timeout.
    #[track_caller]
    pub fn wait(&mut self, request: Request) -> Outcome {
        self.run_until(TIMEOUT * 3 / 2, |cluster| cluster.test(request).is_some());
        self.records[request.0].outcome.clone().expect("it ended")
    }

    /// Waits for a receive of one buffer, and checks that it holds this [`payload`].
    #[track_caller]
    pub fn expect(&mut self, receive: Request, number: usize, len: usize) {
        let messages = self.wait(receive).unwrap();
        assert!(messages == [payload(number, len)], "message {number}");
    }

    /// Moves one message, and checks it.
    #[track_caller]
    pub fn exchange(&mut self, channel: Channel, source: Shape, target: Shape) {
        let number = self.records.len();
        let receive = self.recv(channel, target);
        let send = self.send(channel, number, source);
        self.expect(receive, number, source.len);
        self.wait(send).unwrap();
    }
}
