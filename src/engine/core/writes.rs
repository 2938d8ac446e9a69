//! Rendezvous data: cutting a message into writes, spreading them over rails, and gathering
//! small messages into one write. The payload is never copied.

use arrayvec::ArrayVec;

use super::Core;
use super::copy::LINE;
use super::operations::Purpose;
use super::peers::peer_of;
use crate::error::{Error, Result};
use crate::fabric::{Fabric, Local, MAX_WRITE_PARTS, Operation, Remote, Signal};
use crate::protocol::{Id, LinkId, SenderId, WriteData, WriteEnd, WriteOrder};

pub(super) type WriteId = Id<Write>;

/// On tcp, heartbeats queue behind writes. These two bound that wait.
const LONGEST_PIECE: usize = 4 << 20;
const MAX_BYTES_PER_RAIL: usize = 16 << 20;

/// A shorter stripe costs more in operations than its rail gains.
const SHORTEST_STRIPE: usize = 32 << 10;

// The CQ data must be able to count the messages of a gathered write.
const _: () = assert!(MAX_WRITE_PARTS <= WriteData::MAX_COUNT);

/// Messages up to this length may wait for the next poll, to be gathered.
pub(super) const LONGEST_GATHERED: usize = 64 << 10;

pub(crate) struct Write {
    order: WriteOrder,
    piece_len: usize,
    pieces: usize,
    /// Whether the pieces carry CQ data, rather than being followed by a `Done` frame.
    signalled: bool,
    first_rail: usize,
    posted: usize,
    completed: usize,
    /// Whether pieces that are not posted never will be.
    dropped: bool,
    /// The next message of the same gathered write.
    companion: Option<WriteId>,
}

/// The length of each piece but the last.
fn piece_len(len: usize, rails: usize, max_write_size: usize) -> usize {
    let longest = max_write_size.min(LONGEST_PIECE);
    let stripes = (len / SHORTEST_STRIPE).clamp(1, rails);
    if stripes == 1 && len <= longest {
        return len;
    }
    let longest = (longest - longest % LINE).max(longest.min(LINE));
    let pieces = len.div_ceil(longest).next_multiple_of(stripes);
    (len.div_ceil(pieces).next_multiple_of(LINE)).min(longest)
}

impl Write {
    fn can_be_gathered(&self) -> bool {
        let order = &self.order;
        self.signalled
            && self.pieces == 1
            && !order.reserved
            && order.source.len <= LONGEST_GATHERED
    }

    /// CQ data names only the first buffer, so the others must follow from it.
    fn follows(&self, previous: &Self) -> bool {
        let (this, last) = (&self.order, &previous.order);
        self.can_be_gathered()
            && previous.can_be_gathered()
            && this.sender == last.sender
            && this.number == last.number.wrapping_add(1)
            && this.source.len == last.source.len
    }
}

impl<F: Fabric> Core<F> {
    #[inline(never)]
    pub(super) fn post_writes(&mut self) {
        while let Some(order) = self.protocol.poll_order() {
            self.queue_write(order);
        }
        let mut position = 0;
        while let Some(&link) = self.writing.get(position) {
            if let Err(error) = self.post_writes_of(link) {
                self.handle_post_error(link, &error);
            }
            let peer = &mut self.peers[link.index() as usize];
            peer.listed = !peer.queue.is_empty();
            if peer.listed {
                position += 1;
            } else {
                self.writing.swap_remove(position);
            }
        }
    }

    fn queue_write(&mut self, order: WriteOrder) {
        let (link, len, rails) = (order.link, order.source.len, order.targets.len());
        let piece_len = piece_len(len, rails, self.resources.capabilities.max_write_size);
        let pieces = if piece_len == len {
            1
        } else {
            len.div_ceil(piece_len)
        };
        let capabilities = &self.resources.capabilities;
        let fetched = capabilities.target_fetches && len > capabilities.inject_size;
        let signalled = pieces <= WriteData::MAX_COUNT
            && !fetched
            && self.protocol.links()[link].has_write_data();
        let peer = peer_of(&mut self.peers, link);
        let write = self.writes.insert(Write {
            order,
            piece_len,
            pieces,
            signalled,
            first_rail: 0,
            posted: 0,
            completed: 0,
            dropped: false,
            companion: None,
        });
        peer.queue.push_back(write);
        if !std::mem::replace(&mut peer.listed, true) {
            self.writing.push(link);
        }
    }

