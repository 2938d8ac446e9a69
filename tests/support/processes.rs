//! Runs one test as several processes, by starting the test binary again for that test alone.
//!
//! The test's own process only watches. So no role shares signal handlers, limits or sockets
//! with another test, and a crash or a hang is one failed test.

#![allow(dead_code, reason = "each test target uses a part of this")]

use std::fmt::{Debug, Display};
use std::io::{self, Read, Seek, Write};
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Child, Command, ExitStatus};
use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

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
        Ok(_) => peer(Line::new(
            io::stdin().as_fd().try_clone_to_owned().unwrap().into(),
        )),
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
    let status = Process::start(command, &test, "main").wait(5 * PATIENCE);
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

/// A child that is killed and reaped when dropped, and dies with the thread that started it.
struct Process(Child);

impl Process {
    fn start(mut command: Command, test: &str, role: &str) -> Self {
        command.args([test, "--exact", "--nocapture", "--quiet"]);
        command.env(ROLE, role).env(TEST, test);
        // SAFETY: prctl is safe to call between fork and exec.
        unsafe {
            command.pre_exec(
                || match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
                    0 => Ok(()),
                    _ => Err(io::Error::last_os_error()),
                },
            );
        }
        Self(command.spawn().unwrap())
    }

    fn wait(&mut self, timeout: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + timeout;
        while self.0.try_wait().unwrap().is_none() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
        self.0.try_wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
        // The shm provider leaves its files behind when a process is killed.
        let prefix = format!("{}:", self.0.id());
        for entry in fs::read_dir("/dev/shm").into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

/// Lines of text to and from another role, over a Unix socket.
pub struct Line(UnixStream);

impl Line {
    fn new(socket: UnixStream) -> Self {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(socket)
    }

    /// Sends one value.
    #[track_caller]
    pub fn say(&self, value: impl Display) {
        let line = format!("{value}\n");
        (&self.0)
            .write_all(line.as_bytes())
            .expect("the other role listens");
    }

    /// Waits for one value.
    #[track_caller]
    pub fn hear<T: FromStr<Err: Debug>>(&self) -> T {
        let (mut line, mut byte) = (Vec::new(), [0]);
        while byte != *b"\n" {
            (&self.0)
                .read_exact(&mut byte)
                .expect("the other role speaks");
            line.push(byte[0]);
        }
        String::from_utf8(line).unwrap().trim_end().parse().unwrap()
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
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut command = launch(&env::current_exe().unwrap());
        command.stdin(OwnedFd::from(theirs));
        Self {
            line: Line::new(ours),
            process: Process::start(command, &env::var(TEST).unwrap(), "peer"),
            was_killed: false,
        }
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    /// Kills it with no warning.
    pub fn kill(&mut self) {
        self.was_killed = true;
        self.process.0.kill().unwrap();
        self.process.wait(PATIENCE).expect("SIGKILL ends a process");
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
        self.process.wait(Duration::ZERO).is_some()
    }

    /// Waits for it to end, and checks that it passed.
    pub fn finish(&mut self) {
        assert_passed("the peer", self.process.wait(PATIENCE));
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
