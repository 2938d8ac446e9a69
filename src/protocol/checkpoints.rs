//! Checkpoints, by which two engines confirm that everything sent so far has arrived.
//!
//! A send completes when the provider has its bytes, and tcp can still lose those: when it reopens
//! a connection, or when the endpoint closes. So the traffic to a peer is cut into epochs. A
//! `Checkpoint` frame ends an epoch and counts its writes; the peer answers `Confirm` when they
//! have all arrived. That tells a closing sender that its messages are safe. It also shows the peer
//! that a write is lost, however many later ones arrive.
//!
//! One checkpoint is under way at a time, so one bit of CQ data tells a write's epoch.

use std::time::Duration;

use super::frame::{Checkpoint, Violation};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    /// Every epoch before the current one is confirmed.
    #[default]
    Idle,
    /// The previous epoch has ended, and some of its writes have not completed here.
    Draining,
    /// The checkpoint of the previous epoch has been queued or sent, and awaits its `Confirm`.
    Asking,
}

/// Our traffic to the peer.
pub(super) struct Outgoing {
    /// The current epoch, counted from 1.
    epoch: u64,
    /// Whether a message has gone out in the current epoch.
    used: bool,
    /// Whether the current epoch should end as soon as it can.
    should_end: bool,
    stage: Stage,
    /// How many writes with CQ data were posted, and have completed, by the parity of their epoch.
    posted: [u64; 2],
    completed: [u64; 2],
}

impl Default for Outgoing {
    fn default() -> Self {
        Self {
            epoch: 1,
            used: false,
            should_end: false,
            stage: Stage::Idle,
            posted: [0; 2],
            completed: [0; 2],
        }
    }
}

fn parity(epoch: u64) -> usize {
    (epoch % 2) as usize
}

impl Outgoing {
    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn mark_used(&mut self) {
        self.used = true;
    }

    /// Whether all that went out in `epoch` has arrived. Epoch 0 is before the first.
    pub fn is_confirmed(&self, epoch: u64) -> bool {
        epoch + u64::from(self.stage != Stage::Idle) < self.epoch
    }

    pub fn are_all_confirmed(&self) -> bool {
        self.stage == Stage::Idle && !self.used
    }

    #[inline]
    pub fn handle_write_posted(&mut self) {
        self.posted[parity(self.epoch)] += 1;
    }

    /// Counts a completed write. Returns whether [`Outgoing::poll`] may now have a checkpoint.
    #[inline]
    pub fn handle_write_completed(&mut self, parity: usize) -> bool {
        self.completed[parity] += 1;
        self.stage == Stage::Draining
    }

    /// Asks for all that has gone out so far to be confirmed.
    pub fn end_epoch_soon(&mut self) {
        self.should_end = self.used;
    }

    pub fn handle_confirm(&mut self) -> Result<(), Violation> {
        if self.stage != Stage::Asking {
            return Err(Violation(&"a confirmation that we did not ask for"));
        }
        self.stage = Stage::Idle;
        Ok(())
    }

    /// The checkpoint to send now, if any.
    pub fn poll(&mut self) -> Option<Checkpoint> {
        if self.stage == Stage::Idle && self.should_end {
            (self.stage, self.used, self.should_end) = (Stage::Draining, false, false);
            self.epoch += 1;
        }
        let previous = parity(self.epoch - 1);
        if self.stage != Stage::Draining || self.completed[previous] < self.posted[previous] {
            return None;
        }
        self.stage = Stage::Asking;
        self.completed[previous] = 0;
        let writes = std::mem::take(&mut self.posted[previous]).into();
        Some(Checkpoint { writes })
    }
}

/// The peer's traffic to us.
#[derive(Default)]
pub(super) struct Incoming {
    /// How many checkpoints we have confirmed.
    confirmed: u64,
    arrived: [u64; 2],
    /// While a checkpoint awaits writes: how many it counts, and when the checkpoint or the latest
    /// of those writes arrived.
    awaited: Option<(u64, Duration)>,
}

impl Incoming {
    /// Counts a write that has arrived. Returns whether to send `Confirm`.
    #[inline]
    pub fn handle_write(&mut self, parity: usize, now: Duration) -> bool {
        self.arrived[parity] += 1;
        self.awaited.is_some() && parity == self.awaited_parity() && self.handle_progress(now)
    }

    /// Handles a `Checkpoint` frame. Returns whether to send `Confirm`.
    pub fn handle_checkpoint(
        &mut self,
        frame: Checkpoint,
        now: Duration,
    ) -> Result<bool, Violation> {
        match self.awaited.replace((frame.writes.get(), now)) {
            Some(_) => Err(Violation(&"two checkpoints at once")),
            None => Ok(self.handle_progress(now)),
        }
    }

    fn awaited_parity(&self) -> usize {
        parity(self.confirmed + 1)
    }

    fn handle_progress(&mut self, now: Duration) -> bool {
        let arrived = &mut self.arrived[parity(self.confirmed + 1)];
        let missing = self.awaited.filter(|&(writes, _)| *arrived < writes);
        self.awaited = missing.map(|(writes, _)| (writes, now));
        if missing.is_none() {
            *arrived = 0;
            self.confirmed += 1;
        }
        missing.is_none()
    }

    /// If writes that a checkpoint counts are missing: when that checkpoint, or the latest of its
    /// writes, arrived.
    pub fn missing_since(&self) -> Option<Duration> {
        self.awaited.map(|(_, since)| since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_writes_do_not_make_up_for_a_lost_one() {
        let (mut ours, mut theirs) = (Outgoing::default(), Incoming::default());
        let write = |ours: &mut Outgoing| {
            ours.mark_used();
            ours.handle_write_posted();
            ours.handle_write_completed(parity(ours.epoch()));
            parity(ours.epoch())
        };
        let lost = write(&mut ours);
        ours.end_epoch_soon();
        let (checkpoint, now) = (ours.poll().unwrap(), Duration::from_secs(1));
        assert_eq!(theirs.handle_checkpoint(checkpoint, now), Ok(false));
        (0..5).for_each(|_| assert!(!theirs.handle_write(write(&mut ours), 2 * now)));
        assert_eq!(theirs.missing_since(), Some(now));
        assert!(!ours.is_confirmed(1));

        assert!(theirs.handle_write(lost, 3 * now));
        ours.handle_confirm().unwrap();
        assert!(ours.is_confirmed(1) && !ours.is_confirmed(2));
    }
}
