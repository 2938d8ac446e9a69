//! Polling: reads the completion queues, and hands each entry to the operation or buffer that it
//! belongs to.

use std::ops::Range;
use std::ptr::NonNull;

use super::core::Core;
use super::operations::{Goal, Purpose, Started};
use super::packet_pool::Packet;
use super::{dead_peers, packets, receive, writes};
use crate::error::Error;
use crate::fabric::{Completion, Context, Fabric, Found};
use crate::protocol::{Loss, Notice};

impl<F: Fabric> Core<F> {
    /// Makes what progress can be made without waiting. Returns whether anything completed.
    pub fn poll(&mut self) -> bool {
        self.transmit(false);
        self.post_receives();
        self.poll_queues()
    }

    /// 0 unless a poll has something to post first.
    #[inline(always)]
    pub fn chores(&self) -> usize {
        self.transmitter.backlog() | self.receives.unposted()
    }

    /// Posts the receives that the provider has refused before.
    fn post_receives(&mut self) {
        if let Err(error) = self.receives.post(&mut self.network) {
            // The buffers stay queued for the next poll. If posting never works, the peers'
            // timeouts report this error.
            self.common.local_fault = Some(error);
        }
    }

    /// Handles the completions of every rail. Returns whether there were any.
    #[inline(never)]
    pub fn poll_queues(&mut self) -> bool {
        let (mut rail, mut has_news) = (0, false);
        while let Some(endpoint) = self.network.rails.endpoints.get_mut(rail) {
            let found = endpoint.read_queue();
            let count = endpoint.count_entries(found);
            if count > 0 {
                self.handle_entries(rail, 0..count);
                has_news = true;
            }
            rail += 1;
        }
        self.end_poll();
        has_news
    }

    /// The first half of [`Core::poll_queues`], or `None` unless there is exactly one rail.
    #[inline(always)]
    pub fn read_only_queue(&mut self) -> Option<Found> {
        match &mut self.network.rails.endpoints[..] {
            [endpoint] => Some(endpoint.read_queue()),
            _ => None,
        }
    }

    /// The second half, which handles what [`Core::read_only_queue`] has found. Skip it if that
    /// found nothing.
    #[inline(always)]
    pub fn handle_only_queue(&mut self, found: Found) {
        let count = self.network.rails.endpoints[0].count_entries(found);
        if count > 0 {
            self.handle_entry(0, 0);
        }
        if count > 1 {
            self.handle_entries(0, 1..count);
        }
        self.end_poll();
    }

    #[inline(never)]
    fn handle_entries(&mut self, rail: usize, indices: Range<usize>) {
        indices.for_each(|index| self.handle_entry(rail, index));
    }

    #[inline(always)]
    fn end_poll(&mut self) {
        if self.holds_back() || self.common.regions.has_unused() {
            self.follow_up();
        }
    }

    #[cold]
    #[inline(never)]
    fn follow_up(&mut self) {
        self.transmit(true);
        if self.common.regions.has_unused() {
            (self.memory).free_unused(&mut self.network.rails, &mut self.common);
        }
    }

    #[inline(always)]
    fn handle_entry(&mut self, rail: usize, index: usize) {
        if let Some(completion) = self.network.rails.endpoints[rail].completion(index) {
            self.handle_completion(completion, rail);
        }
    }

    #[inline(always)]
    pub(super) fn handle_completion(&mut self, completion: Completion, rail: usize) {
        match completion {
            Completion::Done { context, len } => {
                // SAFETY: a success gives back a context that was posted, once.
                let started = unsafe { Started::from_context(context) };
                let &mut Purpose::Receive(slot) = self.network.operations.purpose(started) else {
                    return self.end_operation(started);
                };
                // SAFETY: the buffer is posted again only after the slice is gone.
                self.handle_packet(unsafe { slot.bytes(len) }, rail);
                self.repost(started, rail);
            }
            Completion::Written {
                data,
                len,
                consumed,
            } => self.handle_written((data, len), consumed, rail),
            Completion::Failed {
                context,
                error,
                peer_gone,
            } => self.handle_failure(context, (error, peer_gone), rail),
        }
    }

    #[inline(never)]
    fn handle_packet(&mut self, packet: &[u8], rail: usize) {
        let parts = (&mut self.network, &mut self.transmitter);
        receive::handle_packet(parts, &mut self.peers, (packet, rail), &mut self.common);
    }

