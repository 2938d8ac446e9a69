//! How the relation with a peer ends: by a failure, or by its goodbye.

use super::{FIRST_REPEAT, Peer, State};
use crate::error::{Error, ErrorKind};
use crate::protocol::common::Common;
use crate::protocol::loss::{Circumstances, Loss};
use crate::protocol::send_channel::SendChannel;

impl<R> Peer<R> {
    /// Gives the peer up, and fails its channels. Advertised buffers stay held until
    /// [`Peer::fence`].
    #[cold]
    pub fn lose(&mut self, loss: Loss<'_>, common: &mut Common) {
        if self.is_over() {
            return;
        }
        common.stats.packets_dropped += u64::from(matches!(loss, Loss::Violation(_)));
        let error = loss.to_error(&Circumstances {
            name: &self.outbox.terms.name,
            has_answered: !self.is_opening(),
            devices: &common.local.device_names,
            addresses: &self.address_names,
            local_fault: common.local_fault.as_ref(),
        });
        let is_unconfirmed =
            |it: &SendChannel| it.has_failed() && it.awaits_confirmation(&self.outbox);
        // A failed post is logged even if no channel is active: nothing else would tell why a peer
        // could not connect to us.
        if self.channels.any_is_active() || matches!(loss, Loss::Post(_)) {
            common.warn(&error);
        }
        if self.channels.senders.values().any(is_unconfirmed) && !self.channels.was_warned_of {
            let message = format!("completed sends may not have arrived: {error}");
            common.warn(&Error::new(error.kind(), message));
        }
        self.fail(&error, common);
    }

    /// Like [`Peer::lose`], for an error that is logged elsewhere.
    pub fn fail(&mut self, error: &Error, common: &mut Common) {
        if !self.is_over() {
            self.channels.end_all(error, &mut self.outbox, common);
            let state = if self.is_open() {
                State::Failed
            } else {
                State::Ended
            };
            self.stop_talking(state, common);
        }
    }

    #[cold]
    pub(super) fn stop_talking(&mut self, state: State, common: &mut Common) {
        self.outbox.clear();
        self.window.stop();
        (self.state, self.hello, self.ended_at) = (state, None, common.now);
        self.signals = if state == State::Failed {
            self.all_rails()
        } else {
            0
        };
        self.repeat = (common.now + FIRST_REPEAT, FIRST_REPEAT);
        self.schedule(common.now, common);
    }

    /// Lets go of every advertised buffer of a peer that [is over](Self::is_over). Its endpoints,
    /// or ours, must be closed for certain, so that no write can be under way.
    pub fn fence(&mut self, common: &mut Common) {
        let receivers = self.channels.receivers.ids();
        (self.channels).fence((&receivers, None), &mut self.outbox, common);
        (self.state, self.signals) = (State::Ended, 0);
    }

    pub(super) fn handle_goodbye(&mut self, common: &mut Common) {
        let message = format!("peer {} has closed its engine", self.outbox.terms.name);
        let error = Error::new(ErrorKind::PeerClosed, message);
        self.channels.end_all(&error, &mut self.outbox, common);
        if self.channels.are_exposed() {
            // The peer left without confirming that its writes have ended.
            return self.stop_talking(State::Failed, common);
        }
        self.channels.say_goodbye(&mut self.outbox);
        (self.state, self.signals) = (State::Answering, 0);
    }
}
