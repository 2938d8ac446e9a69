//! Another engine: the ordered packets to and from it, its timers, and how the relation ends.
//!
//! Every channel between two engines shares one sequence of packets in each direction.

use std::cmp::Reverse;
use std::time::Duration;

use arrayvec::ArrayVec;
use zerocopy::{FromZeros, IntoBytes};

use super::channels::Channels;
use super::checkpoints::Incoming;
use super::common::Common;
use super::frame::{self, Accept, Connect, Frame, MALFORMED, Reason, Violation};
use super::ids::{PeerId, ReceiverKey};
use super::limits::{MAX_RAILS, credits_for};
use super::liveness::Liveness;
use super::loss::{Circumstances, Loss};
use super::outbox::Outbox;
use super::recv_channel::{Delivery, RecvChannel};
use super::send_channel::SendChannel;
use super::table::Id;
use super::terms::Terms;
use super::tokens::Advertised;
use super::window::Window;
use super::wire::{Address, HEADER_LEN, Header, Hello, Identity, WIRE_VERSION, WriteData, kind};
use crate::error::{Error, ErrorKind};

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
    /// When it failed or ended, or somebody began to wait for that.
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

/// What it is.
impl<R> Peer<R> {
    #[inline]
    pub fn id(&self) -> PeerId {
        self.id
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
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

    /// Whether frames may go to it.
    #[inline]
    pub fn is_talking(&self) -> bool {
        matches!(self.state, State::Open | State::Answering)
    }

    /// Whether channels can use it, now or once it has answered.
    pub fn is_usable(&self) -> bool {
        matches!(self.state, State::Open | State::Opening)
    }

    /// Whether it has failed or said goodbye, and we have nothing but aborts left to say.
    pub fn is_over(&self) -> bool {
        matches!(self.state, State::Failed | State::Ended)
    }

    /// Whether nothing refers to it, and its last packet has had time to leave.
    pub fn is_finished(&self, now: Duration) -> bool {
        self.channels.len() == 0 && self.is_over() && now - self.ended_at >= LINGER
    }
}

/// Packets to it.
impl<R> Peer<R> {
    /// Whether there may be something for the provider.
    #[inline]
    pub fn has_output(&self) -> bool {
        self.outbox.has_control() || self.has_urgent_output()
    }

    /// Like [`Peer::has_output`], without what can wait for the application's next call.
    #[inline]
    pub fn has_urgent_output(&self) -> bool {
        self.outbox.is_urgent()
            || !self.outbox.writing.is_empty()
            || !self.outbox.packing.is_empty()
            || self.signals != 0
            || self.window.ack_is_due()
    }

    /// Whether the window lets a packet of control frames go.
    #[inline]
    pub fn takes_control(&self) -> bool {
        self.is_talking() && self.window.has_room()
    }

    #[inline]
    pub fn takes_data(&self) -> bool {
        self.is_open() && self.window.has_room_for_data()
    }

    /// The header of the next packet of frames.
    #[inline]
    pub fn header(&self) -> Header {
        Header {
            sequence: self.window.next_to_send().into(),
            ack: self.window.expected().into(),
            ..self.header
        }
    }

    /// The provider has taken a packet with that header.
    #[inline]
    pub fn handle_frames_sent(&mut self, rail: usize, common: &mut Common) {
        self.window.handle_sent(true);
        self.liveness.handle_sent(rail, common.now);
        common.stats.packets_sent += 1;
        if self.state == State::Answering && !self.outbox.has_control() {
            self.stop_talking(State::Ended, common);
        }
    }

    /// A bit for each rail on which a hello, a heartbeat or an abort is due. Ask after the frames
    /// have gone, which acknowledge packets too.
    #[inline]
    pub fn signals_due(&self) -> u8 {
        self.signals | u8::from(self.window.ack_is_due() && self.is_open())
    }

    /// Makes a heartbeat due, behind writes that the peer will not notice.
    pub fn request_heartbeat(&mut self, rail: usize) {
        self.signals |= 1 << rail;
    }

