//! The two ends of a connection between ranks, each with a few staging buffers that it uses
//! in turn, as NCCL's proxy does.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, ensure};
use fabwire::{Buffer, Engine, ErrorKind, Handle, Message, Receiver, Request, Sender};

use crate::launch::Team;

/// Slices in flight on one connection.
pub const DEPTH: usize = 4;
const TAG: u32 = 0;
/// How long a wait lasts before it asks whether all ranks are still there.
const ROLL_CALL: Duration = Duration::from_millis(500);

/// How a rank waits for the others.
#[derive(Clone, Copy)]
pub struct Watch<'a> {
    pub team: &'a Team,
    /// The longest wait for one message.
    pub patience: Duration,
}

impl Watch<'_> {
    /// Repeats `wait` while it times out. The bootstrap knows of a dead rank sooner than the
    /// engine does, and also of one that is not our neighbour.
    fn wait<T>(self, mut wait: impl FnMut(Duration) -> fabwire::Result<T>) -> anyhow::Result<T> {
        let mut waited = Duration::ZERO;
        loop {
            match wait(ROLL_CALL) {
                Err(error) if error.kind() == ErrorKind::TimedOut => self.team.check()?,
                outcome => return Ok(outcome?),
            }
            waited += ROLL_CALL;
            ensure!(
                waited < self.patience,
                "nothing for {waited:?}; see --timeout"
            );
        }
    }
}

/// Connects each rank to those 1 to `reach` places after it, with buffers of `capacity` bytes.
pub fn connect<'a>(
    watch: Watch<'a>,
    engine: &Engine,
    reach: usize,
    capacity: usize,
) -> anyhow::Result<Vec<(Outlet<'a>, Inlet<'a>)>> {
    let team = watch.team;
    let (rank, ranks) = (team.rank(), team.size());
    let buffers = || -> fabwire::Result<_> { (0..DEPTH).map(|_| engine.alloc(capacity)).collect() };
    let link = |distance: usize| {
        let (to, from) = ((rank + distance) % ranks, (rank + ranks - distance) % ranks);
        let listener = engine.listen()?;
        let handles = team.all_gather(&listener.handle().to_bytes())?;
        let mut connecting = engine.connect(&Handle::from_bytes(&handles[to])?)?;
        let sender = watch.wait(|time| connecting.wait(time));
        let outlet = Outlet {
            watch,
            peer: to,
            sender: sender.with_context(|| format!("cannot connect to rank {to}"))?,
            free: buffers()?,
            open: VecDeque::new(),
        };
        let inlet = Inlet {
            watch,
            peer: from,
            receiver: watch.wait(|time| listener.wait(time))?,
            free: buffers()?,
            open: VecDeque::new(),
            unposted: 0,
        };
        Ok((outlet, inlet))
    };
    (1..=reach).map(link).collect()
}

pub struct Outlet<'a> {
    watch: Watch<'a>,
    pub peer: usize,
    sender: Sender,
    free: Vec<Buffer>,
    open: VecDeque<Request<Buffer>>,
}

impl Outlet<'_> {
    /// Sends a copy of `slice`, first waiting for a buffer if all are in flight.
    pub fn send(&mut self, slice: &[u8]) -> anyhow::Result<()> {
        let mut buffer = loop {
            match self.free.pop() {
                Some(buffer) => break buffer,
                None => self.finish_oldest()?,
            }
        };
        buffer[..slice.len()].copy_from_slice(slice);
        let request = self.sender.send(buffer, slice.len(), TAG);
        let request = request.map_err(|refused| refused.error);
        self.open.push_back(request.with_context(|| self.task())?);
        Ok(())
    }

    /// Waits until every send has completed.
    pub fn drain(&mut self) -> anyhow::Result<()> {
        (0..self.open.len()).try_for_each(|_| self.finish_oldest())
    }

    fn finish_oldest(&mut self) -> anyhow::Result<()> {
        let mut request = self.open.pop_front().context("no send is open")?;
        let buffer = self.watch.wait(|time| request.wait(time));
        self.free.push(buffer.with_context(|| self.task())?);
        Ok(())
    }

    fn task(&self) -> String {
        format!("sending to rank {}", self.peer)
    }
}

pub struct Inlet<'a> {
    watch: Watch<'a>,
    pub peer: usize,
    receiver: Receiver,
    free: Vec<Buffer>,
    open: VecDeque<Request<Message<Buffer>>>,
    /// Slices that are expected and have no receive yet.
    unposted: usize,
}

impl Inlet<'_> {
    /// Starts an operation of `slices` messages. No receive is posted ahead of its operation,
    /// so a rank that comes late keeps its senders waiting unless they send eagerly.
    pub fn expect(&mut self, slices: usize) -> anyhow::Result<()> {
        self.unposted += slices;
        while self.unposted > 0
            && let Some(buffer) = self.free.pop()
        {
            let request = self.receiver.recv(buffer, TAG);
            let request = request.map_err(|refused| refused.error);
            self.open.push_back(request.with_context(|| self.task())?);
            self.unposted -= 1;
        }
        Ok(())
    }

    /// Waits for the next slice, which must have `len` bytes, and lends it to `consume`.
    pub fn receive(&mut self, len: usize, consume: impl FnOnce(&[u8])) -> anyhow::Result<()> {
        let peer = self.peer;
        let mut request = self.open.pop_front().context("no slice is expected")?;
        let message = self.watch.wait(|time| request.wait(time));
        let message = message.with_context(|| self.task())?;
        ensure!(
            message.len == len,
            "rank {peer} sent a slice of {} bytes where one of {len} was due",
            message.len
        );
        consume(&message.buffer[..len]);
        self.free.push(message.buffer);
        self.expect(0)
    }

    fn task(&self) -> String {
        format!("receiving from rank {}", self.peer)
    }
}
