//! A process that is one rank of one contender, and runs what that rank asks of it.
//!
//! Each contender has its own set of these. A plugin reads its environment once, may crash, and
//! may start threads; none of that reaches the others. Between requests a worker sleeps.

mod handle;
mod provider;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fabwire::{Config, Engine};
use serde::{Deserialize, Serialize};

use super::contender::{Api, Contender};
use super::cores;
use super::link::{BareLink, EngineLink, Exchange, Link, PluginLink};
use super::memory::Memory;
use super::process::Line;
use super::traffic::{Communicator, Job, Outcome, Pair, Side, Spin};
use super::workload::Needs;
use crate::plugin::Plugin;
pub use handle::Worker;
pub use provider::EFA_DIRECT;

/// The hidden subcommand that runs a worker.
pub const COMMAND: &str = "bench-worker";

/// The rank keeps the real deadline.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3600);

/// What a rank sends to its worker. Every request gets one [`Reply`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Open(Assignment),
    /// What the worker at the wanted position gave as its [`Reply::Address`].
    PeerAddress(Vec<u8>),
    Run(Job),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub contender: Contender,
    pub needs: Needs,
    /// This worker's place among the contender's `workers`.
    pub position: usize,
    pub workers: usize,
    /// The CPU to keep to, and whether other workers need it at the same time.
    pub cpu: Option<usize>,
    pub shares_cpu: bool,
    /// The name of the device on which the other contenders run.
    pub device: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The address of a new link, and the position of the worker to which that will send.
    Address(Vec<u8>, usize),
    Ready(Connected),
    Done(Outcome),
    Failed(String),
}

/// What a worker runs on, once its links are up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Connected {
    pub description: String,
    /// What a plugin calls itself.
    pub plugin_name: Option<String>,
    /// `None` for a plugin that does not use the libfabric of this program.
    pub provider: Option<String>,
    /// The longest message that it can carry, if the run has longer ones.
    pub longest_message: Option<usize>,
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
    let line = Line::inherited().context("this command is started by `fabwire bench`")?;
    if let Ok(Request::Open(assignment)) = line.hear() {
        let server = Server { line, assignment };
        server.report(server.open());
    }
    Ok(ExitCode::SUCCESS)
}

/// The worker's own side of the line.
struct Server {
    line: Line,
    assignment: Assignment,
}

impl Server {
    fn open(&self) -> Result<()> {
        if let Some(cpu) = self.assignment.cpu {
            cores::pin(cpu).with_context(|| format!("cannot pin a worker to CPU {cpu}"))?;
        }
        let needs = self.assignment.needs;
        let memory = Memory::new(needs.largest, needs.room)?;
        let (plugin, name) = match &self.assignment.contender {
            Contender::Bare => {
                return self.serve(memory, None, |exchange| BareLink::open(memory, exchange));
            }
            Contender::Fabwire(variant) if variant.api == Api::Rust => {
                let engine = Engine::open(&Config::from_env()?)?;
                return self.serve(memory, None, |exchange| {
                    EngineLink::open(&engine, memory, exchange, CONNECT_TIMEOUT)
                });
            }
            Contender::Fabwire(_) => (Plugin::own(None)?, None),
            Contender::Plugin(choice) => {
                let plugin = Plugin::load(&choice.path, None)?;
                let name = plugin.name();
                (plugin, Some(name))
            }
        };
        let net = plugin.init()?;
        self.serve(memory, name, |exchange| {
            PluginLink::open(&net, &self.assignment.device, memory, exchange)
        })
    }

    /// Makes the links with `open`, and runs jobs on them until the rank hangs up.
    fn serve<L: Link>(
        &self,
        memory: Memory,
        plugin_name: Option<String>,
        open: impl Fn(Exchange) -> Result<L>,
    ) -> Result<()> {
        let it = &self.assignment;
        let link = |distance| open(&|address| self.exchange(address, distance));
        let links = |distances: &mut dyn Iterator<Item = usize>| -> Result<Vec<L>> {
            distances.map(link).collect()
        };
        let mut busy = links(&mut (1..=it.needs.reach))?;
        let idle = it.contender.variant().map_or(0, |it| it.idle_channels);
        let _idle = links(&mut std::iter::repeat_n(1, idle))?;
        self.line.say(&Reply::Ready(Connected {
            description: busy[0].description(),
            plugin_name,
            provider: provider::in_use(),
            longest_message: Some(busy[0].longest_message()).filter(|&len| len < it.needs.largest),
        }))?;

        let spin = Spin::new(it.shares_cpu);
        if it.needs.is_collective {
            let mut communicator = Communicator::new(busy, memory, spin, it.position, it.workers);
            self.run_jobs(|job| communicator.run(job));
        } else {
            let side = [Side::Initiator, Side::Responder][it.position];
            let mut pair = Pair::new(busy.swap_remove(0), memory, spin)?;
            self.run_jobs(|job| pair.run(job, side));
        }
        Ok(())
    }

    /// The links outlive a failure's report, or the peer's "closed" could hide the true cause.
    fn run_jobs(&self, mut run: impl FnMut(&Job) -> Result<Outcome>) {
        while let Ok(Request::Run(job)) = self.line.hear() {
            self.report(run(&job).and_then(|outcome| self.line.say(&Reply::Done(outcome))));
        }
    }

    /// Trades our address for that of the worker `distance` places after this one.
    fn exchange(&self, address: &[u8], distance: usize) -> Result<Vec<u8>> {
        let wanted = (self.assignment.position + distance) % self.assignment.workers;
        self.line.say(&Reply::Address(address.to_vec(), wanted))?;
        match self.line.hear()? {
            Request::PeerAddress(address) => Ok(address),
            other => bail!("expected the peer's address, and got {other:?}"),
        }
    }

    /// The rank reports the error. If it has gone, nobody is left to tell.
    fn report(&self, result: Result<()>) {
        if let Err(error) = result {
            let _ = self.line.say(&Reply::Failed(format!("{error:#}")));
        }
    }
}
