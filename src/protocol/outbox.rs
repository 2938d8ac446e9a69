//! What waits to go to one peer: control frames, and the senders that have data ready.
//!
//! Control frames have a queue of their own, so they never wait behind data.

use std::collections::VecDeque;

use zerocopy::{Immutable, IntoBytes};

use super::checkpoints::Outgoing;
use super::common::Common;
use super::frame::{Frame, FrameHeader, kind};
use super::ids::{PeerId, SenderKey};
use super::table::Id;
use super::terms::Terms;

pub(crate) struct Outbox {
    peer: PeerId,
    pub terms: Terms,
    /// Whole frames, encoded.
    control: Vec<u8>,
    /// Whether `control` holds a frame that cannot wait for the application's next call.
    urgent: bool,
    /// The senders that have frames to put into packets, and those that have writes to post. Each
    /// queue is served in turn, and may name senders that have failed since.
    pub packing: VecDeque<Id<SenderKey>>,
    pub writing: VecDeque<Id<SenderKey>>,
    pub(super) checkpoints: Outgoing,
    /// Whether the peer is in [`Common::unconfirmed`].
    listed_unconfirmed: bool,
}

impl Outbox {
    pub(super) fn new(peer: PeerId, terms: Terms) -> Self {
        Self {
            peer,
            terms,
            control: Vec::new(),
            urgent: false,
            packing: VecDeque::new(),
            writing: VecDeque::new(),
            checkpoints: Outgoing::default(),
            listed_unconfirmed: false,
        }
    }

    #[inline]
    pub fn has_control(&self) -> bool {
        !self.control.is_empty()
    }

    #[inline]
    pub fn is_urgent(&self) -> bool {
        self.urgent
    }

    /// Queues a control frame, to go as soon as possible.
    pub fn push(&mut self, kind: u8, to: u64, body: &(impl IntoBytes + Immutable)) {
        self.push_lazily(kind, to, body);
        self.urgent = true;
    }

    /// Queues a control frame that is not worth a packet before the application's next call.
    pub fn push_lazily(&mut self, kind: u8, to: u64, body: &(impl IntoBytes + Immutable)) {
        let header = FrameHeader::new(kind, to, size_of_val(body));
        self.control.extend_from_slice(header.as_bytes());
        self.control.extend_from_slice(body.as_bytes());
    }

    /// Like [`Outbox::push_lazily`], for a frame that the caller encodes and adds in parts. The
    /// first part starts with the frame's header.
    #[inline(always)]
    pub fn push_encoded(&mut self, part: &(impl IntoBytes + Immutable)) {
        self.control.extend_from_slice(part.as_bytes());
    }

    /// The length of the queued control frames.
    #[inline(always)]
    pub fn control_len(&self) -> usize {
        self.control.len()
    }

    /// Makes the queued frames go without waiting for the application's next call.
    pub fn mark_urgent(&mut self) {
        self.urgent = self.has_control();
    }

    /// Moves as many whole control frames as fit into `room`, and returns their length.
    #[inline(always)]
    pub fn take_control(&mut self, room: &mut [u8]) -> usize {
        let len = self.control.len();
        let Some(room) = room.get_mut(..len) else {
            return self.take_some_control(room);
        };
        room.copy_from_slice(&self.control);
        self.control.clear();
        self.urgent = false;
        len
    }

    #[cold]
    fn take_some_control(&mut self, room: &mut [u8]) -> usize {
        let (mut rest, mut len) = (&self.control[..room.len()], 0);
        while Frame::take(&mut rest).is_ok() {
            len = room.len() - rest.len();
        }
        room[..len].copy_from_slice(&self.control[..len]);
        self.control.drain(..len);
        len
    }

    /// Notes that a sender has put a message on the wire. `epoch` is that sender's record of the
    /// epoch of its last message, and is brought up to date.
    #[inline]
    pub fn note_message(&mut self, epoch: &mut u64, common: &mut Common) {
        if *epoch != self.checkpoints.epoch() {
            *epoch = self.checkpoints.epoch();
            self.note_first_message(common);
        }
    }

    #[cold]
    fn note_first_message(&mut self, common: &mut Common) {
        self.checkpoints.mark_used();
        if !std::mem::replace(&mut self.listed_unconfirmed, true) {
            common.unconfirmed.push(self.peer);
        }
    }

    /// Notes that the peer was taken out of [`Common::unconfirmed`].
    pub fn unlist_unconfirmed(&mut self) {
        self.listed_unconfirmed = false;
    }

    /// Asks the peer to confirm all that has gone out so far.
    pub fn request_confirmation(&mut self) {
        self.checkpoints.end_epoch_soon();
        self.push_due_checkpoint();
    }

    #[cold]
    pub fn push_due_checkpoint(&mut self) {
        if let Some(checkpoint) = self.checkpoints.poll() {
            self.push(kind::CHECKPOINT, 0, &checkpoint);
        }
    }

    /// Drops everything that waits.
    pub fn clear(&mut self) {
        (self.control, self.packing, self.writing) = Default::default();
        self.urgent = false;
    }

    /// Frees the spare memory that a burst has left.
    pub fn shrink(&mut self) {
        const KEPT_BYTES: usize = 4096;
        if self.control.is_empty() {
            self.control.shrink_to(KEPT_BYTES);
        }
    }
}
