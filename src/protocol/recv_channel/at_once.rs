//! The usual receive: a single buffer that is posted before its message, and a message that takes
//! the oldest posted buffer.
//!
//! Each method either does what the general method that it names would do, or changes nothing and
//! leaves the case to that method.

use std::ptr::NonNull;

use super::RecvChannel;
use crate::protocol::common::Common;
use crate::protocol::frame::WholeEager;
use crate::protocol::outbox::Outbox;
use crate::protocol::posted::Claimed;
use crate::protocol::regions::{Range, Span};
use crate::protocol::requests::Request;
use crate::protocol::wire::{Token, WriteData};

/// A buffer that has been posted.
pub(crate) struct Post {
    pub request: NonNull<Request>,
    /// Whether an earlier request of the channel was still in use when this one was made.
    pub in_burst: bool,
    pub on_device: bool,
    pub may_advertise: bool,
}

impl RecvChannel {
    /// Whether the channel is open and has no followers, so that a message needs no notice.
    #[inline(always)]
    fn is_plain(&self) -> bool {
        self.is_open() && self.life.followers == 0
    }

    /// [`RecvChannel::open`] and [`RecvChannel::post`] in one, except that the buffer is not
    /// advertised. The caller leaves that to [`RecvChannel::advertise_at_once`].
    #[inline(always)]
    pub fn post_at_once(
        &mut self,
        (target, tag): (Range, u32),
        common: &mut Common,
    ) -> Option<Post> {
        let has_room = self.posted.has_room() && self.has_room(1, common);
        if !(self.is_open() && self.early.is_empty() && has_room) {
            return None;
        }
        let (vacant, in_burst) = self.requests.vacant_at_once()?;
        let span = common.regions.hold_again(target, self.as_user)?;
        common.posted_buffers += 1;
        self.posted.push((vacant.index, 0), span, tag, Claimed::No);
        Some(Post {
            request: vacant.open(1).into(),
            in_burst,
            on_device: span.on_device,
            may_advertise: span.on_device | self.advertising,
        })
    }

    /// Marks this channel as the region's last user, as an earlier receive into the region would
    /// have. [`RecvChannel::post_at_once`] needs that.
    #[cfg(test)]
    pub fn pretend_to_have_used(&self, region: super::RegionIndex, common: &mut Common) {
        common.regions.hold_for(region, self.as_user);
        common.regions.release(region);
    }

    /// Queues the advertisements that a [`Post`] has made due.
    #[inline(always)]
    pub fn advertise_at_once(&mut self, on_device: bool, outbox: &mut Outbox, common: &mut Common) {
        if on_device || self.is_advertising_due(common) {
            self.push_adverts(outbox, common);
        }
    }

    /// [`RecvChannel::handle_eager`], for a whole message and a buffer of host memory. `copy` puts
    /// the payload into the span. Returns whether it took the message.
    #[inline(always)]
    pub fn meet_at_once(
        &mut self,
        (start, payload): WholeEager<'_>,
        copy: impl FnOnce(&[u8], Span),
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> bool {
        let len = payload.len();
        if !(self.is_plain() && len < self.eager_bound && self.partial.is_none()) {
            return false;
        }
        let Some(buffer) = self.posted.oldest() else {
            return false;
        };
        let span = &buffer.span;
        if !buffer.fits(start.claim) || !buffer.is_untouched() || len > span.len || span.on_device {
            return false;
        }
        self.stats.count_eager(len);
        let (target, token) = (Span { len, ..*span }, buffer.token);
        let request = self.requests.get(buffer.request);
        request.set_size(buffer.part, len);
        self.posted.remove_oldest(token.is_some());
        self.eager_consumed += 1;
        common.posted_buffers -= 1;
        // Releasing before the copy is safe: the engine frees unused regions only after this call.
        common.regions.release(target.region);
        copy(payload, target);
        request.finish_part();
        if token.is_some() || self.eager_consumed >= self.next_credit {
            self.follow_eager(token, outbox, common);
        }
        true
    }

    #[cold]
    #[inline(never)]
    fn follow_eager(&mut self, token: Option<Token>, outbox: &mut Outbox, common: &mut Common) {
        if let Some(token) = token {
            common.tokens.revoke(token);
            self.advertise_if_due(outbox, common);
        }
        if self.eager_consumed >= self.next_credit {
            self.give_credit(outbox);
        }
    }

    /// [`RecvChannel::handle_write`], for one whole message. Returns whether it took the write.
    #[inline(always)]
    pub fn fill_at_once(
        &mut self,
        number: u64,
        (data, len): (WriteData, usize),
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> bool {
        let Some(buffer) = self.posted.oldest() else {
            return false;
        };
        let takes_it = buffer.number == number && buffer.is_untouched() && len <= buffer.span.len;
        if !(self.is_plain() && data.is_one_plain_message() && takes_it) {
            return false;
        }
        let request = self.requests.get(buffer.request);
        request.set_size(buffer.part, len);
        request.finish_part();
        common.regions.release(buffer.span.region);
        self.posted.remove_oldest(true);
        common.posted_buffers -= 1;
        common.tokens.revoke(data.token());
        self.writes_arrived += 1;
        self.stats.count_rendezvous(len);
        self.advertise_if_due(outbox, common);
        true
    }
}
