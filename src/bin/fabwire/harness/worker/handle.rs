//! A worker process, as its rank sees it.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::{COMMAND, Reply, Request};
use crate::harness::process::{Line, Process, this_program};

/// How long a worker gets to close its channels and write its profile.
const EXIT_GRACE: Duration = Duration::from_secs(10);

/// A running worker. Dropping it ends the process, as does the death of this one.
pub struct Worker {
    process: Process,
    line: Line,
    /// Whether it has yet to answer a request.
    is_busy: bool,
}

impl Worker {
    /// Call this on the main thread: the kernel ties the worker to the thread that started it.
    pub fn start(variables: &[(String, String)]) -> Result<Self> {
        let [line, theirs] = Line::pair()?;
        let mut command = this_program()?;
        // Whatever a plugin prints must stay out of our JSON.
        command.arg(COMMAND).stdout(io::stderr());
        command.envs(variables.iter().cloned());
        // On SIGTERM the shm provider removes its files.
        let process = Process::start(command, Some(theirs), libc::SIGTERM);
        Ok(Self {
            process: process.context("cannot start a worker process")?,
            line,
            is_busy: false,
        })
    }

    pub fn ask(&mut self, request: &Request) -> Result<()> {
        self.is_busy = true;
        self.line.say(request).or_else(|_| self.report_exit())
    }

    /// The answer to the last request, if it comes within `patience`.
    pub fn reply(&mut self, patience: Duration) -> Result<Option<Reply>> {
        if !self.line.is_ready(patience) {
            return Ok(None);
        }
        self.is_busy = false;
        self.line.hear().map(Some).or_else(|_| self.report_exit())
    }

    fn report_exit<T>(&mut self) -> Result<T> {
        let status = self.process.end(EXIT_GRACE)?;
        bail!("worker process {} ended ({status})", self.process.id())
    }

    /// Tells an idle worker to end, without waiting for it. A busy one would not hear.
    pub fn dismiss(&mut self) {
        self.line.hang_up();
        if self.is_busy {
            // Dropping the process tries again, and reports a failure.
            let _ = self.process.end(Duration::ZERO);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.dismiss();
        let _ = self.process.wait(EXIT_GRACE);
    }
}
