//! Rendezvous data: cutting a message into pieces, striping those over the rails, and gathering
//! small messages into one write. The payload is never copied.

use std::collections::VecDeque;

use super::frame::{Done, Target};
use super::limits::{LINE, MAX_RAILS};
use super::local::WriteLimits;
use super::matching::Offer;
use super::regions::Span;
use super::requests::RequestIndex;
use super::wire::{Contents, Token, WriteData};

/// A shorter stripe costs more in operations than its rail gains.
const SHORTEST_STRIPE: usize = 32 << 10;

/// Messages up to this length may wait for the application's next call, to be gathered.
pub(crate) const LONGEST_GATHERED: usize = 64 << 10;

/// A message that has met its buffer, and has pieces left to post.
pub(super) struct Transfer {
    request: RequestIndex,
    data: WriteData,
    /// The buffer's number.
    number: u64,
    source: Span,
    targets: [Target; MAX_RAILS],
    /// How many bytes have been posted.
    offset: usize,
    piece_len: usize,
}

/// The next write of a channel.
#[derive(Clone, Copy)]
pub(crate) struct Write {
    /// How many messages the write holds.
    pub messages: usize,
    /// The length of each message, or of the piece.
    pub len: usize,
    /// Whether the write carries `data` as remote CQ data. If not, it must complete on delivery,
    /// and a `Done` frame follows the message's last piece.
    pub has_cq_data: bool,
    pub data: WriteData,
}

/// The length of each piece but the last.
fn piece_len(len: usize, rails: usize, longest: usize) -> usize {
    if is_one_piece(len, rails, longest) {
        return len;
    }
    let stripes = (len / SHORTEST_STRIPE).clamp(1, rails);
    let longest = (longest - longest % LINE).max(longest.min(LINE));
    let pieces = len.div_ceil(longest).next_multiple_of(stripes);
    (len.div_ceil(pieces).next_multiple_of(LINE)).min(longest)
}

/// Whether a message of `len` bytes goes in one piece.
#[inline(always)]
pub(super) fn is_one_piece(len: usize, rails: usize, longest: usize) -> bool {
    len <= longest && (rails == 1 || len < 2 * SHORTEST_STRIPE)
}

impl Transfer {
    #[inline]
    pub fn new(
        (request, source, reserved): (RequestIndex, Span, bool),
        offer: &Offer,
        rails: usize,
        limits: &WriteLimits,
    ) -> Self {
        Self {
            request,
            data: WriteData::new(Token::new(offer.advert.token.get()), reserved),
            number: offer.advert.number.get(),
            source,
            targets: offer.targets,
            offset: 0,
            piece_len: piece_len(source.len, rails, limits.longest),
        }
    }

    #[inline]
    pub fn request(&self) -> RequestIndex {
        self.request
    }

    /// The frame that announces the message if its writes carry no CQ data.
    #[inline]
    pub fn done(&self) -> Done {
        Done {
            data: self.data.0.into(),
            len: (self.source.len as u64).into(),
        }
    }

    /// The source of the message's next `len` bytes, and where they go on `rail`.
    #[inline]
    pub fn piece(&self, len: usize, rail: usize) -> (Span, Target) {
        let (mut source, mut target) = (self.source, self.targets[rail % MAX_RAILS]);
        (source.address, source.len) = (source.address + self.offset, len);
        target.address = target.address.get().wrapping_add(self.offset as u64).into();
        (source, target)
    }

    /// Moves past `len` bytes, and returns whether they were the last.
    #[inline]
    pub fn advance(&mut self, len: usize) -> bool {
        self.offset += len;
        self.offset == self.source.len
    }

    /// Whether other channels get a turn before the message's next piece.
    pub fn has_had_its_turn(&self) -> bool {
        (self.offset / self.piece_len).is_multiple_of(Contents::MAX_COUNT)
    }

    fn can_be_gathered(&self) -> bool {
        let len = self.source.len;
        len == self.piece_len && len <= LONGEST_GATHERED && !self.data.is_reserved()
    }
}

/// The write for the front of a channel's queue, in this `epoch`.
#[inline]
pub(super) fn next_write(
    queue: &VecDeque<Transfer>,
    limits: &WriteLimits,
    epoch: u64,
) -> Option<Write> {
    let first = queue.front()?;
    let mut write = Write {
        messages: 1,
        len: first.piece_len,
        has_cq_data: first.piece_len <= limits.longest_with_cq_data,
        data: first.data.with(Contents::Message, epoch),
    };
    if first.piece_len < first.source.len {
        write = next_piece(first, write, epoch);
    } else if queue.len() > 1 && limits.messages > 1 && write.has_cq_data {
        write = gather(queue, write, limits, epoch);
    }
    Some(write)
}

#[inline(never)]
fn next_piece(transfer: &Transfer, mut write: Write, epoch: u64) -> Write {
    let count = transfer.source.len.div_ceil(transfer.piece_len);
    write.len = write.len.min(transfer.source.len - transfer.offset);
    write.has_cq_data &= count <= Contents::MAX_COUNT;
    if write.has_cq_data {
        let (index, count) = ((transfer.offset / transfer.piece_len) as u8, count as u8);
        write.data = transfer.data.with(Contents::Piece { index, count }, epoch);
    }
    write
}

/// Adds the following messages of `queue` to `write`, where that is possible. CQ data names only
/// the first buffer, so the messages must have one length, and their buffers consecutive numbers.
#[inline(never)]
fn gather(queue: &VecDeque<Transfer>, mut write: Write, limits: &WriteLimits, epoch: u64) -> Write {
    let first = &queue[0];
    let follows = |&(position, transfer): &(u64, &Transfer)| {
        transfer.can_be_gathered()
            && transfer.source.len == write.len
            && transfer.number == first.number.wrapping_add(position)
    };
    let most = limits.messages.min(limits.longest / write.len);
    let count = (0..).zip(queue).take(most).take_while(follows).count();
    if count > 1 {
        write.messages = count;
        write.data = first.data.with(Contents::Messages(count as u8), epoch);
    }
    write
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn pieces_fit_the_provider_and_split_no_line(
            len in 1_usize..1 << 33,
            shift in 0_u32..33,
            rails in 1_usize..=4,
            longest in 128_usize..1 << 24,
        ) {
            let len = (len >> shift).max(1);
            let piece = piece_len(len, rails, longest);
            assert!((1..=longest).contains(&piece));
            assert!(piece >= len || piece.is_multiple_of(LINE));
        }
    }

    #[test]
    fn only_large_messages_are_striped() {
        assert_eq!(piece_len(1 << 20, 4, 4 << 20), 256 << 10);
        assert_eq!(piece_len(64 << 10, 4, 4 << 20), 32 << 10);
        assert_eq!(piece_len(60_000, 4, 4 << 20), 60_000);
        assert_eq!(piece_len(1 << 20, 1, 4 << 20), 1 << 20);
    }
}
