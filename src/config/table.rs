//! The one table of settings. It feeds the environment reader, `fabwire info` and the manual.

use super::{DEFAULT_PEER_TIMEOUT, DEFAULT_STALL_WARNING, DeviceFilter, MAX_RAILS, Values, parse};
use crate::error::{Error, ErrorKind};

pub(super) const PREFIX: &str = "FABWIRE_";
pub(super) const EAGER_MAX_SIZE: &str = "FABWIRE_EAGER_MAX_SIZE";
pub(super) const PROVIDER: &str = "FABWIRE_PROVIDER";
pub(super) const DEVICES: &str = "FABWIRE_DEVICES";
pub(super) const RAILS: &str = "FABWIRE_RAILS";
pub(super) const PEER_TIMEOUT: &str = "FABWIRE_PEER_TIMEOUT";
pub(super) const STALL_WARNING: &str = "FABWIRE_STALL_WARNING";
pub(super) const FORCE_WRITE_DONE: &str = "FABWIRE_FORCE_WRITE_DONE";
pub(super) const ORDERED_WRITES: &str = "FABWIRE_ORDERED_WRITES";
pub(super) const STATS_FILE: &str = "FABWIRE_STATS_FILE";
pub(super) const STATS_INTERVAL: &str = "FABWIRE_STATS_INTERVAL";
pub(super) const BOOTSTRAP: &str = "FABWIRE_BOOTSTRAP";
pub(super) const BOOTSTRAP_TOKEN: &str = "FABWIRE_BOOTSTRAP_TOKEN";

/// A row of the table.
pub(super) struct Setting {
    pub name: &'static str,
    /// Another variable, which is read when `name` is not set.
    pub fallback: Option<&'static str>,
    /// What the setting decides, as a phrase.
    pub help: &'static str,
    pub allowed: &'static str,
    /// Shown when `show` gives nothing.
    pub unset: &'static str,
    pub secret: bool,
    /// Any text is a value, so `auto` does not ask for the default.
    pub is_free_text: bool,
    /// Stores a value, or gives `None` if it is not allowed.
    pub parse: fn(&str, &mut Values) -> Option<()>,
    /// The value, in a form that `parse` reads.
    pub show: fn(&Values) -> Option<String>,
}

/// What most rows have in common.
const PLAIN: Setting = Setting {
    name: "",
    fallback: None,
    help: "",
    allowed: "",
    unset: "unset",
    secret: false,
    is_free_text: false,
    parse: |_, _| None,
    show: |_| None,
};

const SWITCH: &str = "`1`, `on`, `true` or `yes`; `0`, `off`, `false` or `no`";

const TIME_OR_NEVER: &str =
    "a time from `100ms` to `24h`, such as `3s`, or `3` for seconds; `0`, `off` or `never`";

fn on_or_off(is_on: bool) -> String {
    if is_on { "on" } else { "off" }.into()
}

