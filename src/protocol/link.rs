//! One ordered stream of frames in each direction between two engines.
//!
//! Every channel between the two shares it, so their frames share packets.

use std::time::Duration;

use arrayvec::ArrayVec;
use zerocopy::{FromZeros, IntoBytes};

use super::Local;
use super::frame::{Frame, Reassembler};
use super::limits::{CONTROL_PACKET_SIZE, MAX_RAILS};
use super::liveness::{Liveness, Verdict};
use super::outbox::Outbox;
use super::table::Id;
use super::window::Window;
use super::wire::{Address, HEADER_LEN, Header, Hello, Identity, WIRE_VERSION, kind};
use crate::error::{Error, ErrorKind};

pub(crate) type LinkId = Id<Link>;

/// How soon a failed link repeats its abort packet. The gap doubles each time.
const FIRST_ABORT_GAP: Duration = Duration::from_millis(100);

pub(super) enum State {
    /// The peer's hello has yet to come.
    Opening,
    Open,
    /// We said goodbye and wait for the answer.
    Leaving,
    /// The peer said goodbye. Our answer is the last thing that we send.
    Answering,
    Ended,
    /// Given up. The peer may live and have writes under way, so while it could reach our
    /// memory we keep sending aborts: their refusal is how we learn that it is gone.
    Failed {
        due: bool,
        gap: Duration,
        waited: Duration,
    },
}

/// A packet for the provider.
pub(crate) struct Transmit<'a> {
    pub bytes: &'a [u8],
    pub rail: usize,
}

pub(crate) struct Link {
    pub(super) id: LinkId,
    pub(super) state: State,
    pub(super) nonce: u64,
    pub(super) peer_engine: u64,
    pub(super) peer_nonce: u64,
    peer_link: u32,
    identity: Identity,
    /// The peer's host, process and address.
    pub(super) name: String,
    /// One for each rail in use.
    addresses: ArrayVec<Address, MAX_RAILS>,
    packet_size: usize,
    write_data: bool,
    /// Our hello, until the provider takes it.
    hello: Option<Vec<u8>>,
    pub(super) window: Window,
    pub(super) outbox: Outbox,
    pub(super) reassembler: Reassembler,
    pub(super) liveness: Liveness,
    /// Our writes with CQ data that have completed here.
    pub(super) writes_completed: u64,
    /// The senders and receivers that refer to this link.
    pub(super) channels: usize,
    /// Whether it is on the list of links with something to send.
    pub(super) listed: bool,
    /// Whether the peer's endpoint is known to be closed.
    pub(super) fenced: bool,
}

impl Link {
    pub(super) fn new(
        id: LinkId,
        nonce: u64,
        local: &Local,
        (peer_engine, identity, address): (u64, Identity, Address),
        described: &str,
    ) -> Self {
        Self {
            id,
            state: State::Opening,
            nonce,
            peer_engine,
            peer_nonce: 0,
            peer_link: 0,
            identity,
            name: format!("{} (pid {}, {described})", identity.host(), identity.pid),
            addresses: ArrayVec::from_iter([address]),
            packet_size: CONTROL_PACKET_SIZE,
            write_data: false,
            hello: None,
            window: Window::default(),
            outbox: Outbox::default(),
            reassembler: Reassembler::default(),
            liveness: Liveness::new(local.peer_timeout),
            writes_completed: 0,
            channels: 0,
            listed: false,
            fenced: false,
        }
    }

    /// The peer's address on each rail in use.
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Whether both sides can use remote CQ data.
    pub fn has_write_data(&self) -> bool {
        self.write_data
    }

    pub fn silence(&self) -> Duration {
        self.liveness.silence()
    }

    /// Whether channels can use it, now or once it has opened.
    pub(super) fn is_usable(&self) -> bool {
        matches!(self.state, State::Opening | State::Open | State::Leaving)
    }

