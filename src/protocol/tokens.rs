//! Tokens, by which the remote CQ data of a write finds its advertised buffer.
//!
//! A token is a slot's index and generation, plus a random number of the engine. So a token that
//! was meant for an earlier engine at our address, or for an earlier buffer, finds nothing.

use std::collections::VecDeque;

use super::ids::ReceiverId;
use super::table::Id;
use super::wire::Token;

const INDEX_BITS: u32 = 20;

/// The most slots of one engine. [`Tokens::capacity`] is less, by those that may be in quarantine.
pub(super) const MAX_TOKENS: usize = 1 << INDEX_BITS;

/// How many tokens of lost peers are kept out of use.
const QUARANTINE: usize = 1 << 16;

/// An advertised buffer.
#[derive(Clone, Copy)]
pub(super) struct Advertised {
    pub receiver: ReceiverId,
    pub number: u64,
}

struct Slot {
    /// The token that names the slot now. While the slot is free, nobody has been told it.
    token: Token,
    in_use: bool,
    buffer: Advertised,
}

pub(super) struct Tokens {
    salt: u32,
    slots: Vec<Slot>,
    free: Vec<u32>,
    quarantined: VecDeque<u32>,
}

impl Tokens {
    pub fn new(salt: u32) -> Self {
        let (slots, free, quarantined) = Default::default();
        Self {
            salt,
            slots,
            free,
            quarantined,
        }
    }

    /// The most buffers that may be posted, so that each is sure of a token.
    pub const fn capacity() -> usize {
        MAX_TOKENS - QUARANTINE
    }

    #[inline]
    pub fn issue(&mut self, buffer: Advertised) -> Token {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        let slot = &mut self.slots[index as usize];
        (slot.in_use, slot.buffer) = (true, buffer);
        slot.token
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        let index = self.slots.len() as u32;
        let (peer, entry) = (Id::from_bits(0), Id::from_bits(0));
        self.slots.push(Slot {
            token: Token::new(index.wrapping_add(self.salt)),
            in_use: false,
            buffer: Advertised {
                receiver: ReceiverId { peer, entry },
                number: 0,
            },
        });
        index
    }

    #[inline]
    fn index(&self, token: Token) -> u32 {
        token.bits().wrapping_sub(self.salt) % MAX_TOKENS as u32
    }

    #[inline]
    pub fn find(&self, token: Token) -> Option<Advertised> {
        let slot = self.slots.get(self.index(token) as usize)?;
        (slot.in_use && slot.token == token).then_some(slot.buffer)
    }

    /// Makes a token invalid, by moving its slot to the next generation. Returns the slot's index.
    #[inline(always)]
    fn expire(&mut self, token: Token) -> u32 {
        let index = self.index(token);
        let slot = &mut self.slots[index as usize];
        slot.in_use = false;
        slot.token = Token::new(token.bits() + (1 << INDEX_BITS));
        index
    }

    /// Ends a token that the channel's sender is known to have used or dropped. Its slot is free at
    /// once.
    #[inline(always)]
    pub fn revoke(&mut self, token: Token) {
        let index = self.expire(token);
        self.free.push(index);
    }

    /// Ends a token that a lost peer may still hold. A slot has only 64 generations, so the slot
    /// itself is kept out of use for a while.
    pub fn quarantine(&mut self, token: Token) {
        let index = self.expire(token);
        self.quarantined.push_back(index);
        if self.quarantined.len() > QUARANTINE {
            self.free.extend(self.quarantined.pop_front());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn buffer(number: u64) -> Advertised {
        let (peer, entry) = (Id::from_bits(0), Id::from_bits(0));
        let receiver = ReceiverId { peer, entry };
        Advertised { receiver, number }
    }

    #[test]
    fn a_token_of_another_engine_or_an_earlier_buffer_finds_nothing() {
        let (mut ours, mut theirs) = (Tokens::new(u32::MAX), Tokens::new(12345));
        let (earlier, foreign) = (ours.issue(buffer(1)), theirs.issue(buffer(1)));
        ours.revoke(earlier);
        let current = ours.issue(buffer(2));
        assert_eq!(ours.find(current).map(|found| found.number), Some(2));
        assert!(ours.find(earlier).is_none() && ours.find(foreign).is_none());
    }

    #[test]
    fn a_lost_peers_token_is_not_issued_again() {
        let mut tokens = Tokens::new(7);
        let lost = tokens.issue(buffer(0));
        tokens.quarantine(lost);
        for number in 0..1000 {
            let token = tokens.issue(buffer(number));
            assert_ne!(token, lost);
            tokens.revoke(token);
        }
    }
}
