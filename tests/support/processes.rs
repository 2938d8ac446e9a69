//! Runs one test as several processes, by starting the test binary again for that test alone.
//!
//! The test's own process only watches. So no role shares signal handlers, limits or sockets
//! with another test, and a crash or a hang is one failed test.

#![allow(dead_code, reason = "each test target uses a part of this")]

#[path = "../../src/bin/fabwire/harness/process.rs"]
mod harness;

use std::fmt::{Debug, Display};
use std::io::{Read, Seek};
use std::ops::Deref;
use std::path::Path;
use std::process::{self, Command, ExitStatus};
use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use harness::Process;

/// The deadline of every wait. Only a failing test reaches it, even under emulation.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The limit on a wait that the engine must bound. It is far below the default peer timeout, and
/// far above what a busy machine adds to a few seconds.
pub const BOUND: Duration = Duration::from_secs(15);

const ROLE: &str = "TEST_ROLE";
const TEST: &str = "TEST_NAME";

/// Not 0, which the test binary also gives when no test has the name.
const PASSED: i32 = 42;

/// Runs `main` in a process of its own, and `peer` in each [`Peer`] that it spawns. Call it
/// first thing in a test.
pub fn roles(main: impl FnOnce(), peer: impl FnOnce(Line)) {
    match env::var(ROLE).as_deref() {
        Ok("main") => main(),
        Ok(_) => peer(Line(harness::Line::inherited().unwrap())),
        Err(_) => return watch(),
    }
    exit()
}

/// Runs `main` in a process of its own.
pub fn alone(main: impl FnOnce()) {
    roles(main, |_| panic!("this test has no peer"));
}

/// Runs two processes with a line between them.
pub fn pair(main: impl FnOnce(&mut Peer), peer: impl FnOnce(&Line)) {
    roles(|| main(&mut Peer::spawn()), |line| peer(&line));
}

/// Ends this role as passed, and drops nothing.
pub fn exit() -> ! {
    process::exit(PASSED)
}

/// Polls until `is_done`.
#[track_caller]
pub fn until(what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !is_done() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

fn watch() {
    let mut log = tempfile::tempfile().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.stdout(log.try_clone().unwrap());
    command.stderr(log.try_clone().unwrap());
    let test = thread::current().name().unwrap().to_owned();
    let status = start(command, &test, "main", None)
        .wait(5 * PATIENCE)
        .unwrap();
    let mut output = Vec::new();
    log.rewind()
        .and_then(|()| log.read_to_end(&mut output))
        .unwrap();
    print!("{}", String::from_utf8_lossy(&output));
    assert_passed("the main role", status);
}

fn assert_passed(who: &str, status: Option<ExitStatus>) {
    let status = status.unwrap_or_else(|| panic!("{who} hangs"));
    assert!(status.code() == Some(PASSED), "{who} ended with {status}");
}

fn start(mut command: Command, test: &str, role: &str, line: Option<harness::Line>) -> Process {
    command.args([test, "--exact", "--nocapture", "--quiet"]);
    command.env(ROLE, role).env(TEST, test);
    Process::start(command, line, libc::SIGKILL).unwrap()
}

/// Values to and from another role, as text.
pub struct Line(harness::Line);

impl Line {
    /// Sends one value.
    #[track_caller]
    pub fn say(&self, value: impl Display) {
        self.0.say(&value.to_string()).unwrap();
    }

    /// Waits for one value.
    #[track_caller]
    pub fn hear<T: FromStr<Err: Debug>>(&self) -> T {
        until("the other role speaks", || self.0.is_ready(PATIENCE));
        self.0.hear::<String>().unwrap().parse().unwrap()
    }

    /// Returns once both sides have reached the step of this name.
    #[track_caller]
    pub fn meet(&self, step: &str) {
        self.say(step);
        assert_eq!(self.hear::<String>(), step);
    }
}

/// A process in the peer role. Dropping it checks that it passed, unless it was killed.
///
/// Spawn peers before opening an engine: libfabric's sockets are inherited across `exec`.
pub struct Peer {
    line: Line,
    process: Process,
    was_killed: bool,
}

impl Peer {
    /// Starts one on this host.
    pub fn spawn() -> Self {
        Self::spawn_with(|binary| Command::new(binary))
    }

    /// Starts one with the command that `launch` makes to run the given binary.
    pub fn spawn_with(launch: impl FnOnce(&Path) -> Command) -> Self {
        let [ours, theirs] = harness::Line::pair().unwrap();
        let command = launch(&env::current_exe().unwrap());
        Self {
            line: Line(ours),
            process: start(command, &env::var(TEST).unwrap(), "peer", Some(theirs)),
            was_killed: false,
        }
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Kills it with no warning.
    pub fn kill(&mut self) {
        self.was_killed = true;
        self.process.end(Duration::ZERO).unwrap();
    }

    /// Freezes it, and returns when it is frozen.
    pub fn stop(&self) {
        self.signal(libc::SIGSTOP);
        let status = format!("/proc/{}/status", self.pid());
        until("the peer stops", || {
            fs::read_to_string(&status).unwrap().contains("State:\tT")
        });
    }

    /// Lets it go on.
    pub fn resume(&self) {
        self.signal(libc::SIGCONT);
    }

    fn signal(&self, signal: i32) {
        assert!(!self.was_killed);
        // SAFETY: the child is not reaped yet, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.pid() as i32, signal) }, 0);
    }

    /// Whether its process has ended.
    pub fn has_ended(&mut self) -> bool {
        self.process.wait(Duration::ZERO).unwrap().is_some()
    }

    /// Waits for it to end, and checks that it passed.
    pub fn finish(&mut self) {
        assert_passed("the peer", self.process.wait(PATIENCE).unwrap());
    }
}

impl Deref for Peer {
    type Target = Line;

    fn deref(&self) -> &Line {
        &self.line
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if thread::panicking() {
            // Its failure may be the cause of ours, and a crash prints nothing.
            let status = self.process.wait(Duration::from_millis(200));
            eprintln!("peer {}: {status:?}", self.pid());
        } else if !self.was_killed {
            self.finish();
        }
    }
}
