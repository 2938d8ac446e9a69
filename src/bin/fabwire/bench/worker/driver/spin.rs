//! How the timed loops wait.

use std::time::{Duration, Instant};

use anyhow::Result;

/// Polls without pause, but lets a process that wants the core have it now and then.
#[derive(Clone, Copy)]
pub struct Spin {
    /// One less than the number of fruitless polls between two yields.
    mask: u32,
    polls: u32,
}

impl Spin {
    pub fn new(shares_cpu: bool) -> Self {
        let mask = if shares_cpu { 0 } else { 1023 };
        Self { mask, polls: 0 }
    }

    #[inline]
    pub fn idle(&mut self) {
        self.polls = self.polls.wrapping_add(1);
        if self.polls & self.mask == 0 {
            std::thread::yield_now();
        }
    }

    #[inline]
    pub fn until(mut self, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        while !is_done()? {
            self.idle();
        }
        Ok(())
    }

    /// Stands for an application that computes, and so makes no call.
    pub fn compute(self, time: Duration) -> Result<()> {
        let start = Instant::now();
        self.until(|| Ok(start.elapsed() >= time))
    }
}
