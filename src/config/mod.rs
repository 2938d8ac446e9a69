//! Settings: the builder, and the same values read from the environment.

mod device_filter;
mod environment;
mod parse;
mod table;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

pub(crate) use device_filter::DeviceFilter;
pub(crate) use environment::unwrapped;
pub use environment::{misread_variables, variable};
#[cfg(feature = "cli")]
pub use parse::{parse_duration, parse_eager_max_size, parse_size, parse_timeout};
use table::SETTINGS;

use crate::error::Result;

/// The largest eager limit, in payload bytes.
pub const MAX_EAGER_SIZE: usize = 1 << 20;

const DEFAULT_EAGER_MAX_SIZE: usize = 8192;
const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_STALL_WARNING: Duration = Duration::from_secs(120);
const DEFAULT_STATS_INTERVAL: Duration = Duration::from_secs(5);

/// The most endpoints that one engine spreads its traffic over.
pub(crate) const MAX_RAILS: usize = 4;

/// The settings of an engine. It is its own builder.
///
/// A value that is out of range is never clamped: it is an error when the settings are used.
///
/// ```
/// # fn main() -> fabwire::Result<()> {
/// // What the user set, but with eager off.
/// let config = fabwire::Config::from_env()?.eager_max_size(0);
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Config {
    values: Values,
    /// One for each row of [`SETTINGS`].
    sources: [Source; SETTINGS.len()],
}

/// The values of a [`Config`], each described by its row of the settings table.
#[derive(Clone)]
pub struct Values {
    /// In payload bytes. 0 turns eager off.
    pub eager_max_size: usize,
    /// A libfabric provider's name.
    pub provider: Option<String>,
    /// A list in the syntax of `NCCL_SOCKET_IFNAME`.
    pub devices: Option<String>,
    /// From 1 to 4.
    pub rails: Option<usize>,
    /// `None` is never.
    pub peer_timeout: Option<Duration>,
    /// `None` is never.
    pub stall_warning: Option<Duration>,
    /// Whether to do without remote CQ data even where it works.
    pub force_write_done: bool,
    /// `None` leaves it to the provider and the platform.
    pub ordered_writes: Option<bool>,
    /// With `%h`, `%p` and `%r` not yet expanded. `Some` turns profiling on.
    pub stats_file: Option<PathBuf>,
    /// The time between two writes of the stats file.
    pub stats_interval: Duration,
    /// `HOST:PORT`.
    pub bootstrap: Option<String>,
    /// A secret: never print it.
    pub bootstrap_token: Option<String>,
}

impl Default for Values {
    fn default() -> Self {
        Self {
            eager_max_size: DEFAULT_EAGER_MAX_SIZE,
            provider: None,
            devices: None,
            rails: None,
            peer_timeout: Some(DEFAULT_PEER_TIMEOUT),
            stall_warning: Some(DEFAULT_STALL_WARNING),
            force_write_done: false,
            ordered_writes: None,
            stats_file: None,
            stats_interval: DEFAULT_STATS_INTERVAL,
            bootstrap: None,
            bootstrap_token: None,
        }
    }
}

/// Where a setting's value came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    /// Nobody set it.
    #[default]
    Default,
    /// The environment variable of this name.
    Variable(&'static str),
    /// A builder method.
    Builder,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Variable(name) => write!(f, "${name}"),
            Self::Builder => f.write_str("set by the program"),
        }
    }
}

impl Config {
    /// The defaults, whatever the `FABWIRE_*` variables say.
    pub fn new() -> Self {
        Self::default()
    }

