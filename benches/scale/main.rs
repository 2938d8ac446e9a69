//! What a rank pays for many peers, many comms and many communicators, each beside its target.
//!
//! Everything goes through the plugin, on tcp over loopback. Each scenario is measured in a fresh
//! process, so that none inherits the heap of another. `scripts/dev bench-scale` runs it.

mod abort;
mod comms;
mod communicator;
mod peers;
#[path = "../../src/bin/fabwire/plugin/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the command uses all of it")]
mod plugin;
mod process;
mod usage;

use std::fmt::Display;

use anyhow::{Result, ensure};

use process::{Process, Role};

fn main() -> Result<()> {
    if let Some((role, line)) = process::role()? {
        return match role {
            Role::Hub => peers::hub(),
            Role::Peers => peers::serve(&line),
            Role::Communicators => communicator::measure(),
            Role::Aborter => abort::abort(&line),
            Role::Bystander => abort::stand_by(&line),
        };
    }
    let (major, minor) = fabwire::libfabric_version();
    ensure!(
        (major, minor) >= (1, 22),
        "on libfabric {major}.{minor}, 1,000 tcp endpoints take over 60 GiB. \
         `scripts/dev bench-scale` runs this on 1.22"
    );
    if cfg!(debug_assertions) {
        println!("This is a debug build, many times slower than `cargo bench`.");
    }
    ensure!(
        usage::raise_descriptor_limit()? >= peers::DESCRIPTORS,
        "this needs `ulimit -Hn` to be at least {}",
        peers::DESCRIPTORS
    );
    println!("Through the plugin, on tcp over loopback, with libfabric {major}.{minor}.");
    Process::start(Role::Hub)?.finish()?;
    Process::start(Role::Communicators)?.finish()?;
    abort::compare()
}

/// Prints a line of a table.
fn row(title: &str, cells: [impl Display; 3]) {
    let [first, second, third] = cells;
    let line = format!("{title:<44} {first:>12} {second:>20} {third:>16}");
    println!("{}", line.trim_end());
}

/// A target as a cell, which says so if `figure` misses it.
fn target(figure: f64, most: f64, unit: &str) -> String {
    let verdict = if figure <= most { "" } else { "MISSED " };
    format!("{verdict}≤ {most}{unit}")
}
