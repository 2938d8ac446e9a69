//! A walk through an engine's peers, channels and open requests, a few at a time.
//!
//! Opening a request reads no clock. A walk stamps each request that it sees open for the first
//! time, and the request's age counts from then.

use std::time::Duration;

use super::ids::{PeerId, ReceiverId, SenderId};
use super::peer::Peer;
use super::peers::Peers;
use super::recv_channel::RecvChannel;
use super::requests::{Request, RequestIndex, Requests};
use super::send_channel::SendChannel;
use super::wire::Identity;
use crate::stats::open::{Direction, OpenRequest, PeerName, WaitsFor, millis};
use crate::stats::{ChannelStats, Traffic};

/// How much work one slice of a walk does, where looking at a request or a channel counts 1.
const SLICE: usize = 128;

/// A request's [note](Request::note) holds these flags and, above them, the time in milliseconds at
/// which a walk first saw the request.
const IS_STAMPED: u64 = 1;
const WAS_REPORTED: u64 = 2;
const FLAG_BITS: u32 = 2;

/// What a peer that is gone had exchanged with us.
#[derive(Clone, Copy)]
pub(crate) struct Departed {
    pub identity: Identity,
    pub sent: Traffic,
    pub received: Traffic,
}

#[derive(Clone, Copy)]
enum Owner<'a> {
    Sender(&'a SendChannel),
    Receiver(&'a RecvChannel),
    Flushes(&'a Requests),
}

impl<'a> Owner<'a> {
    fn requests(self) -> &'a Requests {
        match self {
            Self::Sender(channel) => &channel.requests,
            Self::Receiver(channel) => &channel.requests,
            Self::Flushes(requests) => requests,
        }
    }

    fn describe(self, index: RequestIndex) -> OpenRequest {
        match self {
            Self::Sender(channel) => channel.describe(index),
            Self::Receiver(channel) => channel.describe(index),
            Self::Flushes(_) => OpenRequest::new(Direction::Flush, WaitsFor::Device),
        }
    }
}

/// An open request that a walk has come to.
pub(crate) struct Sighting<'a> {
    owner: Owner<'a>,
    index: RequestIndex,
    pub age: Duration,
}

impl<'a> Sighting<'a> {
    fn new(owner: Owner<'a>, index: RequestIndex, now: Duration) -> Self {
        let request = owner.requests().get(index);
        if request.note() & IS_STAMPED == 0 {
            request.set_note(millis(now) << FLAG_BITS | IS_STAMPED);
        }
        let age = Duration::from_millis(millis(now) - (request.note() >> FLAG_BITS));
        Self { owner, index, age }
    }

    pub fn direction(&self) -> Direction {
        match self.owner {
            Owner::Sender(_) => Direction::Send,
            Owner::Receiver(_) => Direction::Receive,
            Owner::Flushes(_) => Direction::Flush,
        }
    }

    /// Marks the request as warned of. Returns true the first time for each request.
    pub fn mark_reported(&self) -> bool {
        let request = self.owner.requests().get(self.index);
        let note = request.note();
        request.set_note(note | WAS_REPORTED);
        note & WAS_REPORTED == 0
    }

    /// Describes the request, except for its peer. This searches the channel's queues, so it is
    /// slow.
    pub fn describe(&self) -> OpenRequest {
        OpenRequest {
            age_millis: millis(self.age),
            ..self.owner.describe(self.index)
        }
    }
}

/// What a walk shows peers, channels and requests to. A method that returns a number tells how much
/// work it has done, in the units of [`SLICE`].
pub(crate) trait Visitor<R> {
    /// The channels and requests that follow are this peer's. With `None`, the engine's flushes
    /// follow.
    fn begin(&mut self, peer: Option<&Peer<R>>);
    fn channel(&mut self, _: Direction, _: ChannelStats) {}
    fn request(&mut self, sighting: Sighting<'_>) -> usize;
    /// The peer, or the flushes, have been shown in full. Not called for a peer that was freed
    /// between two slices.
    fn end(&mut self, peer: Option<&Peer<R>>) -> usize;
}

/// Where a walk has got to.
#[derive(Default)]
pub(crate) struct Walk {
    /// The index of the current peer. The flushes come after the last peer.
    position: u32,
    /// What [`Visitor::begin`] was last called for: a peer, or `Some(None)` for the flushes.
    begun: Option<Option<PeerId>>,
    /// The current channel: twice its index for a sender, and one more than that for a receiver.
    channel: u32,
    request: usize,
}

impl Walk {
    /// Does one slice, and returns whether more are left.
    pub fn step<R>(
        &mut self,
        (peers, flushes): (&Peers<R>, &Requests),
        now: Duration,
        visitor: &mut impl Visitor<R>,
    ) -> bool {
        let mut work = 0;
        while work < SLICE {
            let peer = peers.table.value_at(self.position);
            if peer.is_none() && self.position < peers.table.span() {
                (self.position, work) = (self.position + 1, work + 1);
                continue;
            }
            let id = peer.map(Peer::id);
            if self.begun.replace(id) != Some(id) {
                (self.channel, self.request) = (0, 0);
                visitor.begin(peer);
            }
            let is_through = match peer {
                Some(peer) => self.visit_channels(peer, now, visitor, &mut work),
                None => self.visit_requests(Owner::Flushes(flushes), now, visitor, &mut work),
            };
            if is_through {
                work += 1 + visitor.end(peer);
                self.position += 1;
                if peer.is_none() {
                    return false;
                }
            }
        }
        true
    }