    /// Writes the packet that is due on `rail` into `room`, and returns its length.
    pub fn write_signal(&self, rail: usize, room: &mut [u8], common: &Common) -> usize {
        let (mut header, local) = (self.header(), &common.local);
        let mut len = HEADER_LEN;
        if let (Some(reply_to), 0) = (self.hello, rail) {
            let millis = |timeout: Duration| timeout.as_millis().clamp(1, u32::MAX.into()) as u32;
            let mut hello = Hello {
                engine: local.engine.into(),
                peer: self.id.index().into(),
                nonce: self.nonce.into(),
                reply_to: reply_to.into(),
                packet_size: (local.packet_size as u32).into(),
                window: (local.window as u16).into(),
                timeout_millis: local.peer_timeout.map_or(0, millis).into(),
                write_data: u8::from(local.writes.longest_signalled > 0),
                rails: local.addresses.len() as u8,
                identity: local.identity,
                addresses: FromZeros::new_zeroed(),
            };
            hello.addresses[..local.addresses.len()].copy_from_slice(&local.addresses);
            (header.kind, header.nonce) = (kind::HELLO, self.engine.into());
            len += size_of::<Hello>();
            room[HEADER_LEN..len].copy_from_slice(hello.as_bytes());
        } else if self.state == State::Failed {
            header.kind = kind::ABORT;
        } else {
            let interval = self.liveness.wanted_interval(common.peers);
            (header.kind, header.interval_millis) =
                (kind::HEARTBEAT, (interval.as_millis() as u16).into());
        }
        room[..HEADER_LEN].copy_from_slice(header.as_bytes());
        len
    }

    /// The provider has taken the packet that [`Peer::write_signal`] made.
    pub fn handle_signal_sent(&mut self, rail: usize, common: &mut Common) {
        self.signals &= !(1 << rail);
        self.liveness.handle_sent(rail, common.now);
        common.stats.packets_sent += 1;
        if self.hello.take_if(|_| rail == 0).is_none() {
            self.window.handle_sent(false);
            (self.liveness).agree_on_interval(self.liveness.wanted_interval(common.peers));
        }
    }

    /// The provider would not take something just now.
    pub fn handle_refused(&mut self, rail: usize, common: &mut Common) {
        let suspect_at = self.liveness.handle_refused(rail, common.now);
        if suspect_at > common.now {
            self.schedule(suspect_at, common);
        }
    }

    pub(super) fn queue_hello(&mut self, reply_to: u64) {
        self.hello = Some(reply_to);
        self.signals |= 1;
    }
}

/// Packets and writes from it.
impl<R> Peer<R> {
    pub(super) fn handle_hello(&mut self, hello: &Hello, common: &mut Common) {
        let terms = &mut self.outbox.terms;
        terms.agree(&common.local, hello);
        (self.addresses).extend(hello.addresses[1..terms.rails].iter().copied());
        (self.header.peer, self.header.nonce) = (hello.peer, hello.nonce);
        self.window.resize(hello.window.get().into());
        let timeout = Duration::from_millis(hello.timeout_millis.get().into());
        let timeout = (!timeout.is_zero()).then_some(timeout);
        self.liveness.restart(terms.rails, timeout, common.now);
        self.state = State::Open;
        self.outbox.hurry();
        self.schedule(common.now + self.liveness.interval(), common);
    }

    /// Whether the packet is the next one with frames. If so, the caller handles its frames.
    #[inline]
    pub(super) fn accept_in_order(
        &mut self,
        header: &Header,
        rail: usize,
        common: &Common,
    ) -> bool {
        let is_next = [header.version, header.kind] == [WIRE_VERSION, kind::FRAMES]
            && header.nonce == self.nonce
            && header.sequence == self.window.expected()
            && self.is_open();
        if is_next {
            self.window.handle_ack(header.ack.get());
            self.window.advance();
            self.liveness.handle_heard(rail, common.now);
        }
        is_next
    }

    /// Takes any other packet. Returns whether it was of use.
    pub(super) fn handle_other_packet(
        &mut self,
        (header, body): (&Header, &[u8]),
        rail: usize,
        common: &mut Common,
    ) -> bool {
        let sequence = header.sequence.get();
        match header.kind {
            _ if header.nonce != self.nonce || self.is_over() => return false,
            kind::FRAMES if self.state == State::Answering => {}
            // It has overtaken an earlier packet, or the hello.
            kind::FRAMES if self.window.hold(sequence, body, &mut common.spare_packets) => {}
            kind::HEARTBEAT => {
                self.window.expect_up_to(sequence);
                let interval = Duration::from_millis(header.interval_millis.get().into());
                self.liveness.agree_on_interval(interval);
            }
            kind::ABORT => self.lose(Loss::GaveUpOnUs, common),
            _ => return false,
        }
        self.window.handle_ack(header.ack.get());
        if !self.is_opening() {
            self.liveness.handle_heard(rail, common.now);
        }
        true
    }

    #[inline]
    pub fn has_held_packets(&self) -> bool {
        self.window.has_gap()
    }

    /// The frames of a packet that came early and whose turn it is now.
    pub fn poll_held(&mut self) -> Option<Vec<u8>> {
        self.is_open().then(|| self.window.poll_held())?
    }

