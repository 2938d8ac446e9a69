//! A worker process, as its rank sees it.

use std::io::{self, BufRead, BufReader};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};

use super::worker::{self, Reply, Request};
use crate::child::die_with_us;

/// How long a worker gets to close its channels and write its profile.
const EXIT_GRACE: Duration = Duration::from_secs(10);

/// A running worker. Dropping it ends the process, as does the death of this one.
pub struct Process {
    child: Child,
    socket: BufReader<UnixStream>,
    /// The start of a reply whose rest is still to come.
    line: Vec<u8>,
    /// Whether it has yet to answer a request.
    busy: bool,
}

impl Process {
    /// Call this on the main thread: the kernel ties the worker to the thread that started it.
    pub fn start(variables: &[(String, String)]) -> anyhow::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .arg(worker::COMMAND)
            .envs(variables.iter().cloned())
            .stdin(OwnedFd::from(theirs))
            // Whatever a plugin prints must stay out of our JSON.
            .stdout(io::stderr());
        die_with_us(&mut command, libc::SIGTERM);
        Ok(Self {
            child: command.spawn().context("cannot start a worker process")?,
            socket: BufReader::new(ours),
            line: Vec::new(),
            busy: false,
        })
    }

    pub fn ask(&mut self, request: &Request) -> anyhow::Result<()> {
        self.busy = true;
        worker::write_line(self.socket.get_ref(), request).or_else(|_| self.report_exit())
    }

    /// The answer to the last request, if it comes within `patience`.
    pub fn reply(&mut self, patience: Duration) -> anyhow::Result<Option<Reply>> {
        self.socket.get_ref().set_read_timeout(Some(patience))?;
        // `read_until` starts the timeout again after each signal, so the wait is a single read.
        if let Err(error) = self.socket.fill_buf()
            && let io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted = error.kind()
        {
            return Ok(None);
        }
        match self.socket.read_until(b'\n', &mut self.line) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Ok(_) if self.line.ends_with(b"\n") => {
                self.busy = false;
                let line = std::mem::take(&mut self.line);
                Ok(Some(serde_json::from_slice(&line)?))
            }
            _ => self.report_exit(),
        }
    }

    fn report_exit<T>(&mut self) -> anyhow::Result<T> {
        self.dismiss();
        self.reap();
        let status = self.child.wait()?;
        bail!("worker process {} ended ({status})", self.child.id())
    }

    /// Tells the worker to end, without waiting for it.
    pub fn dismiss(&mut self) {
        // A worker that has ended already has nothing left to be told.
        let _ = self.socket.get_ref().shutdown(Shutdown::Write);
        if self.busy && self.is_running() {
            // SIGKILL would leave the shm provider's files behind. A stopped process acts on
            // SIGTERM only once it is continued.
            for signal in [libc::SIGTERM, libc::SIGCONT] {
                // SAFETY: the child is not reaped, so the id is still its own.
                unsafe { libc::kill(self.child.id() as libc::pid_t, signal) };
            }
        }
    }

    fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    fn reap(&mut self) {
        let deadline = Instant::now() + EXIT_GRACE;
        while self.is_running() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        if self.child.kill().is_ok() {
            let _ = self.child.wait();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.dismiss();
        self.reap();
    }
}
