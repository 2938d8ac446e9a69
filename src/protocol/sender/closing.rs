//! How a sender ends: `Finish` goes out once its writes have ended.

use super::{Phase, Sender};
use crate::error::Error;
use crate::protocol::frame::{Finish, Reason, ToReceiver};
use crate::protocol::ledger::{Context, Host};
use crate::protocol::reason;

impl Sender {
    /// Fails the sends that have no buffer. Those under way end as they would have.
    pub(super) fn fail(&mut self, cx: &mut Context<'_, impl Host>, error: &Error) {
        if self.failure.is_none() {
            reason::log(error);
            self.failure = Some(error.clone());
        }
        for send in std::mem::take(&mut self.waiting) {
            cx.host.release(send.source);
            cx.ledger.fail(send.request, error);
            cx.ledger.finish(send.request);
        }
        (self.offers, self.crossing) = Default::default();
    }

    /// Starts the closing handshake.
    pub(super) fn stop(&mut self, cx: &mut Context<'_, impl Host>, reason: Reason, error: Error) {
        self.fail(cx, &error);
        if self.phase == Phase::Open {
            self.phase = Phase::Draining(reason);
            self.finish_if_drained(cx);
        }
    }

    pub(super) fn finish_if_drained(&mut self, cx: &mut Context<'_, impl Host>) {
        if let (Phase::Draining(reason), 0) = (self.phase, self.orders) {
            let writes = self.writes_signalled.into();
            self.tell(cx, ToReceiver::Finish(Finish { reason, writes }));
            self.phase = Phase::Finishing;
        }
    }

    /// Closes from this side, dropping the sends that have not completed.
    pub(in crate::protocol) fn close(&mut self, cx: &mut Context<'_, impl Host>, error: &Error) {
        self.cancelled = true;
        cx.link.hurry();
        self.stop(cx, Reason::plain(Reason::CLOSED), error.clone());
    }

    /// Ends without a handshake, because there is no one to have it with.
    pub(in crate::protocol) fn end(&mut self, cx: &mut Context<'_, impl Host>, error: &Error) {
        self.fail(cx, error);
        self.cancelled = true;
        self.phase = Phase::Ended;
    }
}