    /// Takes a frame for which [`Frame::is_eager`] holds.
    #[inline]
    pub fn handle_eager<'a>(
        &'a mut self,
        frame: Frame<'a>,
        common: &mut Common,
    ) -> Result<Option<Arrival<'a>>, Violation> {
        let Some(receiver) = self.channels.receivers.get_mut(Id::from_bits(frame.to)) else {
            common.count_dropped();
            return Ok(None);
        };
        let met = receiver.handle_eager(frame, &mut self.outbox, common)?;
        Ok(met.map(|(delivery, payload)| Arrival {
            receiver,
            delivery,
            payload,
        }))
    }

    /// Takes any other frame. Returns an eager message that the frame made whole, with its
    /// receiver and its buffer.
    #[inline]
    pub fn handle_frame(
        &mut self,
        frame: Frame<'_>,
        common: &mut Common,
    ) -> Result<Option<(Id<ReceiverKey>, Delivery, Vec<u8>)>, Violation> {
        match frame.kind {
            frame::kind::FRAGMENT..=frame::kind::FINISHED => {
                self.channels.handle_frame(frame, &mut self.outbox, common)
            }
            _ => self.handle_own_frame(frame, common).map(|()| None),
        }
    }

    #[cold]
    fn handle_own_frame(&mut self, frame: Frame<'_>, common: &mut Common) -> Result<(), Violation> {
        use frame::kind::*;
        match frame.kind {
            CONNECT => self.handle_connect(frame.to, frame.parse()?, common),
            CHECKPOINT => {
                if self
                    .incoming
                    .handle_checkpoint(frame.parse()?, common.now)?
                {
                    self.outbox.push(CONFIRM, 0, &());
                }
            }
            CONFIRM => {
                self.outbox.checkpoints.handle_confirm()?;
                self.outbox.push_due_checkpoint();
            }
            GOODBYE => self.handle_goodbye(common),
            _ => return Err(MALFORMED),
        }
        Ok(())
    }

    fn handle_connect(&mut self, listener: u64, connect: Connect, common: &mut Common) {
        let (listener, sender) = (Id::from_bits(listener), connect.sender.get());
        let admitted = match common.closed {
            Some(_) => Err(Reason::NO_LISTENER),
            None => common.listeners.admit(listener, connect.nonce.get()),
        };
        if let Err(code) = admitted {
            common.stats.packets_dropped += u64::from(code == Reason::NO_LISTENER);
            return (self.outbox).push(frame::kind::REJECT, sender, &Reason::plain(code));
        }
        let limit = (common.local.eager_max_size).min(connect.limit.get() as usize);
        let id = self.channels.add_receiver((self.id, sender), limit, common);
        common.listeners.enqueue(listener, id);
        let accept = Accept {
            receiver: id.entry.to_bits().into(),
            limit: (limit as u32).into(),
            credits: credits_for(limit).into(),
        };
        self.outbox.push(frame::kind::ACCEPT, sender, &accept);
    }

    /// A write with CQ data has landed in `buffer`.
    #[inline]
    pub(super) fn handle_write(
        &mut self,
        buffer: Advertised,
        write @ (data, _): (WriteData, usize),
        rail: usize,
        common: &mut Common,
    ) {
        self.liveness.handle_heard(rail, common.now);
        if self.incoming.handle_write(data.epoch_parity(), common.now) {
            self.outbox.push(frame::kind::CONFIRM, 0, &());
        }
        let (entry, outbox) = (buffer.receiver.entry, &mut self.outbox);
        let outcome =
            (self.channels).change_receiver(entry, outbox, common, |it, outbox, common| {
                it.handle_write(buffer.number, write, outbox, common)
            });
        if let Err(violation) = outcome {
            self.lose(Loss::Violation(violation), common);
        }
    }
}

/// Its timers, and its end.
impl<R> Peer<R> {
    pub fn schedule(&mut self, time: Duration, common: &mut Common) {
        if time < self.timer {
            self.timer = time;
            common.timers.push(Reverse((time, self.id.to_bits())));
        }
    }

    /// Whether an entry of [`Common::timers`] is the current one, which is then used up.
    pub(super) fn take_timer(&mut self, time: Duration) -> bool {
        let is_current = self.timer == time;
        if is_current {
            self.timer = Duration::MAX;
        }
        is_current
    }

