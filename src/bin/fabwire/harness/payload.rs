//! The bytes of every checked message. Both ends can work them out, so each knows what must arrive.
//!
//! The tests include this file too, so it uses nothing else of the command.

use std::sync::LazyLock;

/// A prime, so that a misplaced piece of any usual size does not match.
const PERIOD: usize = 65_521;

/// Two periods of random bytes that are never 0, which is what untouched memory holds.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(1);
    Vec::from_iter((0..PERIOD).map(|_| random.u8(1..))).repeat(2)
});
static ZEROES: [u8; PERIOD] = [0; PERIOD];

/// What a range of memory should hold.
#[derive(Clone, Copy)]
pub enum Content {
    Zeroes,
    /// An endless run of noise, from this offset on.
    Noise(usize),
}

impl Content {
    /// The payload of the message with this number.
    pub fn message(number: usize) -> Self {
        Self::Noise(number % PERIOD * 7919)
    }

    fn period(self) -> &'static [u8] {
        match self {
            Self::Zeroes => &ZEROES,
            Self::Noise(offset) => &NOISE[offset % PERIOD..][..PERIOD],
        }
    }

    pub fn byte(self, offset: usize) -> u8 {
        self.period()[offset % PERIOD]
    }

    pub fn fill(self, bytes: &mut [u8]) {
        for chunk in bytes.chunks_mut(PERIOD) {
            chunk.copy_from_slice(&self.period()[..chunk.len()]);
        }
    }

    /// The offset of the first of `bytes` that is wrong.
    pub fn first_difference(self, bytes: &[u8]) -> Option<usize> {
        let expected = self.period();
        let mut chunks = bytes.chunks(PERIOD).enumerate();
        let (index, chunk) = chunks.find(|(_, chunk)| **chunk != expected[..chunk.len()])?;
        let within = chunk.iter().zip(expected).position(|(a, b)| a != b);
        Some(index * PERIOD + within.unwrap_or(0))
    }
}
