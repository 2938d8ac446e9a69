//! Rendezvous at the receiver: advertising buffers, and the writes that fill them.

use zerocopy::{Immutable, IntoBytes};

use super::{Held, RecvChannel, STRAY};
use crate::error::Result;
use crate::protocol::common::Common;
use crate::protocol::frame::{Advert, FrameHeader, Reserve, Target, Violation, kind};
use crate::protocol::limits::MAX_OPEN;
use crate::protocol::outbox::Outbox;
use crate::protocol::posted::Claimed;
use crate::protocol::tokens::Advertised;
use crate::protocol::wire::{Contents, WriteData};

/// An `Advert` frame, as far as the target on the first rail.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct AdvertFrame(FrameHeader, Advert, Target);

impl RecvChannel {
    /// Whether to advertise the unadvertised buffers now. Where a packet costs a system call,
    /// advertisements are put off while the sender has enough offers to go on with, but only until
    /// the next tick.
    #[inline(always)]
    pub(super) fn is_advertising_due(&mut self, common: &mut Common) -> bool {
        if self.posted.unadvertised() == 0 || !self.advertising {
            return false;
        } else if !(common.local.gathers && self.posted.sender_has_enough()) {
            return true;
        }
        if !std::mem::replace(&mut self.has_put_off, true) {
            common.note_put_off(self.id);
        }
        false
    }

    /// Queues the advertisements that were put off. The channel has left [`Common::put_off`].
    pub fn advertise_put_off(&mut self, outbox: &mut Outbox, common: &mut Common) {
        self.has_put_off = false;
        if self.advertising {
            self.advertise(outbox, common);
        }
    }

    #[inline(always)]
    pub(super) fn advertise_if_due(&mut self, outbox: &mut Outbox, common: &mut Common) {
        if self.is_advertising_due(common) {
            self.advertise(outbox, common);
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn advertise(&mut self, outbox: &mut Outbox, common: &mut Common) {
        if self.is_open() {
            self.push_adverts(outbox, common);
        }
    }

    /// Advertises every buffer that has no token yet, in order.
    #[inline(always)]
    pub(super) fn push_adverts(&mut self, outbox: &mut Outbox, common: &mut Common) {
        let rails = outbox.terms.rails;
        let body_len = size_of::<Advert>() + rails * size_of::<Target>();
        let header = FrameHeader::new(kind::ADVERT, self.sender, body_len);
        while self.posted.unadvertised() > 0
            && let Some(buffer) = self.posted.next_to_advertise()
        {
            let (receiver, number, span) = (self.id, buffer.number, buffer.span);
            let token = common.tokens.issue(Advertised { receiver, number });
            buffer.token = Some(token);
            let advert = Advert {
                number: number.into(),
                eager_seen: self.stats.eager_messages.into(),
                capacity: (span.len as u64).into(),
                tag: buffer.tag.into(),
                token: token.bits().into(),
                on_device: u64::from(span.on_device).into(),
            };
            let keys = common.regions.keys(span.region);
            outbox.push_encoded(&AdvertFrame(header, advert, keys[0].target(span.address)));
            for keys in keys.iter().take(rails).skip(1) {
                outbox.push_encoded(&keys.target(span.address));
            }
        }
    }

    pub(super) fn handle_reserve(
        &mut self,
        Reserve { claim, len }: Reserve,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<(), Violation> {
        let position = self.posted.find(claim);
        let is_full = self.early_from_sender() >= MAX_OPEN + self.credits as usize;
        match position.and_then(|position| Some((position, self.posted.get_mut(position)?))) {
            Some((_, buffer)) if buffer.claim == Claimed::No => buffer.claim = Claimed::Reserved,
            Some((position, _)) => {
                // The entry was `Overtaken`, and only waited for this frame. Until now it has
                // counted as an offer that the sender could go on with, so advertisements may be
                // due.
                self.posted.remove(position);
                self.advertise_if_due(outbox, common);
            }
            None if is_full => {
                return Err(Violation(&"too many reservations"));
            }
            None => self.keep_early(claim.tag.get(), Held::Reserved(len.get())),
        }
        Ok(())
    }

    /// A write with CQ data has landed in the buffer with this `number`.
    #[inline]
    pub(in crate::protocol) fn handle_write(
        &mut self,
        number: u64,
        (data, len): (WriteData, usize),
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<(), Violation> {
        self.writes_arrived += 1;
        self.fill(number, data, len, outbox, common)?;
        if !self.is_open() {
            self.finish_if_drained(outbox, common);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn fill(
        &mut self,
        number: u64,
        data: WriteData,
        len: usize,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> Result<(), Violation> {
        match data.contents().ok_or(STRAY)? {
            Contents::Message => self.fill_one(number, len, data.is_reserved(), common)?,
            contents => self.fill_otherwise(number, contents, (data, len), common)?,
        }
        self.advertise_if_due(outbox, common);
        Ok(())
    }

    #[inline(never)]
    fn fill_otherwise(
        &mut self,
        number: u64,
        contents: Contents,
        (data, len): (WriteData, usize),
        common: &mut Common,
    ) -> Result<(), Violation> {
        match contents {
            Contents::Messages(count)
                if len.is_multiple_of(count.into()) && !data.is_reserved() =>
            {
                let (mut numbers, each) = (number..number + u64::from(count), len / count as usize);
                numbers.try_for_each(|number| self.fill_one(number, each, false, common))
            }
            Contents::Piece { index, count } => {
                let position = self.posted.position_of(number).ok_or(STRAY)?;
                let buffer = self.posted.get_mut(position).ok_or(STRAY)?;
                if buffer.pieces & 1 << index == 0 {
                    buffer.pieces |= 1 << index;
                    buffer.filled = buffer.filled.saturating_add(len);
                }
                match (buffer.pieces == (1 << count) - 1, buffer.filled) {
                    (true, len) => self.fill_one(number, len, data.is_reserved(), common),
                    (false, _) => Ok(()),
                }
            }
            _ => Err(STRAY),
        }
    }

    /// The whole message for an advertised buffer is in place.
    #[inline]
    fn fill_one(
        &mut self,
        number: u64,
        len: usize,
        reserved: bool,
        common: &mut Common,
    ) -> Result<(), Violation> {
        let is_open = self.is_open();
        let position = self.posted.position_of(number).ok_or(STRAY)?;
        let buffer = self.posted.get_mut(position).ok_or(STRAY)?;
        let fits = len <= buffer.span.len && buffer.claim != Claimed::Overtaken;
        let token = buffer.token.filter(|_| fits).ok_or(STRAY)?;
        let (request, part, region) = (buffer.request, buffer.part, buffer.span.region);
        if reserved && buffer.claim == Claimed::No && is_open {
            buffer.claim = Claimed::Overtaken;
        } else {
            self.posted.remove(position);
        }
        common.posted_buffers -= 1;
        common.tokens.revoke(token);
        self.stats.count_rendezvous(len);
        self.requests.get(request).set_size(part, len);
        self.finish(request, region, common);
        Ok(())
    }
}
