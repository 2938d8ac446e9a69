//! Plays a script of calls, packets and writes against a protocol that is its own peer. The
//! fuzzer enters here, and so does a property test.
//!
//! Random bytes hardly ever make a frame that a live channel would take. So a script mostly lets
//! the protocol speak, and then alters, repeats, reorders or drops what it said.

use std::collections::VecDeque;
use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::frame::{Frame, FrameHeader};
use super::limits::{CONTROL_PACKET_SIZE, MAX_WINDOW};
use super::wire::Header;
use super::{
    Address, Caller, Common, Delivery, HEADER_LEN, Identity, Local, Loss, Peer, PeerId, Peers,
    Range, ReceiverId, RecvChannel, Region, RegionId, RequestIndex, SenderId, Span, WriteLimits,
    close,
};
use crate::error::{Error, ErrorKind};

/// Longer than a packet, so that some eager messages go in fragments.
const LIMIT: usize = 1100;
const CHANNELS: usize = 2;

/// Where the registered memory would be. Nothing reads or writes it.
const MEMORY: (usize, usize) = (1 << 20, 4096);

/// The bytes of one step of a script.
const STEP_LEN: usize = 4;

/// What is on the wire.
#[derive(Clone)]
enum Transit {
    Packet(Vec<u8>),
    /// A write's CQ data and length.
    Write(u32, usize),
}

struct Victim {
    peers: Peers<()>,
    common: Common,
    peer: PeerId,
    /// Host memory and device memory.
    regions: [RegionId; 2],
    senders: Vec<SenderId>,
    receivers: Vec<ReceiverId>,
    sends: Vec<(SenderId, RequestIndex)>,
    /// Each receive, with the capacity of its buffer.
    receives: Vec<(ReceiverId, RequestIndex, usize)>,
    wire: VecDeque<Transit>,
    /// A bit for each kind of frame that has reached the open peer, and the number of such frames.
    kinds_seen: u32,
    frames_seen: usize,
}

fn local() -> Local {
    Local {
        engine: 1,
        seed: 2,
        identity: Identity::new("victim", 1, 1),
        provider: "fuzz".into(),
        addresses: [Address::new(b"here")].into_iter().collect(),
        device_names: vec!["none".into()],
        eager_max_size: LIMIT,
        peer_timeout: Some(Duration::from_secs(4)),
        packet_size: CONTROL_PACKET_SIZE,
        window: MAX_WINDOW,
        gathers: true,
        caller: Caller::Program,
        writes: WriteLimits {
            longest: 512,
            longest_with_cq_data: 512,
            messages: 4,
        },
    }
}

fn check_copy(payload: &[u8], target: Span) {
    assert_eq!(payload.len(), target.len);
    assert!(target.len == 0 || (target.address == MEMORY.0 && target.len <= MEMORY.1));
}

/// Ends an eager message as the engine does.
fn deliver(receiver: &RecvChannel, (delivery, payload): (Delivery, &[u8]), common: &mut Common) {
    check_copy(payload, delivery.target);
    receiver.finish(delivery.request, delivery.target.region, common);
}

impl Victim {
    fn new() -> Self {
        let mut common = Common::new(local(), true);
        let mut peers = Peers::new(&common);
        let (listener, handle) = common.listen(1).unwrap();
        let senders = Vec::from_iter((0..CHANNELS).map(|_| peers.connect(&handle, &mut common)));
        let senders = Vec::from_iter(senders.into_iter().map(Result::unwrap));
        let region = |on_device| Region::new(MEMORY, on_device, true, Default::default());
        let mut victim = Self {
            regions: [false, true].map(|on_device| common.regions.insert(region(on_device))),
            peer: senders[0].peer,
            peers,
            common,
            senders,
            receivers: Vec::new(),
            sends: Vec::new(),
            receives: Vec::new(),
            wire: VecDeque::new(),
            kinds_seen: 0,
            frames_seen: 0,
        };
        victim.settle();
        let listeners = &mut victim.common.listeners;
        victim.receivers =
            Vec::from_iter((0..CHANNELS).map(|_| listeners.accept(listener).unwrap()));
        victim.frames_seen = 0;
        victim
    }

