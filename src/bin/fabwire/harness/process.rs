//! Child processes that cannot outlive this one, and a line to talk to them.
//!
//! The tests and benchmarks include this file too, so it uses nothing else of the command.

use std::ffi::{c_int, c_ulong};
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{self, Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Undoes an ignored SIGCHLD, which some schedulers and daemons pass on to what they start. With
/// it the kernel would discard each child's exit status, and every wait would fail.
pub fn keep_exit_statuses() {
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// A command that runs this program again.
pub fn this_program() -> Result<Command> {
    let program = env::current_exe().context("cannot find the running program")?;
    Ok(Command::new(program))
}

/// A child process. Dropping it kills and reaps the child.
pub struct Process(Child);

impl Process {
    /// Starts `command` with `line` as its standard input, where [`Line::inherited`] finds it.
    ///
    /// The kernel sends `last_signal` to the child when the calling thread ends, however that
    /// happens. A child whose parent is gone already does not start.
    pub fn start(mut command: Command, line: Option<Line>, last_signal: c_int) -> io::Result<Self> {
        let parent = process::id();
        let tie = move || {
            // SAFETY: this option takes a signal number and touches no memory.
            if unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, last_signal as c_ulong) } != 0 {
                return Err(io::Error::last_os_error());
            }
            if parent_id() != parent {
                // With nobody to read an error, std would abort and leave a crash report.
                // SAFETY: it runs no code of ours.
                unsafe { libc::_exit(1) };
            }
            Ok(())
        };
        // SAFETY: the closure makes only system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(tie) };
        let socket = line.map(|line| OwnedFd::from(line.0.into_inner().into_inner()));
        command.stdin(socket.map_or_else(Stdio::null, Stdio::from));
        command.spawn().map(Self)
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// How it ended, if it does within `patience`.
    pub fn wait(&mut self, patience: Duration) -> io::Result<Option<ExitStatus>> {
        let start = Instant::now();
        while self.0.try_wait()?.is_none() && start.elapsed() < patience {
            thread::sleep(POLL_INTERVAL);
        }
        self.0.try_wait()
    }

    /// Gives it `grace` to end by itself, and then kills it.
    pub fn end(&mut self, grace: Duration) -> io::Result<ExitStatus> {
        if self.wait(grace)?.is_none() {
            remove_shared_memory(self.id());
            self.0.kill()?;
        }
        self.0.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Err(cause) = self.end(Duration::ZERO) {
            log::warn!("cannot end process {}: {cause}", self.id());
        }
    }
}

/// Removes the files that libfabric's shm provider would leave behind if `pid` were killed now.
pub fn remove_shared_memory(pid: u32) {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
    let paths = maps.lines().filter_map(|line| line.rsplit(' ').next());
    // It has its peers' files mapped too. Its own have its id in their names.
    let pid = pid.to_string();
    let is_own = |path: &&str| path.split(|c: char| !c.is_ascii_digit()).any(|n| n == pid);
    for path in paths
        .filter(|path| path.starts_with("/dev/shm/"))
        .filter(is_own)
    {
        let _ = fs::remove_file(path);
    }
}

/// Values to and from another process of this host, a line of JSON each.
pub struct Line(Mutex<BufReader<UnixStream>>);

impl Line {
    /// The two ends of a new line.
    pub fn pair() -> io::Result<[Self; 2]> {
        Ok(<[_; 2]>::from(UnixStream::pair()?).map(Self::new))
    }

    /// The line that this process was started with. It stays open until the process has ended.
    pub fn inherited() -> io::Result<Self> {
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.local_addr()?;
        Ok(Self::new(socket))
    }

    fn new(socket: UnixStream) -> Self {
        Self(Mutex::new(BufReader::new(socket)))
    }

    pub fn say(&self, value: &(impl Serialize + ?Sized)) -> Result<()> {
        let text = serde_json::to_string(value)? + "\n";
        let written = self.0.lock().get_mut().write_all(text.as_bytes());
        written.context("the other process has gone")
    }

    /// Waits for the next value.
    pub fn hear<T: DeserializeOwned>(&self) -> Result<T> {
        let mut text = String::new();
        // A process that ends with values unread resets the line, which is an end like any other.
        let _ = self.0.lock().read_line(&mut text);
        ensure!(text.ends_with('\n'), "the other process has gone");
        Ok(serde_json::from_str(&text)?)
    }

    /// Whether a value or the end of the line comes within `patience`. A signal cuts that short.
    pub fn is_ready(&self, patience: Duration) -> bool {
        let reader = self.0.lock();
        let mut watched = libc::pollfd {
            fd: reader.get_ref().as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        let millis = patience.as_millis().try_into().unwrap_or(c_int::MAX);
        // SAFETY: the pointer is to one live entry.
        !reader.buffer().is_empty() || unsafe { libc::poll(&mut watched, 1, millis) } > 0
    }

    /// Makes the other end's next [`Self::hear`] fail.
    pub fn hang_up(&self) {
        // It fails only if the other process has ended already.
        let _ = self.0.lock().get_ref().shutdown(Shutdown::Write);
    }
}
