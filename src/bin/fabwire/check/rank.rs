//! One process of a case: its line to the other rank, and what it tells the supervisor.

use std::fmt::Display;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::time::Duration;
use std::{fs, process, thread};

use anyhow::{Context, Result, anyhow};
use fabwire::internal::abi::HANDLE_LEN;

use super::Arguments;
use super::cases::Case;
use crate::harness::process::{Line, remove_shared_memory};
use crate::plugin::{Comm, Handle, Net, Plugin};

/// Sets our lines apart from whatever the plugin prints.
const MARK: &str = "fabwire-check:";

/// The kinds of line that a rank prints for the supervisor.
#[derive(Clone, Copy, Debug)]
pub enum Remark {
    /// What it is about to do, to explain a crash or a hang.
    Step,
    /// Something to show beside a pass.
    Note,
    /// The plugin's name, version and device, as JSON.
    Identity,
    /// It is about to kill itself, as its case asks.
    Dying,
    Passed,
    Skipped,
    Failed,
}

impl Remark {
    pub fn say(self, text: impl Display) {
        let text = format!("{text:#}").replace('\n', " ");
        // One write, on a line of its own even if the plugin left one unfinished.
        let _ = io::stdout().write_all(format!("\n{MARK}{self:?} {text}\n").as_bytes());
    }

    pub fn find_all(self, output: &str) -> impl Iterator<Item = &str> {
        let prefix = format!("{MARK}{self:?} ");
        output
            .lines()
            .filter_map(move |line| line.strip_prefix(&prefix))
    }

    pub fn is_absent_from(line: &str) -> bool {
        !line.is_empty() && !line.starts_with(MARK)
    }
}

pub struct Rank<'a> {
    arguments: &'a Arguments,
    line: Line,
    /// Whether this is rank 0, which is the one under test where the two differ.
    pub is_first: bool,
}

/// A comm that is only closed on request. A failing case leaves it alone, so that a second fault
/// of the plugin cannot hide the first.
pub struct End {
    pub comm: ManuallyDrop<Comm>,
    pub sends: bool,
}

/// Runs one rank of `case`, and exits.
pub fn run(arguments: &Arguments, case: &Case, number: usize) -> ! {
    let result = Line::inherited().map(|line| Rank {
        arguments,
        line,
        is_first: number == 0,
    });
    // The line stays open until the process has ended, which the other rank may wait for.
    match result
        .map_err(Into::into)
        .and_then(|rank| (case.run)(&rank))
    {
        Ok(()) => Remark::Passed.say(""),
        Err(error) => Remark::Failed.say(error),
    }
    Remark::Step.say("exiting");
    process::exit(0)
}

/// Ends this rank, because the case does not apply to the plugin.
pub fn skip(why: &str) -> ! {
    Remark::Skipped.say(why);
    process::exit(0)
}

/// Polls until `poll` gives something. The supervisor keeps the deadline.
pub fn until<T>(step: &str, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    Remark::Step.say(step);
    loop {
        match poll().with_context(|| format!("while {step}"))? {
            Some(value) => return Ok(value),
            None => thread::yield_now(),
        }
    }
}

