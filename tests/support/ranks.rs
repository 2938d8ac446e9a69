//! Runs the command and the examples as the ranks of a job, and reads what they print.

#![allow(dead_code, reason = "each test target uses a part of this")]

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

pub const FABWIRE: &str = env!("CARGO_BIN_EXE_fabwire");
/// Options for the shortest run that still does everything once.
pub const QUICK: &str = "--rounds 1 --iterations 2 --json";

/// Only a hang takes this long.
pub const DEADLINE: Duration = Duration::from_secs(180);

pub fn example(name: &str) -> PathBuf {
    let path = Path::new(FABWIRE).with_file_name("examples").join(name);
    assert!(path.exists(), "run `cargo build --examples` first");
    path
}

/// The plugin, which cargo builds with the command.
pub fn own_library() -> String {
    let library = Path::new(FABWIRE).with_file_name("deps/libfabwire.so");
    library.display().to_string()
}

/// The processes that the main thread of `pid` has started, the oldest first.
pub fn children(pid: u32) -> Vec<u32> {
    let list = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
    let list = list.unwrap_or_default();
    list.split_whitespace().flat_map(str::parse).collect()
}

/// Keeps a command's traffic on tcp over loopback.
pub fn on_loopback(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.envs([("FABWIRE_PROVIDER", "tcp"), ("FABWIRE_DEVICES", "=lo")]);
    command
}

pub fn fabwire(arguments: &str) -> Command {
    let mut command = on_loopback(FABWIRE);
    command.args(arguments.split_whitespace());
    command
}

/// A running process whose output is read as it comes. Dropping it kills the process.
pub struct Process {
    child: Child,
    pub stdout: Lines,
    pub stderr: Lines,
}

pub struct Lines(Receiver<String>);

pub struct Ended {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let piped = command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = piped.stdin(Stdio::null()).spawn();
        let mut child = child.unwrap_or_else(|cause| panic!("cannot start {command:?}: {cause}"));
        Self {
            stdout: Lines::new(child.stdout.take().unwrap()),
            stderr: Lines::new(child.stderr.take().unwrap()),
            child,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
    }

    /// Waits until it has ended, and so has every process that shares its output.
    pub fn end(mut self) -> Ended {
        Ended {
            stdout: self.stdout.rest(),
            stderr: self.stderr.rest(),
            status: self.child.wait().unwrap(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

impl Lines {
    fn new(pipe: impl Read + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::channel();
        let mut lines = BufReader::new(pipe).lines().map_while(Result::ok);
        thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
        Self(receiver)
    }

    fn all(&self) -> impl Iterator<Item = String> {
        let deadline = Instant::now() + DEADLINE;
        std::iter::from_fn(move || {
            let left = deadline.checked_duration_since(Instant::now());
            match self.0.recv_timeout(left.expect("it did not come in time")) {
                Err(mpsc::RecvTimeoutError::Timeout) => panic!("the process hangs"),
                line => line.ok(),
            }
        })
    }

    /// Skips to the next line that holds `words`.
    #[track_caller]
    pub fn find(&self, words: &str) -> String {
        let mut skipped = Vec::new();
        for line in self.all() {
            if line.contains(words) {
                return line;
            }
            skipped.push(line);
        }
        panic!("no line holds {words:?}: {skipped:#?}")
    }

    fn rest(&self) -> String {
        self.all().map(|line| line + "\n").collect()
    }
}

impl Ended {
    /// The standard output of a success.
    #[track_caller]
    pub fn output(self) -> String {
        assert!(self.status.success(), "{}: {}", self.status, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn assert_failed(self, words: &str) {
        assert_eq!(self.status.code(), Some(1), "{}", self.stderr);
        assert!(self.stderr.contains(words), "{}", self.stderr);
    }
}

pub fn run(command: &mut Command) -> Ended {
    Process::start(command).end()
}

/// The output of rank 0, once all have succeeded and the others have printed nothing.
pub fn output_of_rank_zero(ranks: impl IntoIterator<Item = Process>) -> String {
    let started: Vec<_> = ranks.into_iter().collect();
    let mut outputs: Vec<_> = started.into_iter().map(|it| it.end().output()).collect();
    assert_eq!(outputs[1..].concat(), "");
    outputs.remove(0)
}

/// Fails unless `text` is exactly one JSON document.
#[track_caller]
pub fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|cause| panic!("{cause}: {text}"))
}

/// Starts `fabwire bootstrap`, and returns it with its address.
pub fn serve(command: &mut Command) -> (Process, String) {
    let server = Process::start(command);
    let line = server.stdout.find("listening on ");
    (server, line.rsplit(' ').next().unwrap().to_owned())
}

/// What `examples/ring.rs` prints.
pub fn greetings(ranks: usize) -> String {
    let line = |rank| {
        let from = (rank + ranks - 1) % ranks;
        format!("rank {rank} of {ranks} got: hello from rank {from}\n")
    };
    (0..ranks).map(line).collect()
}
