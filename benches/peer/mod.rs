//! A second process for a benchmark: the same executable, on loopback.

use std::error::Error;
use std::io::{self, BufRead, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use fabwire::{Config, Engine, Handle, Listener, Receiver, Sender};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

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
    listener: Listener,
    handle: Handle,
    child: Option<Child>,
}

impl Peer {
    /// Starts the peer, in which [`argument`] gives `argument`.
    pub fn start(engine: Engine, argument: usize) -> Result<Self> {
        let listener = engine.listen()?;
        let mut child = Command::new(std::env::current_exe()?)
            .env(PEER, argument.to_string())
            .arg(listener.handle().to_string())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = io::BufReader::new(child.stdout.take().ok_or("no pipe to the peer")?);
        let line = output.lines().next().ok_or("the peer did not start")??;
        Ok(Self {
            engine,
            listener,
            handle: line.parse()?,
            child: Some(child),
        })
    }

    /// Called in the peer, to reach the process that started it.
    pub fn answer(engine: Engine) -> Result<Self> {
        let listener = engine.listen()?;
        let handle = std::env::args().nth(1).ok_or("no handle")?.parse()?;
        writeln!(io::stdout(), "{}", listener.handle())?;
        Ok(Self {
            engine,
            listener,
            handle,
            child: None,
        })
    }

    /// A channel in each direction. Both processes call it.
    pub fn pair(&self) -> Result<(Sender, Receiver)> {
        let mut connecting = self.engine.connect(&self.handle)?;
        let receiver = self.listener.wait(TIMEOUT)?;
        Ok((connecting.wait(TIMEOUT)?, receiver))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // This ends the other process's receive, and with it that process.
        self.engine.close();
        if let Some(child) = &mut self.child {
            let _ = child.wait();
        }
    }
}
