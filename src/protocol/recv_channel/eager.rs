//! Eager messages at the receiver: fragments, early messages and credits.

use super::{Delivery, Held, Partial, RecvChannel, STRAY};
use crate::error::Result;
use crate::protocol::common::Common;
use crate::protocol::frame::{Credit, Eager, Frame, Reason, Violation, kind};
use crate::protocol::outbox::Outbox;
use crate::protocol::reason::{self, Side};
use crate::protocol::regions::Span;
use crate::protocol::requests::RequestIndex;

const NO_MEMORY: Violation = Violation(&"an eager message for which this process has no memory");

impl RecvChannel {
    /// Gives an eager message of `len` bytes its buffer, and the sender its credit back.
    #[inline]
    pub(super) fn deliver(
        &mut self,
        place: (RequestIndex, u8),
        span: Span,
        len: usize,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Option<Delivery> {
        let delivery = self.assign(place, span, len, outbox, common)?;
        self.eager_consumed += 1;
        if self.eager_consumed >= self.next_credit {
            self.give_credit(outbox);
        }
        Some(delivery)
    }

    /// Gives a payload of `len` bytes its buffer, or fails the channel if the buffer is too short.
    #[inline]
    pub(super) fn assign(
        &mut self,
        (request, part): (RequestIndex, u8),
        span: Span,
        len: usize,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Option<Delivery> {
        if len > span.len {
            self.refuse_too_long((request, part), span, len, outbox, common);
            return None;
        }
        self.requests.get(request).set_size(part, len);
        let target = Span { len, ..span };
        Some(Delivery {
            request,
            part,
            target,
        })
    }

    #[cold]
    pub(super) fn give_credit(&mut self, outbox: &mut Outbox) {
        self.next_credit = self.eager_consumed + self.credits / 4;
        let credit = Credit {
            seen: self.stats.eager_messages.into(),
            consumed: self.eager_consumed.into(),
        };
        if self.is_open() {
            outbox.push_lazily(kind::CREDIT, self.sender, &credit);
        }
    }

    #[cold]
    fn refuse_too_long(
        &mut self,
        place: (RequestIndex, u8),
        span: Span,
        len: usize,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        let reason = Reason::too_long(len as u64, span.len as u64);
        let error = reason::to_error(reason, Side::Receiver, &outbox.terms.name);
        self.requests.get(place.0).fail(&error);
        self.finish_empty(place, span, common);
        // This error replaces that of a close which came before the buffer was posted.
        self.failure = None;
        self.revoke(reason, &error, outbox, common);
    }

    /// Handles an `Eager` frame. Returns the payload with its buffer, if the message is whole and a
    /// buffer is posted for it.
    #[inline]
    pub fn handle_eager<'a>(
        &mut self,
        frame: Frame<'a>,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<Option<(Delivery, &'a [u8])>, Violation> {
        let (start, payload) = frame.parse_start::<Eager>()?;
        let len = start.len.get() as usize;
        let held = self.stats.eager_messages - self.eager_consumed;
        let is_allowed = len < self.eager_bound && held < self.credits && self.partial.is_none();
        if !(self.is_open() && is_allowed && len == payload.len()) {
            return (self.start_partial(start, payload, is_allowed, common)).map(|()| None);
        }
        self.stats.count_eager(len);
        match self.posted.find(start.claim) {
            Some(position) => {
                let delivery = self.meet(position, len, outbox, common)?;
                Ok(delivery.map(|delivery| (delivery, payload)))
            }
            None => {
                let copy = common.spare_payloads.copy(payload, len).ok_or(NO_MEMORY)?;
                self.keep_early(
                    start.claim.tag.get(),
                    Held::Eager(copy, common.profile_time),
                );
                Ok(None)
            }
        }
    }

    /// Gives the buffer at `position` to an eager message of `len` bytes.
    #[inline]
    fn meet(
        &mut self,
        position: usize,
        len: usize,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<Option<Delivery>, Violation> {
        (self.posted.get_mut(position).filter(|it| it.is_untouched()))
            .ok_or(Violation(&"two messages for one buffer"))?;
        let buffer = self.posted.remove(position).ok_or(STRAY)?;
        common.posted_buffers -= 1;
        if let Some(token) = buffer.token {
            common.tokens.revoke(token);
            self.advertise_if_due(outbox, common);
        }
        Ok(self.deliver(
            (buffer.request, buffer.part),
            buffer.span,
            len,
            outbox,
            common,
        ))
    }

    #[cold]
    fn start_partial(
        &mut self,
        start: &Eager,
        fragment: &[u8],
        is_allowed: bool,
        common: &mut Common,
    ) -> Result<(), Violation> {
        let len = start.len.get() as usize;
        if !self.takes_messages()? {
            return Ok(());
        } else if !is_allowed || fragment.len() > len {
            return Err(Violation(
                &"an eager message over the limit or without credit",
            ));
        }
        let payload = common.spare_payloads.copy(fragment, len).ok_or(NO_MEMORY)?;
        let start = *start;
        self.partial = Some(Box::new(Partial { start, payload }));
        Ok(())
    }

    pub(super) fn handle_fragment(
        &mut self,
        fragment: &[u8],
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<Option<(Delivery, Vec<u8>)>, Violation> {
        let missing = |it: &Partial| it.start.len.get() as usize - it.payload.len();
        let partial = self.partial.as_mut();
        let partial = (partial.filter(|partial| fragment.len() <= missing(partial)))
            .ok_or(Violation(&"a fragment that belongs to no message"))?;
        partial.payload.extend_from_slice(fragment);
        let Some(whole) = self.partial.take_if(|it| missing(it) == 0) else {
            return Ok(None);
        };
        let Partial { start, payload } = *whole;
        self.stats.count_eager(payload.len());
        let Some(position) = self.posted.find(start.claim) else {
            self.keep_early(
                start.claim.tag.get(),
                Held::Eager(payload, common.profile_time),
            );
            return Ok(None);
        };
        let delivery = self.meet(position, payload.len(), outbox, common)?;
        Ok(delivery.map(|delivery| (delivery, payload)))
    }
}
