//! How a receiver ends, and when its advertised buffers are free again.

use super::{Phase, RecvChannel};
use crate::error::Error;
use crate::protocol::common::Common;
use crate::protocol::frame::{Reason, kind};
use crate::protocol::outbox::Outbox;
use crate::protocol::posted::{Buffer, Claimed};
use crate::protocol::reason::{self, Side};
use crate::protocol::regions::RegionIndex;
use crate::protocol::tokens::Tokens;
use crate::protocol::wire::Token;

impl RecvChannel {
    #[cold]
    pub(super) fn finish_if_drained(&mut self, outbox: &mut Outbox, common: &mut Common) {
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
        self.tell_followers(common);
        let waiting = || {
            self.posted
                .iter()
                .filter(|it| it.claim != Claimed::Overtaken)
        };
        let error = self.failure.get_or_insert_with(|| {
            reason::note_failure(common, error, waiting().next().is_some());
            error.clone()
        });
        // All buffers are marked first, because a request's holder may read them as soon as the
        // request has failed.
        waiting().for_each(|it| self.requests.get(it.request).set_no_message(it.part));
        waiting().for_each(|it| self.requests.get(it.request).fail(error));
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
    pub(in crate::protocol) fn fence(&mut self, region: Option<RegionIndex>, common: &mut Common) {
        let is_free = |buffer: &Buffer| region.is_none_or(|region| buffer.span.region == region);
        self.release(is_free, Tokens::quarantine, common);
    }

    /// Closes the channel from this side, and drops the early messages.
    pub(in crate::protocol) fn revoke(
        &mut self,
        reason: Reason,
        error: &Error,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        self.fail(error, common);
        self.drop_early(outbox, common);
        if self.is_open() {
            outbox.push(kind::REVOKE, self.sender, &reason);
            self.phase = Phase::Revoked;
        }
    }

    /// Ends the channel, because no more frames will come. Early messages stay, and can still be
    /// received.
    pub(in crate::protocol) fn end(&mut self, error: &Error, common: &mut Common) {
        self.fail(error, common);
        self.phase = Phase::Ended;
    }
}