    /// Whether frames flow both ways.
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open | State::Leaving)
    }

    /// Whether it is open, or still owes its peer the answer to a goodbye.
    pub fn is_talking(&self) -> bool {
        self.is_open() || matches!(self.state, State::Answering)
    }

    /// Whether nothing refers to it and it has nothing left to say.
    pub fn is_finished(&self) -> bool {
        self.channels == 0 && matches!(self.state, State::Ended | State::Failed { .. })
    }

    pub fn is_fenced(&self) -> bool {
        self.fenced
    }

    pub(super) fn lost(&self, cause: impl std::fmt::Display) -> Error {
        let verb = match self.state {
            State::Opening => "cannot reach",
            _ => "lost",
        };
        let message = format!("{verb} peer {}: {cause}", self.name);
        Error::new(ErrorKind::PeerLost, message)
    }

    pub(super) fn queue_hello(&mut self, local: &Local, reply_to: u64) {
        let header = Header {
            version: WIRE_VERSION,
            kind: kind::HELLO,
            nonce: self.peer_engine.into(),
            ..Header::new_zeroed()
        };
        let millis = |timeout: Duration| timeout.as_millis().clamp(1, u32::MAX.into()) as u32;
        let mut hello = Hello {
            engine: local.engine.into(),
            link: self.id.index().into(),
            nonce: self.nonce.into(),
            reply_to: reply_to.into(),
            packet_size: (local.packet_size as u32).into(),
            timeout_millis: local.peer_timeout.map_or(0, millis).into(),
            write_data: local.write_data.into(),
            rails: local.addresses.len() as u8,
            identity: local.identity,
            addresses: FromZeros::new_zeroed(),
        };
        hello.addresses[..local.addresses.len()].copy_from_slice(&local.addresses);
        self.hello = Some([header.as_bytes(), hello.as_bytes()].concat());
    }

    /// Takes the smaller of everything that the two sides offer.
    pub(super) fn open(&mut self, local: &Local, hello: &Hello) {
        let rails = local.addresses.len().min(hello.rails.into());
        self.addresses
            .extend(hello.addresses[1..rails].iter().copied());
        self.peer_link = hello.link.get();
        self.peer_nonce = hello.nonce.get();
        self.packet_size = local.packet_size.min(hello.packet_size.get() as usize);
        self.write_data = local.write_data && hello.write_data != 0;
        let timeout = Duration::from_millis(hello.timeout_millis.get().into());
        (self.liveness).beat_within((!timeout.is_zero()).then_some(timeout));
        self.liveness.handle_packet();
        self.state = State::Open;
    }

    /// Stops the stream. Sends that waited in the outbox come out of `poll_taken`.
    pub(super) fn give_up(&mut self, tell_peer: bool) {
        self.hello = None;
        self.outbox.consume(self.outbox.len());
        self.window = Window::default();
        self.state = State::Ended;
        if tell_peer && self.peer_nonce != 0 {
            self.state = State::Failed {
                due: true,
                gap: FIRST_ABORT_GAP,
                waited: Duration::ZERO,
            };
        }
    }

    /// Someone has begun to wait for memory that a failed link's peer could still reach.
    pub(super) fn hurry(&mut self) {
        if let State::Failed { gap, .. } = &mut self.state {
            *gap = FIRST_ABORT_GAP;
        }
    }

    /// Returns the error if the time has come to give the link up.
    pub(super) fn handle_tick(&mut self, local: &Local, elapsed: Duration) -> Option<Error> {
        let advice = "check that process and the network, or raise FABWIRE_PEER_TIMEOUT";
        let verdict = self.liveness.handle_tick(elapsed, self.window.has_gap());
        match (verdict, &mut self.state) {
            (_, State::Ended) | (Verdict::Fine, State::Open) => {}
            (_, State::Failed { due, gap, waited }) => {
                *waited += elapsed;
                if waited >= gap {
                    (*due, *gap, *waited) = (true, gap.saturating_mul(2), Duration::ZERO);
                }
            }
            (Verdict::Silent(time), _) => {
                return Some(self.lost(format!("nothing has arrived for {time:?}; {advice}")));
            }
            (Verdict::Overdue(time), _) => {
                return Some(self.lost(format!("its data is {time:?} overdue; {advice}")));
            }
            // tcp takes a packet for a connection that has just died, and loses it. The repeat
            // then gets through, or is refused, which shows that the peer is gone.
            (Verdict::SendHeartbeat, State::Opening) => self.queue_hello(local, 0),
            (Verdict::SendHeartbeat, State::Open | State::Leaving) if self.outbox.len() == 0 => {
                (self.outbox).push(Frame::Heartbeat(self.writes_completed.into()));
            }
            _ => {}
        }
        None
    }

    /// The kind of the next packet, and how many bytes of the stream it holds.
    #[inline(always)]
    fn next_packet(&self) -> Option<(u8, usize)> {
        match self.state {
            _ if self.hello.is_some() => Some((kind::HELLO, 0)),
            State::Opening | State::Ended => None,
            State::Failed { due, .. } => due.then_some((kind::ABORT, 0)),
            _ if self.outbox.len() > 0 && self.window.is_open() => {
                let len = self.outbox.len().min(self.packet_size - HEADER_LEN);
                Some((kind::STREAM, len))
            }
            _ => self.window.ack_is_due().then_some((kind::ACK, 0)),
        }
    }

    #[inline(always)]
    pub(super) fn has_packet(&self) -> bool {
        self.next_packet().is_some()
    }

    /// Whether its next packet should go without waiting for company.
    pub fn is_urgent(&self) -> bool {
        self.hello.is_some() || self.outbox.is_urgent()
    }

    /// The next packet. It stays the next until [`Link::handle_sent`].
    #[inline(always)]
    pub(super) fn poll_transmit(&mut self) -> Option<Transmit<'_>> {
        let (kind, len) = self.next_packet()?;
        if let Some(bytes) = &self.hello {
            return Some(Transmit { bytes, rail: 0 });
        }
        let sequence = self.window.next_to_send();
        let header = Header {
            version: WIRE_VERSION,
            kind,
            reserved: 0.into(),
            link: self.peer_link.into(),
            nonce: self.peer_nonce.into(),
            sequence: sequence.into(),
            ack: self.window.expected().into(),
        };
        // Heartbeats rotate with the rest, so a cut in any one rail ends in the timeout.
        let rail = match self.addresses.len() {
            rails @ 2.. if kind == kind::STREAM => sequence as usize % rails,
            _ => 0,
        };
        let bytes = self.outbox.packet(header, len);
        Some(Transmit { bytes, rail })
    }

    #[inline(always)]
    pub(super) fn handle_sent(&mut self) {
        match (self.next_packet(), &mut self.state) {
            (Some((kind::HELLO, _)), _) => self.hello = None,
            (_, State::Failed { due, .. }) => *due = false,
            (Some((kind, len)), _) => {
                self.window.handle_sent(kind == kind::STREAM);
                self.outbox.consume(len);
                if matches!(self.state, State::Answering) && self.outbox.len() == 0 {
                    self.state = State::Ended;
                }
            }
            (None, _) => {}
        }
    }
}
