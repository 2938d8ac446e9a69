//! Round trips and bursts between two processes, with eager on and off.
//!
//! These use the safe API, whose buffers are passed by value. Criterion follows them from
//! commit to commit; `fabwire bench` makes the careful comparison within one run.

mod peer;

use criterion::{BenchmarkId, Criterion, Throughput};
use fabwire::{Buffer, Config, ErrorKind, Frozen, Message, Receiver, Request, Sender};
use peer::{Peer, Result, TIMEOUT};

const SIZES: [usize; 5] = [0, 8, 8 << 10, 64 << 10, 1 << 20];
const LARGEST: usize = 1 << 20;
const BURST: usize = 8;

/// One end's channels and buffers. Both ends always have [`BURST`] receives posted.
struct End {
    sender: Sender,
    receiver: Receiver,
    source: Frozen,
    sends: Vec<Request<Frozen>>,
    receives: std::collections::VecDeque<Request<Message<Buffer>>>,
}

impl End {
    fn new(peer: &Peer) -> Result<Self> {
        let (sender, receiver) = peer.pair()?;
        let post = |_| -> fabwire::Result<_> { Ok(receiver.recv(peer.engine.alloc(LARGEST)?, 0)?) };
        Ok(Self {
            receives: (0..BURST).map(post).collect::<fabwire::Result<_>>()?,
            sends: Vec::with_capacity(BURST),
            source: peer.engine.alloc(LARGEST)?.freeze(),
            sender,
            receiver,
        })
    }

    fn send(&mut self, len: usize, count: usize) -> fabwire::Result<()> {
        for _ in 0..count {
            self.sends
                .push(self.sender.send(self.source.clone(), len, 0)?);
        }
        self.sends
            .drain(..)
            .try_for_each(|mut send| send.wait(TIMEOUT).map(drop))
    }

    /// The length of the next message.
    fn receive(&mut self) -> fabwire::Result<usize> {
        let message = self.receives[0].wait(TIMEOUT)?;
        self.receives[0] = self.receiver.recv(message.buffer, 0)?;
        self.receives.rotate_left(1);
        Ok(message.len)
    }

    /// Sends `count` messages, and takes the answer to each.
    fn exchange(&mut self, len: usize, count: usize) -> fabwire::Result<()> {
        self.send(len, count)?;
        for _ in 0..count {
            assert_eq!(self.receive()?, len);
        }
        Ok(())
    }
}

/// Answers each message with one of the same length, until the other process closes.
fn echo(limit: usize) -> Result<()> {
    let peer = Peer::answer(peer::open(Config::from_env()?.eager_max_size(limit))?)?;
    let mut end = End::new(&peer)?;
    loop {
        match end.receive().and_then(|len| end.send(len, 1)) {
            Err(error) if error.kind() == ErrorKind::PeerClosed => return Ok(()),
            result => result?,
        }
    }
}

fn main() -> Result<()> {
    if let Some(limit) = peer::argument() {
        return echo(limit);
    }
    let mut criterion = Criterion::default().configure_from_args();
    for (name, limit) in [("on", 8192), ("off", 0)] {
        let engine = peer::open(Config::from_env()?.eager_max_size(limit))?;
        let peer = Peer::start(engine, limit)?;
        let mut end = End::new(&peer)?;
        for (group, count) in [("round trip", 1), ("burst of 8", BURST)] {
            let mut group = criterion.benchmark_group(group);
            for len in SIZES {
                group.throughput(Throughput::Elements(2 * count as u64));
                group.bench_function(BenchmarkId::new(name, len), |bencher| {
                    bencher.iter(|| end.exchange(len, count).expect("the exchange failed"));
                });
            }
        }
    }
    criterion.final_summary();
    Ok(())
}
