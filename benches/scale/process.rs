//! Copies of this program, each in one role, with a socket to the process that started it.

use std::cell::RefCell;
use std::env;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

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
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    Ok(Some((
        serde_json::from_str(&role)?,
        Line::new(socket.into()),
    )))
}

/// Values to and from another process, a line of JSON each.
pub struct Line(RefCell<BufReader<UnixStream>>);

impl Line {
    fn new(socket: UnixStream) -> Self {
        Self(RefCell::new(BufReader::new(socket)))
    }

    pub fn say(&self, value: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string(value)? + "\n";
        Ok(self.0.borrow_mut().get_mut().write_all(text.as_bytes())?)
    }

    pub fn hear<T: DeserializeOwned>(&self) -> Result<T> {
        let mut text = String::new();
        self.0.borrow_mut().read_line(&mut text)?;
        ensure!(!text.is_empty(), "another process of the benchmark ended");
        Ok(serde_json::from_str(&text)?)
    }
}

/// A copy of this program. Dropping it kills the copy.
pub struct Process {
    pub line: Line,
    child: Child,
}

impl Process {
    pub fn start(role: Role) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(env::current_exe()?);
        command.env(ROLE, serde_json::to_string(&role)?);
        command.envs([("FABWIRE_PROVIDER", "tcp"), ("FABWIRE_DEVICES", "=lo")]);
        if role == Role::Peers {
            // These are not measured, and 1,000 of them must fit a small machine.
            command.env("FI_TCP_MAX_RX_SIZE", "256");
        }
        Ok(Self {
            child: command.stdin(OwnedFd::from(theirs)).spawn()?,
            line: Line::new(ours),
        })
    }

    /// Waits for its end, which must be a success.
    pub fn finish(mut self) -> Result<()> {
        let status = self.child.wait()?;
        ensure!(status.success(), "a scenario failed ({status})");
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
