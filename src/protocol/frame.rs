//! The frames of a link's stream: their layout, and the only parser of them.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::limits::MAX_EAGER_SIZE;
use super::wire::wire_structs;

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
        /// The limit in force.
        limit: U32,
        credits: U32,
    }

    /// Claims the first unclaimed buffer with this tag whose number is `from` or higher.
    Claim {
        tag: U32,
        from: U64,
    }

    /// Offers a buffer. A [`Target`] for each rail follows.
    Advert {
        /// Buffers are numbered in posting order.
        number: U64,
        /// How many eager messages had arrived by then.
        eager_seen: U64,
        capacity: U64,
        tag: U32,
        token: U32,
    }

    /// Where to write on one rail.
    Target {
        address: U64,
        key: U64,
    }

    /// Running totals of eager messages.
    Credit {
        seen: U64,
        /// Those that have left the receiver's memory.
        consumed: U64,
    }

    /// The message for an advertised buffer is in place.
    Done {
        token: U32,
        len: U64,
    }

    /// Why a channel ends. The sizes belong to [`Reason::TOO_LONG`].
    Reason {
        code: u8,
        len: U64,
        capacity: U64,
    }

    /// The sender's last word: no write will be posted after it.
    Finish {
        reason: Reason,
        /// How many writes with CQ data the channel has posted in all.
        writes: U64,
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

/// A frame for a channel's sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ToSender<'a> {
    Accept(Accept),
    Reject(Reason),
    Advert(Advert, &'a [Target]),
    Credit(Credit),
    /// Write no more, and answer with `Finish`.
    Revoke(Reason),
    /// Everything that was sent has arrived. The receiver's last word.
    Finished,
}

/// A frame for a channel's receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ToReceiver<'a> {
    Eager(Claim, &'a [u8]),
    /// Holds the place of a rendezvous message that an eager one is about to overtake.
    Reserve(Claim),
    /// Whether to advertise buffers from now on.
    Want(bool),
    Done(Done),
    Finish(Finish),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    Sender(u64, ToSender<'a>),
    Receiver(u64, ToReceiver<'a>),
    Connect(u64, Connect),
    /// Carries the number of writes with CQ data that have completed at the frame's sender.
    Heartbeat(U64),
    /// The engine is closing, or has heard that its peer is. Nothing follows an answer.
    Goodbye,
}

/// Bytes that no correct peer sends. The text completes "it sent ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub &'static str);

const FRAME_HEADER_LEN: usize = size_of::<FrameHeader>();
const MAX_BODY_LEN: usize = size_of::<Claim>() + MAX_EAGER_SIZE;

mod kind {
    pub const CONNECT: u8 = 1;
    pub const ACCEPT: u8 = 2;
    pub const REJECT: u8 = 3;
    pub const EAGER: u8 = 4;
    pub const RESERVE: u8 = 5;
    pub const WANT: u8 = 6;
    pub const ADVERT: u8 = 7;
    pub const CREDIT: u8 = 8;
    pub const DONE: u8 = 9;
    pub const REVOKE: u8 = 10;
    pub const FINISH: u8 = 11;
    pub const FINISHED: u8 = 12;
    pub const HEARTBEAT: u8 = 13;
    pub const GOODBYE: u8 = 14;
}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut put = |kind: u8, to: u64, body: &[u8], tail: &[u8]| {
            let len = (body.len() + tail.len()) as u32;
            let header = FrameHeader {
                kind_and_len: (len << 8 | u32::from(kind)).into(),
                to: to.into(),
            };
            out.extend_from_slice(header.as_bytes());
            out.extend_from_slice(body);
            out.extend_from_slice(tail);
        };
        match *self {
            Self::Sender(to, ref frame) => match frame {
                ToSender::Accept(body) => put(kind::ACCEPT, to, body.as_bytes(), &[]),
                ToSender::Reject(body) => put(kind::REJECT, to, body.as_bytes(), &[]),
                ToSender::Advert(body, targets) => {
                    put(kind::ADVERT, to, body.as_bytes(), targets.as_bytes())
                }
                ToSender::Credit(body) => put(kind::CREDIT, to, body.as_bytes(), &[]),
                ToSender::Revoke(body) => put(kind::REVOKE, to, body.as_bytes(), &[]),
                ToSender::Finished => put(kind::FINISHED, to, &[], &[]),
            },
            Self::Receiver(to, ref frame) => match frame {
                ToReceiver::Eager(body, payload) => put(kind::EAGER, to, body.as_bytes(), payload),
                ToReceiver::Reserve(body) => put(kind::RESERVE, to, body.as_bytes(), &[]),
                ToReceiver::Want(on) => put(kind::WANT, to, &[u8::from(*on)], &[]),
                ToReceiver::Done(body) => put(kind::DONE, to, body.as_bytes(), &[]),
                ToReceiver::Finish(body) => put(kind::FINISH, to, body.as_bytes(), &[]),
            },
            Self::Connect(to, body) => put(kind::CONNECT, to, body.as_bytes(), &[]),
            Self::Heartbeat(writes) => put(kind::HEARTBEAT, 0, writes.as_bytes(), &[]),
            Self::Goodbye => put(kind::GOODBYE, 0, &[], &[]),
        }
    }

    /// How long the frame that starts `bytes` is, as far as can be told: the length of a
    /// header until that is complete.
    #[inline(always)]
    pub fn needed(bytes: &[u8]) -> Result<usize, Violation> {
        let Ok((header, _)) = FrameHeader::ref_from_prefix(bytes) else {
            return Ok(FRAME_HEADER_LEN);
        };
        match (header.kind_and_len.get() >> 8) as usize {
            len @ ..=MAX_BODY_LEN => Ok(FRAME_HEADER_LEN + len),
            _ => Err(Violation("a frame that is too long")),
        }
    }

    /// Parses exactly one frame.
    #[inline(always)]
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Violation> {
        Self::parse(bytes).ok_or(Violation("a malformed frame"))
    }

    #[inline(always)]
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        fn whole<T: FromBytes>(body: &[u8]) -> Option<T> {
            T::read_from_bytes(body).ok()
        }
        let (header, body) = FrameHeader::ref_from_prefix(bytes).ok()?;
        let to = header.to.get();
        Some(match header.kind_and_len.get() as u8 {
            kind::EAGER => {
                let (claim, payload) = Claim::read_from_prefix(body).ok()?;
                Self::Receiver(to, ToReceiver::Eager(claim, payload))
            }
            kind::ADVERT => {
                let (advert, targets) = Advert::read_from_prefix(body).ok()?;
                let targets = <[Target]>::ref_from_bytes(targets).ok()?;
                Self::Sender(to, ToSender::Advert(advert, targets))
            }
            kind::CONNECT => Self::Connect(to, whole(body)?),
            kind::ACCEPT => Self::Sender(to, ToSender::Accept(whole(body)?)),
            kind::REJECT => Self::Sender(to, ToSender::Reject(whole(body)?)),
            kind::CREDIT => Self::Sender(to, ToSender::Credit(whole(body)?)),
            kind::REVOKE => Self::Sender(to, ToSender::Revoke(whole(body)?)),
            kind::FINISHED if body.is_empty() => Self::Sender(to, ToSender::Finished),
            kind::RESERVE => Self::Receiver(to, ToReceiver::Reserve(whole(body)?)),
            kind::WANT => Self::Receiver(to, ToReceiver::Want(whole::<u8>(body)? != 0)),
            kind::DONE => Self::Receiver(to, ToReceiver::Done(whole(body)?)),
            kind::FINISH => Self::Receiver(to, ToReceiver::Finish(whole(body)?)),
            kind::HEARTBEAT => Self::Heartbeat(whole(body)?),
            kind::GOODBYE if body.is_empty() => Self::Goodbye,
            _ => return None,
        })
    }
}

