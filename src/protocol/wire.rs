//! Packets and the CQ data of writes, as they are on the wire. Integers are little-endian.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::limits::MAX_RAILS;

/// The version of everything that peers exchange: handles, packets, frames and CQ data.
pub(crate) const WIRE_VERSION: u8 = 1;

/// Defines structs that any bytes of the right length are a value of.
macro_rules! wire_structs {
    ($($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
        #[repr(C)]
        pub(crate) struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }
    )*};
}
pub(super) use wire_structs;

wire_structs! {
    /// The start of every packet.
    Header {
        version: u8,
        kind: u8,
        reserved: U16,
        /// The index of the link at the receiving engine.
        link: U32,
        /// That link's nonce. In a hello, the receiving engine's id.
        nonce: U64,
        sequence: U32,
        /// The next sequence number that the packet's sender expects.
        ack: U32,
    }

    /// Opens a link, or answers the packet that did.
    Hello {
        engine: U64,
        /// What to put in the headers of packets to the hello's sender.
        link: U32,
        nonce: U64,
        /// The nonce of the hello that this one answers, or 0.
        reply_to: U64,
        /// The size of the sender's receive buffers.
        packet_size: U32,
        /// The sender's peer timeout. 0 is none.
        timeout_millis: U32,
        /// Whether the sender can use remote CQ data.
        write_data: u8,
        rails: u8,
        identity: Identity,
        addresses: [Address; MAX_RAILS],
    }

    /// Who runs an engine, for error messages.
    Identity {
        pid: U32,
        /// Equal for processes that can see each other's pids. 0 is unknown.
        pid_space: U32,
        /// The start of the host name, padded with zeroes.
        host: [u8; 28],
    }

    /// An endpoint's address.
    Address {
        len: u8,
        padded: [u8; 56],
    }
}

pub(crate) const HEADER_LEN: usize = size_of::<Header>();

/// The values of [`Header::kind`].
pub(super) mod kind {
    pub const HELLO: u8 = 1;
    /// The next bytes of the link's stream of frames. The only kind with a sequence number.
    pub const STREAM: u8 = 2;
    /// Only the `ack`.
    pub const ACK: u8 = 3;
    /// The sender has given the link up.
    pub const ABORT: u8 = 4;
}

/// As much of `bytes` as fits, followed by zeroes.
fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

impl Identity {
    pub fn new(host: &str, pid: u32, pid_space: u32) -> Self {
        Self {
            pid: pid.into(),
            pid_space: pid_space.into(),
            host: padded(host.as_bytes()),
        }
    }

    /// The host name, made safe to print.
    pub fn host(&self) -> String {
        let name = self.host.iter().take_while(|&&byte| byte != 0);
        name.map(|&byte| match byte.is_ascii_graphic() {
            true => char::from(byte),
            false => '?',
        })
        .collect()
    }
}

impl Address {
    pub fn new(bytes: &[u8]) -> Self {
        let mut address = Self::new_zeroed();
        address.padded = padded(bytes);
        address.len = bytes.len().min(address.padded.len()) as u8;
        address
    }

    pub fn is_valid(&self) -> bool {
        (1..=self.padded.len()).contains(&usize::from(self.len))
    }

    pub fn bytes(&self) -> &[u8] {
        self.padded.get(..self.len.into()).unwrap_or_default()
    }
}

/// Names an advertised buffer at its engine: a slot's index and the low bits of its generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token(pub u32);

impl Token {
    const INDEX_BITS: u32 = 20;
    const BITS: u32 = 27;
    pub const MAX_SLOTS: usize = 1 << Self::INDEX_BITS;

    pub fn new(index: u32, generation: u32) -> Self {
        Self::from_low_bits(generation << Self::INDEX_BITS | index)
    }

    fn from_low_bits(bits: u32) -> Self {
        Self(bits & ((1 << Self::BITS) - 1))
    }

    pub fn index(self) -> u32 {
        self.0 & ((1 << Self::INDEX_BITS) - 1)
    }
}

/// What the 32 bits of a write's remote CQ data say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WriteData {
    pub token: Token,
    /// How many writes make up the message.
    pub pieces: usize,
    /// How many messages of equal length this write holds, for buffers posted in a row.
    pub messages: usize,
    /// Whether a `Reserve` frame was sent for the message. The write may overtake it.
    pub reserved: bool,
}

impl WriteData {
    /// The most pieces, and the most messages, that two bits can tell.
    pub const MAX_COUNT: usize = 4;

    pub fn to_bits(self) -> u32 {
        let (pieces, messages) = (self.pieces as u32 - 1, self.messages as u32 - 1);
        let flags = pieces << 3 | messages << 1 | u32::from(self.reserved);
        flags << Token::BITS | Token::from_low_bits(self.token.0).0
    }

    pub fn from_bits(bits: u32) -> Self {
        let flags = (bits >> Token::BITS) as usize;
        Self {
            token: Token::from_low_bits(bits),
            pieces: (flags >> 3) + 1,
            messages: (flags >> 1 & 3) + 1,
            reserved: flags & 1 == 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn every_bit_of_write_data_survives(bits: u32) {
            let data = WriteData::from_bits(bits);
            assert!(data.pieces <= WriteData::MAX_COUNT && data.messages <= WriteData::MAX_COUNT);
            assert_eq!(data.to_bits(), bits);
        }
    }

    #[test]
    fn a_host_name_is_cut_and_cleaned() {
        let identity = Identity::new("node\n7.a-very-long-domain.example.org", 1, 1);
        assert_eq!(identity.host(), "node?7.a-very-long-domain.ex");
    }
}
