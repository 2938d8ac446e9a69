//! Packets and the CQ data of writes, as they are on the wire. Integers are little-endian.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::limits::{CONTROL_PACKET_SIZE, MAX_RAILS, MAX_WINDOW, MIN_WINDOW};

/// The version of everything that peers exchange: handles, packets, frames and CQ data.
pub(crate) const WIRE_VERSION: u8 = 2;

/// Defines structs for which any bytes of the right length are a valid value.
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
        /// In a heartbeat, the heartbeat interval in milliseconds that its sender asks for.
        interval_millis: U16,
        /// The index under which the receiving engine knows the sending one.
        peer: U32,
        /// The nonce that the receiving engine gave the sending one. In a hello, the receiving
        /// engine's id.
        nonce: U64,
        /// In a packet with no frames, the number that the next packet with frames will have.
        sequence: U32,
        /// The next sequence number that the packet's sender expects.
        ack: U32,
    }

    /// Introduces an engine to a peer, or answers the peer's hello.
    Hello {
        engine: U64,
        /// What to put in the headers of packets to the hello's sender.
        peer: U32,
        nonce: U64,
        /// The nonce of the hello that this one answers, or 0.
        reply_to: U64,
        /// The size of the packet buffers that the hello's sender posts.
        packet_size: U32,
        /// How many unacknowledged packets may be on their way to the hello's sender.
        window: U16,
        /// The peer timeout of the hello's sender. 0 means that it has none.
        timeout_millis: U32,
        /// Whether the hello's sender can use remote CQ data.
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
    /// Whole frames. The only kind that takes a sequence number.
    pub const FRAMES: u8 = 2;
    /// Only a header: a sign of life on its rail, and an acknowledgement.
    pub const HEARTBEAT: u8 = 3;
    /// The packet's sender has given us up as lost.
    pub const ABORT: u8 = 4;
}

/// As much of `bytes` as fits, followed by zeroes.
fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

impl Hello {
    /// The address of the hello's sender on each of its rails.
    pub fn addresses(&self) -> &[Address] {
        self.addresses.get(..self.rails.into()).unwrap_or_default()
    }

    pub fn is_valid(&self) -> bool {
        self.nonce != 0
            && !self.addresses().is_empty()
            && self.addresses().iter().all(Address::is_valid)
            && self.packet_size.get() as usize >= CONTROL_PACKET_SIZE
            && (MIN_WINDOW..=MAX_WINDOW).contains(&self.window.get().into())
    }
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

/// Names an advertised buffer at its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token(u32);

impl Token {
    pub const BITS: u32 = 26;

    /// Keeps the low [`Token::BITS`] bits.
    pub fn new(bits: u32) -> Self {
        Self(bits & ((1 << Self::BITS) - 1))
    }

    pub fn bits(self) -> u32 {
        self.0
    }
}

/// What one write holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Contents {
    /// One whole message.
    Message,
    /// From 2 to 4 whole messages of equal length, for buffers that were posted in a row.
    Messages(u8),
    /// A piece of a message of 2 to 4 pieces. The index lets a receiver ignore a resent piece.
    Piece { index: u8, count: u8 },
}

impl Contents {
    /// The most messages in a write, and the most pieces of a message, that CQ data can count.
    pub const MAX_COUNT: usize = 4;

    fn code(self) -> u32 {
        u32::from(match self {
            Self::Message => 0,
            Self::Messages(count) => count - 1,
            Self::Piece { index, count } => count * (count - 1) / 2 + 3 + index,
        })
    }

    fn from_code(code: u32) -> Option<Self> {
        let piece = |count, first| Self::Piece {
            index: code as u8 - first,
            count,
        };
        Some(match code {
            0 => Self::Message,
            1..4 => Self::Messages(code as u8 + 1),
            4..6 => piece(2, 4),
            6..9 => piece(3, 6),
            9..13 => piece(4, 9),
            _ => return None,
        })
    }
}

/// The 32 bits of a write's remote CQ data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WriteData(pub u32);

impl WriteData {
    const RESERVED: u32 = 1 << Token::BITS;
    const ODD_EPOCH: u32 = Self::RESERVED << 1;
    const CONTENTS_SHIFT: u32 = Token::BITS + 2;

    pub fn new(token: Token, reserved: bool) -> Self {
        Self(token.0 | if reserved { Self::RESERVED } else { 0 })
    }

    /// Adds the contents and the epoch, which are only known when a write is posted.
    pub fn with(self, contents: Contents, epoch: u64) -> Self {
        let epoch = if epoch % 2 == 1 { Self::ODD_EPOCH } else { 0 };
        Self(self.0 | epoch | contents.code() << Self::CONTENTS_SHIFT)
    }

    pub fn token(self) -> Token {
        Token::new(self.0)
    }

    /// Whether a `Reserve` frame was sent for the message. The write may overtake that frame.
    pub fn is_reserved(self) -> bool {
        self.0 & Self::RESERVED != 0
    }

    /// The lowest bit of the epoch in which the write was posted.
    pub fn epoch_parity(self) -> usize {
        usize::from(self.0 & Self::ODD_EPOCH != 0)
    }

    /// Whether the write holds one whole message, for which no `Reserve` frame was sent.
    pub fn is_one_plain_message(self) -> bool {
        (self.0 & !Self::ODD_EPOCH) >> Token::BITS == 0
    }

    pub fn contents(self) -> Option<Contents> {
        Contents::from_code(self.0 >> Self::CONTENTS_SHIFT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn every_bit_of_write_data_survives(bits in 0_u32..13 << WriteData::CONTENTS_SHIFT) {
            let data = WriteData(bits);
            let rebuilt = WriteData::new(data.token(), data.is_reserved())
                .with(data.contents().unwrap(), data.epoch_parity() as u64);
            assert_eq!(rebuilt, data);
        }
    }

    #[test]
    fn a_host_name_is_cut_and_cleaned() {
        let identity = Identity::new("node\n7.a-very-long-domain.example.org", 1, 1);
        assert_eq!(identity.host(), "node?7.a-very-long-domain.ex");
    }
}
