//! The usual send, which has nothing in its way and so bypasses the channel's queues. Any other
//! send is left to [`SendChannel::send`].

use std::ptr::NonNull;

use zerocopy::FromZeros;

use super::{EAGER_STREAK, PostedWrite, SendChannel};
use crate::protocol::common::Common;
use crate::protocol::frame::{Done, Eager, Target, kind, write_start};
use crate::protocol::limits::MAX_RAILS;
use crate::protocol::outbox::Outbox;
use crate::protocol::regions::Span;
use crate::protocol::requests::{Request, Vacant};
use crate::protocol::transfer::{Write, is_one_piece};
use crate::protocol::wire::{Contents, Token, WriteData};

impl SendChannel {
    /// A free request for the next send. `None` if the general path must run, because
    /// [`SendChannel::should_gather`] would gather the send or has a burst to keep track of.
    #[inline(always)]
    fn vacant_request(&self, common: &Common) -> Option<Vacant<'_>> {
        match self.requests.newest_if_vacant() {
            _ if self.in_burst => None,
            None if common.local.gathers => None,
            None => Some(self.requests.vacant_at_once()?.0),
            newest => newest,
        }
    }

    /// Whether a message of `len` bytes should go eagerly, unless it is for or from a device.
    #[inline(always)]
    pub fn is_within_limit(&self, len: usize) -> bool {
        len < self.eager_bound
    }

    #[inline(always)]
    pub fn has_offer(&self) -> bool {
        self.matcher.oldest_offer().is_some()
    }

    /// Whether the next buffer is probably device memory, which is best reached by a write.
    #[inline(always)]
    pub fn targets_device(&self) -> bool {
        self.targets_device
    }

    /// Makes an eager send of host memory that [is within the limit](Self::is_within_limit), and
    /// writes the start of its frame into `room`. The request is complete already, so the engine
    /// must copy the payload behind that start, and then post the packet or hold it.
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        (len, tag): (usize, u32),
        room: &mut [u8],
        outbox: &Outbox,
        common: &Common,
    ) -> Option<NonNull<Request>> {
        let others = self.frames.len() | self.matcher.waiting().len() | self.streak_left as usize;
        if others != 0 || !self.has_credit() || self.epoch != outbox.checkpoints.epoch() {
            return None;
        }
        let vacant = self.vacant_request(common)?;
        let (request, claim) = match self.matcher.oldest_offer() {
            None if self.matcher.continues_run(tag, self.stats.eager_messages) => {
                (vacant.open_done(len).into(), self.matcher.extend_run())
            }
            Some(offer) if offer.advert.tag == tag && offer.advert.on_device == 0 => {
                let made = (vacant.open_done(len).into(), offer.claim());
                self.matcher.remove_offer(0);
                made
            }
            _ => return None,
        };
        self.stats.count_eager(len);
        let start = Eager {
            claim,
            len: (len as u32).into(),
        };
        write_start(room, (kind::EAGER, self.receiver), &start, len);
        Some(request)
    }

    /// Plans a single write with CQ data that moves a whole message into the buffer on offer, and
    /// gives its target on `rail`. Nothing changes until the engine reports that the provider has
    /// taken the write.
    #[inline(always)]
    pub fn write_at_once(
        &self,
        (source, tag): (Span, u32),
        rail: usize,
        outbox: &Outbox,
        common: &Common,
    ) -> Option<(Write, Target)> {
        let offer = self
            .matcher
            .oldest_offer()
            .filter(|it| it.advert.tag == tag)?;
        let len = source.len;
        let (advert, terms) = (&offer.advert, &outbox.terms);
        let is_rendezvous = len >= self.eager_bound || source.on_device || advert.on_device != 0;
        let has_asked =
            self.streak_left > 0 || !common.local.advertises_on_demand(self.negotiated_limit);
        let data = WriteData::new(Token::new(advert.token.get()), false);
        let write = Write {
            messages: 1,
            len,
            has_cq_data: true,
            data: data.with(Contents::Message, outbox.checkpoints.epoch()),
        };
        // The phase needs no check, because a channel that has stopped keeps no offers.
        (self.vacant_request(common).is_some()
            && outbox.writing.is_empty()
            && is_rendezvous
            && has_asked
            && (1..=advert.capacity.get()).contains(&(len as u64))
            && is_one_piece(len, terms.rails, terms.writes.longest_with_cq_data))
        .then(|| (write, offer.targets[rail % MAX_RAILS]))
    }

    /// The provider has copied the bytes of the write that [`SendChannel::write_at_once`] planned,
    /// so the send is complete.
    #[inline(always)]
    pub fn handle_write_injected(
        &mut self,
        (source, rail): (Span, usize),
        write: Write,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> &Request {
        self.count_write((source, rail), outbox, common);
        // The result can be ignored: no checkpoint waits for a write of the current epoch.
        (outbox.checkpoints).handle_write_completed(write.data.epoch_parity());
        let vacant = self.requests.newest_if_vacant();
        vacant
            .expect("`write_at_once` found it")
            .open_done(source.len)
    }

    /// The provider has taken the write that [`SendChannel::write_at_once`] planned. That write is
    /// the send's only part.
    #[inline(always)]
    pub fn handle_write_started(
        &mut self,
        (source, rail): (Span, usize),
        write: Write,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> (&Request, PostedWrite) {
        let offer = self.matcher.oldest_offer();
        let tag = offer.map_or(0, |offer| offer.advert.tag.get());
        self.count_write((source, rail), outbox, common);
        let index = self.open((source, tag), common);
        let posted = PostedWrite {
            requests: [index; Contents::MAX_COUNT],
            write,
            done: Done::new_zeroed(),
        };
        (self.requests.get(index), posted)
    }

    #[inline(always)]
    fn count_write(
        &mut self,
        (source, rail): (Span, usize),
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        self.matcher.remove_offer(0);
        if self.streak_left > 0 {
            self.streak_left = EAGER_STREAK;
        }
        self.stats.count_rendezvous(source.len);
        if common.profile.is_some() {
            self.count_send(source, common);
            common.count_write(rail, source.len);
        }
        self.count_cq_data_write(outbox, common);
    }
}
