//! The sender's half of matching: the k-th send with a tag meets the k-th buffer with that tag.
//!
//! Advertisements and eager messages cross on the wire. Both sides resolve that by the same
//! rule: an advertisement goes to the oldest send with its tag that the receiver had not matched
//! when the advertisement was made. The receiver's half is [`Posted::find`](super::posted).

use std::collections::VecDeque;
use std::time::Duration;

use super::frame::{Advert, Claim, Reserve, Target, Violation};
use super::limits::{MAX_OPEN, MAX_RAILS};
use super::queue::Queue;
use super::regions::Span;
use super::requests::RequestIndex;
use super::table::take;

/// A send that has no buffer yet.
pub(super) struct Waiting {
    pub request: RequestIndex,
    pub source: Span,
    pub tag: u32,
    /// `Some` once a `Reserve` frame was queued for the send, with the number of eager messages
    /// before that frame. With `None`, every eager message with the send's tag is older than the
    /// send.
    pub reserved_after: Option<u64>,
    /// When the send began to wait, for the profile.
    pub since: Duration,
}

/// An advertised buffer.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub advert: Advert,
    pub targets: [Target; MAX_RAILS],
}

impl Offer {
    /// The claim by which an eager message takes this buffer.
    #[inline(always)]
    pub fn claim(&self) -> Claim {
        let (tag, from) = (self.advert.tag, self.advert.number);
        Claim { tag, from }
    }
}

/// Eager messages with one tag and consecutive numbers.
#[derive(Default)]
struct Run {
    tag: u32,
    first: u64,
    end: u64,
}

#[derive(Default)]
pub(super) struct Matcher {
    waiting: VecDeque<Waiting>,
    /// Advertisements that no send has used. None shares a tag with a waiting send.
    offers: Queue<Offer>,
    /// Eager messages that left without an offer, and so may have crossed an advertisement that is
    /// on its way here.
    crossing: VecDeque<Run>,
    /// The newest run of such messages. It is kept out of `crossing` so that the usual send only
    /// has to extend it.
    newest_run: Run,
    /// One more than the number of the last buffer whose advertisement has arrived.
    horizon: u64,
}

impl Matcher {
    #[inline]
    pub fn waiting(&self) -> &VecDeque<Waiting> {
        &self.waiting
    }

    /// The advertisement that the next send with `tag` meets, with its position.
    #[inline(always)]
    pub fn find_offer(&self, tag: u32) -> Option<(usize, &Offer)> {
        match self.offers.first()? {
            offer if offer.advert.tag == tag => Some((0, offer)),
            _ => self.find_later_offer(tag),
        }
    }

    #[cold]
    fn find_later_offer(&self, tag: u32) -> Option<(usize, &Offer)> {
        (self.offers.iter().enumerate()).find(|(_, offer)| offer.advert.tag == tag)
    }

    #[inline(always)]
    pub fn remove_offer(&mut self, position: usize) {
        self.offers.remove(position);
    }

    pub fn wait(&mut self, send: Waiting) {
        self.waiting.push_back(send);
    }

    pub fn pop_waiting(&mut self) -> Option<Waiting> {
        self.waiting.pop_front()
    }

    /// The oldest offer that no send has used.
    #[inline(always)]
    pub fn oldest_offer(&self) -> Option<&Offer> {
        self.offers.first()
    }

    /// Gives the claim of the eager message with this `number`. The message claims the buffer on
    /// offer for its tag, or else the first buffer whose advertisement has not arrived yet.
    pub fn claim(&mut self, tag: u32, number: u64) -> Claim {
        if let Some((position, offer)) = self.find_offer(tag) {
            let claim = offer.claim();
            self.remove_offer(position);
            return claim;
        } else if !self.continues_run(tag, number) {
            self.start_run(tag, number);
        }
        self.extend_run()
    }

    /// Whether the eager message before this `number` had the same tag, and met no offer.
    #[inline(always)]
    pub fn continues_run(&self, tag: u32, number: u64) -> bool {
        (self.newest_run.tag, self.newest_run.end) == (tag, number)
    }

    /// Gives the claim of an eager message that meets no offer, and that [continues the newest
    /// run](Self::continues_run).
    #[inline(always)]
    pub fn extend_run(&mut self) -> Claim {
        self.newest_run.end += 1;
        self.claim_from_horizon(self.newest_run.tag)
    }

