//! Random sends, receives, cancellations and probes on one channel, beside a plain model: each
//! message of a tag is received exactly once, and in order.

use std::collections::VecDeque;

use fastrand::Rng;

use super::cluster::{Channel, Cluster, Options, TIMEOUT};
use super::properties::for_random_seeds;
use super::requests::{Request, Shape, host, payload};
use super::{LARGE, LIMIT, assert_error, on_every_provider};
use crate::error::ErrorKind;
use crate::fabric::simulated::{Profile, Weather};
use crate::protocol::Lifetime;
use crate::protocol::limits::MAX_GROUP;

const TAGS: usize = 2;

/// Any message fits any buffer, because a cancellation decides which one it gets.
const CAPACITY: usize = 70_000;

#[derive(Clone, Copy, PartialEq)]
enum Habit {
    /// Receives are only cancelled, so they may be in device memory.
    Cancels,
    /// All open receives are dropped at once, as by `select!`.
    AbandonsAll,
    /// One receive is dropped while later ones stay open, and may get later messages first.
    AbandonsAny,
}

struct Receive {
    request: Request,
    number: u64,
    tags: Vec<u32>,
}

struct Program {
    cluster: Cluster,
    channel: Channel,
    rng: Rng,
    habit: Habit,
    has_device: bool,
    sends: Vec<Request>,
    sent: [Vec<Vec<u8>>; TAGS],
    received: [Vec<Vec<u8>>; TAGS],
    open: VecDeque<Receive>,
    posted: u64,
}

impl Program {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let profile = Profile::ALL[rng.usize(..Profile::ALL.len())]();
        let has_device = profile.capabilities.cuda && rng.bool();
        let mut cluster = Cluster::new(seed, profile, Weather::random(&mut rng));
        let options = Options {
            force_write_done: rng.u8(..8) == 0,
            ..Options::limit([0, 0, 100, LIMIT, 256 << 10][rng.usize(..5)]).rails(rng.usize(1..=2))
        };
        let (from, to) = (cluster.open(options), cluster.open(options));
        let (sends, sent, received, open, posted) = Default::default();
        Self {
            channel: cluster.connect(from, to),
            cluster,
            habit: [Habit::Cancels, Habit::AbandonsAll, Habit::AbandonsAny][rng.usize(..3)],
            rng,
            has_device,
            sends,
            sent,
            received,
            open,
            posted,
        }
    }

    fn shape(&mut self, len: usize, tag: u32, may_be_on_device: bool) -> Shape {
        let on_device = may_be_on_device && self.has_device && self.rng.u8(..4) == 0;
        Shape {
            on_device,
            len,
            tag,
        }
    }

    fn send(&mut self) {
        let len = [0, 8, 8, 8, 100, 101, 3000, LIMIT + 1, CAPACITY][self.rng.usize(..9)];
        let (tag, number) = (self.rng.usize(..TAGS), self.sends.len());
        let shape = self.shape(len, tag as u32, true);
        self.sends
            .push(self.cluster.send(self.channel, number, shape));
        self.sent[tag].push(payload(number, len).into());
    }

    fn post(&mut self, tags: Vec<u32>, len: usize, may_be_on_device: bool) {
        let shapes = Vec::from_iter(
            tags.iter()
                .map(|&tag| self.shape(len, tag, may_be_on_device)),
        );
        let request = self.cluster.try_recv(self.channel, &shapes).unwrap();
        let number = self.posted;
        self.posted += 1;
        self.open.push_back(Receive {
            request,
            number,
            tags,
        });
    }

    /// Takes the results of the oldest receives that have ended.
    fn collect(&mut self) {
        while let Some(oldest) = self.open.front()
            && let Some(messages) = self.cluster.messages(oldest.request)
        {
            for (&tag, message) in oldest.tags.iter().zip(messages) {
                self.received[tag as usize].extend(message);
            }
            self.open.pop_front();
        }
    }

    fn abandon(&mut self, position: usize) {
        let Receive {
            request,
            number,
            tags,
        } = self.open.remove(position).unwrap();
        let lifetime = Lifetime {
            posted: number,
            abandoned: self.posted,
        };
        self.cluster.abandon(request, lifetime, &tags);
    }

    /// Leaves no receive open.
    fn give_up(&mut self) {
        while !self.open.is_empty() && self.habit != Habit::Cancels {
            let position = self.rng.usize(..self.open.len());
            self.abandon(position);
        }
        self.open
            .iter()
            .for_each(|it| self.cluster.cancel(it.request));
    }

    fn probe(&mut self) -> Option<(u32, usize)> {
        self.cluster
            .core(self.channel.to)
            .probe(self.channel.receiver)
            .unwrap()
    }

    fn step(&mut self) {
        let chosen = self.rng.choice(0..self.open.len());
        match (self.rng.u8(..20), chosen) {
            (0..5, _) => (0..self.rng.usize(1..4)).for_each(|_| self.send()),
            (5..9, _) => {
                let count = [1, 1, 2, MAX_GROUP][self.rng.usize(..4)];
                let tags = Vec::from_iter((0..count).map(|_| self.rng.u32(..TAGS as u32)));
                self.post(tags, CAPACITY, self.habit == Habit::Cancels);
            }
            (9 | 10, Some(position)) => self.cluster.cancel(self.open[position].request),
            (11, Some(position)) if self.habit == Habit::AbandonsAny => self.abandon(position),
            (11 | 12, _) => self.give_up(),
            (13, _) => self.collect(),
            (14, _) if self.rng.u8(..4) == 0 => _ = self.probe(),
            (15 | 16, _) => {
                let core = self.cluster.core(self.rng.usize(..2));
                core.poll();
                core.follow_changes();
            }
            _ => (0..self.rng.usize(1..6)).for_each(|_| _ = self.cluster.poll()),
        }
    }

    /// Receives what is left, each message into a buffer of just the length that a probe gives.
    fn drain(&mut self) {
        self.give_up();
        self.probe();
        loop {
            self.cluster.settle();
            self.collect();
            assert!(self.open.is_empty(), "a receive or a cancellation hangs");
            let Some((tag, len)) = self.probe() else {
                return;
            };
            self.post(vec![tag], len, true);
            self.cluster.settle();
            self.collect();
            assert_eq!(self.received[tag as usize].last().unwrap().len(), len);
        }
    }
}

