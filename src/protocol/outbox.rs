//! The frames of a link that the provider has yet to take.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::frame::Frame;
use super::ledger::RequestId;
use super::wire::{HEADER_LEN, Header};

/// An emptied outbox keeps at most this much memory: enough for a burst at the default limit.
const KEPT_CAPACITY: usize = 4 << 20;

/// A byte stream with room for a header before its unsent part, so that a packet is one slice.
pub(super) struct Outbox {
    bytes: Vec<u8>,
    /// Where the unsent part starts. At least [`HEADER_LEN`].
    start: usize,
    /// How many bytes the provider has taken since the link was opened.
    taken: u64,
    /// Sends that are done once `taken` reaches the given value.
    sends: VecDeque<(u64, RequestId)>,
    urgent: bool,
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            bytes: vec![0; HEADER_LEN],
            start: HEADER_LEN,
            taken: 0,
            sends: VecDeque::new(),
            urgent: false,
        }
    }
}

impl Outbox {
    pub fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    /// Whether it holds more than frames that can wait for company.
    pub fn is_urgent(&self) -> bool {
        self.urgent
    }

    #[inline(always)]
    pub fn push(&mut self, frame: Frame<'_>) {
        self.push_lazily(frame);
        self.urgent = true;
    }

    /// Adds a frame that is not worth a packet before the application's next call.
    #[inline(always)]
    pub fn push_lazily(&mut self, frame: Frame<'_>) {
        frame.encode(&mut self.bytes);
    }

    /// Makes a send complete when the provider has all that was pushed so far.
    #[inline(always)]
    pub fn complete_when_taken(&mut self, send: RequestId) {
        self.sends.push_back((self.taken + self.len() as u64, send));
    }

    /// A packet of `header` and the next `len` bytes.
    #[inline(always)]
    pub fn packet(&mut self, header: Header, len: usize) -> &[u8] {
        let packet = &mut self.bytes[self.start - HEADER_LEN..self.start + len];
        packet[..HEADER_LEN].copy_from_slice(header.as_bytes());
        packet
    }

    #[inline(always)]
    pub fn consume(&mut self, len: usize) {
        self.start += len;
        self.taken += len as u64;
        if self.len() == 0 {
            self.bytes.truncate(HEADER_LEN);
            self.bytes.shrink_to(KEPT_CAPACITY);
            self.start = HEADER_LEN;
            self.urgent = false;
        } else if self.start > KEPT_CAPACITY.max(self.len()) {
            // An outbox that never runs empty must not grow for ever.
            self.bytes.drain(HEADER_LEN..self.start);
            self.start = HEADER_LEN;
        }
    }

    /// The next send whose bytes are all gone.
    #[inline(always)]
    pub fn poll_taken(&mut self) -> Option<RequestId> {
        let &(end, send) = self.sends.front()?;
        (end <= self.taken).then(|| self.sends.pop_front())?;
        Some(send)
    }
}
