//! How a sender ends: a close, an abort, or the loss of its peer.

use super::{Phase, Queued, SendChannel};
use crate::error::Error;
use crate::protocol::common::Common;
use crate::protocol::frame::{Finish, Reason, kind};
use crate::protocol::outbox::Outbox;
use crate::protocol::reason::{self};
use crate::protocol::requests::RequestIndex;

impl SendChannel {
    pub(super) fn drop_send(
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
    pub(super) fn stop(
        &mut self,
        reason: Reason,
        error: &Error,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        self.tell_followers(common);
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
    pub(super) fn finish_if_drained(&mut self, outbox: &mut Outbox) {
        if let (Phase::Draining(reason), 0) = (self.phase, self.unfinished) {
            // Only `Reserve` frames can be left, which must not follow `Finish`.
            self.frames.clear();
            let writes = self.cq_data_writes.into();
            outbox.push(kind::FINISH, self.receiver, &Finish { reason, writes });
            self.phase = Phase::Finishing;
        }
    }

    /// Closes from this side. Eager sends and posted writes go on, and other sends fail.
    pub(in crate::protocol) fn close(
        &mut self,
        error: &Error,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        self.stop(Reason::plain(Reason::CLOSED), error, outbox, common);
        for transfer in std::mem::take(&mut self.transfers) {
            self.drop_send(transfer.request(), error, outbox, common);
        }
    }

    /// Closes, and fails every send that the provider does not have yet.
    pub(in crate::protocol) fn abort(
        &mut self,
        error: &Error,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        self.close(error, outbox, common);
        for frame in std::mem::take(&mut self.frames) {
            if let Queued::Eager { request, .. } = frame {
                self.drop_send(request, error, outbox, common);
            }
        }
    }

    /// Ends the channel without a handshake, because the receiver is gone or never existed.
    pub(in crate::protocol) fn end(
        &mut self,
        error: &Error,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        self.phase = Phase::Ended;
        self.abort(error, outbox, common);
        self.requests
            .fail_all(self.failure.as_ref().unwrap_or(error));
    }
}
