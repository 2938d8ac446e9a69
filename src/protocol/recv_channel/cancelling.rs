//! Taking posted buffers back, and giving the messages of an abandoned receive to later receives.
//!
//! A buffer that is not advertised is taken back at once. For an advertised one the sender decides:
//! it answers `Cancelled` if it still has the offer, and otherwise a message is on its way.
//!
//! A receive is *abandoned* when nobody will read its result. Each of its buffers then keeps a
//! placeholder among the early messages, until the buffer is cancelled or a copy of its message
//! replaces the placeholder. A receive that is posted behind such a placeholder is *deferred*, so
//! that it cannot take a later message first.

use super::{Delivery, Early, Held, RecvChannel};
use crate::error::{Error, ErrorKind};
use crate::protocol::common::Common;
use crate::protocol::frame::{Reason, Violation, kind};
use crate::protocol::outbox::Outbox;
use crate::protocol::posted::Claimed;
use crate::protocol::regions::Span;
use crate::protocol::requests::RequestIndex;

/// A buffer that waits behind the placeholder of an abandoned receive, before it joins the posted
/// buffers.
#[derive(Clone, Copy)]
pub(crate) struct Deferred {
    pub(super) place: (RequestIndex, u8),
    pub(super) span: Span,
    pub(super) tag: u32,
    /// [`RecvChannel::last_abandoned`] when the buffer was posted. The buffer takes nothing from a
    /// receive that was abandoned later, since an even older message might follow that one.
    pub(super) last_abandoned: u64,
}

/// When a receive was posted, and when it was abandoned. Both are counts of the receives that the
/// channel had been given by then.
#[derive(Clone, Copy)]
pub(crate) struct Lifetime {
    pub posted: u64,
    pub abandoned: u64,
}

impl Lifetime {
    /// Whether this receive was still open when `other` was posted, and so has the older message.
    fn precedes(self, other: Self) -> bool {
        (self.posted..self.abandoned).contains(&other.posted)
    }
}

impl RecvChannel {
    /// Takes back those buffers of a request that no message is on its way to. Each ends its part
    /// of the request, with no message.
    pub fn cancel(&mut self, request: RequestIndex, outbox: &mut Outbox, common: &mut Common) {
        while let Some(position) = self.deferred.iter().position(|it| it.place.0 == request) {
            let Deferred { place, span, .. } = self.deferred.remove(position);
            common.posted_buffers -= 1;
            self.finish_empty(place, span, common);
        }
        let mut position = 0;
        // A channel that is not open frees its buffers as it ends, so there is nothing to cancel.
        while self.is_open()
            && let Some(buffer) = self.posted.get_mut(position)
        {
            if buffer.request != request || !buffer.is_untouched() || buffer.is_cancelling {
                position += 1;
            } else if buffer.token.is_some() {
                buffer.is_cancelling = true;
                outbox.push(kind::CANCEL, self.sender, &buffer.number.to_le_bytes());
            } else {
                self.take_back(position, common);
            }
        }
    }

    pub(super) fn handle_cancelled(
        &mut self,
        number: u64,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<(), Violation> {
        let position = self.posted.position_of(number).filter(|&position| {
            let buffer = self.posted.get_mut(position);
            buffer.is_some_and(|it| it.is_cancelling && it.claim == Claimed::No)
        });
        let position = position.ok_or(Violation(&"a cancellation that we did not ask for"))?;
        self.take_back(position, common);
        self.advertise_if_due(outbox, common);
        outbox.mark_urgent();
        Ok(())
    }

    fn take_back(&mut self, position: usize, common: &mut Common) {
        if let Some(buffer) = self.posted.remove(position) {
            common.posted_buffers -= 1;
            buffer.token.inspect(|&token| common.tokens.revoke(token));
            self.finish_empty((buffer.request, buffer.part), buffer.span, common);
        }
    }

    /// Ends the request's part for a buffer that gets no message.
    pub(super) fn finish_empty(&self, place: (RequestIndex, u8), span: Span, common: &mut Common) {
        self.requests.get(place.0).set_no_message(place.1);
        self.finish(place.0, span.region, common);
    }

    /// Cancels a request whose holder has let go, and holds the request in that holder's place. The
    /// messages that its `buffers` have, or will have, go to later receives. The buffers are host
    /// memory.
    pub fn abandon(
        &mut self,
        (request, lifetime): (RequestIndex, Lifetime),
        buffers: &[(Span, u32)],
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        self.cancel(request, outbox, common);
        self.last_abandoned = self.last_abandoned.max(lifetime.abandoned);
        if self.drops_messages {
            return self.requests.get(request).release();
        }
        for (part, &(span, tag)) in (0..).zip(buffers) {
            let is_older = |early: &Early| {
                early.tag == tag
                    && early
                        .held
                        .lifetime()
                        .is_some_and(|it| it.precedes(lifetime))
            };
            let position = self.early.iter().rposition(is_older).map_or(0, |it| it + 1);
            let held = Held::Abandoned((request, part), span, lifetime);
            self.early.insert(position, Early { tag, held });
            common.regions.hold(span.region);
            self.life.followers += 1;
        }
    }

    /// For each abandoned receive that has ended, replaces its placeholders by copies of its
    /// messages, or removes them if it got none. `read` gives the bytes of a buffer. Returns the
    /// deferred buffers, to be [posted again](Self::repost).
    pub fn collect_abandoned<'a>(
        &mut self,
        read: impl Fn(Span) -> &'a [u8],
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Vec<Deferred> {
        let (before, mut shortage) = (self.life.followers, None);
        // Entries from abandoned receives come before all other early messages.
        let mut position = 0;
        while let Some(early) = self.early.get_mut(position)
            && let Some(lifetime) = early.held.lifetime()
        {
            position += 1;
            let Held::Abandoned((index, part), span, _) = early.held else {
                continue;
            };
            let request = self.requests.get(index);
            if request.is_pending() {
                continue;
            }
            let copy = request.message_len(part).and_then(|len| {
                let copy = common.spare_payloads.copy(read(Span { len, ..span }), len);
                shortage = shortage.or(copy.is_none().then_some(len));
                copy
            });
            match copy {
                Some(payload) => {
                    self.stats.eager_pool_bytes += payload.capacity() as u64;
                    early.held = Held::Returned(payload, lifetime);
                }
                None => {
                    position -= 1;
                    self.early.remove(position);
                }
            }
            self.let_go(index, span, common);
        }
        if let Some(len) = shortage {
            let message = format!("there is no memory to keep a message of {len} bytes");
            let error = Error::new(ErrorKind::Exhausted, message);
            self.revoke(Reason::plain(Reason::CLOSED), &error, outbox, common);
        }
        match self.life.followers < before {
            true => std::mem::take(&mut self.deferred),
            false => Vec::new(),
        }
    }

    /// Releases the request and the region that one [`Held::Abandoned`] holds. Releasing a request
    /// twice in one call, as a group does, is harmless.
    pub(super) fn let_go(&mut self, request: RequestIndex, span: Span, common: &mut Common) {
        self.requests.get(request).release();
        common.regions.release(span.region);
        self.life.followers -= 1;
    }

    /// Like [`RecvChannel::post`], for a buffer that was deferred.
    pub fn repost(
        &mut self,
        buffer: Deferred,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Option<(Delivery, Vec<u8>)> {
        common.posted_buffers -= 1;
        self.post_late(buffer, outbox, common)
    }
}
