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

/// A peer that has ended stays this long, so that forgetting its address cuts off no last packet.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// The peer has said goodbye. Our answer is the last thing that we send.
    Answering,
    /// The peer's hello has yet to come.
    Opening,
    /// Given up. The peer may live and have writes under way, so while it could reach our memory
    /// we keep sending aborts: their fate is how we learn that it is gone.
    Failed,
    Ended,
}

/// An eager message that has met its buffer.
pub(crate) struct Arrival<'a> {
    pub receiver: &'a RecvChannel,
    pub delivery: Delivery,
    pub payload: &'a [u8],
}

/// `R` is whatever the engine keeps for each peer.
pub(crate) struct Peer<R> {
    id: PeerId,
    state: State,
    pub route: R,
    pub outbox: Outbox,
    pub channels: Channels,
    pub liveness: Liveness,
    window: Window,
    incoming: Incoming,
    /// What our packets start with, but for the numbers.
    header: Header,
    /// What the peer's packets must carry.
    nonce: u64,
    engine: u64,
    identity: Identity,
    /// One for each rail in use, with the text of those that the engine has described.
    addresses: ArrayVec<Address, MAX_RAILS>,
    address_names: Vec<String>,
    /// A bit for each rail on which a packet without frames is due.
    signals: u8,
    /// `Some` while a hello is due, with the nonce of the hello that it answers.
    hello: Option<u64>,
    /// When the hello or the abort is repeated, and the gap before that.
    repeat: (Duration, Duration),
    /// When the peer failed or ended, or a caller began to wait for proof of that.
    ended_at: Duration,
    /// When the timers run next.
    timer: Duration,
    /// The packet numbers at the last run, by which an idle peer is known.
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

    /// Takes the next rail's address as a person would write it.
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

    /// Whether the peer has failed or said goodbye, and we have nothing but aborts left to say.
    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Failed | State::Ended)
    }

    /// Whether no channel refers to the peer, and our last packet has had time to leave.
    pub fn is_finished(&self, now: Duration) -> bool {
        self.channels.len() == 0 && self.is_over() && now - self.ended_at >= LINGER
    }
}
