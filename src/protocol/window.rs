//! Packet sequence numbers: what may be sent, and the order of what arrives.
//!
//! Numbers are 32 bits wide and wrap. That is sound because a sender is never more than
//! [`WINDOW`] ahead of what its peer has handled, and the fabric delivers no packet twice.

use std::collections::VecDeque;

use super::limits::WINDOW;

/// Just below the wrap, so that every link crosses it at once and no test can miss it.
const FIRST_SEQUENCE: u32 = u32::MAX - 15;

pub(super) struct Window {
    next_to_send: u32,
    /// The peer has handled everything before this.
    acknowledged: u32,
    expected: u32,
    /// The value of `expected` that the peer was last told.
    reported: u32,
    /// Packets that came early. Position 0 is for `expected`.
    early: VecDeque<Option<Vec<u8>>>,
    spare: Vec<Vec<u8>>,
}

impl Default for Window {
    fn default() -> Self {
        Self {
            next_to_send: FIRST_SEQUENCE,
            acknowledged: FIRST_SEQUENCE,
            expected: FIRST_SEQUENCE,
            reported: FIRST_SEQUENCE,
            early: VecDeque::new(),
            spare: Vec::new(),
        }
    }
}

impl Window {
    fn outstanding(&self) -> u32 {
        self.next_to_send.wrapping_sub(self.acknowledged)
    }

    pub fn is_open(&self) -> bool {
        self.outstanding() < WINDOW
    }

    pub fn next_to_send(&self) -> u32 {
        self.next_to_send
    }

    pub fn expected(&self) -> u32 {
        self.expected
    }

    /// Whether a packet has come ahead of the expected one.
    pub fn has_gap(&self) -> bool {
        !self.early.is_empty()
    }

    /// Whether the peer needs an acknowledgement even if no packet is going its way.
    pub fn ack_is_due(&self) -> bool {
        self.expected.wrapping_sub(self.reported) >= WINDOW / 2
    }

    /// Notes that a packet with an `ack` went out.
    pub fn handle_sent(&mut self, sequenced: bool) {
        self.next_to_send = self.next_to_send.wrapping_add(sequenced.into());
        self.reported = self.expected;
    }

    /// Acknowledgements arrive in any order; old ones are ignored.
    pub fn handle_ack(&mut self, ack: u32) {
        if ack.wrapping_sub(self.acknowledged) <= self.outstanding() {
            self.acknowledged = ack;
        }
    }

    /// Moves past the expected packet, which the caller handles.
    pub fn advance(&mut self) {
        self.expected = self.expected.wrapping_add(1);
        self.early.pop_front();
    }

    /// Keeps a copy of a packet until its turn. False if it is outside the window or a repeat.
    pub fn hold(&mut self, sequence: u32, body: &[u8]) -> bool {
        let position = sequence.wrapping_sub(self.expected) as usize;
        if position >= WINDOW as usize || matches!(self.early.get(position), Some(Some(_))) {
            return false;
        }
        if self.early.len() <= position {
            self.early.resize(position + 1, None);
        }
        let mut copy = self.spare.pop().unwrap_or_default();
        copy.clear();
        copy.extend_from_slice(body);
        self.early[position] = Some(copy);
        true
    }

    /// The held packet whose turn has come. Give it back with [`Window::recycle`].
    pub fn poll_held(&mut self) -> Option<Vec<u8>> {
        let body = self.early.front_mut()?.take()?;
        self.advance();
        Some(body)
    }

    pub fn recycle(&mut self, body: Vec<u8>) {
        self.spare.push(body);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_window_in_reverse_comes_out_in_order_across_the_wrap() {
        let mut window = Window::default();
        for offset in (0..WINDOW).rev() {
            assert_eq!(window.poll_held(), None);
            assert!(window.hold(FIRST_SEQUENCE.wrapping_add(offset), &offset.to_le_bytes()));
        }
        for offset in 0..WINDOW {
            assert_eq!(window.poll_held().unwrap(), offset.to_le_bytes());
        }
        assert!(window.expected() < FIRST_SEQUENCE);
    }

    #[test]
    fn repeats_and_packets_outside_the_window_are_refused() {
        let mut window = Window::default();
        assert!(window.hold(FIRST_SEQUENCE + 1, b""));
        assert!(!window.hold(FIRST_SEQUENCE + 1, b""));
        assert!(!window.hold(FIRST_SEQUENCE - 1, b""));
        assert!(!window.hold(FIRST_SEQUENCE.wrapping_add(WINDOW), b""));
    }

    #[test]
    fn only_a_fresh_ack_opens_a_full_window() {
        let mut window = Window::default();
        for _ in 0..WINDOW {
            assert!(window.is_open());
            window.handle_sent(true);
        }
        for ignored in [FIRST_SEQUENCE - 1, FIRST_SEQUENCE.wrapping_add(WINDOW + 1)] {
            window.handle_ack(ignored);
            assert!(!window.is_open());
        }
        window.handle_ack(FIRST_SEQUENCE + 1);
        assert!(window.is_open());
    }
}
