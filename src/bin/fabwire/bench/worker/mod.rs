//! A process that is one end of one contender, and runs what its rank asks of it.
//!
//! Each contender has its own pair of these. A plugin reads its environment once, may crash, and
//! may start threads; none of that reaches the others. Between requests a worker sleeps.

mod bare;
mod driver;
mod engine;
mod memory;
mod plugin;
mod provider;

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::contender::{Api, Contender};
use super::cores::{self, Placement};
use super::workload::Workload;
use crate::plugin::Plugin;
use bare::BareLink;
use driver::{Driver, Link};
use engine::EngineLink;
use memory::Memory;
use plugin::PluginLink;
pub use provider::EFA_DIRECT;

/// The hidden subcommand that runs a worker.
pub const COMMAND: &str = "bench-worker";

/// The two ends of a contender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Side {
    /// Sends first, and keeps the time.
    Initiator,
    Responder,
}

/// What a rank sends to its worker, a line of JSON each. Every request gets one [`Reply`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Open(Assignment),
    /// What the other end gave as its [`Reply::Address`].
    PeerAddress(Vec<u8>),
    Run(Job),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub contender: Contender,
    pub side: Side,
    pub placement: Placement,
    /// The name of the device on which the others run.
    pub device: String,
    /// The longest message of any job.
    pub largest: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub workload: Workload,
    pub warm_up: u64,
    pub iterations: u64,
    /// Check every payload, and not only those that are left in the buffers at the end.
    pub checks_each: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Address(Vec<u8>),
    Ready(Connected),
    Done(Outcome),
    Failed(String),
}

/// What a worker runs on, once its link is up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Connected {
    pub description: String,
    /// `None` for a plugin that does not use the libfabric of this program.
    pub provider: Option<String>,
    /// The longest message that it can carry, if the run has longer ones.
    pub longest_message: Option<usize>,
}

/// What one end saw of the timed part of a job.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub elapsed: Duration,
    /// Of the initiator's single messages, where they can be timed.
    pub median_and_p99: Option<[Duration; 2]>,
    pub counters: Option<Counters>,
}

/// What an engine has sent.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Counters {
    pub eager: u64,
    pub rendezvous: u64,
    pub packets: u64,
    pub writes: u64,
}

impl Counters {
    fn since(self, before: Self) -> Self {
        Self {
            eager: self.eager - before.eager,
            rendezvous: self.rendezvous - before.rendezvous,
            packets: self.packets - before.packets,
            writes: self.writes - before.writes,
        }
    }
}

pub fn write_line(mut socket: &UnixStream, message: &impl Serialize) -> Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    Ok(socket.write_all(line.as_bytes())?)
}

/// The socket to this worker's rank.
struct Control(BufReader<UnixStream>);

impl Control {
    /// `None` when the rank has dismissed us.
    fn request(&mut self) -> Result<Option<Request>> {
        let mut line = String::new();
        match self.0.read_line(&mut line)? {
            0 => Ok(None),
            _ => Ok(Some(serde_json::from_str(&line)?)),
        }
    }

    fn reply(&self, reply: &Reply) -> Result<()> {
        write_line(self.0.get_ref(), reply)
    }

    /// Trades our address for that of the other end.
    fn exchange(&mut self, address: &[u8]) -> Result<Vec<u8>> {
        self.reply(&Reply::Address(address.to_vec()))?;
        match self.request()? {
            Some(Request::PeerAddress(address)) => Ok(address),
            other => bail!("expected the peer's address, and got {other:?}"),
        }
    }

    /// The rank reports the error. If it has gone, nobody is left to tell.
    fn report(&self, result: Result<()>) {
        if let Err(error) = result {
            let _ = self.reply(&Reply::Failed(format!("{error:#}")));
        }
    }
}

pub fn run() -> Result<ExitCode> {
    // Errors go to the rank, which has also warned of anything odd in the environment.
    log::set_max_level(log::LevelFilter::Off);
    // SAFETY: neither action runs code of ours.
    unsafe {
        // Debian's libfabric links PSM, whose handlers call `exit` in the middle of a poll.
        libc::signal(libc::SIGINT, libc::SIG_DFL);
        libc::signal(libc::SIGTERM, libc::SIG_DFL);
        // A hang-up ends our rank, and so sends us SIGTERM, on which shm removes its files.
        libc::signal(libc::SIGHUP, libc::SIG_IGN);
    }
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let misuse = "this command is started by `fabwire bench`";
    socket.local_addr().context(misuse)?;
    let mut control = Control(BufReader::new(socket));
    if let Some(Request::Open(assignment)) = control.request()? {
        let result = open(&mut control, &assignment);
        control.report(result);
    }
    Ok(ExitCode::SUCCESS)
}

fn open(control: &mut Control, assignment: &Assignment) -> Result<()> {
    let cpu = assignment.placement.cpus[assignment.side as usize];
    cores::pin(cpu).with_context(|| format!("cannot pin a worker to CPU {cpu}"))?;
    let memory = &Memory::new(assignment.largest)?;
    let (plugin, idle_channels) = match &assignment.contender {
        Contender::Bare => {
            let link = BareLink::open(control, memory)?;
            return serve(control, link, memory, assignment);
        }
        Contender::Fabwire(variant) if variant.api == Api::Rust => {
            let link = EngineLink::open(control, memory, variant.idle_channels)?;
            return serve(control, link, memory, assignment);
        }
        Contender::Fabwire(variant) => (Plugin::own(None)?, variant.idle_channels),
        Contender::Plugin(choice) => (Plugin::load(&choice.path, None)?, 0),
    };
    let link = PluginLink::open(control, memory, &plugin, &assignment.device, idle_channels)?;
    serve(control, link, memory, assignment)
}

fn serve(
    control: &mut Control,
    link: impl Link,
    memory: &Memory,
    assignment: &Assignment,
) -> Result<()> {
    control.reply(&Reply::Ready(Connected {
        description: link.description(),
        provider: provider::in_use(),
        longest_message: Some(link.longest_message()).filter(|&len| len < assignment.largest),
    }))?;
    let shares_cpu = assignment.placement.shares_cpu();
    let mut driver = Driver::new(link, memory, assignment.side, shares_cpu)?;
    while let Some(Request::Run(job)) = control.request()? {
        // The link outlives the report, or the peer's "closed" could hide the true cause.
        let result = driver.run(&job);
        control.report(result.and_then(|outcome| control.reply(&Reply::Done(outcome))));
    }
    Ok(())
}
