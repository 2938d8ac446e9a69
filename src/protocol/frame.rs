//! The frames of a packet: their layout, and the only parser of them.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::wire::wire_structs;

/// The values of the kind in a [`FrameHeader`], each with the body that follows.
pub(super) mod kind {
    // To a receiver.
    /// [`Eager`](super::Eager), then the payload or its first fragment.
    pub const EAGER: u8 = 1;
    /// The next fragment of the channel's eager message.
    pub const FRAGMENT: u8 = 2;
    /// [`Reserve`](super::Reserve).
    pub const RESERVE: u8 = 3;
    /// One byte: whether to advertise buffers from now on.
    pub const WANT: u8 = 4;
    /// [`Done`](super::Done).
    pub const DONE: u8 = 5;
    /// [`Finish`](super::Finish).
    pub const FINISH: u8 = 6;
    /// The body is a buffer's number. The sender has dropped that buffer's advertisement, unused.
    pub const CANCELLED: u8 = 7;

    // To a sender.
    /// [`Advert`](super::Advert), then a [`Target`](super::Target) for each rail.
    pub const ADVERT: u8 = 8;
    /// [`Credit`](super::Credit).
    pub const CREDIT: u8 = 9;
    /// [`Accept`](super::Accept).
    pub const ACCEPT: u8 = 10;
    /// [`Reason`](super::Reason): there will be no channel.
    pub const REJECT: u8 = 11;
    /// [`Reason`](super::Reason): write no more, and answer with `Finish`.
    pub const REVOKE: u8 = 12;
    /// The body is a buffer's number. Drop that buffer's advertisement, if no send has used it.
    pub const CANCEL: u8 = 13;
    /// Empty: from now on, send `Reserve` for each send that waits for a buffer.
    pub const ANNOUNCE: u8 = 14;
    /// Empty: everything that was sent has arrived. The receiver's last frame.
    pub const FINISHED: u8 = 15;

    // To the engine.
    /// [`Connect`](super::Connect).
    pub const CONNECT: u8 = 16;
    /// [`Checkpoint`](super::Checkpoint).
    pub const CHECKPOINT: u8 = 17;
    /// Empty: all that the last checkpoint covers has arrived.
    pub const CONFIRM: u8 = 18;
    /// Empty: the engine is closing, or answers its peer's goodbye. No frame follows such an
    /// answer.
    pub const GOODBYE: u8 = 19;
}

wire_structs! {
    FrameHeader {
        /// The kind in the low 8 bits, and above them the length of what follows the header.
        kind_and_len: U32,
        /// The id of the sender, receiver or listener that the frame is for.
        to: U64,
    }

    /// Asks a listener for a channel.
    Connect {
        nonce: U64,
        sender: U64,
        limit: U32,
    }

    /// Grants a channel.
    Accept {
        receiver: U64,
        /// The eager limit in force.
        limit: U32,
        credits: U32,
    }

    /// Claims the first unclaimed buffer with this tag whose number is `from` or higher.
    Claim {
        tag: U32,
        from: U64,
    }

    /// Holds the place of a rendezvous send that waits for its buffer. It is sent when an eager
    /// send overtakes that send, or when the receiver has asked with `Announce`.
    Reserve {
        claim: Claim,
        len: U64,
    }

    /// Starts an eager message.
    Eager {
        claim: Claim,
        /// The length of the whole message. The bytes that this frame lacks follow in fragments.
        len: U32,
    }

    /// Offers a buffer.
    Advert {
        /// Buffers are numbered in posting order.
        number: U64,
        /// How many eager messages had arrived when the advertisement was made.
        eager_seen: U64,
        capacity: U64,
        tag: U32,
        token: U32,
        /// 1 for device memory, and 0 for host memory.
        on_device: U64,
    }

    /// Where to write on one rail.
    Target {
        address: U64,
        key: U64,
    }

    /// Gives credits back, as running totals of eager messages: those that have arrived (`seen`),
    /// and those that have reached a buffer (`consumed`).
    Credit {
        seen: U64,
        /// The receiver no longer holds these messages, so their credits are free.
        consumed: U64,
    }

    /// The message for an advertised buffer is in place.
    Done {
        /// What a write's remote CQ data would have said.
        data: U32,
        len: U64,
    }

    /// Why a channel ends. The sizes belong to [`Reason::TOO_LONG`].
    Reason {
        code: u8,
        len: U64,
        capacity: U64,
    }

    /// The sender's last frame: no write will be posted after it.
    Finish {
        reason: Reason,
        /// How many writes with CQ data the channel has posted in all.
        writes: U64,
    }

    /// Ends an epoch, and asks for `Confirm` once all its writes have arrived.
    Checkpoint {
        /// How many writes with CQ data were posted in the epoch.
        writes: U64,
    }
}

