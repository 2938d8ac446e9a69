//! The sending end of a channel: the choice between eager and rendezvous, and how it ends.
//!
//! A send waits in one of three places: with the [`Matcher`] for its buffer, in `frames` for room
//! in a packet, or in `transfers` for its writes to be posted.

use std::collections::VecDeque;

use zerocopy::{FromBytes, FromZeros};

use super::common::Common;
use super::frame::{
    Accept, Advert, Claim, Credit, Done, Eager, FRAME_HEADER_LEN, Finish, Frame, MALFORMED, Reason,
    Target, Violation, kind, write_start,
};
use super::ids::{AnyChannel, Life, SenderId};
use super::limits::{MAX_CREDITS, MAX_OPEN, MAX_RAILS};
use super::matching::{Matcher, Offer, Waiting};
use super::outbox::Outbox;
use super::reason::{self, Side};
use super::regions::{RegionIndex, Span};
use super::requests::{Request, RequestIndex, Requests};
use super::transfer::{Transfer, Write, next_write};
use super::wire::{Contents, HEADER_LEN};
use crate::error::{Error, ErrorKind, Result};
use crate::stats::ChannelStats;

/// What an `Eager` frame takes besides its payload.
pub(crate) const EAGER_OVERHEAD: usize = FRAME_HEADER_LEN + size_of::<Eager>();

/// Where buffers are advertised on demand, that ends after this many eager messages in a row. A
/// wrong guess costs the next large message one round trip.
const EAGER_STREAK: u32 = 8;

/// The rest of a packet is left empty rather than given to a shorter fragment.
const SHORTEST_FRAGMENT: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Connecting,
    Open,
    /// `Finish` goes out once the sends under way have ended.
    Draining(Reason),
    /// `Finish` is out, and `Finished` has yet to come.
    Finishing,
    Ended,
}

/// What waits for room in a packet.
enum Queued {
    Reserve(Claim),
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
    /// The frame that announces the message, unless the write is signalled.
    done: Done,
}

impl PostedWrite {
    pub fn bytes(&self) -> usize {
        self.write.messages * self.write.len
    }
}

pub(crate) struct SendChannel {
    id: SenderId,
    /// The receiver's id at its engine, or 0 until it has accepted.
    receiver: u64,
    phase: Phase,
    pub(super) life: Life,
    failure: Option<Error>,
    pub requests: Requests,
    /// How many requests have parts left.
    unfinished: usize,
    matcher: Matcher,
    frames: VecDeque<Queued>,
    transfers: VecDeque<Transfer>,
    negotiated_limit: usize,
    /// Shorter messages may go eagerly. One more than the limit, or 0 with eager off.
    eager_bound: usize,
    /// The number of the first eager message that has no credit yet.
    credit_end: u64,
    credits: u64,
    /// How many more eager messages end the demand for advertisements. 0 while there is none.
    streak_left: u32,
    /// Whether the last advertised buffer was device memory.
    targets_device: bool,
    /// Whether the caller held other requests when it made the last.
    in_burst: bool,
    signalled_writes: u64,
    /// The epoch in which its last message went out.
    epoch: u64,
    /// `eager_messages` also numbers the eager messages.
    stats: ChannelStats,
}

fn eager_bound(limit: usize) -> usize {
    limit + usize::from(limit > 0)
}

impl SendChannel {
    pub(super) fn new(id: SenderId, limit: usize) -> Self {
        Self {
            id,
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
            signalled_writes: 0,
            epoch: 0,
            stats: ChannelStats::default(),
        }
    }

    pub(super) fn id(&self) -> SenderId {
        self.id
    }

    /// Whether the receiver has accepted. A later failure is for the sends to report.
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