pub(super) const SETTINGS: [Setting; 12] = [
    Setting {
        name: EAGER_MAX_SIZE,
        fallback: Some("OFI_NCCL_EAGER_MAX_SIZE"),
        help: "the longest message sent eagerly, in payload bytes",
        allowed: parse::EAGER_SIZES,
        parse: |text, values| parse::eager_max_size(text).map(|n| values.eager_max_size = n),
        show: |values| Some(values.eager_max_size.to_string()),
        ..PLAIN
    },
    Setting {
        name: PROVIDER,
        help: "the libfabric provider",
        allowed: "one provider's name, such as `efa`, `verbs`, `tcp`, `tcp;ofi_rxm` or `shm`",
        unset: "automatic",
        parse: |text, values| parse::provider(text).map(|name| values.provider = Some(name)),
        show: |values| values.provider.clone(),
        ..PLAIN
    },
    Setting {
        name: DEVICES,
        help: "the devices that may be used",
        allowed: "prefixes of names such as `eth,mlx5`; a leading `=` for exact names, \
                  `^` or `^=` to exclude",
        unset: "automatic",
        parse: |text, values| DeviceFilter::parse(text).map(|_| values.devices = Some(text.into())),
        show: |values| values.devices.clone(),
        ..PLAIN
    },
    Setting {
        name: RAILS,
        help: "how many endpoints share an engine's traffic",
        allowed: "a number from 1 to 4",
        unset: "automatic",
        parse: |text, values| {
            let count = text.parse().ok().filter(|n| (1..=MAX_RAILS).contains(n));
            count.map(|count| values.rails = Some(count))
        },
        show: |values| values.rails.map(|count| count.to_string()),
        ..PLAIN
    },
    Setting {
        name: PEER_TIMEOUT,
        help: "how long a peer may be silent before its channels fail",
        allowed: TIME_OR_NEVER,
        unset: "off",
        parse: |text, values| {
            parse::timeout(text, DEFAULT_PEER_TIMEOUT).map(|time| values.peer_timeout = time)
        },
        show: |values| Some(humantime::format_duration(values.peer_timeout?).to_string()),
        ..PLAIN
    },
    Setting {
        name: STALL_WARNING,
        help: "how long a request may be open before a warning says what it waits for",
        allowed: TIME_OR_NEVER,
        unset: "off",
        parse: |text, values| {
            parse::timeout(text, DEFAULT_STALL_WARNING).map(|time| values.stall_warning = time)
        },
        show: |values| Some(humantime::format_duration(values.stall_warning?).to_string()),
        ..PLAIN
    },
    Setting {
        name: FORCE_WRITE_DONE,
        help: "whether a \"done\" message ends each rendezvous even where remote CQ data works",
        allowed: SWITCH,
        parse: |text, values| parse::switch(text).map(|on| values.force_write_done = on),
        show: |values| Some(on_or_off(values.force_write_done)),
        ..PLAIN
    },
    Setting {
        name: ORDERED_WRITES,
        help: "whether the NCCL plugin takes each aligned 128 bytes of a write to land in order",
        allowed: SWITCH,
        unset: "automatic",
        parse: |text, values| parse::switch(text).map(|on| values.ordered_writes = Some(on)),
        show: |values| values.ordered_writes.map(on_or_off),
        ..PLAIN
    },
    Setting {
        name: STATS_FILE,
        help: "where each process keeps its stats file",
        allowed: "a path, in which `%h` stands for the host's name, `%p` for the process id and \
                  `%r` for the rank",
        is_free_text: true,
        parse: |text, values| parse::filled(text).map(|path| values.stats_file = Some(path.into())),
        show: |values| Some(values.stats_file.as_ref()?.display().to_string()),
        ..PLAIN
    },
    Setting {
        name: STATS_INTERVAL,
        help: "the time between two writes of the stats file",
        allowed: "a time from `100ms` to `24h`, such as `3s`, or `3` for seconds",
        parse: |text, values| parse::interval(text).map(|time| values.stats_interval = time),
        show: |values| Some(humantime::format_duration(values.stats_interval).to_string()),
        ..PLAIN
    },
    Setting {
        name: BOOTSTRAP,
        help: "where the ranks of a job meet",
        allowed: "`HOST:PORT`, with an IPv6 address in brackets",
        parse: |text, values| parse::host_and_port(text).map(|at| values.bootstrap = Some(at)),
        show: |values| values.bootstrap.clone(),
        ..PLAIN
    },
    Setting {
        name: BOOTSTRAP_TOKEN,
        help: "the secret that admits a worker to the bootstrap service",
        allowed: "any text that is not empty",
        secret: true,
        is_free_text: true,
        parse: |text, values| parse::filled(text).map(|token| values.bootstrap_token = Some(token)),
        show: |values| values.bootstrap_token.clone(),
        ..PLAIN
    },
];

impl Setting {
    /// The value as it may be printed.
    pub fn display(&self, values: &Values) -> String {
        match (self.show)(values) {
            Some(_) if self.secret => "(hidden)".into(),
            Some(text) => text,
            None => self.unset.into(),
        }
    }

    /// The error for a value that came from `origin`.
    pub fn refuse(&self, origin: &str, value: impl std::fmt::Debug) -> Error {
        let Self { help, allowed, .. } = self;
        let given = match self.secret {
            true => format!("the value of {origin}"),
            false => format!("{origin}={value:?}"),
        };
        let message = format!("{given} is not allowed. It sets {help}, and takes {allowed}");
        Error::new(ErrorKind::Config, message)
    }

    /// The error for a value that came from the builder, whose methods are named after the
    /// variables.
    pub fn refuse_built(&self, value: &str) -> Error {
        let method = self.name.trim_start_matches(PREFIX).to_ascii_lowercase();
        self.refuse(&method, value)
    }
}
