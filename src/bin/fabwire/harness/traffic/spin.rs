//! How the timed loops wait.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// Polls without pause, but lets a process that wants the core have it now and then.
#[derive(Clone, Copy)]
pub struct Spin {
    /// One less than the number of fruitless polls between two yields.
    mask: u32,
    polls: u32,
    deadline: Option<Instant>,
}

impl Spin {
    pub fn new(shares_cpu: bool) -> Self {
        Self {
            mask: if shares_cpu { 0 } else { 1023 },
            polls: 0,
            deadline: None,
        }
    }

    /// Fails once `timeout` has passed from now, for loops that no other process watches.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        let deadline = Instant::now().checked_add(timeout);
        Self { deadline, ..self }
    }

    #[inline]
    pub fn idle(&mut self) -> Result<()> {
        self.polls = self.polls.wrapping_add(1);
        match self.polls & self.mask {
            0 => give_way(self.deadline),
            _ => Ok(()),
        }
    }

    #[inline]
    pub fn until(mut self, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        while !is_done()? {
            self.idle()?;
        }
        Ok(())
    }

    /// Stands for an application that computes, and so makes no call.
    pub fn compute(self, time: Duration) -> Result<()> {
        let start = Instant::now();
        self.until(|| Ok(start.elapsed() >= time))
    }
}

#[cold]
fn give_way(deadline: Option<Instant>) -> Result<()> {
    let is_in_time = deadline.is_none_or(|deadline| Instant::now() < deadline);
    ensure!(is_in_time, "the messages did not arrive within --timeout");
    std::thread::yield_now();
    Ok(())
}
