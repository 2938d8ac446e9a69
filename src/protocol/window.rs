//! Packet sequence numbers: what may be sent, and the order of what arrives.
//!
//! Numbers are 32 bits wide and wrap. That is sound because a sender is never more than
//! [`MAX_WINDOW`] ahead of what its peer has handled. A packet that comes twice is dropped.

use std::collections::VecDeque;

use super::limits::{MAX_WINDOW, MIN_WINDOW};
use super::spares::Spares;

/// Just below the wrap, so that every peer crosses the wrap at once and no test can miss it.
const FIRST_SEQUENCE: u32 = u32::MAX - 15;

pub(super) struct Window {
    /// How many unacknowledged packets the peer takes.
    size: u32,
    /// We acknowledge, with a packet of its own if need be, after this many packets.
    ack_after: u32,
    next_to_send: u32,
    /// The peer has handled every packet before this sequence number.
    acknowledged: u32,
    expected: u32,
    /// The value of `expected` that the peer was last told.
    reported: u32,
    /// Packets that came out of order. Position 0 is for `expected`, and `None` stands for a packet
    /// that is missing.
    out_of_order: VecDeque<Option<Vec<u8>>>,
}

impl Window {
    /// `own_size` is the window that we offer the peer.
    pub fn new(own_size: u32) -> Self {
        Self {
            size: MIN_WINDOW,
            ack_after: own_size / 2,
            next_to_send: FIRST_SEQUENCE,
            acknowledged: FIRST_SEQUENCE,
            expected: FIRST_SEQUENCE,
            reported: FIRST_SEQUENCE,
            out_of_order: VecDeque::new(),
        }
    }

    /// Sets the size to the window that the peer's hello offers.
    pub fn resize(&mut self, size: u32) {
        self.size = size;
    }

    #[inline]
    fn outstanding(&self) -> u32 {
        self.next_to_send.wrapping_sub(self.acknowledged)
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.outstanding() < self.size
    }

    /// The last two places are kept for control frames.
    #[inline]
    pub fn has_room_for_data(&self) -> bool {
        self.outstanding() < self.size - 2
    }

    #[inline]
    pub fn next_to_send(&self) -> u32 {
        self.next_to_send
    }

    #[inline]
    pub fn expected(&self) -> u32 {
        self.expected
    }

    /// Whether the expected packet is known to have been sent, and has not been handled.
    #[inline]
    pub fn has_gap(&self) -> bool {
        !self.out_of_order.is_empty()
    }

    /// Whether the peer needs an acknowledgement even if no frame is going its way.
    #[inline]
    pub fn ack_is_due(&self) -> bool {
        self.expected.wrapping_sub(self.reported) >= self.ack_after
    }

    /// Notes that a packet went out. Every packet carries an acknowledgement, but only one with
    /// frames uses up a sequence number.
    #[inline]
    pub fn handle_sent(&mut self, has_frames: bool) {
        self.next_to_send = self.next_to_send.wrapping_add(has_frames.into());
        self.reported = self.expected;
    }

    /// Acknowledgements arrive in any order; old ones are ignored.
    #[inline]
    pub fn handle_ack(&mut self, ack: u32) {
        if ack.wrapping_sub(self.acknowledged) <= self.outstanding() {
            self.acknowledged = ack;
        }
    }

    /// Moves past the expected packet, which the caller handles. There must be no gap.
    #[inline]
    pub fn advance(&mut self) {
        self.expected = self.expected.wrapping_add(1);
    }

    /// Notes that the peer has sent every packet before `sequence`.
    pub fn expect_up_to(&mut self, sequence: u32) {
        let count = sequence.wrapping_sub(self.expected) as usize;
        if (self.out_of_order.len()..=MAX_WINDOW as usize).contains(&count) {
            self.out_of_order.resize(count, None);
        }
    }

    /// Keeps a copy of a packet until its turn. False if it is outside the window or a repeat.
    pub fn hold(&mut self, sequence: u32, body: &[u8], spares: &mut Spares) -> bool {
        self.expect_up_to(sequence.wrapping_add(1));
        let place = self
            .out_of_order
            .get_mut(sequence.wrapping_sub(self.expected) as usize);
        place.is_some_and(|place| {
            place.is_none() && {
                *place = spares.copy(body, body.len());
                place.is_some()
            }
        })
    }

    /// The held packet whose turn has come.
    pub fn poll_held(&mut self) -> Option<Vec<u8>> {
        let body = self.out_of_order.front_mut()?.take()?;
        self.out_of_order.pop_front();
        self.advance();
        Some(body)
    }

    /// Drops the held packets, and makes no more acknowledgements due.
    pub fn stop(&mut self) {
        (self.out_of_order, self.reported) = (VecDeque::new(), self.expected);
    }

    /// Frees the spare memory that a burst has left.
    pub fn shrink(&mut self) {
        self.out_of_order.shrink_to(16);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_window_in_reverse_comes_out_in_order_across_the_wrap() {
        let (mut window, spares) = (Window::new(MAX_WINDOW), &mut Spares::default());
        for offset in (0..MAX_WINDOW).rev() {
            assert_eq!(window.poll_held(), None);
            let sequence = FIRST_SEQUENCE.wrapping_add(offset);
            assert!(window.hold(sequence, &offset.to_le_bytes(), spares));
        }
        for offset in 0..MAX_WINDOW {
            assert_eq!(window.poll_held().unwrap(), offset.to_le_bytes());
        }
        assert!(window.expected() < FIRST_SEQUENCE && !window.has_gap());
    }

    #[test]
    fn repeats_and_packets_outside_the_window_are_refused() {
        let (mut window, spares) = (Window::new(MAX_WINDOW), &mut Spares::default());
        assert!(window.hold(FIRST_SEQUENCE + 1, b"", spares));
        assert!(!window.hold(FIRST_SEQUENCE + 1, b"", spares));
        assert!(!window.hold(FIRST_SEQUENCE - 1, b"", spares));
        assert!(!window.hold(FIRST_SEQUENCE.wrapping_add(MAX_WINDOW), b"", spares));
    }

    #[test]
    fn only_a_fresh_ack_opens_a_full_window() {
        let mut window = Window::new(MAX_WINDOW);
        window.resize(MAX_WINDOW);
        for sent in 0..MAX_WINDOW {
            assert!(window.has_room());
            assert_eq!(window.has_room_for_data(), sent < MAX_WINDOW - 2);
            window.handle_sent(true);
        }
        for ignored in [
            FIRST_SEQUENCE - 1,
            FIRST_SEQUENCE.wrapping_add(MAX_WINDOW + 1),
        ] {
            window.handle_ack(ignored);
            assert!(!window.has_room());
        }
        window.handle_ack(FIRST_SEQUENCE + 1);
        assert!(window.has_room());
    }
}