    #[cold]
    #[inline(never)]
    fn start_run(&mut self, tag: u32, first: u64) {
        let end = first;
        let ended = std::mem::replace(&mut self.newest_run, Run { tag, first, end });
        match self.crossing.back_mut() {
            _ if ended.first == ended.end => {}
            Some(run) if (run.tag, run.end) == (ended.tag, ended.first) => run.end = ended.end,
            _ => self.crossing.push_back(ended),
        }
    }

    #[inline(always)]
    fn claim_from_horizon(&self, tag: u32) -> Claim {
        let (tag, from) = (tag.into(), self.horizon.into());
        Claim { tag, from }
    }

    /// Makes a `Reserve` frame for each waiting send that has had none, or only for those with
    /// `tag`. `number` is that of the next eager message.
    pub fn reserve(&mut self, tag: Option<u32>, number: u64) -> impl Iterator<Item = Reserve> {
        let from = self.horizon.into();
        let sends = self.waiting.iter_mut().filter(move |send| {
            tag.is_none_or(|tag| send.tag == tag) && send.reserved_after.is_none()
        });
        sends.map(move |send| {
            send.reserved_after = Some(number);
            let (tag, len) = (send.tag.into(), (send.source.len as u64).into());
            let claim = Claim { tag, from };
            Reserve { claim, len }
        })
    }

    /// Drops the advertisement of the buffer with this `number`. False if a send has used it.
    pub fn withdraw_offer(&mut self, number: u64) -> bool {
        let position = self.offers.iter().position(|it| it.advert.number == number);
        position.inspect(|&at| self.remove_offer(at)).is_some()
    }

    /// Forgets the first `seen` eager messages. They have reached the receiver, so they can cross
    /// no later advertisement.
    pub fn forget_crossing(&mut self, seen: u64) {
        self.start_run(self.newest_run.tag, self.newest_run.end);
        while let Some(run) = self.crossing.front_mut() {
            if run.end > seen {
                return run.first = run.first.max(seen);
            }
            self.crossing.pop_front();
        }
    }

    /// Returns the waiting send that meets the buffer, if one does. Otherwise the advertisement
    /// is kept for a later send, or dropped because an eager message has crossed it.
    #[inline(always)]
    pub fn handle_advert(&mut self, offer: &Offer) -> Result<Option<Waiting>, Violation> {
        let Advert { number, tag, .. } = offer.advert;
        if number.get() < self.horizon || self.offers.len() >= MAX_OPEN {
            return Err(Violation(&"an advertisement out of order, or one too many"));
        }
        let tag = tag.get();
        self.horizon = number.get().saturating_add(1);
        let waiting = match self.waiting.front() {
            None => None,
            Some(send) if send.tag == tag => Some(0),
            Some(_) => self.waiting.iter().position(|send| send.tag == tag),
        };
        let may_cross = !self.crossing.is_empty() || self.newest_run.first != self.newest_run.end;
        if may_cross && self.was_crossed(tag, offer.advert.eager_seen.get(), waiting) {
            return Ok(None);
        }
        if waiting.is_none() {
            self.offers.push(*offer);
        }
        Ok(waiting.and_then(|position| take(&mut self.waiting, position)))
    }

    /// Whether an eager message has crossed this advertisement: one with `tag` that the receiver
    /// had not `seen`, and that is older than the `waiting` send. That message takes the buffer, so
    /// it is removed from `crossing`.
    #[cold]
    #[inline(never)]
    fn was_crossed(&mut self, tag: u32, seen: u64, waiting: Option<usize>) -> bool {
        self.forget_crossing(seen);
        let reserved_after = waiting.and_then(|position| self.waiting[position].reserved_after);
        let Some(position) = self.crossing.iter().position(|run| run.tag == tag) else {
            return false;
        };
        let run = &mut self.crossing[position];
        if reserved_after.is_some_and(|after| run.first >= after) {
            return false;
        }
        run.first += 1;
        if run.first == run.end {
            self.crossing.remove(position);
        }
        true
    }

    /// Frees the spare memory that a burst has left.
    pub fn shrink(&mut self) {
        self.waiting.shrink_to(16);
        self.offers.shrink();
    }
}
