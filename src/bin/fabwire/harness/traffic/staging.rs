//! A rank's links in a collective. Each direction of each has a few staging buffers that it uses
//! in turn, as NCCL's proxy does.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::Spin;
use crate::harness::link::{Counters, Link};
use crate::harness::memory::Memory;

/// Slices in flight in one direction of a link.
pub const DEPTH: usize = 4;

/// A link, and how many slices have reached each stage on it. Slice n uses buffer n % [`DEPTH`].
struct Lane<L> {
    link: L,
    sends_posted: usize,
    sends_done: usize,
    expected: usize,
    receives_posted: usize,
    received: usize,
    consumed: usize,
    /// Of the slices that are received and not yet consumed.
    lens: [usize; DEPTH],
}

/// Lane n leads to the rank n + 1 places after this one, and from the rank as far before it.
pub struct Staging<L> {
    lanes: Vec<Lane<L>>,
    /// How many lanes the current collective uses, and the size of their buffers.
    active: usize,
    capacity: usize,
    memory: Memory,
    spin: Spin,
}

impl<L: Link> Staging<L> {
    pub fn new(links: Vec<L>, memory: Memory, spin: Spin) -> Self {
        let lane = |link| Lane {
            link,
            sends_posted: 0,
            sends_done: 0,
            expected: 0,
            receives_posted: 0,
            received: 0,
            consumed: 0,
            lens: [0; DEPTH],
        };
        Self {
            lanes: links.into_iter().map(lane).collect(),
            active: 0,
            capacity: 0,
            memory,
            spin,
        }
    }

    /// Lays the buffers out anew, while no slice is under way.
    pub fn arrange(&mut self, lanes: usize, capacity: usize) {
        (self.active, self.capacity) = (lanes, capacity);
    }

    pub fn counters(&self) -> Option<Counters> {
        self.lanes[0].link.counters()
    }

    /// Sends a copy of `slice`, first waiting for a buffer if all are in flight.
    pub fn send(&mut self, lane: usize, slice: &[u8]) -> Result<()> {
        let number = self.lanes[lane].sends_posted;
        self.until(|lanes| Ok(number - lanes[lane].sends_done < DEPTH))?;
        let start = self.buffer(2 * lane, number).start;
        // SAFETY: the buffer's last send is done.
        unsafe { self.memory.area.part(start, slice.len()).bytes() }.copy_from_slice(slice);
        let payload = || start..start + slice.len();
        self.until(|lanes| lanes[lane].link.post_send(number % DEPTH, payload()))?;
        self.lanes[lane].sends_posted += 1;
        Ok(())
    }

    /// Waits until every send has completed.
    pub fn drain(&mut self) -> Result<()> {
        self.until(|lanes| Ok(lanes.iter().all(|it| it.sends_done == it.sends_posted)))
    }

    /// Starts an operation of `slices` messages. No receive is posted ahead of its operation,
    /// so a rank that comes late keeps its senders waiting unless they send eagerly.
    pub fn expect(&mut self, lane: usize, slices: usize) -> Result<()> {
        self.lanes[lane].expected += slices;
        self.post_receives(lane)
    }

    /// Waits for the next slice, which must have `len` bytes, and lends it to `consume`.
    pub fn receive(&mut self, lane: usize, len: usize, consume: impl FnOnce(&[u8])) -> Result<()> {
        let number = self.lanes[lane].consumed;
        self.until(|lanes| Ok(lanes[lane].received > number))?;
        let arrived = self.lanes[lane].lens[number % DEPTH];
        ensure!(
            arrived == len,
            "a slice of {len} bytes arrived as {arrived}"
        );
        let start = self.buffer(2 * lane + 1, number).start;
        // SAFETY: the buffer's receive is done, and the next is posted below.
        consume(unsafe { self.memory.area.part(start, len).bytes() });
        self.lanes[lane].consumed += 1;
        self.post_receives(lane)
    }

    fn buffer(&self, direction: usize, slice: usize) -> Range<usize> {
        (self.memory).slot(direction * DEPTH + slice % DEPTH, self.capacity)
    }

    fn post_receives(&mut self, lane: usize) -> Result<()> {
        let it = &self.lanes[lane];
        for number in it.receives_posted..it.expected.min(it.consumed + DEPTH) {
            let buffer = self.buffer(2 * lane + 1, number);
            if !self.lanes[lane].link.post_receive(number % DEPTH, buffer)? {
                break;
            }
            self.lanes[lane].receives_posted += 1;
        }
        Ok(())
    }

    /// Drives every lane meanwhile, since a plugin may move only the requests that are tested.
    fn until(&mut self, mut is_done: impl FnMut(&mut [Lane<L>]) -> Result<bool>) -> Result<()> {
        let mut spin = self.spin;
        while !is_done(&mut self.lanes[..self.active])? {
            let mut has_moved = false;
            for lane in 0..self.active {
                self.post_receives(lane)?;
                has_moved |= self.lanes[lane].test()?;
            }
            if !has_moved {
                spin.idle()?;
            }
        }
        Ok(())
    }
}

impl<L: Link> Lane<L> {
    /// Tests the oldest request of each direction, and tells whether one has finished.
    fn test(&mut self) -> Result<bool> {
        let before = self.sends_done + self.received;
        if self.sends_done < self.sends_posted {
            let is_done = self.link.test_send(self.sends_done % DEPTH);
            self.sends_done += usize::from(is_done.context("while sending")?);
        }
        let slot = self.received % DEPTH;
        if self.received < self.receives_posted
            && let Some(len) = self.link.test_receive(slot).context("while receiving")?
        {
            self.lens[slot] = len;
            self.received += 1;
        }
        Ok(self.sends_done + self.received > before)
    }
}