    #[inline(never)]
    fn handle_written(
        &mut self,
        write: (u32, usize),
        consumed: Option<NonNull<Context>>,
        rail: usize,
    ) {
        self.network.traffic += 1;
        if let Some(peer) = self.peers.handle_write(write, rail, &mut self.common) {
            self.transmitter.list(peer);
        }
        // SAFETY: the provider gives back the context of a receive that was posted.
        if let Some(started) = consumed.map(|context| unsafe { Started::from_context(context) }) {
            self.repost(started, rail);
        }
    }

    #[inline(always)]
    fn repost(&mut self, started: Started, rail: usize) {
        if let &mut Purpose::Receive(slot) = self.network.operations.purpose(started) {
            (self.receives).repost(&mut self.network.rails.endpoints[rail], started, slot.local);
        }
    }

    /// Ends any operation but a receive. If the operation failed, its peer must have been lost
    /// first.
    #[inline(never)]
    fn end_operation(&mut self, started: Started) {
        let (network, common) = (&mut self.network, &mut self.common);
        let purpose = *network.operations.purpose(started);
        network.operations.free(started);
        match purpose {
            Purpose::Send(id, packet, payload) => {
                let peer = &mut self.peers.table[id];
                network.count_ended(&mut peer.route);
                packets::end(network, peer, (packet, payload), common);
                self.transmitter.list(peer);
            }
            Purpose::Write(id, entry, write) => {
                let peer = &mut self.peers.table[id];
                network.count_ended(&mut peer.route);
                writes::end(peer, (entry, &write), common);
                self.transmitter.list(peer);
            }
            Purpose::Copy(copy) => self.end_copy(copy.goal, Some(copy.packet), None),
            Purpose::Orphaned(Some(packet)) => network.pool.give_back(packet),
            Purpose::Orphaned(None) => {}
            Purpose::Receive(_) | Purpose::None => unreachable!("the callers take these"),
        }
    }

    #[cold]
    fn handle_failure(
        &mut self,
        context: Option<NonNull<Context>>,
        (error, peer_gone): (Error, bool),
        rail: usize,
    ) {
        let Some(started) = context.and_then(|context| self.network.operations.find(context))
        else {
            // The failure names no operation of ours. If it cost a peer a packet or a write, that
            // peer's timeouts will tell.
            return self.common.notices.push(Notice::Detail(error));
        };
        match *self.network.operations.purpose(started) {
            Purpose::Receive(_) => {
                self.common.count_dropped();
                return self.receives.recycle(started);
            }
            Purpose::Copy(copy) => {
                self.network.operations.free(started);
                return self.end_copy(copy.goal, Some(copy.packet), Some(&error));
            }
            Purpose::Send(id, ..) | Purpose::Write(id, ..) if peer_gone => {
                self.peers.table[id].lose(Loss::Gone, &mut self.common);
                dead_peers::note_gone(&mut self.peers.table[id], rail, &mut self.common);
            }
            Purpose::Send(id, ..) | Purpose::Write(id, ..) => {
                self.peers.table[id].lose(Loss::Transfer(rail, &error), &mut self.common);
            }
            Purpose::Orphaned(_) | Purpose::None => {}
        }
        self.end_operation(started);
    }

    #[inline(never)]
    pub(super) fn end_copy(&mut self, goal: Goal, packet: Option<Packet>, failure: Option<&Error>) {
        let common = &mut self.common;
        match goal {
            Goal::Place(id, delivery) => {
                let peer = &mut self.peers.table[id.peer];
                (peer.channels).finish_delivery(
                    (id.entry, delivery),
                    failure,
                    &mut peer.outbox,
                    common,
                );
                self.transmitter.list(peer);
            }
            Goal::Flush(index, region) => {
                failure.inspect(|error| self.flushes.get(index).fail(error));
                common.regions.release(region);
                self.flushes.get(index).finish_part();
                self.note_flush();
            }
            Goal::Stage(id) => {
                let peer = &mut self.peers.table[id];
                failure.inspect(|error| peer.lose(Loss::Post(error), common));
                let staged = peer.route.staged.iter_mut();
                (staged.filter(|it| Some(it.built.packet) == packet))
                    .for_each(|it| it.is_read = true);
                return self.transmitter.list(peer);
            }
        }
        packet
            .into_iter()
            .for_each(|packet| self.network.pool.give_back(packet));
    }
}
