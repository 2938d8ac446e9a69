//! The sending end of a channel: its state, and the choice between eager and rendezvous.
//!
//! A send waits in one of three places: with the [`Matcher`] for its buffer, in `frames` for room
//! in a packet, or in `transfers` for its writes to be posted.

mod at_once;
mod ending;
mod input;
mod inspection;
mod output;

use std::collections::VecDeque;

use super::common::Common;
use super::frame::{Done, Eager, FRAME_HEADER_LEN, Reason, Reserve, kind};
use super::ids::{AnyChannel, Life, Place, SenderId};
use super::limits::{MAX_OPEN, eager_bound};
use super::matching::{Matcher, Offer, Waiting};
use super::outbox::Outbox;
use super::reason::{self, Side};
use super::regions::{RegionIndex, Span};
use super::requests::{RequestIndex, Requests};
use super::transfer::{Transfer, Write};
use super::wire::Contents;
use crate::error::{Error, ErrorKind, Result};
use crate::stats::ChannelStats;

/// What an `Eager` frame takes besides its payload.
pub(crate) const EAGER_OVERHEAD: usize = FRAME_HEADER_LEN + size_of::<Eager>();

/// Where buffers are advertised on demand, the sender turns advertising off after this many eager
/// messages in a row. A wrong guess costs the next large message one round trip.
const EAGER_STREAK: u32 = 8;

/// The rest of a packet is left empty rather than filled with a fragment shorter than this.
const SHORTEST_FRAGMENT: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Connecting,
    Open,
    /// `Finish` goes out once the sends under way have ended.
    Draining(Reason),
    /// `Finish` has been queued or sent, and `Finished` has yet to come.
    Finishing,
    Ended,
}

/// What waits for room in a packet.
enum Queued {
    Reserve(Reserve),
    Eager {
        request: RequestIndex,
        /// `None` once the first fragment has gone.
        start: Option<Eager>,
        rest: Span,
    },
}

/// The payload of a frame. It is a part of its request, which the engine
/// [finishes](SendChannel::finish) once the bytes are copied or sent.
#[derive(Clone, Copy)]
pub(crate) struct Payload {
    pub request: RequestIndex,
    pub source: Span,
}

/// A write that the provider has taken. It is a part of each of its requests.
#[derive(Clone, Copy)]
pub(crate) struct PostedWrite {
    requests: [RequestIndex; Contents::MAX_COUNT],
    write: Write,
    /// The `Done` frame that follows the message if its writes carry no CQ data.
    done: Done,
}

impl PostedWrite {
    pub fn bytes(&self) -> usize {
        self.write.messages * self.write.len
    }
}

pub(crate) struct SendChannel {
    id: SenderId,
    as_user: AnyChannel,
    /// The receiver's id at its engine, or 0 until it has accepted.
    receiver: u64,
    phase: Phase,
    pub life: Life,
    failure: Option<Error>,
    pub requests: Requests,
    /// How many requests have parts left.
    unfinished: usize,
    matcher: Matcher,
    frames: VecDeque<Queued>,
    transfers: VecDeque<Transfer>,
    negotiated_limit: usize,
    /// Messages shorter than this may go eagerly. One more than the limit, or 0 with eager off.
    eager_bound: usize,
    /// The number of the first eager message that has no credit yet.
    credit_end: u64,
    credits: u64,
    /// How many more eager messages in a row make the sender turn advertising off. 0 while the
    /// sender has not turned it on.
    streak_left: u32,
    /// Whether the last advertised buffer was device memory.
    targets_device: bool,
    /// True if other requests were open when the last send was made.
    in_burst: bool,
    /// Whether the receiver has asked for a `Reserve` frame for each send that waits.
    announces: bool,
    cq_data_writes: u64,
    /// The epoch in which the last message went out.
    epoch: u64,
    /// `eager_messages` is also the number that the next eager message gets.
    stats: ChannelStats,
}

impl SendChannel {
    pub(super) fn new(id: SenderId, limit: usize) -> Self {
        Self {
            id,
            as_user: AnyChannel::sender(id),
            receiver: 0,
            phase: Phase::Connecting,
            life: Life::default(),
            failure: None,
            requests: Requests::default(),
            unfinished: 0,
            matcher: Matcher::default(),
            frames: VecDeque::new(),
            transfers: VecDeque::new(),
            negotiated_limit: limit,
            eager_bound: eager_bound(limit),
            credit_end: 0,
            credits: 0,
            streak_left: 0,
            targets_device: false,
            in_burst: false,
            announces: false,
            cq_data_writes: 0,
            epoch: 0,
            stats: ChannelStats::default(),
        }
    }

