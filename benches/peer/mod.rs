//! A second process for a benchmark: the same executable, on loopback.

#[path = "../../src/bin/fabwire/harness/process.rs"]
#[allow(dead_code, reason = "the command uses all of it")]
mod harness;

use std::time::Duration;

pub use anyhow::Result;
use fabwire::{Config, Engine, Receiver, Sender};
use harness::{Line, Process};

pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Holds the number that the peer was started with.
const PEER: &str = "BENCHMARK_PEER";

/// An engine on loopback, unless the environment chooses another fabric.
pub fn open(config: Config) -> Result<Engine> {
    let choices = ["FABWIRE_DEVICES", "FABWIRE_PROVIDER", "FI_PROVIDER"];
    let is_chosen = choices.iter().any(|name| std::env::var_os(name).is_some());
    let config = if is_chosen {
        config
    } else {
        config.devices("=lo")
    };
    Ok(Engine::open(&config)?)
}

/// The number given to [`Peer::start`], if this process is a peer.
pub fn argument() -> Option<usize> {
    std::env::var(PEER).ok()?.parse().ok()
}

/// One process's end of the connection to the other. Dropping it ends both.
pub struct Peer {
    pub engine: Engine,
    line: Line,
    child: Option<Process>,
}

impl Peer {
    /// Starts the peer, in which [`argument`] gives `argument`.
    pub fn start(engine: Engine, argument: usize) -> Result<Self> {
        let [line, theirs] = Line::pair()?;
        let mut command = harness::this_program()?;
        command.env(PEER, argument.to_string());
        let child = Some(Process::start(command, Some(theirs), libc::SIGKILL)?);
        Ok(Self {
            engine,
            line,
            child,
        })
    }

    /// Called in the peer, to reach the process that started it.
    pub fn answer(engine: Engine) -> Result<Self> {
        let (line, child) = (Line::inherited()?, None);
        Ok(Self {
            engine,
            line,
            child,
        })
    }

    /// A channel in each direction. Both processes call it.
    pub fn pair(&self) -> Result<(Sender, Receiver)> {
        let listener = self.engine.listen()?;
        self.line.say(&listener.handle().to_string())?;
        let mut connecting = self.engine.connect(&self.line.hear::<String>()?.parse()?)?;
        let receiver = listener.wait(TIMEOUT)?;
        Ok((connecting.wait(TIMEOUT)?, receiver))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // This ends the other process's receive, and with it that process.
        self.engine.close();
        if let Some(child) = &mut self.child {
            let _ = child.wait(TIMEOUT);
        }
    }
}
