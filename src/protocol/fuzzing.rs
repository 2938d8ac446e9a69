//! Plays a script of arbitrary packets, CQ data and calls against a protocol whose link is
//! open and whose channels are live. The fuzzer enters here, and so does a property test.

use std::time::Duration;

use zerocopy::{FromZeros, IntoBytes};

use super::frame::FrameHeader;
use super::wire::{Header, Token, WIRE_VERSION, kind};
use super::{
    Address, CONTROL_PACKET_SIZE, Host, Identity, LinkId, Local, Protocol, ReceiverId, RequestId,
    SenderId, SlotId, Span, Status, Target, WriteData, WriteEnd,
};

const LIMIT: usize = 16;
const CHANNELS: usize = 2;

/// Counts holds, and checks that nothing is placed outside its buffer.
#[derive(Default)]
struct Checker {
    holds: usize,
}

impl Host for Checker {
    fn hold(&mut self, _: Span) {
        self.holds += 1;
    }

    fn release(&mut self, _: Span) {
        self.holds = self.holds.checked_sub(1).expect("it was held");
    }

    fn read(&self, span: Span) -> Option<&[u8]> {
        [0; LIMIT].get(..span.len)
    }

    fn place(&mut self, _: SlotId, span: Span, bytes: &[u8]) -> bool {
        assert!(bytes.len() <= span.len);
        true
    }

    fn target(&self, _: Span, _: usize) -> Target {
        Target::new_zeroed()
    }

    fn describe(&self, address: &[u8]) -> String {
        format!("{address:?}")
    }
}

/// A protocol that is its own peer, so a script can let it answer itself or speak in its place.
struct Victim {
    protocol: Protocol,
    host: Checker,
    link: LinkId,
    senders: Vec<SenderId>,
    receivers: Vec<ReceiverId>,
    /// Each with the capacity of its buffer.
    requests: Vec<(RequestId, usize)>,
}

impl Victim {
    fn new() -> Self {
        let local = Local {
            engine: 1,
            first_nonce: 0,
            identity: Identity::new("victim", 1, 1),
            provider: "fuzz".into(),
            addresses: [Address::new(b"here")].into_iter().collect(),
            eager_max_size: LIMIT,
            packet_size: CONTROL_PACKET_SIZE,
            write_data: true,
            peer_timeout: Some(Duration::from_secs(1)),
        };
        let (mut protocol, host) = (Protocol::new(local, true), Checker::default());
        let (listener, handle) = protocol.listen(1).unwrap();
        let senders = (0..CHANNELS).map(|_| protocol.connect(&host, &handle).unwrap());
        let mut victim = Self {
            senders: senders.collect(),
            link: protocol.ready_link(0).unwrap(),
            protocol,
            host,
            receivers: Vec::new(),
            requests: Vec::new(),
        };
        victim.transmit(true);
        let receivers = (0..CHANNELS).map(|_| victim.protocol.accept(listener).unwrap().unwrap());
        victim.receivers = receivers.collect();
        victim
    }

    /// Takes every write and packet that is ready, and delivers or drops the packets.
    fn transmit(&mut self, deliver: bool) {
        let (protocol, host) = (&mut self.protocol, &mut self.host);
        while let Some(order) = protocol.poll_order() {
            protocol.handle_write_end(host, &order, WriteEnd::Delivered);
        }
        while let Some(link) = protocol.ready_link(0) {
            if let Some(packet) = protocol.poll_transmit(link).map(|t| t.bytes.to_vec()) {
                protocol.handle_sent(link);
                if deliver {
                    protocol.handle_packet(host, &packet);
                }
            }
            protocol.unlist_if_drained(0);
        }
    }

    /// Delivers bytes of the stream under a right header, `ahead` packets early.
    fn stream(&mut self, ahead: u32, body: &[u8]) {
        let link = &self.protocol.links[self.link];
        let header = Header {
            version: WIRE_VERSION,
            kind: kind::STREAM,
            link: self.link.index().into(),
            nonce: link.nonce.into(),
            sequence: link.window.expected().wrapping_add(ahead).into(),
            ack: link.window.next_to_send().into(),
            ..Header::new_zeroed()
        };
        let packet = [header.as_bytes(), body].concat();
        self.protocol.handle_packet(&mut self.host, &packet);
    }