#[test]
fn no_cancellation_loses_repeats_or_reorders_a_message() {
    for_random_seeds(|seed| {
        let mut program = Program::new(seed);
        (0..program.rng.usize(1..40)).for_each(|_| program.step());
        program.drain();
        let Program {
            mut cluster,
            channel,
            mut sent,
            mut received,
            ..
        } = program;
        if program.habit == Habit::AbandonsAny {
            sent.iter_mut()
                .chain(&mut received)
                .for_each(|messages| messages.sort());
        }
        let lengths = |all: &[Vec<Vec<u8>>; TAGS]| {
            all.each_ref()
                .map(|it| Vec::from_iter(it.iter().map(Vec::len)))
        };
        assert_eq!(lengths(&received), lengths(&sent));
        assert!(received == sent, "the bytes differ");
        for send in program.sends {
            cluster.wait(send).unwrap();
        }
        cluster.close(channel);
        cluster.settle();
        (0..2).for_each(|host| cluster.assert_empty(host));
    });
}

#[test]
fn either_end_may_close_at_any_moment_of_a_cancellation() {
    for_random_seeds(|seed| {
        let mut program = Program::new(seed);
        (0..program.rng.usize(1..30)).for_each(|_| program.step());
        let Program {
            mut cluster,
            channel,
            mut rng,
            ..
        } = program;
        let sender_first = rng.bool();
        for closes_sender in [sender_first, !sender_first] {
            match closes_sender {
                true => cluster.close_sender(channel.from, channel.sender),
                false => cluster.close_receiver(channel.to, channel.receiver),
            }
            (0..rng.usize(..8)).for_each(|_| _ = cluster.poll());
        }
        cluster.settle();
        let receives = program.open.iter().map(|it| it.request);
        for request in receives.chain(program.sends) {
            assert!(cluster.is_freed(request), "a request hangs");
        }
        for host in 0..2 {
            cluster.assert_empty(host);
            assert_eq!(cluster.core(host).stats().packets_dropped, 0);
        }
    });
}

#[test]
fn receives_that_are_dropped_together_give_their_messages_back_in_order() {
    on_every_provider(&[0], |cluster, channel, _| {
        let lifetime = |posted, abandoned| Lifetime { posted, abandoned };
        let receives = [(); 3].map(|()| cluster.recv(channel, host(8)));
        (0..2).for_each(|number| _ = cluster.send(channel, number, host(8)));
        cluster.settle();
        // The fourth is deferred behind the third, and open while the first two are dropped.
        cluster.abandon(receives[2], lifetime(2, 3), &[0]);
        let fourth = cluster.recv(channel, host(8));
        cluster.abandon(receives[0], lifetime(0, 4), &[0]);
        cluster.abandon(receives[1], lifetime(1, 4), &[0]);
        cluster.abandon(fourth, lifetime(3, 4), &[0]);
        for number in 0..2 {
            let receive = cluster.recv(channel, host(8));
            cluster.expect(receive, number, 8);
        }
    });
}

#[test]
fn cancelled_receives_never_fill_the_channel() {
    on_every_provider(&[0, LIMIT], |cluster, channel, _| {
        for _ in 0..1100 {
            let receive = cluster.recv(channel, host(8));
            cluster.cancel(receive);
            cluster.wait(receive).unwrap();
            assert_eq!(cluster.messages(receive), Some(vec![None]));
        }
        cluster.exchange(channel, host(8), host(8));
    });
}

#[test]
fn a_receive_behind_an_abandoned_one_fails_with_a_lost_peer() {
    on_every_provider(&[0], |cluster, channel, _| {
        let first = cluster.recv(channel, host(LARGE));
        cluster.settle();
        cluster.kill(channel.from);
        cluster.abandon(
            first,
            Lifetime {
                posted: 0,
                abandoned: 1,
            },
            &[0],
        );
        let second = cluster.recv(channel, host(LARGE));
        cluster.run_until(2 * TIMEOUT, |cluster| cluster.test(second).is_some());
        assert_error(cluster.wait(second).err(), ErrorKind::PeerLost, &["host0"]);
        assert!(cluster.is_freed(second), "it was never advertised");
    });
}

#[test]
fn a_probe_gives_the_messages_of_a_closed_sender_and_then_its_close() {
    on_every_provider(&[LIMIT], |cluster, channel, _| {
        let probe = |cluster: &mut Cluster| cluster.core(channel.to).probe(channel.receiver);
        assert_eq!(probe(cluster).unwrap(), None);
        cluster.settle();
        cluster.send(channel, 0, host(LARGE).tagged(1));
        cluster.send(channel, 1, host(5).tagged(2));
        cluster.settle();
        assert_eq!(probe(cluster).unwrap(), Some((1, LARGE)));
        cluster.close_sender(channel.from, channel.sender);
        cluster.settle();
        assert_eq!(probe(cluster).unwrap(), Some((2, 5)));
        let receive = cluster.recv(channel, host(5).tagged(2));
        cluster.expect(receive, 1, 5);
        assert_error(probe(cluster).err(), ErrorKind::PeerClosed, &["host0"]);
    });
}