    /// The defaults, changed by the `FABWIRE_*` variables. An empty variable counts as unset.
    ///
    /// The first call logs a warning for each `FABWIRE_*` name that is not a setting.
    ///
    /// # Errors
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) names the variable, its value and what
    /// is allowed.
    pub fn from_env() -> Result<Self> {
        environment::warn_of_unknown_names();
        Self::from_lookup(std::env::var_os)
    }

    /// The longest message that is sent eagerly, in payload bytes: at most 1 MiB, and 8192 by
    /// default. 0 turns eager off, for empty messages too.
    ///
    /// An eager send does not wait for its receive. It costs a copy, and memory at the receiver.
    pub fn eager_max_size(mut self, bytes: usize) -> Self {
        self.values.eager_max_size = bytes;
        self.built(table::EAGER_MAX_SIZE)
    }

    /// The libfabric provider, such as `tcp` or `verbs;ofi_rxm`. By default RDMA providers come
    /// before tcp.
    pub fn provider(mut self, name: &str) -> Self {
        self.values.provider = Some(name.to_owned());
        self.built(table::PROVIDER)
    }

    /// The devices that may be used, in the syntax of `NCCL_SOCKET_IFNAME`: `eth,ib` for names
    /// that start so, `=eth0` for an exact name, and `^docker` or `^=eth0` to exclude.
    pub fn devices(mut self, list: &str) -> Self {
        self.values.devices = Some(list.to_owned());
        self.built(table::DEVICES)
    }

    /// How many endpoints, from 1 to 4, carry an engine's traffic. Each takes the next
    /// nearest NIC; when the devices run out they are used again.
    pub fn rails(mut self, count: usize) -> Self {
        self.values.rails = Some(count);
        self.built(table::RAILS)
    }

    /// How long a peer may stay silent before its channels fail: from 100 ms to 24 hours, and
    /// 30 s by default. `None` and zero mean never.
    ///
    /// A live peer is not silent, even while it makes no call.
    pub fn peer_timeout(mut self, timeout: Option<Duration>) -> Self {
        self.values.peer_timeout = timeout.filter(|timeout| !timeout.is_zero());
        self.built(table::PEER_TIMEOUT)
    }

    /// How long a request may stay open before a warning says what it waits for: from 100 ms to
    /// 24 hours, and 2 minutes by default. `None` and zero mean never. The request goes on.
    ///
    /// A server that keeps receives posted for quiet clients should turn this off.
    pub fn stall_warning(mut self, after: Option<Duration>) -> Self {
        self.values.stall_warning = after.filter(|after| !after.is_zero());
        self.built(table::STALL_WARNING)
    }

    /// Where the process keeps its stats file, for `fabwire status` and `fabwire tune`. `%h`
    /// stands for the host's name, `%p` for the process id and `%r` for the rank.
    ///
    /// Engines with the same path share the file. If it cannot be written, the first of them fails
    /// to open with [`ErrorKind::Config`](crate::ErrorKind::Config). A full disk is only a warning.
    pub fn stats_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.values.stats_file = Some(path.into());
        self.built(table::STATS_FILE)
    }

    /// The time between two writes of the stats file: from 100 ms to 24 hours, and 5 s by default.
    pub fn stats_interval(mut self, interval: Duration) -> Self {
        self.values.stats_interval = interval;
        self.built(table::STATS_INTERVAL)
    }

    /// Ends each rendezvous with a "done" message, as on providers without usable remote CQ
    /// data. It costs a round trip, and is meant for tests and for suspect providers.
    pub fn force_write_done(mut self, force: bool) -> Self {
        self.values.force_write_done = force;
        self.built(table::FORCE_WRITE_DONE)
    }

    /// Where the workers of a job meet, as `HOST:PORT`. See [`bootstrap`](crate::bootstrap).
    pub fn bootstrap(mut self, address: &str) -> Self {
        self.values.bootstrap = Some(address.to_owned());
        self.built(table::BOOTSTRAP)
    }

    /// The secret that admits a worker to the bootstrap server, which needs one to listen on
    /// any address but loopback.
    pub fn bootstrap_token(mut self, token: &str) -> Self {
        self.values.bootstrap_token = Some(token.to_owned());
        self.built(table::BOOTSTRAP_TOKEN)
    }

    fn built(mut self, name: &str) -> Self {
        if let Some(row) = SETTINGS.iter().position(|setting| setting.name == name) {
            self.sources[row] = Source::Builder;
        }
        self
    }

    /// The values, once those from the builder have passed the same checks as variables.
    pub(crate) fn values(&self) -> Result<&Values> {
        let mut scratch = Values::default();
        for (setting, source) in SETTINGS.iter().zip(self.sources) {
            if let (Source::Builder, Some(text)) = (source, (setting.show)(&self.values)) {
                (setting.parse)(&text, &mut scratch).ok_or_else(|| setting.refuse_built(&text))?;
            }
        }
        Ok(&self.values)
    }
}

/// The checked values of `config`.
#[cfg(feature = "cli")]
pub fn config_values(config: &Config) -> Result<&Values> {
    config.values()
}

/// Each setting's name, its value as it may be shown, and its source.
pub fn settings(config: &Config) -> impl Iterator<Item = (&'static str, String, Source)> {
    let rows = SETTINGS.iter().zip(config.sources);
    rows.map(|(setting, source)| (setting.name, setting.display(&config.values), source))
}

// Not derived, because the token must stay out of logs.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = settings(self).map(|(name, value, _)| (name, value));
        f.debug_map().entries(entries).finish()
    }
}