    pub(super) fn id(&self) -> SenderId {
        self.id
    }

    /// Whether the receiver has accepted the channel. Only a failure before that is an error here;
    /// the sends report a later one.
    pub fn is_connected(&self) -> Result<bool> {
        match &self.failure {
            Some(error) if self.receiver == 0 => Err(error.clone()),
            _ => Ok(self.receiver != 0),
        }
    }

    pub fn limit(&self) -> usize {
        self.eager_bound.saturating_sub(1)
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
        self.eager_bound = eager_bound(limit);
        Ok(())
    }

    /// Counts a send in the profile. The buffer may not be known yet, so the last one advertised
    /// tells whether the send is for a GPU.
    #[inline(always)]
    fn count_send(&self, source: Span, common: &mut Common) {
        if let Some(profile) = &mut common.profile {
            profile.sizes.count_send(source.len);
            if source.on_device || self.targets_device {
                profile.sizes.count_gpu_send(source.len);
            }
        }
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
            common.note_change(Place::Sender(self.id));
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub(super) fn has_open_request(&self) -> bool {
        self.unfinished > 0
    }

    /// Whether closing the channel now would be an abort.
    pub(super) fn is_disturbed(&self) -> bool {
        let is_fault = |error: &Error| error.kind() != ErrorKind::PeerClosed;
        self.has_open_request() || self.failure.as_ref().is_some_and(is_fault)
    }

    /// Whether the channel has ended, and the provider has none of its operations.
    pub(super) fn is_settled(&self) -> bool {
        self.phase == Phase::Ended && self.unfinished == 0
    }

    /// Whether an eager or completed send might be lost if the endpoint closed now.
    pub(super) fn awaits_confirmation(&self, outbox: &Outbox) -> bool {
        let is_confirmed = self.frames.is_empty() && outbox.checkpoints.is_confirmed(self.epoch);
        self.phase != Phase::Ended && !is_confirmed
    }

    pub(super) fn uses(&self, region: RegionIndex) -> bool {
        (self.requests.unfinished()).any(|request| request.source() == region)
    }

    /// Whether the next send should be gathered: wait for the application's next call, to share a
    /// packet or a write with the sends that follow. Call this once before each send.
    #[inline]
    pub fn should_gather(&mut self, common: &Common) -> bool {
        common.local.gathers && {
            let in_burst = self.requests.newest_is_held();
            let was_in_burst = std::mem::replace(&mut self.in_burst, in_burst);
            in_burst || (was_in_burst && common.local.caller.tests_soon())
        }
    }

    #[inline]
    fn has_credit(&self) -> bool {
        self.stats.eager_messages < self.credit_end
    }

    /// Whether to poll before a send, because a credit or an advertisement that lies unread would
    /// give the send a better path. A caller whose sends all complete at once would otherwise never
    /// poll.
    #[inline]
    pub fn could_use_news(&self, (source, tag): (Span, u32), common: &Common) -> bool {
        let is_small = source.len < self.eager_bound;
        let wants_offer = match is_small {
            true => source.len > 0 && (source.on_device || self.targets_device),
            false => !common.local.gathers,
        };
        let has_looked = common.polls_at_once() && !self.has_offer();
        (is_small && !self.has_credit())
            || (wants_offer && !has_looked && self.matcher.find_offer(tag).is_none())
    }

    /// Starts a send on the general path, which takes every case.
    #[inline]
    pub fn send(
        &mut self,
        (source, tag): (Span, u32),
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<RequestIndex> {
        if let Some(error) = &self.failure {
            return Err(error.clone());
        }
        let offer = self.matcher.find_offer(tag);
        // To or from device memory, a write is one device operation, and an eager message is two.
        let is_direct = source.len > 0
            && offer.is_some_and(|(_, it)| source.on_device || it.advert.on_device != 0);
        let is_small = source.len < self.eager_bound && !is_direct;
        let is_eager = is_small && self.has_credit();
        if !is_eager && self.matcher.waiting().len() + self.transfers.len() >= MAX_OPEN {
            return Err(reason::busy());
        }
        self.count_send(source, common);
        let offer = offer.map(|(position, offer)| (position, *offer));
        let request = self.open((source, tag), common);
        if is_eager {
            self.queue_eager(request, (source, tag), true, outbox);
            return Ok(request);
        }
        self.stats.credit_stalls += u64::from(is_small);
        if common.local.advertises_on_demand(self.negotiated_limit)
            && std::mem::replace(&mut self.streak_left, EAGER_STREAK) == 0
        {
            outbox.push(kind::WANT, self.receiver, &1_u8);
        }
        match offer {
            Some((position, offer)) => {
                self.matcher.remove_offer(position);
                self.start_transfer((request, source, false), &offer, outbox, common);
            }
            None => self.matcher.wait(Waiting {
                request,
                source,
                tag,
                reserved_after: None,
                since: common.profile_time,
            }),
        }
        if self.announces {
            self.reserve(None, outbox);
        }
        Ok(request)
    }

    /// Opens a request that holds the region of `source` until its last part has ended.
    #[inline(always)]
    fn open(&mut self, (source, tag): (Span, u32), common: &mut Common) -> RequestIndex {
        let (index, request) = self.requests.open(1);
        request.set_size(0, source.len);
        request.set_source(source.region);
        request.set_tag(tag);
        self.unfinished += 1;
        common.regions.hold_for(source.region, self.as_user);
        index
    }

    fn extend_streak(&mut self, outbox: &mut Outbox) {
        if self.streak_left > 0 && self.matcher.waiting().is_empty() {
            self.streak_left -= 1;
            if self.streak_left == 0 {
                outbox.push(kind::WANT, self.receiver, &0_u8);
            }
        }
    }

    /// Queues a `Reserve` frame for each waiting send that has had none, or for those with `tag`.
    #[cold]
    fn reserve(&mut self, tag: Option<u32>, outbox: &mut Outbox) {
        let was_empty = self.frames.is_empty();
        let reservations = self.matcher.reserve(tag, self.stats.eager_messages);
        self.frames.extend(reservations.map(Queued::Reserve));
        if was_empty && !self.frames.is_empty() {
            outbox.packing.push_back(self.id.entry);
        }
    }

    /// Queues the frame of an eager send. `overtakes` says that the send is newer than the sends
    /// that wait for their buffers, so that those with its tag need a `Reserve` frame first.
    #[inline(never)]
    fn queue_eager(
        &mut self,
        request: RequestIndex,
        (rest, tag): (Span, u32),
        overtakes: bool,
        outbox: &mut Outbox,
    ) {
        if overtakes && !self.matcher.waiting().is_empty() {
            self.reserve(Some(tag), outbox);
        }
        if self.frames.is_empty() {
            outbox.packing.push_back(self.id.entry);
        }
        let claim = self.matcher.claim(tag, self.stats.eager_messages);
        let len = (rest.len as u32).into();
        let start = Some(Eager { claim, len });
        self.stats.count_eager(rest.len);
        self.extend_streak(outbox);
        self.frames.push_back(Queued::Eager {
            request,
            start,
            rest,
        });
    }

    #[inline]
    fn start_transfer(
        &mut self,
        send @ (request, source, _): (RequestIndex, Span, bool),
        offer: &Offer,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        let capacity = offer.advert.capacity.get();
        if source.len as u64 > capacity {
            let reason = Reason::too_long(source.len as u64, capacity);
            return self.refuse_too_long(request, reason, outbox, common);
        }
        self.stats.count_rendezvous(source.len);
        let transfer = Transfer::new(send, offer, outbox.terms.rails, &outbox.terms.writes);
        if source.len == 0 {
            self.queue_done(&transfer.done(), outbox, common);
            return self.finish(request, outbox, common);
        }
        if self.transfers.is_empty() {
            outbox.writing.push_back(self.id.entry);
        }
        self.transfers.push_back(transfer);
    }

    #[cold]
    fn refuse_too_long(
        &mut self,
        request: RequestIndex,
        reason: Reason,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        let error = reason::to_error(reason, Side::Sender, &outbox.terms.name);
        self.stop(reason, &error, outbox, common);
        self.drop_send(request, &error, outbox, common);
    }

    #[inline(never)]
    fn queue_done(&mut self, done: &Done, outbox: &mut Outbox, common: &mut Common) {
        outbox.push(kind::DONE, self.receiver, done);
        outbox.note_message(&mut self.epoch, common);
    }

    /// Ends one part of a request.
    #[inline]
    pub(super) fn finish(&mut self, index: RequestIndex, outbox: &mut Outbox, common: &mut Common) {
        let request = self.requests.get(index);
        if request.finish_part() {
            common.regions.release(request.source());
            self.unfinished -= 1;
            if !self.is_open() {
                self.finish_if_drained(outbox);
            }
        }
    }

    /// Frees the spare memory that a burst has left.
    pub(super) fn shrink(&mut self) {
        self.requests.shrink();
        self.matcher.shrink();
        self.frames.shrink_to(16);
        self.transfers.shrink_to(16);
    }
}
