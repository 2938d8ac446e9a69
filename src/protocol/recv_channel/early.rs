//! The messages that have no buffer yet: what a probe finds, and what a late buffer meets.

use std::time::Duration;

use super::cancelling::{Deferred, Lifetime};
use super::{Delivery, RecvChannel};
use crate::error::Result;
use crate::protocol::common::Common;
use crate::protocol::frame::kind;
use crate::protocol::outbox::Outbox;
use crate::protocol::posted::Claimed;
use crate::protocol::regions::Span;
use crate::protocol::requests::RequestIndex;
use crate::protocol::table::take;

pub(super) struct Early {
    pub tag: u32,
    pub held: Held,
}

pub(super) enum Held {
    /// The payload of an eager message, and the profile's time of its arrival.
    Eager(Vec<u8>, Duration),
    /// The placeholder that a `Reserve` frame keeps for a rendezvous message of this length.
    Reserved(u64),
    /// The placeholder for the message that a buffer of an abandoned receive may get.
    Abandoned((RequestIndex, u8), Span, Lifetime),
    /// A copy of the message that a buffer of an abandoned receive got.
    Returned(Vec<u8>, Lifetime),
}

impl Held {
    /// `Some` for what comes from an abandoned receive.
    pub fn lifetime(&self) -> Option<Lifetime> {
        match *self {
            Self::Abandoned(.., lifetime) | Self::Returned(_, lifetime) => Some(lifetime),
            Self::Eager(..) | Self::Reserved(_) => None,
        }
    }
}

impl RecvChannel {
    /// Asks the sender to announce each rendezvous send that has no buffer. Returns false if it has
    /// been asked before.
    pub fn ask_for_announcements(&mut self, outbox: &mut Outbox) -> bool {
        let asks =
            !std::mem::replace(&mut self.has_asked_for_announcements, true) && self.is_open();
        if asks {
            outbox.push(kind::ANNOUNCE, self.sender, &());
        }
        asks
    }

    /// The tag and the length of the oldest message that the next buffer with that tag would get.
    pub fn probe(&self) -> Result<Option<(u32, usize)>> {
        let mut unsettled_tags = Vec::new();
        for Early { tag, held } in &self.early {
            let len = match held {
                _ if unsettled_tags.contains(tag) => continue,
                Held::Eager(payload, _) | Held::Returned(payload, _) => payload.len(),
                Held::Reserved(len) if self.failure.is_none() => *len as usize,
                Held::Reserved(_) | Held::Abandoned(..) => {
                    unsettled_tags.push(*tag);
                    continue;
                }
            };
            return Ok(Some((*tag, len)));
        }
        self.failure.clone().map_or(Ok(None), Err)
    }

    /// How many of the early messages came from the sender, and not from abandoned receives.
    pub(super) fn early_from_sender(&self) -> usize {
        let is_own = |early: &&Early| early.held.lifetime().is_some();
        self.early.len() - self.early.iter().take_while(is_own).count()
    }

    #[inline(never)]
    pub(super) fn keep_early(&mut self, tag: u32, held: Held) {
        if let Held::Eager(payload, _) = &held {
            self.stats.unexpected_messages += 1;
            self.stats.eager_pool_bytes += payload.capacity() as u64;
        }
        self.early.push_back(Early { tag, held });
    }

    /// Posts a buffer whose message may have come before it.
    #[inline(never)]
    pub(super) fn post_late(
        &mut self,
        buffer: Deferred,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Option<(Delivery, Vec<u8>)> {
        let (place, span, tag) = (buffer.place, buffer.span, buffer.tag);
        let is_for_buffer = |early: &Early| {
            let lifetime = early.held.lifetime();
            early.tag == tag && lifetime.is_none_or(|it| it.abandoned <= buffer.last_abandoned)
        };
        let position = self.early.iter().position(is_for_buffer);
        if position.is_some_and(|at| matches!(self.early[at].held, Held::Abandoned(..))) {
            common.posted_buffers += 1;
            self.deferred.push(buffer);
            return None;
        }
        let early = position.and_then(|position| take(&mut self.early, position));
        let claim = match early.map(|early| early.held) {
            Some(Held::Eager(payload, since)) => {
                if let Some(profile) = &mut common.profile {
                    let held_for = common.profile_time.saturating_sub(since);
                    profile.sizes.count_early_arrival(payload.len(), held_for);
                }
                self.stats.eager_pool_bytes -= payload.capacity() as u64;
                let delivery = self.deliver(place, span, payload.len(), outbox, common)?;
                return Some((delivery, payload));
            }
            // If the message was eager, its credit went back when it met the abandoned buffer.
            Some(Held::Returned(payload, _)) => {
                self.stats.eager_pool_bytes -= payload.capacity() as u64;
                let delivery = self.assign(place, span, payload.len(), outbox, common)?;
                return Some((delivery, payload));
            }
            Some(_) => Claimed::Reserved,
            None => Claimed::No,
        };
        match &self.failure {
            Some(error) => {
                self.requests.get(place.0).fail(error);
                self.finish_empty(place, span, common);
            }
            None => self.keep(place, (span, tag), claim, outbox, common),
        }
        None
    }

    /// Drops the early messages, and fails the buffers that were deferred for them.
    pub(super) fn drop_early(&mut self, outbox: &mut Outbox, common: &mut Common) {
        self.drops_messages = true;
        for early in std::mem::take(&mut self.early) {
            match early.held {
                Held::Eager(payload, _) | Held::Returned(payload, _) => {
                    common.spare_payloads.recycle(payload);
                }
                Held::Abandoned((request, _), span, _) => self.let_go(request, span, common),
                Held::Reserved(_) => {}
            }
        }
        self.stats.eager_pool_bytes = 0;
        for deferred in std::mem::take(&mut self.deferred) {
            self.repost(deferred, outbox, common);
        }
    }
}
