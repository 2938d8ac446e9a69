//! The frames and writes that a sender gives the engine, and the engine's reports on them.

use super::{EAGER_OVERHEAD, Payload, PostedWrite, Queued, SHORTEST_FRAGMENT, SendChannel};
use crate::protocol::common::Common;
use crate::protocol::frame::{FRAME_HEADER_LEN, Target, kind, write_start};
use crate::protocol::outbox::Outbox;
use crate::protocol::regions::Span;
use crate::protocol::transfer::{Write, next_write};
use crate::protocol::wire::{Contents, HEADER_LEN};

impl SendChannel {
    /// Notes that a frame of the channel has gone into the peer's next packet, so that the current
    /// epoch covers the frame.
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
            Queued::Reserve(reserve) if room.len() < FRAME_HEADER_LEN + size_of_val(reserve) => {
                return None;
            }
            Queued::Reserve(reserve) => {
                let len = write_start(room, (kind::RESERVE, self.receiver), reserve, 0);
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

    /// The provider has taken the next write. The channel then goes to the back of
    /// `outbox.writing`, unless its turn covers more pieces of the same message.
    #[inline]
    pub fn handle_write_posted(
        &mut self,
        write: Write,
        outbox: &mut Outbox,
        common: &mut Common,
    ) -> PostedWrite {
        if write.has_cq_data {
            self.count_cq_data_write(outbox, common);
        }
        let first = &mut self.transfers[0];
        let mut posted = PostedWrite {
            requests: [first.request(); Contents::MAX_COUNT],
            write,
            done: first.done(),
        };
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

    #[inline(always)]
    pub(super) fn count_cq_data_write(&mut self, outbox: &mut Outbox, common: &mut Common) {
        self.cq_data_writes += 1;
        outbox.checkpoints.handle_write_posted();
        outbox.note_message(&mut self.epoch, common);
    }

    /// Reports that a write has ended. If the write failed, the peer must have been lost first.
    #[inline]
    pub(in crate::protocol) fn handle_write_end(
        &mut self,
        posted: &PostedWrite,
        outbox: &mut Outbox,
        common: &mut Common,
    ) {
        let Write { data, messages, .. } = posted.write;
        if !posted.write.has_cq_data {
            let request = self.requests.get(posted.requests[0]);
            if request.parts() == 1 && request.is_pending() {
                self.queue_done(&posted.done, outbox, common);
            }
        } else if (outbox.checkpoints).handle_write_completed(data.epoch_parity()) {
            outbox.push_due_checkpoint();
        }
        self.finish(posted.requests[0], outbox, common);
        for &request in posted.requests.iter().take(messages).skip(1) {
            self.finish(request, outbox, common);
        }
    }
}
