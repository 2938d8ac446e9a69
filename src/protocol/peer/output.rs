//! Packets to a peer: whether one is due, and its header.

use std::time::Duration;

use zerocopy::{FromZeros, IntoBytes};

use super::{Peer, State};
use crate::protocol::common::Common;
use crate::protocol::wire::{HEADER_LEN, Header, Hello, kind};

impl<R> Peer<R> {
    /// Whether there may be something to post to the peer.
    #[inline(always)]
    pub fn has_output(&self) -> bool {
        self.outbox.control_len() | self.senders_in_line() | usize::from(self.signals) != 0
            || self.window.ack_is_due()
    }

    /// Like [`Peer::has_output`], without what can wait for the application's next call.
    #[inline]
    pub fn has_urgent_output(&self) -> bool {
        self.outbox.is_urgent()
            || self.senders_in_line() != 0
            || self.signals != 0
            || self.window.ack_is_due()
    }

    /// 0 unless a sender has a frame or a write to post.
    #[inline(always)]
    fn senders_in_line(&self) -> usize {
        self.outbox.writing.len() | self.outbox.packing.len()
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

    /// Writes the header of the next packet of frames.
    #[inline(always)]
    pub fn write_header(&self, header: &mut Header) {
        const FIXED: usize = std::mem::offset_of!(Header, sequence);
        header.as_mut_bytes()[..FIXED].copy_from_slice(&self.header.as_bytes()[..FIXED]);
        header.sequence = self.window.next_to_send().into();
        header.ack = self.window.expected().into();
    }

    /// The provider has taken a packet of frames whose header [`Peer::write_header`] wrote.
    #[inline(always)]
    pub fn handle_frames_sent(&mut self, rail: usize, common: &mut Common) {
        self.window.handle_sent(true);
        self.liveness.handle_sent(rail, common.now);
        common.stats.packets_sent += 1;
    }

    /// Ends the relation once our answer to the peer's goodbye has gone out. Do not call this while
    /// the engine holds a packet that the provider has refused: the answer may be in that packet.
    pub fn end_if_answered(&mut self, common: &mut Common) {
        if self.state == State::Answering && !self.outbox.has_control() {
            self.stop_talking(State::Ended, common);
        }
    }

    /// A bit for each rail on which a signal is due: a hello, a heartbeat or an abort packet. Ask
    /// after the packets of frames have gone, because those carry acknowledgements too.
    #[inline]
    pub fn signals_due(&self) -> u8 {
        self.signals | u8::from(self.window.ack_is_due() && self.is_open())
    }

    /// Makes a heartbeat due on `rail`. It follows writes without CQ data, which show the peer no
    /// sign of life.
    pub fn request_heartbeat(&mut self, rail: usize) {
        self.signals |= 1 << rail;
    }

    /// Writes the hello, heartbeat or abort packet that is due on `rail` into `room`, and returns
    /// its length.
    pub fn write_signal(&self, rail: usize, room: &mut [u8], common: &Common) -> usize {
        let (mut header, local) = (self.header, &common.local);
        self.write_header(&mut header);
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
                write_data: u8::from(local.writes.longest_with_cq_data > 0),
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

    /// The provider has refused a post on `rail` for now.
    pub fn handle_refused(&mut self, rail: usize, common: &mut Common) {
        if let Some(profile) = &mut common.profile {
            profile.rails[rail].refusals += 1;
        }
        let suspect_at = self.liveness.handle_refused(rail, common.now);
        if suspect_at > common.now {
            self.schedule(suspect_at, common);
        }
    }

    pub(in crate::protocol) fn queue_hello(&mut self, reply_to: u64) {
        self.hello = Some(reply_to);
        self.signals |= 1;
    }
}