    /// Puts all that the peer has ready on the wire.
    fn transmit(&mut self) {
        let (peer, common) = (&mut self.peers.table[self.peer], &mut self.common);
        while let Some(&entry) = peer.outbox.writing.front() {
            let sender = peer.channels.senders.get(entry);
            let Some(write) = sender.and_then(|sender| sender.next_write(&peer.outbox)) else {
                peer.outbox.writing.pop_front();
                continue;
            };
            let posted =
                peer.channels.senders[entry].handle_write_posted(write, &mut peer.outbox, common);
            if write.has_cq_data {
                (self.wire).push_back(Transit::Write(write.data.0, posted.bytes()));
            }
            (peer.channels).handle_write_end((entry, &posted), &mut peer.outbox, common);
        }
        while let Some(packet) = next_packet(peer, common) {
            self.wire.push_back(Transit::Packet(packet));
        }
        if peer.signals_due() != 0 {
            let mut packet = vec![0; CONTROL_PACKET_SIZE];
            let len = peer.write_signal(0, &mut packet, common);
            packet.truncate(len);
            peer.handle_signal_sent(0, common);
            self.wire.push_back(Transit::Packet(packet));
        }
    }

    fn settle(&mut self) {
        self.transmit();
        while let Some(transit) = self.wire.pop_front() {
            self.receive(&transit);
            self.transmit();
        }
    }

    fn receive(&mut self, transit: &Transit) {
        let common = &mut self.common;
        let packet = match *transit {
            Transit::Write(data, len) => {
                self.peers.handle_write((data, len), 0, common);
                return;
            }
            Transit::Packet(ref packet) => packet,
        };
        let in_order = self.peers.handle_packet_in_order(packet, 0, common);
        let (id, frames) = in_order.map(|(peer, frames)| (peer.id(), frames)).unzip();
        let other = || Some(self.peers.handle_other_packet(packet, 0, common)?.id());
        let Some(id) = id.or_else(other) else {
            return;
        };
        let (peer, frames) = (&mut self.peers.table[id], frames.unwrap_or_default());
        let mut next = Some(frames.to_vec());
        while let Some(frames) = next {
            let mut frames = peer
                .meet_at_once(&frames, check_copy, common)
                .unwrap_or(&frames);
            while !frames.is_empty() && peer.is_open() {
                let outcome = Frame::take(&mut frames).and_then(|frame| {
                    self.kinds_seen |= 1 << (frame.kind % 32);
                    self.frames_seen += 1;
                    if let Some(outcome) = peer.handle_advert(frame, common) {
                        outcome?;
                    } else if frame.is_eager() {
                        if let Some(it) = peer.handle_eager(frame, common)? {
                            deliver(it.receiver, (it.delivery, it.payload), common);
                        }
                    } else if let Some((entry, delivery, bytes)) =
                        peer.handle_frame(frame, common)?
                    {
                        deliver(&peer.channels.receivers[entry], (delivery, &bytes), common);
                    }
                    Ok(())
                });
                if let Err(violation) = outcome {
                    peer.lose(Loss::Violation(violation), common);
                }
            }
            next = peer.poll_held();
        }
    }

    /// Puts a frame of any kind, for a live channel, at the end of a packet on the wire.
    fn forge_frame(&mut self, [kind, len, fill]: [u8; 3]) {
        if let Some(Transit::Packet(packet)) = self.wire.front_mut() {
            // The first id of every table is the same.
            let to = (1 << 32) | u64::from(kind >> 7);
            let header = FrameHeader::new(kind % 21, to, usize::from(len % 64));
            packet.extend_from_slice(header.as_bytes());
            packet.extend((0..len % 64).map(|index| if index % 8 == 0 { fill } else { 0 }));
        }
    }

    /// Changes the next thing on the wire: a byte of a packet's frames or header, or a write.
    fn alter(&mut self, [place, offset, mask]: [u8; 3]) {
        match self.wire.front_mut() {
            Some(Transit::Packet(packet)) if !packet.is_empty() => {
                let start = if place < 32 { 0 } else { size_of::<Header>() };
                let position = (start + usize::from(offset)) % packet.len();
                match place {
                    255 => packet.truncate(position),
                    _ => packet[position] ^= mask,
                }
            }
            Some(Transit::Write(data, _)) if place < 128 => {
                *data ^= u32::from(mask) << (offset % 32)
            }
            Some(Transit::Write(_, len)) => *len ^= usize::from(mask) << (offset % 8),
            _ => {}
        }
    }