    fn post_writes_of(&mut self, link: LinkId) -> Result<()> {
        let index = link.index() as usize;
        while let Some(&id) = self.peers[index].queue.front() {
            let order = &self.writes[id].order;
            let room = MAX_BYTES_PER_RAIL * order.targets.len();
            if self.protocol.sender(order.sender).is_cancelled() {
                self.drop_cancelled_writes(link);
            } else if self.peers[index].write_bytes >= room
                || !self.reach(link)?
                || !self.post_piece(link, id)?
            {
                break;
            }
        }
        Ok(())
    }

    /// The messages at the front of a link's queue that can go as one write.
    fn gather(&self, link: LinkId) -> ArrayVec<WriteId, MAX_WRITE_PARTS> {
        let capabilities = &self.resources.capabilities;
        let mut group = ArrayVec::<WriteId, MAX_WRITE_PARTS>::new();
        for &id in (self.peers[link.index() as usize].queue.iter()).take(capabilities.write_parts) {
            let write = &self.writes[id];
            let fits = (group.len() + 1) * write.piece_len <= capabilities.max_write_size;
            if (group.last()).is_some_and(|&last| !(fits && write.follows(&self.writes[last]))) {
                break;
            }
            group.push(id);
        }
        group
    }

    /// Posts the next piece of the write at the front of the queue, with any companions.
    fn post_piece(&mut self, link: LinkId, id: WriteId) -> Result<bool> {
        let group = self.gather(link);
        let (peer, resources) = (&mut self.peers[link.index() as usize], &mut self.resources);
        let write = &mut self.writes[id];
        let rails = write.order.targets.len();
        if write.posted == 0 {
            write.first_rail = peer.next_rail;
        }
        let write = &self.writes[id];
        let rail = if rails == 1 {
            0
        } else {
            (write.first_rail + write.posted) % rails
        };
        let (source, offset) = (write.order.source, write.posted * write.piece_len);
        let len = write.piece_len.min(source.len - offset);
        let part = |&id: &WriteId| {
            let WriteOrder {
                source, targets, ..
            } = &self.writes[id].order;
            let local = Local {
                address: source.address + offset,
                len,
                descriptor: resources.memory.of(*source).registration(rail).descriptor,
            };
            let remote = Remote {
                address: targets[rail].address.get().wrapping_add(offset as u64),
                key: targets[rail].key.get(),
            };
            (local, remote)
        };
        let parts: ArrayVec<_, MAX_WRITE_PARTS> = group.iter().map(part).collect();
        let signal = match write.signalled {
            false => Signal::Delivery,
            true => Signal::Data(WriteData::to_bits(WriteData {
                token: write.order.token,
                pieces: write.pieces,
                messages: group.len(),
                reserved: write.order.reserved,
            })),
        };

        let to = peer.addresses[rail];
        let whole = write.pieces == 1 && group.len() == 1;
        let small = whole && len <= resources.capabilities.inject_size;
        let (posted, injected) = match (signal, resources.memory.read(source)) {
            (Signal::Data(data), Some(bytes)) if small => {
                let target = parts[0].1;
                let inject = Operation::InjectWrite {
                    to,
                    bytes,
                    target,
                    data,
                };
                // SAFETY: an injection keeps no reference to memory.
                (unsafe { resources.rails[rail].post(inject) }, true)
            }
            _ => {
                let purpose = Purpose::Write {
                    link,
                    write: id,
                    len,
                };
                let posted = self.operations.post(purpose, |context| {
                    let write = Operation::Write {
                        to,
                        parts: &parts,
                        signal,
                        context,
                    };
                    // SAFETY: the orders hold their sources until the completion.
                    unsafe { resources.rails[rail].post(write) }
                });
                (posted, false)
            }
        };
        if !peer.note(posted)? {
            return Ok(false);
        }

        self.effort += 1;
        self.writes_posted += 1;
        peer.write_bytes += len;
        peer.next_rail = rail + 1;
        for (position, &member) in group.iter().enumerate() {
            let write = &mut self.writes[member];
            write.posted += 1;
            write.companion = group.get(position + 1).copied();
            if write.posted == write.pieces {
                peer.queue.pop_front();
            }
        }
        if injected {
            self.handle_piece_end(link, id, len, None);
        }
        Ok(true)
    }

