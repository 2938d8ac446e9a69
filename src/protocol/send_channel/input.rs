//! Frames from the receiver: its answer to the connection, advertisements and credits.

use zerocopy::{FromBytes, IntoBytes};

use super::{Phase, SendChannel};
use crate::error::Result;
use crate::protocol::common::Common;
use crate::protocol::frame::{
    Accept, Advert, Credit, Frame, MALFORMED, Reason, Target, Violation, kind,
};
use crate::protocol::limits::{MAX_CREDITS, MAX_RAILS, eager_bound};
use crate::protocol::matching::{Offer, Waiting};
use crate::protocol::outbox::Outbox;
use crate::protocol::reason::{self, Side};

impl SendChannel {
    /// Handles an `Advert` frame for a channel that [is open](Self::is_open).
    #[inline(always)]
    pub(in crate::protocol) fn handle_advert(
        &mut self,
        frame: Frame<'_>,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<(), Violation> {
        let (&advert, targets) = frame.parse_start::<Advert>()?;
        if targets.len() != outbox.terms.rails * size_of::<Target>() {
            return Err(MALFORMED);
        }
        let (first, others) = Target::read_from_prefix(targets).map_err(|_| MALFORMED)?;
        let mut offer = Offer {
            advert,
            targets: [first; MAX_RAILS],
        };
        if !others.is_empty() {
            offer.targets[1..].as_mut_bytes()[..others.len()].copy_from_slice(others);
        }
        self.targets_device = advert.on_device != 0;
        if let Some(send) = self.matcher.handle_advert(&offer)? {
            self.handle_match(&send, &offer, outbox, common);
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn handle_match(
        &mut self,
        send: &Waiting,
        offer: &Offer,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        if let Some(profile) = &mut common.profile {
            let waited = common.profile_time.saturating_sub(send.since);
            profile.sizes.count_wait(send.source.len, waited);
        }
        let send = (send.request, send.source, send.reserved_after.is_some());
        self.start_transfer(send, offer, outbox, common);
        self.tell_followers(common);
    }

    pub(in crate::protocol) fn handle_frame(
        &mut self,
        frame: Frame<'_>,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<(), Violation> {
        let to_error = |reason| reason::to_error(reason, Side::Sender, &outbox.terms.name);
        match (frame.kind, self.phase) {
            (kind::CREDIT, Phase::Open) => self.handle_credit(frame.parse()?, outbox)?,
            (kind::ACCEPT, Phase::Connecting) => self.handle_accept(frame.parse()?, outbox)?,
            (kind::REJECT, Phase::Connecting) => {
                self.end(&to_error(frame.parse()?), outbox, common)
            }
            (kind::REVOKE, Phase::Open | Phase::Draining(_) | Phase::Finishing) => {
                self.abort(&to_error(frame.parse()?), outbox, common);
            }
            (kind::FINISHED, Phase::Finishing) => self.phase = Phase::Ended,
            (kind::CANCEL, Phase::Open) => {
                let number: [u8; 8] = frame.parse()?;
                if self.matcher.withdraw_offer(u64::from_le_bytes(number)) {
                    outbox.push(kind::CANCELLED, self.receiver, &number);
                }
            }
            (kind::ANNOUNCE, Phase::Open) => {
                self.announces = true;
                self.reserve(None, outbox);
            }
            (
                kind::ADVERT | kind::CREDIT | kind::CANCEL | kind::ANNOUNCE,
                Phase::Draining(_) | Phase::Finishing,
            ) => {}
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
}
