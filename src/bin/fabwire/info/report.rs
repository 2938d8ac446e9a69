//! The facts that `fabwire info` shows. Their fields are its JSON format, so they are only added to.

use std::path::PathBuf;

use anyhow::Result;
use fabwire::internal::Host;
use fabwire::{Config, libfabric_version};
use serde::Serialize;

use crate::plugin::search;

#[derive(Serialize)]
pub struct Report {
    format: &'static str,
    version: u32,
    pub fabwire: &'static str,
    pub libfabric: Libfabric,
    /// The plugin's file, if one was installed with the command.
    pub plugin: Option<String>,
    #[serde(flatten)]
    pub host: Host,
    pub limits: Limits,
}

#[derive(Serialize)]
pub struct Libfabric {
    pub version: String,
    pub path: Option<String>,
}

#[derive(Serialize)]
pub struct Limits {
    pub locked_memory_bytes: Limit,
    pub descriptors: Limit,
}

/// `None` is unlimited.
#[derive(Serialize)]
pub struct Limit {
    pub soft: Option<u64>,
    pub hard: Option<u64>,
}

impl Report {
    pub fn gather(config: &Config) -> Result<Self> {
        Ok(Self {
            format: "fabwire-info",
            version: 1,
            fabwire: env!("CARGO_PKG_VERSION"),
            libfabric: Libfabric::loaded(),
            plugin: search::own_library().ok().map(text),
            host: Host::survey(config)?,
            limits: Limits::of_this_process(),
        })
    }
}

/// JSON has no way to write a path that is not UTF-8.
fn text(path: impl Into<PathBuf>) -> String {
    path.into().display().to_string()
}

impl Libfabric {
    fn loaded() -> Self {
        let (major, minor) = libfabric_version();
        // SAFETY: the name is a C string, and only the symbol's address is taken.
        let function = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"fi_version".as_ptr()) };
        Self {
            version: format!("{major}.{minor}"),
            path: search::file_holding(function).map(text),
        }
    }
}

impl Limits {
    fn of_this_process() -> Self {
        let read = |resource| {
            let mut limit = libc::rlimit {
                rlim_cur: 0,
                rlim_max: 0,
            };
            // SAFETY: it writes only `limit`, and cannot fail for a resource that exists.
            unsafe { libc::getrlimit(resource, &mut limit) };
            let finite = |value| (value != libc::RLIM_INFINITY).then_some(value);
            Limit {
                soft: finite(limit.rlim_cur),
                hard: finite(limit.rlim_max),
            }
        };
        Self {
            locked_memory_bytes: read(libc::RLIMIT_MEMLOCK),
            descriptors: read(libc::RLIMIT_NOFILE),
        }
    }
}
