//! The receiving end of a channel: early messages, advertisements, credits, and how it ends.
//!
//! An advertised buffer is free again only when its message has arrived, when the sender's
//! `Finish` and every write before it have arrived, or when no write can reach it any more.

use std::collections::VecDeque;
use std::time::Duration;

use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::common::Common;
use super::frame::{
    Advert, Claim, Credit, Done, Eager, FRAME_HEADER_LEN, Finish, Frame, FrameHeader, Reason,
    Target, Violation, kind,
};
use super::ids::{AnyChannel, Life, ReceiverId};
use super::limits::{MAX_OPEN, MAX_RAILS, credits_for};
use super::outbox::Outbox;
use super::posted::{Buffer, Claimed, Posted};
use super::reason::{self, Side};
use super::regions::{RegionIndex, Span};
use super::requests::{Request, RequestIndex, Requests};
use super::table::take;
use super::tokens::{Advertised, Tokens};
use super::wire::{Contents, Token, WriteData};
use crate::error::{Error, ErrorKind, Result};
use crate::stats::ChannelStats;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// `Revoke` is out. Eager messages are dropped.
    Revoked,
    /// `Finish` has come, and some writes before it have not.
    Draining(Finish),
    Ended,
}

/// A message that has no buffer yet.
struct Early {
    tag: u32,
    /// `None` for a rendezvous message's reservation.
    payload: Option<Vec<u8>>,
    since: Duration,
}

/// An eager message whose last fragment has yet to come.
struct Partial {
    start: Eager,
    payload: Vec<u8>,
}

/// An eager message that has met its buffer. The engine copies the payload to `target`, and then
/// releases the target's region and finishes one part of the request.
#[derive(Clone, Copy)]
pub(crate) struct Delivery {
    pub request: RequestIndex,
    /// As long as the payload.
    pub target: Span,
}

/// A whole `Advert` frame with room for every rail.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct AdvertFrame(FrameHeader, Advert, [Target; MAX_RAILS]);

const STRAY: Violation = Violation(&"data that fits no advertised buffer");
const NO_MEMORY: Violation = Violation(&"an eager message for which this process has no memory");

pub(crate) struct RecvChannel {
    id: ReceiverId,
    /// The sender's id at its engine.
    sender: u64,
    phase: Phase,
    pub(super) life: Life,
    failure: Option<Error>,
    pub requests: Requests,
    posted: Posted,
    early: VecDeque<Early>,
    partial: Option<Partial>,
    limit: usize,
    credits: u64,
    eager_consumed: u64,
    /// The value of `eager_consumed` at which the sender is given credit again.
    next_credit: u64,
    advertising: bool,
    writes_arrived: u64,
    /// `eager_messages` also tells the sender how many were seen.
    stats: ChannelStats,
}

impl RecvChannel {
    pub(super) fn new(id: ReceiverId, sender: u64, limit: usize, common: &Common) -> Self {
        let credits = credits_for(limit).into();
        Self {
            id,
            sender,
            phase: Phase::Open,
            life: Life::default(),
            failure: None,
            requests: Requests::default(),
            posted: Posted::default(),
            early: VecDeque::new(),
            partial: None,
            limit,
            credits,
            eager_consumed: 0,
            next_credit: credits / 4,
            advertising: !common.local.advertises_on_demand(limit),
            writes_arrived: 0,
            stats: ChannelStats::default(),
        }
    }

