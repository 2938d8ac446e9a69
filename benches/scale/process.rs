//! Copies of this program, each in one role, with a socket to the process that started it.

#[path = "../../src/bin/fabwire/harness/process.rs"]
#[allow(dead_code, reason = "the command uses all of it")]
mod harness;

use std::env;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub use harness::Line;

const ROLE: &str = "BENCHMARK_ROLE";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// One communicator with many peers. It is measured.
    Hub,
    /// Many communicators, each with one peer.
    Peers,
    /// Many communicators too, but these are measured.
    Communicators,
    /// One communicator that aborts many comms. It is measured.
    Aborter,
    /// The other end of those comms.
    Bystander,
}

/// This process's role and its line, if another copy started it.
pub fn role() -> Result<Option<(Role, Line)>> {
    let Ok(role) = env::var(ROLE) else {
        return Ok(None);
    };
    Ok(Some((serde_json::from_str(&role)?, Line::inherited()?)))
}

/// A copy of this program. Dropping it kills the copy.
pub struct Process {
    pub line: Line,
    child: harness::Process,
}

impl Process {
    pub fn start(role: Role) -> Result<Self> {
        let [line, theirs] = Line::pair()?;
        let mut command = harness::this_program()?;
        command.env(ROLE, serde_json::to_string(&role)?);
        command.envs([("FABWIRE_PROVIDER", "tcp"), ("FABWIRE_DEVICES", "=lo")]);
        if role == Role::Peers {
            // These are not measured, and 1,000 of them must fit a small machine.
            command.env("FI_TCP_MAX_RX_SIZE", "256");
        }
        let child = harness::Process::start(command, Some(theirs), libc::SIGKILL)?;
        Ok(Self { line, child })
    }

    /// Waits for its end, which must be a success.
    pub fn finish(mut self) -> Result<()> {
        let status = self.child.end(Duration::MAX)?;
        ensure!(status.success(), "a scenario failed ({status})");
        Ok(())
    }
}