    fn step(&mut self, action: u8, argument: u8, bytes: &[u8]) {
        let (protocol, host) = (&mut self.protocol, &mut self.host);
        let (channel, tag) = (usize::from(action >> 4) % CHANNELS, u32::from(action >> 7));
        let len = usize::from(argument) % (2 * LIMIT);
        let span = Span { len, ..Span::EMPTY };
        match action % 16 {
            0 => protocol.handle_packet(host, bytes),
            1 => self.stream(argument.into(), bytes),
            2..=4 => {
                let header = FrameHeader {
                    kind_and_len: ((bytes.len() as u32) << 8 | u32::from(argument % 16)).into(),
                    // The first id of every table is the same.
                    to: (1 << 32 | channel as u64).into(),
                };
                self.stream(0, &[header.as_bytes(), bytes].concat());
            }
            5 | 6 => {
                let flags = WriteData::from_bits(u32::from(argument) << 24);
                let token = Token::new(u32::from(action >> 4), u32::from(argument & 7));
                protocol.handle_write(host, WriteData { token, ..flags }.to_bits(), bytes.len());
            }
            7..=9 if channel < self.senders.len() => {
                let started = protocol.send(host, self.senders[channel], span, tag);
                self.requests.extend(started.map(|s| (s.request, len)));
            }
            10..=12 if channel < self.receivers.len() => {
                let started = protocol.recv(host, self.receivers[channel], &[(span, tag)]);
                self.requests.extend(started.map(|s| (s.request, len)));
            }
            13 if argument == 0 => self.close_one_of_each(action >> 6),
            14 => protocol.handle_tick(host, self.link, Duration::from_millis(argument.into())),
            _ => self.transmit(argument < 192),
        }
    }

    /// Closes a sender, a receiver or both, as the two bits of `sides` say.
    fn close_one_of_each(&mut self, sides: u8) {
        if let Some(sender) = self.senders.pop_if(|_| sides & 1 != 0) {
            self.protocol.close_sender(&mut self.host, sender);
        }
        if let Some(receiver) = self.receivers.pop_if(|_| sides & 2 != 0) {
            self.protocol.close_receiver(&mut self.host, receiver);
        }
    }

    /// Whatever has happened, the end of every link ends every request and frees its memory.
    fn finish(mut self) {
        for link in self.protocol.links.select(|_| true) {
            self.protocol.handle_gone(&mut self.host, link);
        }
        self.transmit(false);
        (0..CHANNELS).for_each(|_| self.close_one_of_each(3));
        for (request, capacity) in self.requests {
            match self.protocol.status(request) {
                Status::Done(sizes) => assert!(sizes[0] <= capacity),
                Status::Failed { quiet, .. } => assert!(quiet),
                Status::Pending => panic!("a request outlived its link"),
            }
            self.protocol.release(request);
        }
        let ledger = &self.protocol.ledger;
        let left = (ledger.requests.len(), ledger.slots.len(), self.host.holds);
        assert_eq!(left, (0, 0, 0));
    }
}

/// Runs a script: steps of an action, an argument, a length and that many bytes.
pub fn fuzz_packets(mut script: &[u8]) {
    let mut victim = Victim::new();
    while let Some((&[action, argument, len], rest)) = script.split_first_chunk() {
        // Only packets and writes need bytes. A hello needs more than 255.
        let len = match action % 16 {
            0 => 2 * usize::from(len),
            1..=6 => len.into(),
            _ => 0,
        };
        let (bytes, rest) = rest.split_at(len.min(rest.len()));
        victim.step(action, argument, bytes);
        script = rest;
    }
    victim.finish();
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn no_script_panics_or_leaks(script in proptest::collection::vec(0..=u8::MAX, ..200)) {
        fuzz_packets(&script);
    }
}
