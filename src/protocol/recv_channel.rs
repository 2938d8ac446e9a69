//! The receiving end of a channel: its state, and the posting of buffers.
//!
//! An advertised buffer is free again only when its message has arrived, when the sender's
//! `Finish` and every write before it have arrived, or when no write can reach it any more.

mod at_once;
mod cancelling;
mod eager;
mod early;
mod ending;
mod inspection;
mod rendezvous;

use std::collections::VecDeque;

use self::cancelling::Deferred;
pub(crate) use self::cancelling::Lifetime;
use self::early::{Early, Held};
use super::common::Common;
use super::frame::{Done, Eager, Finish, Frame, Violation, kind};
use super::ids::{AnyChannel, Life, Place, ReceiverId};
use super::limits::{MAX_OPEN, credits_for, eager_bound};
use super::outbox::Outbox;
use super::posted::{Buffer, Claimed, Posted};
use super::reason::{self};
use super::regions::{RegionIndex, Span};
use super::requests::{Request, RequestIndex, Requests};
use super::tokens::{Advertised, Tokens};
use super::wire::WriteData;
use crate::error::{Error, ErrorKind, Result};
use crate::stats::ChannelStats;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// We have sent `Revoke`, and await `Finish`. Eager messages are dropped.
    Revoked,
    /// `Finish` has come, and some writes before it have not.
    Draining(Finish),
    Ended,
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
    /// The buffer's place in the request's group.
    pub part: u8,
    /// The start of the buffer, cut to the payload's length.
    pub target: Span,
}

const STRAY: Violation = Violation(&"data that fits no advertised buffer");

pub(crate) struct RecvChannel {
    id: ReceiverId,
    as_user: AnyChannel,
    /// The sender's id at its engine.
    sender: u64,
    phase: Phase,
    pub life: Life,
    failure: Option<Error>,
    pub requests: Requests,
    posted: Posted,
    /// The messages that have no buffer yet. Entries from abandoned receives are at the front.
    early: VecDeque<Early>,
    deferred: Vec<Deferred>,
    /// The highest [`Lifetime::abandoned`] so far.
    last_abandoned: u64,
    /// Whether this side has closed the channel, so that no later receive gets a message.
    drops_messages: bool,
    has_asked_for_announcements: bool,
    partial: Option<Box<Partial>>,
    /// Messages shorter than this may come eagerly. One more than the limit, or 0 with eager off.
    eager_bound: usize,
    credits: u64,
    eager_consumed: u64,
    /// The value of `eager_consumed` at which the sender is given credit again.
    next_credit: u64,
    advertising: bool,
    /// Whether the channel is in [`Common::put_off`].
    has_put_off: bool,
    writes_arrived: u64,
    /// `eager_messages` is also the count of arrived messages that advertisements and credits
    /// report to the sender.
    stats: ChannelStats,
}

impl RecvChannel {
    pub(super) fn new(id: ReceiverId, sender: u64, limit: usize, common: &Common) -> Self {
        let credits = credits_for(limit).into();
        Self {
            id,
            as_user: AnyChannel::receiver(id),
            sender,
            phase: Phase::Open,
            life: Life::default(),
            failure: None,
            requests: Requests::default(),
            posted: Posted::default(),
            early: VecDeque::new(),
            deferred: Vec::new(),
            last_abandoned: 0,
            drops_messages: false,
            has_asked_for_announcements: false,
            partial: None,
            eager_bound: eager_bound(limit),
            credits,
            eager_consumed: 0,
            next_credit: credits / 4,
            advertising: !common.local.advertises_on_demand(limit),
            has_put_off: false,
            writes_arrived: 0,
            stats: ChannelStats::default(),
        }
    }

    #[inline]
    pub fn id(&self) -> ReceiverId {
        self.id
    }

    pub fn limit(&self) -> usize {
        self.eager_bound.saturating_sub(1)
    }

