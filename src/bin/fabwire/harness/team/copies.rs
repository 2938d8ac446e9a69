//! The other ranks as copies of this process, on this host.

use std::process::Stdio;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, bail};
use fabwire::bootstrap::{Job, Server, Worker};

use super::invitation;
use crate::harness::process::{Process, this_program};

/// How long the copies get to end by themselves, and so to remove their shared memory.
const GRACE: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The variable that tells a copy from a rank that someone else started.
const MARK: &str = "_FABWIRE_COPY";

/// Ranks 1 and up. Dropping it reaps them.
pub struct Copies(Vec<Process>);

impl Copies {
    pub fn start(server: &Server, token: &str, ranks: usize) -> anyhow::Result<Self> {
        let address = server.address().to_string();
        let mut copies = Self(Vec::new());
        for rank in 1..ranks {
            let mut command = this_program()?;
            command
                .args(invitation::arguments(env::args_os(), &address, rank, ranks))
                .envs([("FABWIRE_BOOTSTRAP_TOKEN", token), (MARK, "1")])
                .stdout(Stdio::null());
            let child = Process::start(command, None, libc::SIGKILL);
            let child = child.with_context(|| format!("cannot start rank {rank}"))?;
            copies.0.push(child);
        }
        Ok(copies)
    }

    /// Joins `job`, but gives up as soon as a copy has ended, since it will never come.
    pub fn watch(&mut self, job: Job) -> anyhow::Result<Worker> {
        let (sender, joined) = mpsc::channel();
        thread::spawn(move || sender.send(job.join()).is_ok());
        loop {
            match joined.recv_timeout(POLL_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => {}
                outcome => return Ok(outcome??),
            }
            for (rank, child) in (1..).zip(&mut self.0) {
                if let Some(status) = child.wait(Duration::ZERO)? {
                    bail!("rank {rank} ended before it joined ({status})");
                }
            }
        }
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        let deadline = Instant::now() + GRACE;
        for child in &mut self.0 {
            // Dropping it kills one that is left.
            let _ = child.wait(deadline.saturating_duration_since(Instant::now()));
        }
    }
}

pub fn is_copy() -> bool {
    env::var_os(MARK).is_some()
}