    /// Picks a span, its tag and its channel. Sizes lie on both sides of the eager limit, and of
    /// the packet size.
    fn choose(&self, flags: u8, size: u8) -> (Span, u32, usize) {
        let range = Range {
            region: self.regions[usize::from(flags.is_multiple_of(8))],
            address: MEMORY.0,
            len: [0, 8, 8, 300, 300, LIMIT, 1500, 4000][usize::from(size % 8)],
        };
        let span = self.common.regions.check(range, true).unwrap();
        (span, u32::from(flags & 24 == 0), usize::from(flags >> 7))
    }

    fn send(&mut self, [flags, size, _]: [u8; 3]) {
        let (span, tag, channel) = self.choose(flags, size);
        if let Some(&id) = self.senders.get(channel) {
            let peer = &mut self.peers.table[id.peer];
            let sender = &mut peer.channels.senders[id.entry];
            let started = sender.send((span, tag), &mut peer.outbox, &mut self.common);
            self.sends.extend(started.map(|index| (id, index)));
        }
    }

    fn recv(&mut self, [flags, size, is_short]: [u8; 3]) {
        let (span, tag, channel) = self.choose(flags, if is_short < 8 { size } else { 7 });
        let Some(&id) = self.receivers.get(channel) else {
            return;
        };
        let (peer, common) = (&mut self.peers.table[id.peer], &mut self.common);
        let receiver = &mut peer.channels.receivers[id.entry];
        if let Ok((index, _)) = receiver.open(1, common) {
            self.receives.push((id, index, span.len));
            let early = receiver.post((index, 0), (span, tag), &mut peer.outbox, common);
            if let Some((delivery, bytes)) = early {
                deliver(receiver, (delivery, &bytes), common);
            }
        }
    }

    fn cancel_or_probe(&mut self, [which, age, _]: [u8; 3]) {
        let Some(&(id, index, _)) = self.receives.iter().rev().nth(usize::from(age % 4)) else {
            return;
        };
        let (peer, common) = (&mut self.peers.table[id.peer], &mut self.common);
        let receiver = &mut peer.channels.receivers[id.entry];
        match which % 4 {
            0 => drop((
                receiver.ask_for_announcements(&mut peer.outbox),
                receiver.probe(),
            )),
            _ => receiver.cancel(index, &mut peer.outbox, common),
        }
    }

    /// Closes a sender, a receiver or everything.
    fn close(&mut self, what: u8) {
        let (peer, common) = (&mut self.peers.table[self.peer], &mut self.common);
        match what % 8 {
            0..3 => {
                _ = self
                    .senders
                    .pop()
                    .map(|id| close::close_sender(peer, id, common))
            }
            3..7 => {
                _ = self
                    .receivers
                    .pop()
                    .map(|id| close::close_receiver(peer, id, common))
            }
            _ => _ = close::Shutdown::begin(&ended(), &mut self.peers, common),
        }
    }

    fn tick(&mut self, hundredths: u8) {
        self.common.now += Duration::from_millis(10 * u64::from(hundredths % 64));
        while let Some(id) = self.peers.poll_timer(&mut self.common) {
            self.peers.table[id].handle_timer(false, &mut self.common);
        }
    }

    /// Plays one step. Most steps are ordinary traffic, so that a damaged packet or write meets a
    /// protocol that is in mid-traffic.
    fn step(&mut self, [action, arguments @ ..]: [u8; STEP_LEN]) {
        match action {
            0..70 => self.send(arguments),
            70..130 => self.recv(arguments),
            130..140 => self.cancel_or_probe(arguments),
            140..160 => self.settle(),
            160..210 => _ = self.wire.pop_front().map(|it| self.receive(&it)),
            210..226 => self.transmit(),
            226..234 => _ = self.wire.pop_back().map(|it| self.receive(&it)),
            234..238 => _ = self.wire.front().cloned().map(|it| self.receive(&it)),
            238..246 => self.tick(arguments[0]),
            246..251 => self.alter(arguments),
            251..253 => self.forge_frame(arguments),
            253 if arguments[0] < 64 => _ = self.wire.pop_front(),
            253 => self.receive(&Transit::Packet(arguments.repeat(arguments[0].into()))),
            254.. => self.close(arguments[0]),
        }
    }

