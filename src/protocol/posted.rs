//! The buffers of a channel that wait for their messages, in posting order.

use std::collections::VecDeque;

use super::frame::Claim;
use super::regions::Span;
use super::requests::RequestIndex;
use super::table::take;
use super::wire::Token;

#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub number: u64,
    pub span: Span,
    pub tag: u32,
    pub request: RequestIndex,
    /// Its place in its request's group.
    pub part: u8,
    /// `Some` once it is advertised.
    pub token: Option<Token>,
    pub claim: Claimed,
    /// A bit for each piece that has landed, and the sum of their lengths.
    pub pieces: u8,
    pub filled: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claimed {
    No,
    /// By a `Reserve` frame, for a rendezvous message.
    Reserved,
    /// A write has filled it ahead of its `Reserve` frame. It only keeps a place for that frame,
    /// and belongs to no request any more.
    Overtaken,
}

#[derive(Default)]
pub(super) struct Posted {
    /// The advertised ones come first.
    buffers: VecDeque<Buffer>,
    /// How many at the back are not advertised.
    unadvertised: usize,
    next_number: u64,
    /// The tag of the newest buffer, and the number from which all have had that tag.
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

    pub fn iter(&self) -> impl Iterator<Item = &Buffer> {
        self.buffers.iter()
    }

    #[inline]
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
        self.buffers.push_back(Buffer {
            number,
            span,
            tag,
            request,
            part,
            token: None,
            claim,
            pieces: 0,
            filled: 0,
        });
    }

    /// The oldest buffer that is not advertised. The caller gives it a token.
    #[inline]
    pub fn next_to_advertise(&mut self) -> Option<&mut Buffer> {
        let buffer = self
            .buffers
            .get_mut(self.buffers.len() - self.unadvertised)?;
        self.unadvertised -= 1;
        Some(buffer)
    }

    /// Whether the sender's next messages are sure to find advertised buffers, at least as many
    /// as are not advertised.
    #[inline]
    pub fn sender_has_enough(&self) -> bool {
        2 * self.unadvertised <= self.buffers.len()
            && (self.buffers.front()).is_some_and(|oldest| oldest.number >= self.run.1)
    }

    /// The position of the buffer that `claim` takes.
    #[inline]
    pub fn find(&self, claim: Claim) -> Option<usize> {
        let (tag, from) = (claim.tag.get(), claim.from.get());
        let fits =
            |it: &Buffer| it.tag == tag && it.number >= from && it.claim != Claimed::Reserved;
        match fits(self.buffers.front()?) {
            true => Some(0),
            false => self.buffers.iter().position(fits),
        }
    }

    #[inline]
    pub fn position_of(&self, number: u64) -> Option<usize> {
        match self.buffers.front()?.number == number {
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
        let buffer = take(&mut self.buffers, position)?;
        self.unadvertised -= usize::from(buffer.token.is_none());
        Some(buffer)
    }

    pub fn retain(&mut self, keep: impl FnMut(&Buffer) -> bool) {
        self.buffers.retain(keep);
        self.unadvertised = self.iter().filter(|it| it.token.is_none()).count();
    }

    /// Gives back the memory of a burst.
    pub fn shrink(&mut self) {
        self.buffers.shrink_to(16);
    }
}
