//! The sender's half of matching.
//!
//! Advertisements and eager messages cross on the wire. Both sides resolve that by the same
//! rule, so the k-th send with a tag meets the k-th buffer with that tag: an advertisement
//! goes to the oldest send with its tag that the receiver had not matched when it was made.

use super::{Offer, Sender};
use crate::protocol::frame::{Advert, Claim, Frame, Target, ToReceiver, Violation};
use crate::protocol::ledger::{Context, Host};
use crate::protocol::limits::MAX_OPEN;
use crate::protocol::table::take;

impl Sender {
    #[inline(always)]
    pub(super) fn take_offer(&mut self, tag: u32) -> Option<Offer> {
        let position = self.offers.iter().position(|o| o.advert.tag == tag)?;
        take(&mut self.offers, position)
    }

    /// Keeps the places of the waiting sends that an eager one with `tag` is about to pass.
    #[inline(always)]
    pub(super) fn reserve_overtaken(&mut self, cx: &mut Context<'_, impl Host>, tag: u32) {
        for send in &mut self.waiting {
            if send.tag == tag && send.reserved_after.is_none() {
                send.reserved_after = Some(self.stats.eager_messages);
                let (tag, from) = (tag.into(), self.horizon.into());
                let frame = ToReceiver::Reserve(Claim { tag, from });
                cx.link.outbox.push(Frame::Receiver(self.receiver, frame));
            }
        }
    }

    /// Eager messages that the receiver has seen can cross no later advertisement.
    pub(super) fn forget_crossing(&mut self, seen: u64) {
        while self.crossing.front().is_some_and(|&(n, _)| n < seen) {
            self.crossing.pop_front();
        }
    }

    pub(super) fn handle_advert(
        &mut self,
        cx: &mut Context<'_, impl Host>,
        advert: Advert,
        targets: &[Target],
    ) -> Result<(), Violation> {
        if targets.len() != cx.link.addresses().len()
            || advert.number.get() < self.horizon
            || self.offers.len() >= MAX_OPEN
        {
            return Err(Violation("an advertisement out of order or of shape"));
        }
        self.horizon = advert.number.get().saturating_add(1);
        self.forget_crossing(advert.eager_seen.get());

        let tag = advert.tag.get();
        let waiting = self.waiting.iter().position(|send| send.tag == tag);
        let reserved_after = waiting.and_then(|position| self.waiting[position].reserved_after);
        let is_older = |number| reserved_after.is_none_or(|after| number < after);
        let crossed = self.crossing.iter().position(|&(_, other)| other == tag);
        if let Some(position) = crossed.filter(|&position| is_older(self.crossing[position].0)) {
            self.crossing.remove(position);
            return Ok(());
        }

        let targets = targets.iter().copied().collect();
        let offer = Offer { advert, targets };
        match waiting.and_then(|position| self.waiting.remove(position)) {
            Some(send) => {
                if let Some(profile) = &mut cx.ledger.profile {
                    profile.count_wait(send.source.len, cx.ledger.now.saturating_sub(send.since));
                }
                self.rendezvous(cx, send, offer);
            }
            None => self.offers.push_back(offer),
        }
        Ok(())
    }
}