    fn visit_channels<R>(
        &mut self,
        peer: &Peer<R>,
        now: Duration,
        visitor: &mut impl Visitor<R>,
        work: &mut usize,
    ) -> bool {
        let (senders, receivers) = (&peer.channels.senders, &peer.channels.receivers);
        while self.channel < 2 * senders.span().max(receivers.span()) {
            let index = self.channel / 2;
            let found = match self.channel % 2 {
                0 => (senders.value_at(index))
                    .map(|it| (Owner::Sender(it), Direction::Send, it.stats())),
                _ => (receivers.value_at(index))
                    .map(|it| (Owner::Receiver(it), Direction::Receive, it.stats())),
            };
            if let Some((owner, direction, stats)) = found {
                if !self.visit_requests(owner, now, visitor, work) {
                    return false;
                }
                visitor.channel(direction, stats);
            }
            (self.channel, self.request) = (self.channel + 1, 0);
            *work += 1;
            if *work >= SLICE {
                return false;
            }
        }
        true
    }

    fn visit_requests<R>(
        &mut self,
        owner: Owner<'_>,
        now: Duration,
        visitor: &mut impl Visitor<R>,
        work: &mut usize,
    ) -> bool {
        for (index, request) in owner.requests().iter_from(self.request) {
            if *work >= SLICE {
                return false;
            }
            if is_open(request) {
                *work += visitor.request(Sighting::new(owner, index, now));
            }
            self.request += 1;
            *work += 1;
        }
        true
    }
}

fn is_open(request: &Request) -> bool {
    request.is_pending() && request.parts() > 0
}

impl Identity {
    pub(crate) fn name(&self) -> PeerName {
        let (host, pid) = (self.host(), self.pid.get());
        let space = crc32fast::hash(format!("{host} {}", self.pid_space).as_bytes());
        let process = format!("{space:08x}-{pid}");
        PeerName { host, pid, process }
    }
}

impl<R> Peer<R> {
    /// How long nothing has come from the peer, if its heartbeat is overdue.
    pub fn silent_millis(&self, now: Duration) -> Option<u64> {
        let is_silent = self.is_usable() && self.liveness.is_unresponsive(now);
        is_silent.then(|| millis(self.liveness.silence(now)))
    }

    /// Why one of the peer's requests is still open.
    pub fn cause(&self, mut request: OpenRequest, now: Duration) -> String {
        request.peer_silent_millis = self.silent_millis(now);
        request.cause(format_args!("peer {}", self.outbox.terms.name))
    }

    fn explain(&self, owner: Owner<'_>, request: &Request, now: Duration) -> Option<String> {
        let mut all = owner.requests().iter_from(0);
        let (index, _) = all.find(|(_, it)| std::ptr::eq(*it, request) && is_open(it))?;
        let request = owner.describe(index);
        let title = request.title();
        Some(format!("it is {title}, and {}", self.cause(request, now)))
    }
}

impl<R> Peers<R> {
    /// Says what a send is and what it waits for. `None` if the send has ended.
    pub fn explain_send(&self, id: SenderId, request: &Request, now: Duration) -> Option<String> {
        let peer = self.table.get(id.peer)?;
        let owner = Owner::Sender(peer.channels.senders.get(id.entry)?);
        peer.explain(owner, request, now)
    }

    /// Like [`Peers::explain_send`], for a receive.
    pub fn explain_receive(
        &self,
        id: ReceiverId,
        request: &Request,
        now: Duration,
    ) -> Option<String> {
        let peer = self.table.get(id.peer)?;
        let owner = Owner::Receiver(peer.channels.receivers.get(id.entry)?);
        peer.explain(owner, request, now)
    }
}
