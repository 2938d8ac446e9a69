//! The sending side of a channel: its state, and the choice of path.

mod closing;
mod matching;

use std::collections::VecDeque;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::frame::{
    Accept, Advert, Claim, Credit, Done, Frame, Reason, Target, ToReceiver, ToSender, Violation,
};
use super::ledger::{Context, Host, Owner, RequestId, Span, WriteEnd, WriteOrder};
use super::limits::{MAX_CREDITS, MAX_OPEN, MAX_RAILS};
use super::link::LinkId;
use super::reason::{self, Side};
use super::table::Id;
use super::wire::Token;
use crate::error::{Error, ErrorKind, Result};
use crate::stats::ChannelStats;

pub(crate) type SenderId = Id<Sender>;

/// After this many eager messages in a row, advertisements are no longer worth their packets.
/// A wrong guess costs the next large message one round trip.
const EAGER_STREAK: u32 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Connecting,
    Open,
    /// `Finish` goes out once the writes under way have ended.
    Draining(Reason),
    /// `Finish` is out, and `Finished` has yet to come.
    Finishing,
    Ended,
}

/// A rendezvous send that has no buffer yet.
struct Waiting {
    request: RequestId,
    source: Span,
    tag: u32,
    /// How many eager messages came before its `Reserve` frame, if it has had one. If not,
    /// all with its tag are older than it.
    reserved_after: Option<u64>,
    since: Duration,
}

struct Offer {
    advert: Advert,
    targets: ArrayVec<Target, MAX_RAILS>,
}

pub(crate) struct Sender {
    id: SenderId,
    pub(super) link: LinkId,
    receiver: u64,
    phase: Phase,
    failure: Option<Error>,
    /// Whether writes that are not yet posted should be dropped.
    cancelled: bool,
    /// Whether the caller has let go of it.
    pub(super) released: bool,
    /// Requests that the caller still holds.
    pub(super) held_requests: usize,
    /// Whether it held others when it made the last.
    pub(super) in_burst: bool,
    negotiated_limit: usize,
    limit: usize,
    credits: u64,
    eager_consumed: u64,
    /// Eager messages, by number and tag, that may yet meet an advertisement on its way here.
    crossing: VecDeque<(u64, u32)>,
    waiting: VecDeque<Waiting>,
    /// Advertisements that no send has used. None shares a tag with a waiting send.
    offers: VecDeque<Offer>,
    /// The number after that of the last buffer advertised.
    horizon: u64,
    wants_adverts: bool,
    eager_streak: u32,
    orders: usize,
    writes_signalled: u64,
    /// `eager_messages` also numbers the eager messages.
    pub(super) stats: ChannelStats,
}

impl Sender {
    pub(super) fn new(id: SenderId, link: LinkId, limit: usize) -> Self {
        Self {
            id,
            link,
            receiver: 0,
            phase: Phase::Connecting,
            failure: None,
            cancelled: false,
            released: false,
            held_requests: 0,
            in_burst: false,
            negotiated_limit: limit,
            limit,
            credits: 0,
            eager_consumed: 0,
            crossing: VecDeque::new(),
            waiting: VecDeque::new(),
            offers: VecDeque::new(),
            horizon: 0,
            wants_adverts: false,
            eager_streak: 0,
            orders: 0,
            writes_signalled: 0,
            stats: ChannelStats::default(),
        }
    }

