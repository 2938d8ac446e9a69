//! Cancelling and abandoning receives, and probing for messages that have no buffer.

use arrayvec::ArrayVec;

use super::core::Core;
use super::network::source_bytes;
use super::receive;
use crate::error::Result;
use crate::fabric::Fabric;
use crate::protocol::limits::MAX_GROUP;
use crate::protocol::{
    Common, Lifetime, Outbox, Range, ReceiverId, RecvChannel, RequestIndex, Span,
};

fn index_of(receiver: &RecvChannel, request: usize) -> RequestIndex {
    (receiver.requests.find(request))
        .expect("a request that is held is in its channel's ring")
        .0
}

impl<F: Fabric> Core<F> {
    /// Runs `change` on a receiver, and posts what that gives its peer to send.
    fn with_receiver<T>(
        &mut self,
        id: ReceiverId,
        change: impl FnOnce(&mut RecvChannel, &mut Outbox, &mut Common) -> T,
    ) -> T {
        self.with_peer(id.peer, |peer, common| {
            (peer.channels).change_receiver(id.entry, &mut peer.outbox, common, change)
        })
    }

    /// Cancels the receive at the address `request`. The receive then ends as soon as each of its
    /// buffers has been taken back or has its message.
    pub(super) fn cancel(&mut self, id: ReceiverId, request: usize) {
        self.with_receiver(id, |receiver, outbox, common| {
            receiver.cancel(index_of(receiver, request), outbox, common);
        });
    }

    /// Cancels and releases a receive, and keeps its messages for later receives.
    ///
    /// # Safety
    /// `buffers` are those of the receive, in host memory. Nothing but the receive writes to them,
    /// for as long as their regions are registered.
    pub(super) unsafe fn abandon(
        &mut self,
        id: ReceiverId,
        (request, lifetime): (usize, Lifetime),
        buffers: &[(Range, u32)],
    ) {
        self.with_receiver(id, |receiver, outbox, common| {
            let check = |&(range, tag)| {
                let span = common.regions.find(range, true);
                (
                    span.expect("the caller still has the buffers of its receive"),
                    tag,
                )
            };
            let buffers: ArrayVec<_, MAX_GROUP> = buffers.iter().map(check).collect();
            receiver.abandon(
                (index_of(receiver, request), lifetime),
                &buffers,
                outbox,
                common,
            );
        });
    }

    /// Gives the messages of abandoned receives that have ended to the receives behind them.
    pub(super) fn return_abandoned(&mut self, id: ReceiverId) {
        let (network, common) = (&mut self.network, &mut self.common);
        let Some(peer) = self.peers.table.get_mut(id.peer) else {
            return;
        };
        let Some(receiver) = peer.channels.receivers.get_mut(id.entry) else {
            return;
        };
        // SAFETY: the promise given to `abandon`. The channel holds the region, and the message
        // in this span is complete.
        let read = |span: Span| unsafe { source_bytes(span) };
        let deferred = receiver.collect_abandoned(read, &mut peer.outbox, common);
        let has_posted = !deferred.is_empty();
        for buffer in deferred {
            if let Some((delivery, payload)) = receiver.repost(buffer, &mut peer.outbox, common) {
                let parts = (&mut *network, &mut self.transmitter.copies);
                receive::deliver_copy(parts, (receiver, delivery, payload), common);
            }
        }
        if has_posted {
            // This notes another change, because a receive that has just got its message may have
            // been abandoned too.
            self.with_receiver(id, |_, _, _| ());
            self.post_copies();
        } else if !network.rails.are_closed() {
            self.transmitter.list(peer);
        }
        if self.common.regions.has_unused() {
            (self.memory).free_unused(&mut self.network.rails, &mut self.common);
        }
    }

    /// The tag and the length of a message that waits for its buffer. From the first call on, the
    /// sender announces its rendezvous messages.
    pub(super) fn probe(&mut self, id: ReceiverId) -> Result<Option<(u32, usize)>> {
        let peer = &mut self.peers.table[id.peer];
        let receiver = &mut peer.channels.receivers[id.entry];
        let (asks, found) = (
            receiver.ask_for_announcements(&mut peer.outbox),
            receiver.probe(),
        );
        if asks {
            self.with_peer(id.peer, |_, _| ());
        }
        found
    }
}
