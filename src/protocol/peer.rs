//! Another engine: its state, which the submodules change.
//!
//! Every channel between two engines shares one sequence of packets in each direction.

mod ending;
mod input;
mod output;
mod timers;

use std::time::Duration;

use arrayvec::ArrayVec;
use zerocopy::FromZeros;

use super::channels::Channels;
use super::checkpoints::Incoming;
use super::common::Common;
use super::ids::PeerId;
use super::limits::MAX_RAILS;
use super::liveness::Liveness;
use super::outbox::Outbox;
use super::recv_channel::{Delivery, RecvChannel};
use super::terms::Terms;
use super::window::Window;
use super::wire::{Address, Header, Identity, WIRE_VERSION, kind};

/// How soon a hello or an abort packet is repeated. The gap doubles up to the longest.
const FIRST_REPEAT: Duration = Duration::from_millis(100);
const LONGEST_REPEAT: Duration = Duration::from_secs(4);

/// A peer that has ended is kept this long, so that removing its address from the provider does not
/// cut off our last packet.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// The peer has said goodbye. Our answer is the last thing that we send.
    Answering,
    /// The peer's hello has yet to come.
    Opening,
    /// We have lost the peer. It may still live and have writes under way, so while it could reach
    /// our memory we keep sending it abort packets. How those fail can prove that it is gone.
    Failed,
    Ended,
}

/// An eager message that has met its buffer.
pub(crate) struct Arrival<'a> {
    pub receiver: &'a RecvChannel,
    pub delivery: Delivery,
    pub payload: &'a [u8],
}

/// Another engine, as this engine knows it. `R` is whatever the engine keeps for each peer.
pub(crate) struct Peer<R> {
    id: PeerId,
    state: State,
    pub route: R,
    pub outbox: Outbox,
    pub channels: Channels,
    pub liveness: Liveness,
    window: Window,
    incoming: Incoming,
    /// The header of our packets to the peer, except for the sequence number and the
    /// acknowledgement.
    header: Header,
    /// The nonce that we gave the peer, which its packets must carry.
    nonce: u64,
    engine: u64,
    identity: Identity,
    /// The peer's address on each rail in use, and the text of those that the engine has described.
    addresses: ArrayVec<Address, MAX_RAILS>,
    address_names: Vec<String>,
    /// A bit for each rail on which a signal is due: a hello, a heartbeat or an abort packet.
    signals: u8,
    /// `Some` while our hello is due, with the nonce of the peer's hello that it answers, or 0.
    hello: Option<u64>,
    /// When the hello or the abort packet is next repeated, and the gap before that repeat.
    repeat: (Duration, Duration),
    /// When the peer was lost or ended, or when a caller last began to wait for proof that it is
    /// gone.
    ended_at: Duration,
    /// When the timers run next.
    timer: Duration,
    /// The next sequence numbers to send and to receive, as of the timers' last run. If they have
    /// not moved since, the peer is idle.
    last_numbers: (u32, u32),
}

impl<R: Default> Peer<R> {
    pub(super) fn new(
        (id, nonce): (PeerId, u64),
        (engine, identity, address): (u64, Identity, Address),
        common: &mut Common,
    ) -> Self {
        let (local, now) = (&common.local, common.now);
        let mut peer = Self {
            id,
            state: State::Opening,
            route: R::default(),
            outbox: Outbox::new(id, Terms::before_hello(local, &identity)),
            channels: Channels::default(),
            liveness: Liveness::new(local.peer_timeout, now),
            window: Window::new(local.window),
            incoming: Incoming::default(),
            header: Header::new_zeroed(),
            nonce,
            engine,
            identity,
            addresses: ArrayVec::from_iter([address]),
            address_names: Vec::new(),
            signals: 0,
            hello: None,
            repeat: (now + 2 * FIRST_REPEAT, 2 * FIRST_REPEAT),
            ended_at: now,
            timer: Duration::MAX,
            last_numbers: (0, 0),
        };
        (peer.header.version, peer.header.kind) = (WIRE_VERSION, kind::FRAMES);
        peer.schedule(peer.repeat.0, common);
        peer
    }
}

impl<R> Peer<R> {
    #[inline]
    pub fn id(&self) -> PeerId {
        self.id
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The first rail's address, as a person would write it.
    pub fn address_name(&self) -> &str {
        self.address_names.first().map_or("", String::as_str)
    }

    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    /// Stores the text of the next rail's address. The first rail's goes into the peer's name.
    pub fn name_address(&mut self, text: String) {
        if self.address_names.is_empty() {
            let Identity { pid, .. } = self.identity;
            self.outbox.terms.name = format!("{} (pid {pid}, {text})", self.identity.host());
        }
        self.address_names.push(text);
    }

    pub(super) fn engine(&self) -> u64 {
        self.engine
    }

    /// Our nonce, and the peer's. The peer's is 0 until its hello has come.
    pub(super) fn nonces(&self) -> (u64, u64) {
        (self.nonce, self.header.nonce.get())
    }

    pub(super) fn is_opening(&self) -> bool {
        self.state == State::Opening
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.state == State::Open
    }

    /// Whether frames may go to the peer.
    #[inline]
    pub fn is_talking(&self) -> bool {
        matches!(self.state, State::Open | State::Answering)
    }

    /// Whether channels can use the peer, now or once its hello has come.
    pub fn is_usable(&self) -> bool {
        matches!(self.state, State::Open | State::Opening)
    }

    /// Whether the peer is lost or has said goodbye, and we have nothing but abort packets left to
    /// send.
    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Failed | State::Ended)
    }

    /// Whether the peer [is over](Self::is_over), and our last packet has had time to leave.
    pub fn has_long_been_over(&self, now: Duration) -> bool {
        self.is_over() && now - self.ended_at >= LINGER
    }

    /// Whether the peer can be forgotten: no channel refers to it either.
    pub fn is_finished(&self, now: Duration) -> bool {
        self.channels.len() == 0 && self.has_long_been_over(now)
    }
}