    /// For the profile. The buffer may not be known yet, so the last one advertised stands for it.
    #[inline(always)]
    fn count_if_on_gpu(&self, source: Span, common: &mut Common) {
        if let Some(profile) = &mut common.profile
            && (source.on_device || self.targets_device)
        {
            profile.count_gpu_send(source.len);
        }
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

    /// Whether closing it now would be an abort.
    pub(super) fn is_disturbed(&self) -> bool {
        let is_fault = |error: &Error| error.kind() != ErrorKind::PeerClosed;
        self.unfinished > 0 || self.failure.as_ref().is_some_and(is_fault)
    }

    /// Whether it has ended, and the provider has nothing of it.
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

    /// Whether the next send should wait for the application's next call, to share a packet or a
    /// write with those that follow. Call it once before each send.
    #[inline]
    pub fn expects_company(&mut self, common: &Common) -> bool {
        common.local.gathers && {
            let in_burst = self.requests.newest_is_held();
            let was_in_burst = std::mem::replace(&mut self.in_burst, in_burst);
            in_burst || (was_in_burst && common.local.caller_tests_soon)
        }
    }

    #[inline]
    fn has_credit(&self) -> bool {
        self.stats.eager_messages < self.credit_end
    }

    /// Whether a credit or an advertisement that has arrived unseen would give a send a better
    /// path. A caller whose sends all complete at once never polls.
    #[inline]
    pub fn could_use_news(&self, source: Span, tag: u32) -> bool {
        let wants_offer = source.len > 0 && (source.on_device || self.targets_device);
        source.len < self.eager_bound
            && (!self.has_credit() || (wants_offer && self.matcher.find_offer(tag).is_none()))
    }

    /// Starts an eager send of `len` bytes of host memory, if nothing is in its way. The start of
    /// its frame goes into `room`. The engine copies the payload behind that, and finishes the
    /// request's only part.
    #[inline]
    pub fn send_at_once(
        &mut self,
        (len, tag): (usize, u32),
        room: &mut [u8],
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Option<&Request> {
        let is_clear = self.frames.is_empty() && self.matcher.waiting().is_empty();
        if !(len < self.eager_bound && self.has_credit() && is_clear) {
            return None;
        }
        let offer = self.matcher.find_offer(tag);
        if len > 0 && offer.map_or(self.targets_device, |(_, it)| it.advert.on_device != 0) {
            return None;
        }
        if let Some(profile) = &mut common.profile {
            profile.count_send(len);
        }
        let start = self.start_eager(len, tag, outbox);
        write_start(room, (kind::EAGER, self.receiver), &start, len);
        outbox.note_message(&mut self.epoch, common);
        let (_, request) = self.requests.open(1);
        request.set_size(0, len);
        Some(request)
    }

    /// Starts any send.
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
        // One write does what an eager message needs two device operations for.
        let is_direct = source.len > 0
            && offer.is_some_and(|(_, it)| source.on_device || it.advert.on_device != 0);
        let is_small = source.len < self.eager_bound && !is_direct;
        let is_eager = is_small && self.has_credit();
        if !is_eager && self.matcher.waiting().len() + self.transfers.len() >= MAX_OPEN {
            return Err(reason::busy());
        }
        self.count_if_on_gpu(source, common);
        let offer = offer.map(|(position, offer)| (position, *offer));
        let (request, record) = self.requests.open(1);
        record.set_size(0, source.len);
        record.set_source(source.region);
        self.unfinished += 1;
        (common.regions).hold_for(source.region, AnyChannel::sender(self.id));
        if let Some(profile) = &mut common.profile {
            profile.count_send(source.len);
        }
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
        Ok(request)
    }

    /// Gives an eager message its number and its claim.
    #[inline]
    fn start_eager(&mut self, len: usize, tag: u32, outbox: &mut Outbox) -> Eager {
        if self.streak_left > 0 {
            self.extend_streak(outbox);
        }
        let claim = match self.matcher.find_offer(tag) {
            Some((position, offer)) => {
                let (tag, from) = (offer.advert.tag, offer.advert.number);
                self.matcher.remove_offer(position);
                Claim { tag, from }
            }
            None => (self.matcher).claim_unadvertised(tag, self.stats.eager_messages),
        };
        self.stats.count_eager(len);
        let len = (len as u32).into();
        Eager { claim, len }
    }

    #[cold]
    fn extend_streak(&mut self, outbox: &mut Outbox) {
        self.streak_left -= u32::from(self.matcher.waiting().is_empty());
        if self.streak_left == 0 {
            outbox.push(kind::WANT, self.receiver, &0_u8);
        }
    }

    /// A send that `overtakes` is newer than those that wait for their buffers.
    #[inline(never)]
    fn queue_eager(
        &mut self,
        request: RequestIndex,
        (rest, tag): (Span, u32),
        overtakes: bool,
        outbox: &mut Outbox,
    ) {
        if self.frames.is_empty() {
            outbox.packing.push_back(self.id.entry);
        }
        if overtakes && !self.matcher.waiting().is_empty() {
            let claims = (self.matcher).reserve_overtaken(tag, self.stats.eager_messages);
            self.frames.extend(claims.map(Queued::Reserve));
        }
        let start = Some(self.start_eager(rest.len, tag, outbox));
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
            self.announce(&transfer.done(), outbox, common);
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
    fn announce(&mut self, done: &Done, outbox: &mut Outbox, common: &mut Common) {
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

    /// Notes that a frame of the channel has its place among the peer's packets.
    #[inline]
    pub fn note_sequenced(&mut self, outbox: &mut Outbox, common: &mut Common) {
        outbox.note_message(&mut self.epoch, common);
    }

    #[inline]
    pub fn frames_queued(&self) -> usize {
        self.frames.len()
    }

    /// Whether the payload of the next frame is device memory.
    #[inline]
    pub fn next_is_on_device(&self) -> bool {
        matches!(self.frames.front(), Some(Queued::Eager { rest, .. }) if rest.on_device)
    }

    /// Writes the start of the next frame into `room`, unless the frame should wait for another
    /// packet. Returns the length of that start, and the payload that must follow it.
    #[inline]
    pub fn take_frame(
        &mut self,
        room: &mut [u8],
        outbox: &Outbox,
    ) -> Option<(usize, Option<Payload>)> {
        let space = room.len().checked_sub(EAGER_OVERHEAD)?;
        let (request, start, rest) = match self.frames.front_mut()? {
            Queued::Eager {
                request,
                start,
                rest,
            } => (*request, start, rest),
            Queued::Reserve(claim) => {
                let len = write_start(room, (kind::RESERVE, self.receiver), claim, 0);
                self.frames.pop_front();
                return Some((len, None));
            }
        };
        let fits_a_packet = HEADER_LEN + EAGER_OVERHEAD + rest.len <= outbox.terms.packet_size;
        if rest.len > space && (fits_a_packet || space < SHORTEST_FRAGMENT) {
            return None;
        }
        let source = rest.split_off_front(rest.len.min(space));
        let len = match start.take() {
            Some(start) => write_start(room, (kind::EAGER, self.receiver), &start, source.len),
            None => write_start(room, (kind::FRAGMENT, self.receiver), &(), source.len),
        };
        match rest.len {
            0 => drop(self.frames.pop_front()),
            _ => self.requests.get(request).add_part(),
        }
        Some((len, Some(Payload { request, source })))
    }

    #[inline]
    pub fn next_write(&self, outbox: &Outbox) -> Option<Write> {
        next_write(
            &self.transfers,
            &outbox.terms.writes,
            outbox.checkpoints.epoch(),
        )
    }

    /// The source and the target on `rail` of one of the messages of the next write.
    #[inline]
    pub fn piece(&self, message: usize, write: &Write, rail: usize) -> (Span, Target) {
        self.transfers[message].piece(write.len, rail)
    }

    /// The provider has taken the next write. The channel then goes to the back of the peer's
    /// line, unless it is in the middle of its turn.
    #[inline]
    pub fn handle_write_posted(
        &mut self,
        write: Write,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> PostedWrite {
        let first = &mut self.transfers[0];
        let mut posted = PostedWrite {
            requests: [first.request(); Contents::MAX_COUNT],
            write,
            done: first.done(),
        };
        if write.signalled {
            self.signalled_writes += 1;
            outbox.checkpoints.handle_write_posted();
            outbox.note_message(&mut self.epoch, common);
        }
        if first.advance(write.len) {
            self.transfers.pop_front();
            for request in posted.requests.iter_mut().take(write.messages).skip(1) {
                *request = self
                    .transfers
                    .pop_front()
                    .map_or(*request, |it| it.request());
            }
        } else {
            self.requests.get(first.request()).add_part();
            if !first.has_had_its_turn() {
                return posted;
            }
        }
        outbox.writing.pop_front();
        if !self.transfers.is_empty() {
            outbox.writing.push_back(self.id.entry);
        }
        posted
    }

    /// A write has ended. After a failure, the peer has been failed first.
    #[inline]
    pub(super) fn handle_write_end(
        &mut self,
        posted: &PostedWrite,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        let Write { data, messages, .. } = posted.write;
        if !posted.write.signalled {
            let request = self.requests.get(posted.requests[0]);
            if request.parts() == 1 && request.is_pending() {
                self.announce(&posted.done, outbox, common);
            }
        } else if (outbox.checkpoints).handle_write_completed(data.epoch_parity()) {
            outbox.push_due_checkpoint();
        }
        self.finish(posted.requests[0], outbox, common);
        for &request in posted.requests.iter().take(messages).skip(1) {
            self.finish(request, outbox, common);
        }
    }

    #[inline]
    pub(super) fn handle_advert(
        &mut self,
        frame: Frame<'_>,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<(), Violation> {
        let (&advert, targets) = frame.parse_start::<Advert>()?;
        if targets.len() != outbox.terms.rails * size_of::<Target>() {
            return Err(MALFORMED);
        }
        let mut offer = Offer {
            advert,
            targets: <[Target; MAX_RAILS]>::new_zeroed(),
        };
        for (target, bytes) in
            (offer.targets.iter_mut()).zip(targets.chunks_exact(size_of::<Target>()))
        {
            *target = Target::read_from_bytes(bytes).map_err(|_| MALFORMED)?;
        }
        self.targets_device = advert.on_device != 0;
        if let Some(send) = self.matcher.handle_advert(&offer)? {
            if let Some(profile) = &mut common.profile {
                let waited = common.profile_time.saturating_sub(send.since);
                profile.count_wait(send.source.len, waited);
            }
            let send = (send.request, send.source, send.reserved_after.is_some());
            self.start_transfer(send, &offer, outbox, common);
        }
        Ok(())
    }

    pub(super) fn handle_frame(
        &mut self,
        frame: Frame<'_>,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<(), Violation> {
        let to_error = |reason| reason::to_error(reason, Side::Sender, &outbox.terms.name);
        match (frame.kind, self.phase) {
            (kind::ADVERT, Phase::Open) => self.handle_advert(frame, outbox, common)?,
            (kind::CREDIT, Phase::Open) => self.handle_credit(frame.parse()?, outbox)?,
            (kind::ACCEPT, Phase::Connecting) => self.handle_accept(frame.parse()?, outbox)?,
            (kind::REJECT, Phase::Connecting) => {
                self.end(&to_error(frame.parse()?), outbox, common)
            }
            (kind::REVOKE, Phase::Open | Phase::Draining(_) | Phase::Finishing) => {
                self.abort(&to_error(frame.parse()?), outbox, common);
            }
            (kind::FINISHED, Phase::Finishing) => self.phase = Phase::Ended,
            (kind::ADVERT | kind::CREDIT, Phase::Draining(_) | Phase::Finishing) => {}
            _ => return Err(Violation(&"a frame that does not fit its channel's state")),
        }
        Ok(())
    }

    fn handle_accept(&mut self, accept: Accept, outbox: &mut Outbox) -> Result<(), Violation> {
        let (limit, credits) = (accept.limit.get() as usize, accept.credits.get());
        if limit > self.negotiated_limit || credits > MAX_CREDITS || accept.receiver == 0 {
            return Err(Violation(&"terms for a channel that we did not offer"));
        }
        self.receiver = accept.receiver.get();
        (self.negotiated_limit, self.eager_bound) = (limit, eager_bound(limit));
        if self.failure.is_none() {
            (self.credits, self.credit_end) = (credits.into(), credits.into());
            self.phase = Phase::Open;
        } else {
            self.phase = Phase::Draining(Reason::plain(Reason::CLOSED));
            self.finish_if_drained(outbox);
        }
        Ok(())
    }

    fn handle_credit(&mut self, credit: Credit, outbox: &mut Outbox) -> Result<(), Violation> {
        let (seen, consumed) = (credit.seen.get(), credit.consumed.get());
        let known = self.credit_end - self.credits;
        if !(known..=seen).contains(&consumed) || seen > self.stats.eager_messages {
            return Err(Violation(&"credit for messages that we did not send"));
        }
        self.credit_end = consumed + self.credits;
        self.matcher.forget_crossing(seen);
        // Sends that only lacked a credit need not wait for their buffers after all.
        while self.has_credit()
            && let Some(send) = self.matcher.waiting().front()
            && send.reserved_after.is_none()
            && send.source.len < self.eager_bound
            && let Some(send) = self.matcher.pop_waiting()
        {
            self.queue_eager(send.request, (send.source, send.tag), false, outbox);
        }
        Ok(())
    }

    fn drop_send(
        &mut self,
        request: RequestIndex,
        error: &Error,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        let error = self.failure.as_ref().unwrap_or(error);
        self.requests.get(request).fail(error);
        self.finish(request, outbox, common);
    }

    /// Fails the sends that have no buffer, and starts the closing handshake. The other sends end
    /// as they would have.
    fn stop(&mut self, reason: Reason, error: &Error, outbox: &mut Outbox, common: &mut Common) {
        if self.failure.is_none() {
            reason::note_failure(common, error, self.unfinished > 0);
            (self.failure, self.credit_end) = (Some(error.clone()), 0);
        }
        for send in std::mem::take(&mut self.matcher).waiting() {
            self.drop_send(send.request, error, outbox, common);
        }
        if self.is_open() {
            self.phase = Phase::Draining(reason);
            self.finish_if_drained(outbox);
        }
    }

    #[cold]
    fn finish_if_drained(&mut self, outbox: &mut Outbox) {
        if let (Phase::Draining(reason), 0) = (self.phase, self.unfinished) {
            let writes = self.signalled_writes.into();
            outbox.push(kind::FINISH, self.receiver, &Finish { reason, writes });
            self.phase = Phase::Finishing;
        }
    }

    /// Closes from this side. Eager sends and posted writes go on, and other sends fail.
    pub(super) fn close(&mut self, error: &Error, outbox: &mut Outbox, common: &mut Common) {
        self.stop(Reason::plain(Reason::CLOSED), error, outbox, common);
        for transfer in std::mem::take(&mut self.transfers) {
            self.drop_send(transfer.request(), error, outbox, common);
        }
    }

    /// Closes, and fails every send that the provider does not have yet.
    pub(super) fn abort(&mut self, error: &Error, outbox: &mut Outbox, common: &mut Common) {
        self.close(error, outbox, common);
        for frame in std::mem::take(&mut self.frames) {
            if let Queued::Eager { request, .. } = frame {
                self.drop_send(request, error, outbox, common);
            }
        }
    }

    /// Ends without a handshake, because there is nobody to have it with.
    pub(super) fn end(&mut self, error: &Error, outbox: &mut Outbox, common: &mut Common) {
        self.phase = Phase::Ended;
        self.abort(error, outbox, common);
        self.requests
            .fail_all(self.failure.as_ref().unwrap_or(error));
    }

    /// Gives back the memory of a burst.
    pub(super) fn shrink(&mut self) {
        self.requests.shrink();
        self.matcher.shrink();
        self.frames.shrink_to(16);
        self.transfers.shrink_to(16);
    }
}