/// Cuts a stream into frames, wherever its packets end.
#[derive(Default)]
pub(crate) struct Reassembler {
    /// The start of a frame whose rest has yet to arrive.
    partial: Vec<u8>,
}

impl Reassembler {
    /// Calls `handle` for each frame that `bytes` completes. Whole frames are not copied.
    #[inline(always)]
    pub fn feed(
        &mut self,
        mut bytes: &[u8],
        mut handle: impl FnMut(Frame<'_>) -> Result<(), Violation>,
    ) -> Result<(), Violation> {
        while !bytes.is_empty() {
            let whole = match self.partial.is_empty() {
                true => bytes.split_off(..Frame::needed(bytes)?),
                false => None,
            };
            let frame = match whole {
                Some(frame) => frame,
                None if self.collect(&mut bytes)? => &self.partial,
                None => continue,
            };
            handle(Frame::decode(frame)?)?;
            self.partial.clear();
        }
        Ok(())
    }

    /// Moves what the partial frame lacks out of `bytes`, and tells whether it is now whole.
    #[inline(never)]
    fn collect(&mut self, bytes: &mut &[u8]) -> Result<bool, Violation> {
        let missing = Frame::needed(&self.partial)? - self.partial.len();
        let (part, rest) = bytes.split_at(missing.min(bytes.len()));
        self.partial.extend_from_slice(part);
        *bytes = rest;
        Ok(self.partial.len() == Frame::needed(&self.partial)?)
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn frames_survive_being_cut_anywhere() {
        let targets = [Target::new_zeroed(); 2];
        let frames = [
            Frame::Goodbye,
            Frame::Receiver(7, ToReceiver::Eager(Claim::new_zeroed(), b"payload")),
            Frame::Receiver(7, ToReceiver::Eager(Claim::new_zeroed(), b"")),
            Frame::Sender(9, ToSender::Advert(Advert::new_zeroed(), &targets)),
            Frame::Sender(9, ToSender::Revoke(Reason::too_long(5, 4))),
            Frame::Receiver(7, ToReceiver::Want(true)),
            Frame::Sender(9, ToSender::Finished),
        ];
        let mut stream = Vec::new();
        frames.iter().for_each(|frame| frame.encode(&mut stream));
        for packet_size in 1..=stream.len() {
            let (mut reassembler, mut expected) = (Reassembler::default(), frames.iter());
            for packet in stream.chunks(packet_size) {
                let check = |frame: Frame<'_>| {
                    assert_eq!(Some(&frame), expected.next());
                    Ok(())
                };
                reassembler.feed(packet, check).unwrap();
            }
            assert_eq!(expected.next(), None);
        }
    }

    #[test]
    fn an_overlong_frame_is_refused_before_it_is_stored() {
        let result = Reassembler::default().feed(&[0xff; FRAME_HEADER_LEN], |_| Ok(()));
        assert_eq!(result, Err(Violation("a frame that is too long")));
    }
}
