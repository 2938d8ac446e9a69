//! Sends and receives on a [`Cluster`], each in memory of its own between guard bytes.
//!
//! The memory is freed the moment that the engine lets go of it, which the simulated fabric
//! turns into a failure if anything could still touch it.

use std::sync::LazyLock;

use super::cluster::{Channel, Cluster, TIMEOUT};
use crate::engine::core::{MemoryId, Range};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::simulated::Memory;
use crate::fabric::{Access, MemoryKind};
use crate::protocol::{RequestId, Status};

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
    id: MemoryId,
    len: usize,
}

impl Block {
    fn range(&self) -> Range {
        Range {
            memory: Some(self.id),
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
    is_receive: bool,
    /// Until it is released.
    id: Option<RequestId>,
    blocks: Vec<Block>,
    outcome: Option<Outcome>,
}

impl Cluster {
    /// Registers all of `memory` with a host.
    pub fn register(&mut self, host: usize, memory: &Memory, access: Access) -> Result<MemoryId> {
        let kind = match memory.is_on_device() {
            true => MemoryKind::Cuda,
            false => MemoryKind::Host,
        };
        // SAFETY: `Memory` panics, and leaks, rather than be freed while it is registered.
        let id =
            unsafe { (self.core(host)).register(memory.address(), memory.len(), kind, access) };
        Ok(id?.expect("it is not empty"))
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
        (host, is_receive): (usize, bool),
        started: Result<RequestId>,
        blocks: Vec<Block>,
    ) -> Result<Request> {
        let request = Request(self.records.len());
        self.records.push(Record {
            host,
            is_receive,
            id: started.as_ref().ok().copied(),
            blocks,
            outcome: None,
        });
        started.inspect_err(|_| self.free(request)).map(|_| request)
    }

    /// Sends the [`payload`] with this `number`.
    pub fn try_send(&mut self, channel: Channel, number: usize, shape: Shape) -> Result<Request> {
        let block = self.allocate(channel.from, shape, Access::Send)?;
        block.memory.write(GUARD, payload(number, shape.len));
        let started = (self.core(channel.from)).send(channel.sender, block.range(), shape.tag);
        self.record((channel.from, false), started, vec![block])
    }

    pub fn try_recv(&mut self, channel: Channel, shapes: &[Shape]) -> Result<Request> {
        let allocate = |&shape| self.allocate(channel.to, shape, Access::SendAndReceive);
        let blocks = shapes.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let buffers = (blocks.iter().zip(shapes)).map(|(b, shape)| Ok((b.range(), shape.tag)));
        let started = self.core(channel.to).recv(channel.receiver, buffers);
        self.record((channel.to, true), started, blocks)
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
        if let Some(id) = record.id {
            let (outcome, quiet) = match self.hosts[record.host].core.protocol.status(id) {
                Status::Pending => (None, false),
                Status::Failed { error, quiet } => (Some(Err(error.clone())), quiet),
                Status::Done(sizes) => {
                    let filled = record
                        .blocks
                        .iter()
                        .zip(sizes)
                        .filter(|_| record.is_receive);
                    let messages = filled.map(|(block, &len)| block.read(len));
                    (Some(Ok(messages.collect())), true)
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

    /// Whether the network is done with a request that was not tested. Nothing is checked.
    pub fn has_ended(&self, request: Request) -> bool {
        let Record { host, id, .. } = self.records[request.0];
        let status = id.map(|id| self.hosts[host].core.protocol.status(id));
        matches!(
            status,
            Some(Status::Done(_) | Status::Failed { quiet: true, .. })
        )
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
        if let Some(id) = record.id.take() {
            core.protocol.release(id);
        }
        for block in record.blocks.drain(..) {
            block.read(block.len);
            core.retire(block.id);
            assert!(!core.is_registered(block.id), "the memory is still held");
        }
    }

    /// Drops a request in any state, deregisters its memory and frees it at once.
    pub fn abort(&mut self, request: Request) {
        let record = &mut self.records[request.0];
        let (host, blocks) = (record.host, std::mem::take(&mut record.blocks));
        let aborted = Error::new(ErrorKind::Closed, "the test aborted it");
        record.outcome.get_or_insert(Err(aborted));
        if let Some(id) = record.id.take() {
            self.core(host).protocol.release(id);
        }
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
