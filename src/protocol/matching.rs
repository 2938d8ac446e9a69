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
    /// How many eager messages came before its `Reserve` frame, if it has had one. If not, all
    /// eager messages with its tag are older than it.
    pub reserved_after: Option<u64>,
    /// For the profile.
    pub since: Duration,
}

/// An advertised buffer.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub advert: Advert,
    pub targets: [Target; MAX_RAILS],
}

impl Offer {
    /// What an eager message that takes the buffer says.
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
    /// Eager messages that may yet meet an advertisement which is on its way here.
    crossing: VecDeque<Run>,
    /// More of those, kept apart while only new messages join them.
    newest_run: Run,
    /// The number after that of the last buffer advertised.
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

    /// The advertisement that has waited longest.
    #[inline(always)]
    pub fn oldest_offer(&self) -> Option<&Offer> {
        self.offers.first()
    }

    /// Gives the claim of the eager message with this `number`: the buffer on offer, or else the
    /// first that is not advertised yet.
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

    /// Gives the claim of a message that meets no offer, and [continues](Self::continues_run).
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

    /// Keeps a place in the receiver's line for each waiting send that has none, or for those with
    /// one `tag`. `number` is that of the next eager message.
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

    /// Eager messages that the receiver has seen can cross no later advertisement.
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

    /// Whether an eager message that is older than the `waiting` send takes the next buffer with
    /// `tag`. If so, that message crosses no other.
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

    /// Gives back the memory of a burst.
    pub fn shrink(&mut self) {
        self.waiting.shrink_to(16);
        self.offers.shrink();
    }
}