    pub(super) fn handle_piece_end(
        &mut self,
        link: LinkId,
        id: WriteId,
        len: usize,
        failure: Option<Error>,
    ) {
        if self.protocol.links().get(link).is_none() {
            return;
        }
        self.peers[link.index() as usize].write_bytes -= len;
        if let Some(error) = failure {
            self.handle_transfer_error(link, &error);
        }
        // A write to a peer that is gone may have been abandoned already.
        let (mut next, mut leads) = (Some(id), true);
        while let Some((id, write)) = next.and_then(|id| Some((id, self.writes.get_mut(id)?))) {
            write.completed += 1;
            next = write.companion;
            self.end_if_over(id, std::mem::take(&mut leads));
        }
    }

    /// Of a gathered write's messages, only the one that `leads` counts it.
    fn end_if_over(&mut self, id: WriteId, leads: bool) {
        let write = &self.writes[id];
        let whole = write.posted == write.pieces;
        if write.completed < write.posted || !(whole || write.dropped) {
            return;
        }
        let signals = if write.signalled && leads {
            write.posted as u64
        } else {
            0
        };
        let end = match (whole, write.signalled) {
            (true, true) => WriteEnd::Signalled(signals),
            (true, false) => WriteEnd::Delivered,
            (false, _) => WriteEnd::Abandoned(signals),
        };
        (self.protocol).handle_write_end(&mut self.resources, &write.order, end);
        self.writes.discard(id);
    }

    /// Takes the writes of closed channels out of a link's queue.
    pub(super) fn drop_cancelled_writes(&mut self, link: LinkId) {
        let mut position = 0;
        while let Some(&id) = self.peers[link.index() as usize].queue.get(position) {
            let write = &mut self.writes[id];
            if self.protocol.sender(write.order.sender).is_cancelled() {
                write.dropped = true;
                self.peers[link.index() as usize].queue.remove(position);
                self.end_if_over(id, true);
            } else {
                position += 1;
            }
        }
    }

    /// Ends the writes of a fenced link, or of all, without waiting for their completions.
    pub(super) fn abandon_writes(&mut self, link: Option<LinkId>) {
        while let Some(order) = self.protocol.poll_order() {
            self.queue_write(order);
        }
        for id in (self.writes).select(|write| link.is_none_or(|link| link == write.order.link)) {
            if let Some(Write { order, .. }) = self.writes.remove(id) {
                self.peers[order.link.index() as usize].queue.clear();
                let end = WriteEnd::Abandoned(0);
                (self.protocol).handle_write_end(&mut self.resources, &order, end);
            }
        }
    }

    /// The senders with a write from this memory.
    pub(super) fn writers_of(&self, memory: u64) -> Vec<SenderId> {
        let orders = self.writes.values().map(|write| &write.order);
        let reading = orders.filter(|order| order.source.memory == memory);
        reading.map(|order| order.sender).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn pieces_fit_the_provider_and_split_no_line(
            len in 1_usize..1 << 33,
            shift in 0_u32..33,
            rails in 1_usize..=4,
            max_write_size in 128_usize..1 << 24,
        ) {
            let len = (len >> shift).max(1);
            let piece = piece_len(len, rails, max_write_size);
            assert!((1..=max_write_size).contains(&piece));
            assert!(piece >= len || piece.is_multiple_of(LINE));
        }
    }

    #[test]
    fn only_large_messages_are_striped() {
        assert_eq!(piece_len(1 << 20, 4, usize::MAX), 256 << 10);
        assert_eq!(piece_len(64 << 10, 4, usize::MAX), 32 << 10);
        assert_eq!(piece_len(60_000, 4, usize::MAX), 60_000);
        assert_eq!(piece_len(1 << 20, 1, usize::MAX), 1 << 20);
    }
}
