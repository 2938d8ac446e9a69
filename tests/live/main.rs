//! Seeing inside a running job: the stats file, the stall warning and `fabwire status`.

#[path = "../support/comms.rs"]
mod comms;
#[path = "../support/processes.rs"]
mod processes;
#[path = "../support/ranks.rs"]
mod ranks;
#[path = "../support/traffic.rs"]
mod traffic;

mod file;
mod hangs;
mod status;

use std::path::Path;
use std::time::Duration;

use processes::Peer;

/// The shortest interval, and the shortest limit for a stall.
const SHORT: Duration = Duration::from_millis(100);

/// Starts the peer role as a launcher would start a rank.
fn launch(rank: usize, pattern: &Path, variables: &[(&str, &str)]) -> Peer {
    Peer::spawn_with(|binary| {
        let mut command = ranks::on_loopback(binary);
        command.env("FABWIRE_STATS_FILE", pattern);
        command.env("RANK", rank.to_string());
        command.envs(variables.iter().copied());
        command
    })
}

fn status(path: &Path, options: &str) -> ranks::Ended {
    ranks::run(ranks::fabwire(&format!("status {options}")).arg(path))
}

#[track_caller]
fn assert_holds(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