    #[inline]
    pub fn id(&self) -> ReceiverId {
        self.id
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn stats(&self) -> ChannelStats {
        self.stats
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Whether it has ended, and the sender can reach none of its buffers.
    pub(super) fn is_settled(&self) -> bool {
        self.phase == Phase::Ended && self.posted.len() == 0
    }

    /// How many of its buffers lie in `region`.
    pub(super) fn buffers_in(&self, region: RegionIndex) -> usize {
        let is_there = |it: &&Buffer| it.span.region == region && it.claim != Claimed::Overtaken;
        self.posted.iter().filter(is_there).count()
    }

    /// Opens a request. The caller then [posts](Self::post) exactly this many `buffers`.
    #[inline]
    pub fn open(&mut self, buffers: usize, common: &Common) -> Result<(RequestIndex, &Request)> {
        if self.failure.is_some()
            || self.posted.len() + buffers > MAX_OPEN
            || common.posted_buffers + buffers > Tokens::capacity()
        {
            self.check_room(buffers, common)?;
        }
        Ok(self.requests.open(buffers))
    }

    #[cold]
    fn check_room(&self, buffers: usize, common: &Common) -> Result<()> {
        match &self.failure {
            // What a sender completed before it went away is still delivered.
            Some(error) if self.early.is_empty() => Err(error.clone()),
            Some(_) => Ok(()),
            None if self.posted.len() + buffers > MAX_OPEN => Err(reason::busy()),
            None => {
                let (posted, most) = (common.posted_buffers, Tokens::capacity());
                let message = format!("the engine has {posted} posted buffers, and holds {most}");
                Err(Error::new(ErrorKind::Exhausted, message))
            }
        }
    }

    /// Posts one buffer of a request. Returns the message that was waiting for it, if any.
    #[inline]
    pub fn post(
        &mut self,
        place: (RequestIndex, u8),
        (span, tag): (Span, u32),
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Option<(Delivery, Vec<u8>)> {
        (common.regions).hold_for(span.region, AnyChannel::receiver(self.id));
        if !self.early.is_empty() || self.failure.is_some() {
            return self.post_late(place, (span, tag), outbox, common);
        }
        self.keep(place, (span, tag), Claimed::No, outbox, common);
        None
    }

    #[inline]
    fn keep(
        &mut self,
        place: (RequestIndex, u8),
        (span, tag): (Span, u32),
        claim: Claimed,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        self.posted.push(place, span, tag, claim);
        common.posted_buffers += 1;
        // Only a write reaches device memory in one operation, so that is always advertised.
        if span.on_device {
            self.advertise(outbox, common);
        } else {
            self.advertise_if_due(outbox, common);
        }
    }

    #[inline(never)]
    fn post_late(
        &mut self,
        place: (RequestIndex, u8),
        (span, tag): (Span, u32),
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Option<(Delivery, Vec<u8>)> {
        let position = self.early.iter().position(|early| early.tag == tag);
        let early = position.and_then(|position| take(&mut self.early, position));
        let claim = match early {
            Some(Early {
                payload: Some(payload),
                since,
                ..
            }) => {
                if let Some(profile) = &mut common.profile {
                    let held_for = common.profile_time.saturating_sub(since);
                    profile.count_early_arrival(payload.len(), held_for);
                }
                self.stats.eager_pool_bytes -= payload.capacity() as u64;
                let delivery = self.deliver(place, span, payload.len(), outbox, common)?;
                return Some((delivery, payload));
            }
            Some(_) => Claimed::Reserved,
            None => Claimed::No,
        };
        match &self.failure {
            Some(error) => {
                self.requests.get(place.0).fail(error);
                self.finish(place.0, span.region, common);
            }
            None => self.keep(place, (span, tag), claim, outbox, common),
        }
        None
    }

    /// Ends one part of a request, and its hold on a region.
    #[inline]
    pub fn finish(&self, request: RequestIndex, region: RegionIndex, common: &mut Common) {
        common.regions.release(region);
        self.requests.get(request).finish_part();
    }

    /// Where an advertisement costs a system call, it waits for others while the sender has
    /// enough to go on with.
    #[inline]
    fn advertise_if_due(&mut self, outbox: &mut Outbox, common: &mut Common) {
        if self.advertising
            && self.posted.unadvertised() > 0
            && !(common.local.gathers && self.posted.sender_has_enough())
        {
            self.advertise(outbox, common);
        }
    }

    /// Advertises every buffer that is not yet, in order.
    #[inline(never)]
    fn advertise(&mut self, outbox: &mut Outbox, common: &mut Common) {
        if !self.is_open() {
            return;
        }
        let rails = outbox.terms.rails;
        let body_len = size_of::<Advert>() + rails * size_of::<Target>();
        while let Some(buffer) = self.posted.next_to_advertise() {
            let (receiver, number, span) = (self.id, buffer.number, buffer.span);
            let token = common.tokens.issue(Advertised { receiver, number });
            buffer.token = Some(token);
            let advert = Advert {
                number: number.into(),
                eager_seen: self.stats.eager_messages.into(),
                capacity: (span.len as u64).into(),
                tag: buffer.tag.into(),
                token: token.bits().into(),
                on_device: u64::from(span.on_device).into(),
            };
            let header = FrameHeader::new(kind::ADVERT, self.sender, body_len);
            let mut frame = AdvertFrame(header, advert, FromZeros::new_zeroed());
            let keys = common.regions.keys(span.region);
            for (target, keys) in frame.2.iter_mut().zip(keys).take(rails) {
                *target = keys.target(span.address);
            }
            outbox.push_encoded(&frame, FRAME_HEADER_LEN + body_len);
        }
    }

    /// Gives an eager message of `len` bytes its buffer, and the sender its credit back.
    #[inline]
    fn deliver(
        &mut self,
        (request, part): (RequestIndex, u8),
        span: Span,
        len: usize,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Option<Delivery> {
        if len > span.len {
            self.refuse_too_long(request, span, len, outbox, common);
            return None;
        }
        self.requests.get(request).set_size(part, len);
        self.eager_consumed += 1;
        if self.eager_consumed >= self.next_credit {
            self.give_credit(outbox);
        }
        let target = Span { len, ..span };
        Some(Delivery { request, target })
    }

    #[cold]
    fn give_credit(&mut self, outbox: &mut Outbox) {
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
        request: RequestIndex,
        span: Span,
        len: usize,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        let reason = Reason::too_long(len as u64, span.len as u64);
        let error = reason::to_error(reason, Side::Receiver, &outbox.terms.name);
        self.requests.get(request).fail(&error);
        self.finish(request, span.region, common);
        // This outranks a close that came before the buffer did.
        self.failure = None;
        self.revoke(reason, &error, outbox, common);
    }

    /// Takes an `Eager` frame. Returns the payload with its buffer, if it has one already.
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
        let is_allowed = len <= self.limit && held < self.credits && self.partial.is_none();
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
                self.keep_early(start.claim, Some(copy), common);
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
        let is_untouched = |it: &&mut Buffer| it.claim == Claimed::No && it.pieces == 0;
        (self.posted.get_mut(position).filter(is_untouched))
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
        self.partial = Some(Partial { start, payload });
        Ok(())
    }

    /// False while the sender has yet to learn that the channel is closed.
    fn takes_messages(&self) -> Result<bool, Violation> {
        match self.phase {
            Phase::Open => Ok(true),
            Phase::Revoked => Ok(false),
            _ => Err(Violation(&"a frame for a channel that it had closed")),
        }
    }

    #[inline(never)]
    fn keep_early(&mut self, claim: Claim, payload: Option<Vec<u8>>, common: &Common) {
        if let Some(payload) = &payload {
            self.stats.unexpected_messages += 1;
            self.stats.eager_pool_bytes += payload.capacity() as u64;
        }
        self.early.push_back(Early {
            tag: claim.tag.get(),
            payload,
            since: common.profile_time,
        });
    }

    /// Takes any frame but `Eager`. Returns a message that the frame made whole, with its buffer.
    pub(super) fn handle_frame(
        &mut self,
        frame: Frame<'_>,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<Option<(Delivery, Vec<u8>)>, Violation> {
        let is_open = self.takes_messages()?;
        match frame.kind {
            kind::DONE => {
                let done: Done = frame.parse()?;
                let (data, len) = (WriteData(done.data.get()), done.len.get() as usize);
                let is_ours = |it: &Advertised| it.receiver == self.id;
                let buffer = common.tokens.find(data.token()).filter(is_ours);
                self.fill(buffer.ok_or(STRAY)?.number, data, len, outbox, common)?;
            }
            kind::FINISH => {
                self.phase = Phase::Draining(frame.parse()?);
                self.finish_if_drained(outbox, common);
            }
            _ if !is_open => {}
            kind::FRAGMENT => return self.handle_fragment(frame.body, outbox, common),
            kind::RESERVE => self.handle_reserve(frame.parse()?, common)?,
            _ => {
                self.advertising = frame.parse::<u8>()? != 0;
                self.advertise_if_due(outbox, common);
                outbox.hurry();
            }
        }
        Ok(None)
    }

    fn handle_fragment(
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
        let Some(Partial { start, payload }) = self.partial.take_if(|it| missing(it) == 0) else {
            return Ok(None);
        };
        self.stats.count_eager(payload.len());
        let Some(position) = self.posted.find(start.claim) else {
            self.keep_early(start.claim, Some(payload), common);
            return Ok(None);
        };
        let delivery = self.meet(position, payload.len(), outbox, common)?;
        Ok(delivery.map(|delivery| (delivery, payload)))
    }

    fn handle_reserve(&mut self, claim: Claim, common: &Common) -> Result<(), Violation> {
        let position = self.posted.find(claim);
        match position.and_then(|position| Some((position, self.posted.get_mut(position)?))) {
            Some((_, buffer)) if buffer.claim == Claimed::No => buffer.claim = Claimed::Reserved,
            Some((position, _)) => drop(self.posted.remove(position)),
            None if self.early.len() >= MAX_OPEN + self.credits as usize => {
                return Err(Violation(&"too many reservations"));
            }
            None => self.keep_early(claim, None, common),
        }
        Ok(())
    }

    /// A write with CQ data has landed in the buffer with this `number`.
    #[inline]
    pub(super) fn handle_write(
        &mut self,
        number: u64,
        (data, len): (WriteData, usize),
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<(), Violation> {
        self.writes_arrived += 1;
        self.fill(number, data, len, outbox, common)?;
        if !self.is_open() {
            self.finish_if_drained(outbox, common);
        }
        Ok(())
    }

    #[inline]
    fn fill(
        &mut self,
        number: u64,
        data: WriteData,
        len: usize,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<(), Violation> {
        match data.contents().ok_or(STRAY)? {
            Contents::Message => self.fill_one(number, len, data.is_reserved(), common)?,
            contents => self.fill_otherwise(number, contents, (data, len), common)?,
        }
        self.advertise_if_due(outbox, common);
        Ok(())
    }

    #[inline(never)]
    fn fill_otherwise(
        &mut self,
        number: u64,
        contents: Contents,
        (data, len): (WriteData, usize),
        common: &mut Common,
    ) -> Result<(), Violation> {
        match contents {
            Contents::Messages(count)
                if len.is_multiple_of(count.into()) && !data.is_reserved() =>
            {
                let (mut numbers, each) = (number..number + u64::from(count), len / count as usize);
                numbers.try_for_each(|number| self.fill_one(number, each, false, common))
            }
            Contents::Piece { index, count } => {
                let position = self.posted.position_of(number).ok_or(STRAY)?;
                let buffer = self.posted.get_mut(position).ok_or(STRAY)?;
                if buffer.pieces & 1 << index == 0 {
                    buffer.pieces |= 1 << index;
                    buffer.filled = buffer.filled.saturating_add(len);
                }
                match (buffer.pieces == (1 << count) - 1, buffer.filled) {
                    (true, len) => self.fill_one(number, len, data.is_reserved(), common),
                    (false, _) => Ok(()),
                }
            }
            _ => Err(STRAY),
        }
    }

    /// The whole message for an advertised buffer is in place.
    #[inline]
    fn fill_one(
        &mut self,
        number: u64,
        len: usize,
        reserved: bool,
        common: &mut Common,
    ) -> Result<(), Violation> {
        let is_open = self.is_open();
        let position = self.posted.position_of(number).ok_or(STRAY)?;
        let buffer = self.posted.get_mut(position).ok_or(STRAY)?;
        let fits = len <= buffer.span.len && buffer.claim != Claimed::Overtaken;
        let token = buffer.token.filter(|_| fits).ok_or(STRAY)?;
        let (request, part, region) = (buffer.request, buffer.part, buffer.span.region);
        if reserved && buffer.claim == Claimed::No && is_open {
            buffer.claim = Claimed::Overtaken;
        } else {
            self.posted.remove(position);
        }
        common.posted_buffers -= 1;
        common.tokens.revoke(token);
        self.stats.count_rendezvous(len);
        self.requests.get(request).set_size(part, len);
        self.finish(request, region, common);
        Ok(())
    }

    #[cold]
    fn finish_if_drained(&mut self, outbox: &mut Outbox, common: &mut Common) {
        if let Phase::Draining(finish) = self.phase
            && self.writes_arrived >= finish.writes.get()
        {
            let error = reason::to_error(finish.reason, Side::Receiver, &outbox.terms.name);
            outbox.push(kind::FINISHED, self.sender, &());
            self.end(&error, common);
            self.release(|_| true, Tokens::revoke, common);
        }
    }

    /// Fails every posted buffer, and frees those that are not advertised.
    fn fail(&mut self, error: &Error, common: &mut Common) {
        let waiting = || {
            self.posted
                .iter()
                .filter(|it| it.claim != Claimed::Overtaken)
        };
        let error = self.failure.get_or_insert_with(|| {
            reason::note_failure(common, error, waiting().next().is_some());
            error.clone()
        });
        waiting().for_each(|buffer| self.requests.get(buffer.request).fail(error));
        self.partial = None;
        self.release(|buffer| buffer.token.is_none(), Tokens::revoke, common);
    }

    /// Lets go of the failed buffers that `is_free` picks.
    fn release(
        &mut self,
        is_free: impl Fn(&Buffer) -> bool,
        end_token: fn(&mut Tokens, Token),
        common: &mut Common,
    ) {
        self.posted.retain(|buffer| {
            let has_request = buffer.claim != Claimed::Overtaken;
            if has_request && is_free(buffer) {
                buffer
                    .token
                    .inspect(|&token| end_token(&mut common.tokens, token));
                common.posted_buffers -= 1;
                common.regions.release(buffer.span.region);
                self.requests.get(buffer.request).finish_part();
            }
            has_request && !is_free(buffer)
        });
    }

    /// Lets go of the buffers of an ended channel that no write can reach any more: those in
    /// `region`, or all.
    pub(super) fn fence(&mut self, region: Option<RegionIndex>, common: &mut Common) {
        let is_free = |buffer: &Buffer| region.is_none_or(|region| buffer.span.region == region);
        self.release(is_free, Tokens::quarantine, common);
    }

    /// Closes from this side, dropping the messages that have not been received.
    pub(super) fn revoke(
        &mut self,
        reason: Reason,
        error: &Error,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        self.fail(error, common);
        for early in std::mem::take(&mut self.early) {
            (common.spare_payloads).recycle(early.payload.unwrap_or_default());
        }
        self.stats.eager_pool_bytes = 0;
        if self.is_open() {
            outbox.push(kind::REVOKE, self.sender, &reason);
            self.phase = Phase::Revoked;
        }
    }

    /// No more frames will come. Early messages stay, to be received.
    pub(super) fn end(&mut self, error: &Error, common: &mut Common) {
        self.fail(error, common);
        self.phase = Phase::Ended;
    }

    /// Gives back the memory of a burst.
    pub(super) fn shrink(&mut self) {
        self.requests.shrink();
        self.posted.shrink();
        self.early.shrink_to(16);
    }
}
