//! What an open receive waits for.

use super::{Held, RecvChannel};
use crate::protocol::posted::Claimed;
use crate::protocol::requests::RequestIndex;
use crate::stats::open::{Direction, OpenRequest, WaitsFor};

impl RecvChannel {
    pub(in crate::protocol) fn describe(&self, index: RequestIndex) -> OpenRequest {
        // With no buffer left, only a copy into device memory keeps a receive open.
        let mut open = OpenRequest::new(Direction::Receive, WaitsFor::Device);
        let mut buffers = self.posted.iter();
        if let Some(buffer) =
            buffers.find(|it| it.request == index && it.claim != Claimed::Overtaken)
        {
            (open.tag, open.size) = (Some(buffer.tag), Some(buffer.span.len as u64));
            let has_fragments =
                (self.partial.as_ref()).is_some_and(|it| buffer.fits(it.start.claim));
            if buffer.is_untouched() && !has_fragments && !buffer.is_cancelling {
                open.waits_for = WaitsFor::PeerToSend;
                let mut early = self.early.iter();
                let message = early.find(|it| !matches!(it.held, Held::Abandoned(..)));
                open.unmatched_tag = message.map(|early| early.tag);
            } else {
                open.waits_for = WaitsFor::Network;
            }
        } else if let Some(buffer) = self.deferred.iter().find(|it| it.place.0 == index) {
            // The buffer is deferred behind an abandoned receive, whose cancellation the peer's
            // engine has yet to answer.
            (open.tag, open.size) = (Some(buffer.tag), Some(buffer.span.len as u64));
            open.waits_for = WaitsFor::Network;
        }
        open
    }
}
