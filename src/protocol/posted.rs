//! The buffers of a channel that wait for their messages, in posting order.

use super::frame::Claim;
use super::queue::Queue;
use super::regions::Span;
use super::requests::RequestIndex;
use super::wire::{Contents, Token};

#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub number: u64,
    pub span: Span,
    pub tag: u32,
    pub request: RequestIndex,
    /// The buffer's place in its request's group.
    pub part: u8,
    /// `Some` once the buffer is advertised.
    pub token: Option<Token>,
    pub claim: Claimed,
    /// Whether the sender has been asked to drop the advertisement.
    pub is_cancelling: bool,
    /// A bit for each piece that has landed, and the sum of their lengths.
    pub pieces: u8,
    pub filled: usize,
}

impl Buffer {
    #[inline(always)]
    pub fn fits(&self, claim: Claim) -> bool {
        self.tag == claim.tag.get() && self.number >= claim.from.get()
    }

    /// Whether no rendezvous message has begun to take the buffer.
    #[inline(always)]
    pub fn is_untouched(&self) -> bool {
        self.claim == Claimed::No && self.pieces == 0
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claimed {
    No,
    /// A `Reserve` frame has claimed the buffer for a rendezvous message.
    Reserved,
    /// A write has filled the buffer ahead of the `Reserve` frame. The entry only keeps a place
    /// for that frame, and belongs to no request any more.
    Overtaken,
}

#[derive(Default)]
pub(super) struct Posted {
    /// The advertised ones come first.
    buffers: Queue<Buffer>,
    /// How many buffers at the back are not advertised.
    unadvertised: usize,
    next_number: u64,
    /// The tag of the newest buffer, and the number from which on all buffers have had that tag.
    run: (u32, u64),
}

impl Posted {
    #[inline]
    pub fn len(&self) -> usize {
        self.buffers.len()
    }

    #[inline]
    pub fn unadvertised(&self) -> usize {
        self.unadvertised
    }

    /// Whether [`Posted::make_room`] has nothing to do.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.buffers.has_room()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Buffer> {
        self.buffers.iter()
    }

    pub fn make_room(&mut self) {
        self.buffers.make_room();
    }

    /// Adds a buffer at the back. There [must be room](Posted::has_room).
    #[inline(always)]
    pub fn push(
        &mut self,
        (request, part): (RequestIndex, u8),
        span: Span,
        tag: u32,
        claim: Claimed,
    ) {
        let number = self.next_number;
        if self.run.0 != tag {
            self.run = (tag, number);
        }
        self.next_number += 1;
        self.unadvertised += 1;
        self.buffers.push_into_room(Buffer {
            number,
            span,
            tag,
            request,
            part,
            token: None,
            claim,
            is_cancelling: false,
            pieces: 0,
            filled: 0,
        });
    }

    /// The oldest buffer that is not advertised. The caller gives it a token.
    #[inline]
    pub fn next_to_advertise(&mut self) -> Option<&mut Buffer> {
        let position = self.buffers.len() - self.unadvertised;
        let buffer = self.buffers.get_mut(position)?;
        self.unadvertised -= 1;
        Some(buffer)
    }

    /// Whether the sender has enough offers to go on with: all buffers have one tag, and at least
    /// half are advertised. False once enough buffers are unadvertised to fill one gathered write,
    /// or a stream would have only one write under way.
    #[inline(always)]
    pub fn sender_has_enough(&self) -> bool {
        2 * self.unadvertised <= self.buffers.len()
            && self.unadvertised < Contents::MAX_COUNT
            && (self.buffers.first()).is_some_and(|oldest| oldest.number >= self.run.1)
    }

    /// The position of the buffer that `claim` takes.
    #[inline]
    pub fn find(&self, claim: Claim) -> Option<usize> {
        let fits = |it: &Buffer| it.fits(claim) && it.claim != Claimed::Reserved;
        self.buffers.iter().position(fits)
    }

    #[inline]
    pub fn position_of(&self, number: u64) -> Option<usize> {
        match self.buffers.first()?.number == number {
            true => Some(0),
            false => (self.buffers.binary_search_by_key(&number, |it| it.number)).ok(),
        }
    }

    #[inline]
    pub fn get_mut(&mut self, position: usize) -> Option<&mut Buffer> {
        self.buffers.get_mut(position)
    }

    #[inline]
    pub fn remove(&mut self, position: usize) -> Option<Buffer> {
        let buffer = *self.buffers.get(position)?;
        self.buffers.remove(position);
        self.unadvertised -= usize::from(buffer.token.is_none());
        Some(buffer)
    }

    #[inline(always)]
    pub fn oldest(&self) -> Option<&Buffer> {
        self.buffers.first()
    }

    #[inline(always)]
    pub fn remove_oldest(&mut self, is_advertised: bool) {
        self.buffers.remove_first();
        self.unadvertised -= usize::from(!is_advertised);
    }

    pub fn retain(&mut self, keep: impl FnMut(&Buffer) -> bool) {
        self.buffers.retain(keep);
        self.unadvertised = self.iter().filter(|it| it.token.is_none()).count();
    }

    /// Frees the spare memory that a burst has left.
    pub fn shrink(&mut self) {
        self.buffers.shrink();
    }
}
