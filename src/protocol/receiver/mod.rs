//! The receiving side of a channel: posted buffers, early messages, advertisements and credits.

mod closing;

use std::collections::VecDeque;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::frame::{
    Advert, Claim, Credit, Done, Finish, Frame, Reason, ToReceiver, ToSender, Violation,
};
use super::ledger::{Context, Host, Owner, RequestId, Slot, SlotId, Span, token_of};
use super::limits::{MAX_OPEN, MAX_RAILS, credits_for};
use super::link::LinkId;
use super::reason::{self, Side};
use super::table::{Id, take};
use super::wire::{Token, WriteData};
use crate::error::{Error, ErrorKind, Result};
use crate::stats::ChannelStats;

pub(crate) type ReceiverId = Id<Receiver>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// `Revoke` is out. Eager messages are dropped.
    Revoked,
    /// `Finish` has come, and some writes before it have not.
    Draining(Finish),
    Ended,
}

/// A buffer that has no message yet.
struct Posted {
    number: u64,
    tag: u32,
    /// None once a write has filled it ahead of the `Reserve` frame that will claim it.
    slot: Option<SlotId>,
    reserved: bool,
    advertised: bool,
}

/// A message that has no buffer yet.
struct Early {
    tag: u32,
    /// None for a rendezvous message's reservation.
    payload: Option<Vec<u8>>,
    since: Duration,
}

pub(crate) struct Receiver {
    id: ReceiverId,
    pub(super) link: LinkId,
    sender: u64,
    phase: Phase,
    failure: Option<Error>,
    /// Whether the caller has let go of it.
    pub(super) released: bool,
    /// Requests that the caller still holds.
    pub(super) held_requests: usize,
    limit: usize,
    credits: u64,
    eager_consumed: u64,
    /// The value of `eager_consumed` that the sender was last told.
    eager_credited: u64,
    next_number: u64,
    /// In posting order. The advertised ones come first.
    posted: VecDeque<Posted>,
    early: VecDeque<Early>,
    advertising: bool,
    writes_arrived: u64,
    /// `eager_messages` also tells the sender how many were seen.
    pub(super) stats: ChannelStats,
}