pub(super) const FRAME_HEADER_LEN: usize = size_of::<FrameHeader>();

impl FrameHeader {
    #[inline]
    pub(super) fn new(kind: u8, to: u64, body_len: usize) -> Self {
        Self {
            kind_and_len: ((body_len as u32) << 8 | u32::from(kind)).into(),
            to: to.into(),
        }
    }
}

impl Reason {
    pub const CLOSED: u8 = 0;
    pub const TOO_LONG: u8 = 1;
    pub const NO_LISTENER: u8 = 2;
    pub const BACKLOG_FULL: u8 = 3;

    pub fn plain(code: u8) -> Self {
        let (len, capacity) = Default::default();
        Self {
            code,
            len,
            capacity,
        }
    }

    pub fn too_long(len: u64, capacity: u64) -> Self {
        Self {
            code: Self::TOO_LONG,
            len: len.into(),
            capacity: capacity.into(),
        }
    }
}

/// Bytes that no correct peer sends. The text completes "it sent ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static &'static str);

pub(super) const MALFORMED: Violation = Violation(&"a malformed frame");

/// One frame of a received packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame<'a> {
    pub(super) kind: u8,
    pub(super) to: u64,
    pub(super) body: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Takes the first frame off `bytes`.
    #[inline]
    pub fn take(bytes: &mut &'a [u8]) -> Result<Self, Violation> {
        let (header, rest) = FrameHeader::ref_from_prefix(bytes).map_err(|_| MALFORMED)?;
        let word = header.kind_and_len.get();
        let (body, rest) = rest.split_at_checked(word as usize >> 8).ok_or(MALFORMED)?;
        *bytes = rest;
        Ok(Self {
            kind: word as u8,
            to: header.to.get(),
            body,
        })
    }

    /// Whether the frame starts an eager message.
    #[inline]
    pub fn is_eager(self) -> bool {
        self.kind == kind::EAGER
    }

    /// The body, which must be exactly a `T`.
    #[inline]
    pub(super) fn parse<T: FromBytes>(self) -> Result<T, Violation> {
        T::read_from_bytes(self.body).map_err(|_| MALFORMED)
    }

    /// The `T` that starts the body, and the bytes after it.
    #[inline]
    pub(super) fn parse_start<T>(self) -> Result<(&'a T, &'a [u8]), Violation>
    where
        T: FromBytes + KnownLayout + Immutable,
    {
        T::ref_from_prefix(self.body).map_err(|_| MALFORMED)
    }
}

/// The start of an eager message, and all of its payload.
pub(super) type WholeEager<'a> = (&'a Eager, &'a [u8]);

/// Splits off a first frame that holds a whole eager message. Returns the receiver's id, the
/// message, and the other frames.
#[inline(always)]
pub(super) fn take_whole_eager(frames: &[u8]) -> Option<(u64, WholeEager<'_>, &[u8])> {
    let (header, body) = FrameHeader::ref_from_prefix(frames).ok()?;
    let (start, rest) = Eager::ref_from_prefix(body).ok()?;
    let len = u64::from(start.len.get());
    let whole = (len + size_of::<Eager>() as u64) << 8 | u64::from(kind::EAGER);
    let (payload, rest) = rest.split_at_checked(len as usize)?;
    (u64::from(header.kind_and_len.get()) == whole).then_some((
        header.to.get(),
        (start, payload),
        rest,
    ))
}

/// Writes the start of a frame into `room`: the header, and the fixed part of a body that has
/// `payload_len` more bytes. Returns the offset in `room` at which those bytes go.
#[inline]
pub(super) fn write_start<T: IntoBytes + Immutable>(
    room: &mut [u8],
    (kind, to): (u8, u64),
    fixed: &T,
    payload_len: usize,
) -> usize {
    let header = FrameHeader::new(kind, to, size_of::<T>() + payload_len);
    let room = &mut room[..FRAME_HEADER_LEN + size_of::<T>()];
    room[..FRAME_HEADER_LEN].copy_from_slice(header.as_bytes());
    room[FRAME_HEADER_LEN..].copy_from_slice(fixed.as_bytes());
    room.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_that_is_cut_anywhere_is_malformed() {
        let (mut packet, reason) = ([0; 64], Reason::too_long(5, 4));
        let len = write_start(&mut packet, (kind::REVOKE, 9), &reason, 0);
        let mut whole = &packet[..len + 1];
        let frame = Frame::take(&mut whole).unwrap();
        assert_eq!((frame.kind, frame.to, whole.len()), (kind::REVOKE, 9, 1));
        assert_eq!(frame.parse(), Ok(reason));
        assert_eq!(frame.parse::<Credit>(), Err(MALFORMED));
        for cut in 0..len {
            assert_eq!(Frame::take(&mut &packet[..cut]), Err(MALFORMED));
        }
    }
}
