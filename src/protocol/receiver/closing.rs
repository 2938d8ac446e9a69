//! How a receiver ends.
//!
//! An advertised buffer is free again only when its message has arrived, the sender's `Finish`
//! and every write before it have arrived, or the peer's endpoint is known to be closed.

use super::{Phase, Receiver};
use crate::error::Error;
use crate::protocol::frame::{Reason, ToSender};
use crate::protocol::ledger::{Context, Host};
use crate::protocol::reason::{self, Side};

impl Receiver {
    #[inline(never)]
    pub(super) fn finish_if_drained(&mut self, cx: &mut Context<'_, impl Host>) {
        if let Phase::Draining(finish) = self.phase
            && self.writes_arrived >= finish.writes.get()
        {
            let error = reason::to_error(finish.reason, Side::Receiver, &cx.link.name);
            self.tell(cx, ToSender::Finished);
            self.end(cx, &error, true);
        }
    }

    /// Fails every posted buffer, and frees those that no write can reach.
    pub(super) fn fail(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        error: &Error,
        writes_have_ended: bool,
    ) {
        let error = self.failure.get_or_insert_with(|| {
            reason::log(error);
            error.clone()
        });
        self.posted.retain(|posted| {
            let Some(slot) = posted.slot else {
                return false;
            };
            cx.ledger.fail(cx.ledger.slots[slot].request, error);
            let exposed = posted.advertised && !writes_have_ended;
            if !exposed {
                cx.ledger.finish_slot(slot, cx.host);
            }
            exposed
        });
    }

    #[inline(never)]
    pub(super) fn revoke(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        reason: Reason,
        error: &Error,
    ) {
        self.fail(cx, error, false);
        for early in std::mem::take(&mut self.early) {
            cx.ledger.recycle(early.payload.unwrap_or_default());
        }
        self.stats.eager_pool_bytes = 0;
        if self.phase == Phase::Open {
            self.tell(cx, ToSender::Revoke(reason));
            self.phase = Phase::Revoked;
        }
    }

    /// Closes from this side, dropping the messages that have not been received.
    pub(in crate::protocol) fn close(&mut self, cx: &mut Context<'_, impl Host>, error: &Error) {
        cx.link.hurry();
        self.revoke(cx, Reason::plain(Reason::CLOSED), error);
    }

    /// No more frames will come. Early messages stay, to be received.
    pub(in crate::protocol) fn end(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        error: &Error,
        writes_have_ended: bool,
    ) {
        self.fail(cx, error, writes_have_ended);
        self.phase = Phase::Ended;
    }
}