impl Receiver {
    pub(super) fn new(id: ReceiverId, link: LinkId, sender: u64, limit: usize) -> Self {
        Self {
            id,
            link,
            sender,
            phase: Phase::Open,
            failure: None,
            released: false,
            held_requests: 0,
            limit,
            credits: credits_for(limit).into(),
            eager_consumed: 0,
            eager_credited: 0,
            next_number: 0,
            posted: VecDeque::new(),
            early: VecDeque::new(),
            advertising: limit == 0,
            writes_arrived: 0,
            stats: ChannelStats::default(),
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn stats(&self) -> ChannelStats {
        self.stats
    }

    pub(super) fn is_settled(&self) -> bool {
        self.phase == Phase::Ended && self.posted.is_empty()
    }

    pub(super) fn is_active(&self) -> bool {
        self.failure.is_none()
    }

    /// Whether a receive might complete with no help from the fabric.
    pub(super) fn has_early_messages(&self) -> bool {
        !self.early.is_empty()
    }

    #[inline(always)]
    pub(super) fn recv(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        buffers: &[(Span, u32)],
    ) -> Result<RequestId> {
        // What a sender completed before it went away is still delivered.
        if let Some(error) = self.failure.as_ref().filter(|_| self.early.is_empty()) {
            return Err(error.clone());
        }
        if self.posted.len() + buffers.len() > MAX_OPEN {
            return Err(reason::busy());
        }
        if cx.ledger.slots.len() + buffers.len() > Token::MAX_SLOTS {
            let message = format!(
                "an engine holds at most {} posted buffers",
                Token::MAX_SLOTS
            );
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let request = (cx.ledger).open(Owner::Receiver(self.id), None, buffers.len());
        self.held_requests += 1;
        for (part, &(span, tag)) in buffers.iter().enumerate() {
            cx.host.hold(span);
            let slot = cx.ledger.slots.insert(Slot {
                receiver: self.id,
                request,
                part,
                span,
                pieces: 0,
                filled: 0,
            });
            self.post(cx, slot, tag);
        }
        Ok(request)
    }

    #[inline(always)]
    fn post(&mut self, cx: &mut Context<'_, impl Host>, slot: SlotId, tag: u32) {
        let position = self.early.iter().position(|early| early.tag == tag);
        let early = position.and_then(|position| take(&mut self.early, position));
        let reserved = early.is_some();
        if let Some(Early { payload, since, .. }) = early
            && let Some(payload) = payload
        {
            if let Some(profile) = &mut cx.ledger.profile {
                profile.count_early_arrival(payload.len(), cx.ledger.now.saturating_sub(since));
            }
            self.stats.eager_pool_bytes -= payload.capacity() as u64;
            self.deliver(cx, slot, &payload);
            return cx.ledger.recycle(payload);
        }
        if let Some(error) = &self.failure {
            cx.ledger.fail(cx.ledger.slots[slot].request, error);
            return cx.ledger.finish_slot(slot, cx.host);
        }
        self.posted.push_back(Posted {
            number: self.next_number,
            tag,
            slot: Some(slot),
            reserved,
            advertised: false,
        });
        self.next_number += 1;
        if self.advertising && self.phase == Phase::Open {
            self.advertise(cx, self.posted.len() - 1);
        }
    }

    #[inline(always)]
    fn tell(&self, cx: &mut Context<'_, impl Host>, frame: ToSender<'_>) {
        cx.link.outbox.push(Frame::Sender(self.sender, frame));
    }

    #[inline(never)]
    fn advertise(&mut self, cx: &mut Context<'_, impl Host>, position: usize) {
        let posted = &mut self.posted[position];
        let Some(slot) = posted.slot.filter(|_| !posted.advertised) else {
            return;
        };
        posted.advertised = true;
        let span = cx.ledger.slots[slot].span;
        let advert = Advert {
            number: posted.number.into(),
            eager_seen: self.stats.eager_messages.into(),
            capacity: (span.len as u64).into(),
            tag: posted.tag.into(),
            token: token_of(slot).0.into(),
        };
        let rails = 0..cx.link.addresses().len();
        let targets: ArrayVec<_, MAX_RAILS> = rails.map(|r| cx.host.target(span, r)).collect();
        self.tell(cx, ToSender::Advert(advert, &targets));
    }

    /// Copies an eager message into its buffer, and gives its credit back.
    #[inline(always)]
    fn deliver(&mut self, cx: &mut Context<'_, impl Host>, id: SlotId, payload: &[u8]) {
        let slot = &mut cx.ledger.slots[id];
        let (span, request) = (slot.span, slot.request);
        if payload.len() > span.len {
            let reason = Reason::too_long(payload.len() as u64, span.len as u64);
            let error = reason::to_error(reason, Side::Receiver, &cx.link.name);
            cx.ledger.fail(request, &error);
            cx.ledger.finish_slot(id, cx.host);
            // This outranks a close that came before the buffer did.
            self.failure = None;
            return self.revoke(cx, reason, &error);
        }
        slot.filled = payload.len();
        if cx.host.place(id, span, payload) {
            cx.ledger.finish_slot(id, cx.host);
        }
        self.eager_consumed += 1;
        if self.eager_consumed - self.eager_credited >= self.credits / 4
            && self.phase == Phase::Open
        {
            self.eager_credited = self.eager_consumed;
            let credit = ToSender::Credit(Credit {
                seen: self.stats.eager_messages.into(),
                consumed: self.eager_consumed.into(),
            });
            (cx.link.outbox).push_lazily(Frame::Sender(self.sender, credit));
        }
    }

    #[inline(always)]
    pub(super) fn handle_frame(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        frame: ToReceiver<'_>,
    ) -> Result<(), Violation> {
        match (frame, self.phase) {
            (ToReceiver::Eager(claim, payload), Phase::Open) => {
                return self.handle_eager(cx, claim, payload);
            }
            (ToReceiver::Reserve(claim), Phase::Open) => return self.handle_reserve(cx, claim),
            (ToReceiver::Want(want), Phase::Open) => {
                self.advertising = want;
                if want {
                    (0..self.posted.len()).for_each(|position| self.advertise(cx, position));
                }
            }
            (ToReceiver::Done(done), Phase::Open | Phase::Revoked) => {
                return self.handle_done(cx, done);
            }
            (ToReceiver::Finish(finish), Phase::Open | Phase::Revoked) => {
                self.phase = Phase::Draining(finish);
                self.finish_if_drained(cx);
            }
            (_, Phase::Revoked) => {}
            _ => return Err(Violation("a frame for a channel that it had closed")),
        }
        Ok(())
    }

    #[inline(always)]
    fn find(&self, claim: Claim) -> Option<usize> {
        let (tag, from) = (claim.tag.get(), claim.from.get());
        let fits = |posted: &Posted| posted.tag == tag && posted.number >= from && !posted.reserved;
        self.posted.iter().position(fits)
    }

    #[inline(always)]
    fn handle_eager(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        claim: Claim,
        payload: &[u8],
    ) -> Result<(), Violation> {
        let held = self.stats.eager_messages - self.eager_consumed;
        if payload.len() > self.limit || held >= self.credits {
            return Err(Violation(
                "an eager message over the limit or without credit",
            ));
        }
        self.stats.count_eager(payload.len());
        match self
            .find(claim)
            .and_then(|found| take(&mut self.posted, found))
        {
            Some(posted) => {
                let slot = posted.slot.ok_or(Violation("two messages for a buffer"))?;
                self.deliver(cx, slot, payload);
            }
            None => {
                let copy = cx.ledger.store(payload);
                self.stats.unexpected_messages += 1;
                self.stats.eager_pool_bytes += copy.capacity() as u64;
                self.keep_early(cx, claim, Some(copy));
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn handle_reserve(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        claim: Claim,
    ) -> Result<(), Violation> {
        match self.find(claim) {
            Some(found) if self.posted[found].slot.is_none() => drop(self.posted.remove(found)),
            Some(found) => self.posted[found].reserved = true,
            None if self.early.len() >= MAX_OPEN + self.credits as usize => {
                return Err(Violation("too many reservations"));
            }
            None => self.keep_early(cx, claim, None),
        }
        Ok(())
    }

    fn keep_early(&mut self, cx: &Context<'_, impl Host>, claim: Claim, payload: Option<Vec<u8>>) {
        self.early.push_back(Early {
            tag: claim.tag.get(),
            payload,
            since: cx.ledger.now,
        });
    }

    #[inline(never)]
    fn handle_done(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        done: Done,
    ) -> Result<(), Violation> {
        let data = WriteData {
            token: Token(done.token.get()),
            pieces: 1,
            messages: 1,
            reserved: false,
        };
        self.fill(cx, data, done.len.get() as usize)
    }

    /// A write with CQ data has landed.
    pub(super) fn handle_write(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        data: WriteData,
        len: usize,
    ) -> Result<(), Violation> {
        cx.link.liveness.handle_write();
        self.writes_arrived += 1;
        self.fill(cx, data, len)?;
        self.finish_if_drained(cx);
        Ok(())
    }

    fn fill(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        data: WriteData,
        len: usize,
    ) -> Result<(), Violation> {
        const STRAY: Violation = Violation("data that fits no advertised buffer");
        let first = Some(cx.ledger.slot_of(data.token).ok_or(STRAY)?);
        let position = (self.posted.iter().position(|p| p.slot == first)).ok_or(STRAY)?;
        let (number, each) = (self.posted[position].number, len / data.messages);
        if each * data.messages != len || (data.messages > 1 && (data.pieces > 1 || data.reserved))
        {
            return Err(STRAY);
        }
        // Each filled buffer leaves the queue, so the next of a row moves up to `position`.
        for number in number..number + data.messages as u64 {
            let posted = self.posted.get_mut(position);
            let posted = (posted.filter(|p| p.advertised && p.number == number)).ok_or(STRAY)?;
            let id = posted.slot.ok_or(STRAY)?;
            let slot = &mut cx.ledger.slots[id];
            if each > slot.span.len - slot.filled {
                return Err(STRAY);
            }
            slot.filled += each;
            slot.pieces += 1;
            if slot.pieces < data.pieces {
                break;
            }
            self.stats.count_rendezvous(slot.filled);
            cx.ledger.finish_slot(id, cx.host);
            if data.reserved && !posted.reserved && self.phase == Phase::Open {
                posted.slot = None;
            } else {
                self.posted.remove(position);
            }
        }
        Ok(())
    }
}