    /// Runs the timers. Poll first: only a peer that has been listened to can be found silent.
    /// `seeks_proof` says whether the engine still hopes to learn that a failed peer is gone.
    pub fn handle_timer(&mut self, seeks_proof: bool, common: &mut Common) {
        let now = common.now;
        let missing = self.window.has_gap().then(|| self.window.expected());
        self.liveness
            .handle_gap(missing.filter(|_| self.is_open()), now);
        let writes_missing_since = self.incoming.missing_since();
        if let Some((why, timeout)) = self.liveness.timed_out(now, writes_missing_since) {
            self.lose(Loss::TimedOut(why, timeout), common);
        }
        let repeats = now >= self.repeat.0;
        if repeats {
            // Several hellos must fit a short timeout.
            let timeout = common.local.peer_timeout.filter(|_| self.is_opening());
            let longest = timeout.map_or(LONGEST_REPEAT, |timeout| timeout / 8);
            let gap = (2 * self.repeat.1).min(longest).min(LONGEST_REPEAT);
            self.repeat = (now + gap, gap);
        }
        let mut next = self.liveness.next_timer(now, writes_missing_since);
        match self.state {
            State::Open => {
                self.signals |= self.liveness.heartbeats_due(now);
                self.outbox.request_confirmation();
            }
            State::Answering => {}
            // tcp takes a packet for a connection that has just died, and loses it. The repeat
            // then gets through, or is refused.
            State::Opening => {
                if repeats {
                    self.queue_hello(0);
                }
                next = next.min(self.repeat.0);
            }
            State::Failed | State::Ended => {
                let age = now - self.ended_at;
                let seeks_proof = seeks_proof && self.state == State::Failed;
                if seeks_proof && repeats {
                    self.signals = self.all_rails();
                } else if !seeks_proof && age >= LINGER {
                    self.signals = 0;
                }
                next = now + (age / 4).min(LINGER);
            }
        }
        let numbers = (self.window.next_to_send(), self.window.expected());
        if std::mem::replace(&mut self.last_numbers, numbers) == numbers {
            self.outbox.shrink();
            self.window.shrink();
            self.channels.shrink();
        }
        self.schedule(next.max(now + Duration::from_nanos(1)), common);
    }

    fn all_rails(&self) -> u8 {
        (1 << self.addresses.len()) - 1
    }

    /// Somebody has begun to wait for memory that a failed peer could still reach.
    pub(super) fn hurry(&mut self, common: &mut Common) {
        if self.state == State::Failed && common.now - self.ended_at >= LINGER {
            (self.ended_at, self.repeat) = (common.now, (common.now, FIRST_REPEAT / 2));
            self.schedule(common.now, common);
        }
    }

    /// Fails the peer and its channels. Advertised buffers stay held until [`Peer::fence`].
    #[cold]
    pub fn lose(&mut self, loss: Loss<'_>, common: &mut Common) {
        if self.is_over() {
            return;
        }
        common.stats.packets_dropped += u64::from(matches!(loss, Loss::Violation(_)));
        let error = loss.to_error(&Circumstances {
            name: &self.outbox.terms.name,
            has_answered: !self.is_opening(),
            devices: &common.local.device_names,
            addresses: &self.address_names,
            local_fault: common.local_fault.as_ref(),
        });
        let is_unconfirmed =
            |it: &SendChannel| it.has_failed() && it.awaits_confirmation(&self.outbox);
        // Without a channel, this is all that tells why a peer could not connect.
        if self.channels.any_is_active() || matches!(loss, Loss::Post(_)) {
            common.warn(&error);
        }
        if self.channels.senders.values().any(is_unconfirmed) && !self.channels.was_warned_of {
            let message = format!("completed sends may not have arrived: {error}");
            common.warn(&Error::new(error.kind(), message));
        }
        self.fail(&error, common);
    }

    /// Like [`Peer::lose`], for an error that is logged elsewhere.
    pub fn fail(&mut self, error: &Error, common: &mut Common) {
        if !self.is_over() {
            self.channels.end_all(error, &mut self.outbox, common);
            let state = if self.is_open() {
                State::Failed
            } else {
                State::Ended
            };
            self.stop_talking(state, common);
        }
    }

    #[cold]
    fn stop_talking(&mut self, state: State, common: &mut Common) {
        self.outbox.clear();
        self.window.stop();
        (self.state, self.hello, self.ended_at) = (state, None, common.now);
        self.signals = if state == State::Failed {
            self.all_rails()
        } else {
            0
        };
        self.repeat = (common.now + FIRST_REPEAT, FIRST_REPEAT);
        self.schedule(common.now, common);
    }

    /// The endpoints of a peer that [is over](Self::is_over), or ours, are closed for certain, so
    /// no write can be under way.
    pub fn fence(&mut self, common: &mut Common) {
        let receivers = self.channels.receivers.ids();
        (self.channels).fence((&receivers, None), &mut self.outbox, common);
        (self.state, self.signals) = (State::Ended, 0);
    }

    fn handle_goodbye(&mut self, common: &mut Common) {
        let message = format!("peer {} has closed its engine", self.outbox.terms.name);
        let error = Error::new(ErrorKind::PeerClosed, message);
        self.channels.end_all(&error, &mut self.outbox, common);
        if self.channels.are_exposed() {
            // It left without confirming that its writes have ended.
            return self.stop_talking(State::Failed, common);
        }
        self.channels.say_goodbye(&mut self.outbox);
        match self.outbox.has_control() {
            true => (self.state, self.signals) = (State::Answering, 0),
            false => self.stop_talking(State::Ended, common),
        }
    }
}