    /// Ends every peer, and checks that this ends every request and lets go of every region,
    /// whatever the script did.
    fn finish(&mut self) {
        for peer in self.peers.table.values_mut() {
            peer.fail(&ended(), &mut self.common);
            peer.fence(&mut self.common);
        }
        let channels = &self.peers.table[self.peer].channels;
        for &(id, index) in &self.sends {
            assert_eq!(channels.senders[id.entry].requests.get(index).parts(), 0);
        }
        for &(id, index, capacity) in &self.receives {
            let request = channels.receivers[id.entry].requests.get(index);
            match request.outcome() {
                Ok(is_done) => assert!(is_done && request.message_len(0) <= Some(capacity)),
                Err(_) => assert!(request.has_failed_quietly()),
            }
        }
        let uses = self.regions.map(|region| self.common.regions.uses(region));
        assert_eq!((uses, self.common.posted_buffers), ([0, 0], 0));
    }
}

fn ended() -> Error {
    Error::new(ErrorKind::Closed, "the script has ended")
}

/// The next packet of frames, with zeroes for payloads.
fn next_packet(peer: &mut Peer<()>, common: &mut Common) -> Option<Vec<u8>> {
    let (mut packet, mut len) = (vec![0; CONTROL_PACKET_SIZE], HEADER_LEN);
    if peer.takes_control() {
        len += peer.outbox.take_control(&mut packet[len..]);
    }
    while let Some(&entry) = peer.outbox.packing.front().filter(|_| peer.takes_data()) {
        let sender = peer.channels.senders.get_mut(entry);
        let Some(sender) = sender.filter(|sender| sender.frames_queued() > 0) else {
            peer.outbox.packing.pop_front();
            continue;
        };
        let Some((start, payload)) = sender.take_frame(&mut packet[len..], &peer.outbox) else {
            break;
        };
        sender.note_sequenced(&mut peer.outbox, common);
        len += start;
        if let Some(payload) = payload {
            len += payload.source.len;
            (peer.channels).finish_payload((entry, payload.request), &mut peer.outbox, common);
        }
    }
    if len == HEADER_LEN {
        return None;
    }
    peer.write_header(Header::mut_from_prefix(&mut packet).unwrap().0);
    packet.truncate(len);
    peer.handle_frames_sent(0, common);
    peer.end_if_answered(common);
    Some(packet)
}

fn play(script: &[u8]) -> Victim {
    let mut victim = Victim::new();
    let (steps, _) = script.as_chunks();
    steps.iter().for_each(|&step| victim.step(step));
    victim.settle();
    victim.finish();
    victim
}

/// Runs a script. Any bytes are a valid script.
#[cfg(fuzzing)]
pub fn fuzz_packets(script: &[u8]) {
    play(script);
}

#[cfg(test)]
mod tests {
    use super::super::frame::kind;
    use super::*;

    const LONGEST_SCRIPT: usize = 400 * STEP_LEN;

    proptest::proptest! {
        #[test]
        fn no_script_panics_or_leaks(
            script in proptest::collection::vec(0..=u8::MAX, ..LONGEST_SCRIPT),
        ) {
            play(&script);
        }
    }

    #[test]
    fn random_scripts_reach_many_frames_of_every_kind() {
        let mut rng = fastrand::Rng::with_seed(1);
        let victims = Vec::from_iter((0..301).map(|_| {
            let len = rng.usize(..LONGEST_SCRIPT);
            play(&Vec::from_iter((0..len).map(|_| rng.u8(..))))
        }));
        let mut frames = Vec::from_iter(victims.iter().map(|victim| victim.frames_seen));
        frames.sort_unstable();
        assert!(frames[150] >= 30, "the median is {} frames", frames[150]);
        let seen = victims.iter().fold(0, |all, it| all | it.kinds_seen);
        let missing = (kind::EAGER..=kind::GOODBYE).find(|kind| seen & 1 << kind == 0);
        assert_eq!(missing, None);
    }
}