    /// Whether the receiver has accepted. A later failure is for the sends to report.
    pub fn is_connected(&self) -> Result<bool> {
        match &self.failure {
            Some(error) if self.receiver == 0 => Err(error.clone()),
            _ => Ok(self.receiver != 0),
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn negotiated_limit(&self) -> usize {
        self.negotiated_limit
    }

    pub fn set_limit(&mut self, limit: usize) -> Result<()> {
        if limit > self.negotiated_limit {
            let message = format!(
                "an eager max size of {limit} is over the {} bytes that this channel negotiated",
                self.negotiated_limit
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.limit = limit;
        Ok(())
    }

    pub fn stats(&self) -> ChannelStats {
        self.stats
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled
    }

    /// Whether a completed send might still be lost if the endpoint closed now.
    pub(super) fn awaits_confirmation(&self) -> bool {
        self.phase != Phase::Ended && self.stats.eager_messages + self.stats.rendezvous_messages > 0
    }

    pub(super) fn is_settled(&self) -> bool {
        self.phase == Phase::Ended && self.orders == 0
    }

    pub(super) fn is_active(&self) -> bool {
        self.failure.is_none()
    }

    pub(super) fn waits_with(&self, memory: u64) -> bool {
        self.waiting.iter().any(|send| send.source.memory == memory)
    }

    #[inline(always)]
    pub(super) fn send(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        source: Span,
        tag: u32,
    ) -> Result<RequestId> {
        if let Some(error) = &self.failure {
            return Err(error.clone());
        }
        let small = self.may_go_eagerly(cx.host, source);
        let eager = small && self.has_credit();
        if !eager && self.waiting.len() + self.orders >= MAX_OPEN {
            return Err(reason::busy());
        }
        let request = (cx.ledger).open(Owner::Sender(self.id), Some(self.link), 1);
        self.held_requests += 1;
        if let Some(profile) = &mut cx.ledger.profile {
            profile.count_send(source.len);
        }
        if eager {
            self.reserve_overtaken(cx, tag);
            self.send_eagerly(cx, request, source, tag);
            return Ok(request);
        }

        self.stats.credit_stalls += u64::from(small);
        self.eager_streak = 0;
        self.want_adverts(cx, true);
        cx.host.hold(source);
        let send = Waiting {
            request,
            source,
            tag,
            reserved_after: None,
            since: cx.ledger.now,
        };
        match self.take_offer(tag) {
            Some(offer) => self.rendezvous(cx, send, offer),
            None => self.waiting.push_back(send),
        }
        Ok(request)
    }

    #[inline(always)]
    fn may_go_eagerly(&self, host: &impl Host, source: Span) -> bool {
        self.limit > 0 && source.len <= self.limit && host.read(source).is_some()
    }

    #[inline(always)]
    pub fn lacks_credit_for(&self, len: usize) -> bool {
        !self.has_credit() && self.limit > 0 && len <= self.limit
    }

    fn has_credit(&self) -> bool {
        self.stats.eager_messages - self.eager_consumed < self.credits
    }

    #[inline(always)]
    fn tell(&self, cx: &mut Context<'_, impl Host>, frame: ToReceiver<'_>) {
        cx.link.outbox.push(Frame::Receiver(self.receiver, frame));
    }

    fn want_adverts(&mut self, cx: &mut Context<'_, impl Host>, want: bool) {
        if self.wants_adverts != want {
            self.wants_adverts = want;
            self.tell(cx, ToReceiver::Want(want));
        }
    }

    #[inline(always)]
    fn send_eagerly(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        request: RequestId,
        source: Span,
        tag: u32,
    ) {
        self.eager_streak = self.eager_streak.saturating_add(1);
        if self.eager_streak >= EAGER_STREAK && self.waiting.is_empty() {
            self.want_adverts(cx, false);
        }
        let from = match self.take_offer(tag) {
            Some(offer) => offer.advert.number,
            None => {
                self.crossing.push_back((self.stats.eager_messages, tag));
                self.horizon.into()
            }
        };
        let (tag, payload) = (tag.into(), cx.host.read(source).unwrap_or_default());
        let frame = ToReceiver::Eager(Claim { tag, from }, payload);
        cx.link.outbox.push(Frame::Receiver(self.receiver, frame));
        cx.link.outbox.complete_when_taken(request);
        self.stats.count_eager(source.len);
    }

    fn rendezvous(&mut self, cx: &mut Context<'_, impl Host>, send: Waiting, offer: Offer) {
        let Offer { advert, targets } = offer;
        let (len, capacity) = (send.source.len as u64, advert.capacity.get());
        if len > capacity {
            self.waiting.push_front(send);
            let reason = Reason::too_long(len, capacity);
            let error = reason::to_error(reason, Side::Sender, &cx.link.name);
            return self.stop(cx, reason, error);
        }
        self.stats.count_rendezvous(send.source.len);
        let token = Token(advert.token.get());
        if len == 0 {
            return self.tell_done(cx, send.request, token, 0);
        }
        self.orders += 1;
        cx.ledger.orders.push_back(WriteOrder {
            link: self.link,
            sender: self.id,
            request: send.request,
            source: send.source,
            targets,
            token,
            number: advert.number.get(),
            reserved: send.reserved_after.is_some(),
        });
    }

    fn tell_done(
        &self,
        cx: &mut Context<'_, impl Host>,
        request: RequestId,
        token: Token,
        len: usize,
    ) {
        let (token, len) = (token.0.into(), (len as u64).into());
        self.tell(cx, ToReceiver::Done(Done { token, len }));
        cx.link.outbox.complete_when_taken(request);
    }

    pub(super) fn handle_write_end(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        order: &WriteOrder,
        end: WriteEnd,
    ) {
        self.orders -= 1;
        cx.host.release(order.source);
        match end {
            WriteEnd::Delivered if self.phase != Phase::Ended => {
                self.tell_done(cx, order.request, order.token, order.source.len);
            }
            WriteEnd::Delivered => cx.ledger.finish(order.request),
            WriteEnd::Signalled(writes) | WriteEnd::Abandoned(writes) => {
                self.writes_signalled += writes;
                cx.link.writes_completed += writes;
                if let (WriteEnd::Abandoned(_), Some(error)) = (end, &self.failure) {
                    cx.ledger.fail(order.request, error);
                }
                cx.ledger.finish(order.request);
            }
        }
        self.finish_if_drained(cx);
    }

    pub(super) fn handle_frame(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        frame: ToSender<'_>,
    ) -> Result<(), Violation> {
        match (frame, self.phase) {
            (ToSender::Advert(advert, targets), Phase::Open) => {
                return self.handle_advert(cx, advert, targets);
            }
            (ToSender::Credit(credit), Phase::Open) => return self.handle_credit(cx, credit),
            (ToSender::Accept(accept), Phase::Connecting) => return self.handle_accept(cx, accept),
            (ToSender::Reject(reason), Phase::Connecting) => {
                let error = reason::to_error(reason, Side::Sender, &cx.link.name);
                self.end(cx, &error);
            }
            (ToSender::Revoke(reason), Phase::Open | Phase::Draining(_) | Phase::Finishing) => {
                self.cancelled = true;
                let error = reason::to_error(reason, Side::Sender, &cx.link.name);
                self.stop(cx, Reason::plain(Reason::CLOSED), error);
            }
            (ToSender::Finished, Phase::Finishing) => self.phase = Phase::Ended,
            (ToSender::Advert(..) | ToSender::Credit(_), Phase::Draining(_) | Phase::Finishing) => {
            }
            _ => return Err(Violation("a frame that does not fit its channel's state")),
        }
        Ok(())
    }

    fn handle_accept(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        accept: Accept,
    ) -> Result<(), Violation> {
        let limit = accept.limit.get() as usize;
        if limit > self.limit || accept.credits.get() > MAX_CREDITS || accept.receiver == 0 {
            return Err(Violation("terms for a channel that we did not offer"));
        }
        self.receiver = accept.receiver.get();
        (self.negotiated_limit, self.limit) = (limit, limit);
        self.credits = accept.credits.get().into();
        self.wants_adverts = limit == 0;
        self.phase = match self.failure {
            None => Phase::Open,
            Some(_) => Phase::Draining(Reason::plain(Reason::CLOSED)),
        };
        self.finish_if_drained(cx);
        Ok(())
    }

    fn handle_credit(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        credit: Credit,
    ) -> Result<(), Violation> {
        let (seen, consumed) = (credit.seen.get(), credit.consumed.get());
        if !(self.eager_consumed..=seen).contains(&consumed) || seen > self.stats.eager_messages {
            return Err(Violation("credit for messages that we did not send"));
        }
        self.eager_consumed = consumed;
        self.forget_crossing(seen);
        // Sends that only lacked a credit need not wait for their buffers after all.
        while self.has_credit()
            && let Some(send) = self.waiting.front()
            && send.reserved_after.is_none()
            && self.may_go_eagerly(cx.host, send.source)
            && let Some(send) = self.waiting.pop_front()
        {
            self.send_eagerly(cx, send.request, send.source, send.tag);
            cx.host.release(send.source);
        }
        Ok(())
    }
}