    pub fn stats(&self) -> ChannelStats {
        self.stats
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    #[inline(always)]
    pub(super) fn tell_followers(&self, common: &mut Common) {
        if self.life.followers > 0 {
            common.note_change(Place::Receiver(self.id));
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Whether the channel has ended, and the sender can reach none of its buffers.
    pub(super) fn is_settled(&self) -> bool {
        self.phase == Phase::Ended && self.posted.len() == 0
    }

    /// How many posted buffers lie in `region`.
    pub(super) fn buffers_in(&self, region: RegionIndex) -> usize {
        let is_there = |it: &&Buffer| it.span.region == region && it.claim != Claimed::Overtaken;
        let deferred = self.deferred.iter().filter(|it| it.span.region == region);
        self.posted.iter().filter(is_there).count() + deferred.count()
    }

    /// Opens a request. The caller then [posts](Self::post) exactly this many `buffers`.
    #[inline]
    pub fn open(&mut self, buffers: usize, common: &Common) -> Result<(RequestIndex, &Request)> {
        self.check_room(buffers, common)?;
        Ok(self.requests.open(buffers))
    }

    #[inline(always)]
    fn has_room(&self, buffers: usize, common: &Common) -> bool {
        self.posted.len() <= MAX_OPEN - buffers
            && common.posted_buffers <= Tokens::capacity() - buffers
    }

    fn check_room(&self, buffers: usize, common: &Common) -> Result<()> {
        match &self.failure {
            // What a sender completed before it went away is still delivered.
            Some(error) if self.early.is_empty() => Err(error.clone()),
            Some(_) => Ok(()),
            None if self.posted.len() + self.deferred.len() + buffers > MAX_OPEN => {
                Err(reason::busy())
            }
            None if self.has_room(buffers, common) => Ok(()),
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
        common.regions.hold_for(span.region, self.as_user);
        if !self.early.is_empty() || self.failure.is_some() {
            let last_abandoned = self.last_abandoned;
            return self.post_late(
                Deferred {
                    place,
                    span,
                    tag,
                    last_abandoned,
                },
                outbox,
                common,
            );
        }
        self.keep(place, (span, tag), Claimed::No, outbox, common);
        None
    }

    #[inline(always)]
    fn keep(
        &mut self,
        place: (RequestIndex, u8),
        (span, tag): (Span, u32),
        claim: Claimed,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        common.posted_buffers += 1;
        self.posted.make_room();
        self.posted.push(place, span, tag, claim);
        // Only a write reaches device memory in one operation, so a device buffer is always
        // advertised.
        if span.on_device {
            self.advertise(outbox, common);
        } else {
            self.advertise_if_due(outbox, common);
        }
    }

    /// Ends one part of a request, and its hold on a region.
    #[inline(always)]
    pub fn finish(&self, request: RequestIndex, region: RegionIndex, common: &mut Common) {
        common.regions.release(region);
        self.requests.get(request).finish_part();
    }

    /// Whether arriving messages are kept. False after `Revoke`, while the sender has yet to learn
    /// that the channel is closed. After the sender's `Finish`, any frame is a violation.
    fn takes_messages(&self) -> Result<bool, Violation> {
        match self.phase {
            Phase::Open => Ok(true),
            Phase::Revoked => Ok(false),
            _ => Err(Violation(&"a frame for a channel that it had closed")),
        }
    }

    /// Handles any frame but `Eager`. If the frame was the last fragment of an eager message that
    /// has a buffer, returns that message with its buffer.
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
            kind::RESERVE => self.handle_reserve(frame.parse()?, outbox, common)?,
            kind::CANCELLED => {
                self.handle_cancelled(u64::from_le_bytes(frame.parse()?), outbox, common)?;
            }
            _ => {
                self.advertising = frame.parse::<u8>()? != 0;
                self.advertise_if_due(outbox, common);
                outbox.mark_urgent();
            }
        }
        Ok(None)
    }

    /// Frees the spare memory that a burst has left.
    pub(super) fn shrink(&mut self) {
        self.requests.shrink();
        self.posted.shrink();
        self.early.shrink_to(16);
    }
}