impl Rank<'_> {
    pub fn load(&self) -> Result<Plugin> {
        Remark::Step.say("loading the plugin");
        self.arguments.load()
    }

    /// Loads the plugin and makes a communicator.
    pub fn init(&self) -> Result<Net> {
        let plugin = self.load()?;
        Remark::Step.say("in init");
        let net = plugin.init()?;
        anyhow::ensure!(net.devices()? > 0, "the plugin found no device");
        Ok(net)
    }

    pub fn tell(&self, bytes: &[u8]) -> Result<()> {
        self.line.say(bytes)
    }

    pub fn hear<const N: usize>(&self) -> Result<[u8; N]> {
        Remark::Step.say("waiting for the other rank");
        let bytes: Vec<u8> = self.line.hear()?;
        (bytes.try_into()).map_err(|_| anyhow!("the ranks are out of step"))
    }

    /// Takes what the other rank has told, if it has told anything.
    pub fn has_heard(&self) -> Result<bool> {
        let heard = (self.line.is_ready(Duration::ZERO)).then(|| self.line.hear::<Vec<u8>>());
        Ok(heard.transpose()?.is_some())
    }

    /// Waits for the other rank, and makes no call into the plugin meanwhile.
    pub fn meet(&self) -> Result<()> {
        self.tell(&[0])?;
        self.hear::<1>().map(drop)
    }

    pub fn wait_for_other_to_end(&self) {
        Remark::Step.say("waiting for the other rank to end");
        while self.line.hear::<Vec<u8>>().is_ok() {}
    }

    /// Makes one connection to the other rank, which must ask for the opposite direction.
    pub fn connect(&self, net: &Net, sends: bool) -> Result<End> {
        let comm = if sends {
            let mut handle = self.hear::<HANDLE_LEN>()?;
            until("connecting", || Ok(net.connect(0, &mut handle)?))?
        } else {
            let mut listener = net.listen(0)?;
            self.tell(&listener.handle)?;
            let comm = until("accepting", || Ok(listener.accept()?))?;
            listener.close()?;
            comm
        };
        // Whoever is done first falls silent, as in NCCL. The other must finish all the same.
        self.meet()?;
        Ok(End::new(comm, sends))
    }

    /// Tells this process's id, and returns the other's.
    pub fn swap_ids(&self) -> Result<i32> {
        self.tell(&process::id().to_le_bytes())?;
        self.hear().map(i32::from_le_bytes)
    }

    /// Ends this process as a crash would: the plugin gets no chance to say goodbye.
    pub fn die(&self) -> ! {
        Remark::Dying.say("");
        remove_shared_memory(process::id());
        loop {
            // SAFETY: it takes no pointer.
            unsafe { libc::raise(libc::SIGKILL) };
        }
    }
}

/// Freezes this process, the plugin's threads too, until the other rank resumes it.
pub fn stop() {
    // SAFETY: it takes no pointer.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// Runs `body` while the other rank, which is about to [`stop`], is stopped.
pub fn while_stopped<T>(peer: i32, body: impl FnOnce() -> Result<T>) -> Result<T> {
    until("waiting for the other rank to stop", || {
        let status = fs::read_to_string(format!("/proc/{peer}/status"))?;
        Ok(status.contains("State:\tT").then_some(()))
    })?;
    let result = body()?;
    // SAFETY: it takes no pointer.
    unsafe { libc::kill(peer, libc::SIGCONT) };
    Ok(result)
}

/// Connects `device` to itself from one thread, and returns the sending and the receiving end.
/// `handle` is where the handle is kept meanwhile.
pub fn connect_to_self(net: &Net, device: i32, handle: &mut Handle) -> Result<[End; 2]> {
    let mut listener = net.listen(device)?;
    *handle = listener.handle;
    Remark::Step.say("connecting to itself");
    let comms = listener.accept_and_connect(device, handle);
    let [sender, receiver] = comms.context("while connecting to itself")?;
    listener.close()?;
    Ok([End::new(sender, true), End::new(receiver, false)])
}

impl End {
    pub fn new(comm: Comm, sends: bool) -> Self {
        let comm = ManuallyDrop::new(comm);
        Self { comm, sends }
    }

    pub fn close(self) -> Result<()> {
        Remark::Step.say("closing a comm");
        Ok(ManuallyDrop::into_inner(self.comm).close()?)
    }
}

/// Closes the ends and finalises their communicator, without waiting for the other rank.
pub fn finish(net: Net, ends: impl IntoIterator<Item = End>) -> Result<()> {
    ends.into_iter().try_for_each(End::close)?;
    Remark::Step.say("in finalize");
    Ok(net.finalize()?)
}
