//! `fabwire status`: puts the stats files of a job's ranks together.
//!
//! `files` reads them, `waits` finds who waits for whom, and `text`, `json` and `prometheus` show
//! the [`Job`] that results. Nothing in a file is trusted.

mod files;
mod job;
mod json;
mod prometheus;
mod text;
mod waits;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fabwire::internal::{now_millis, parse_duration};

use crate::{complain, print};
use job::Job;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const SHORTEST_REFRESH: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:
  mkdir job && FABWIRE_STATS_FILE=$PWD/job/%r.json fabwire run -- torchrun ... &
  fabwire status job --watch")]
pub struct Arguments {
    /// The files that FABWIRE_STATS_FILE made the ranks write, or folders of them
    #[arg(value_name = "FOLDER_OR_FILES", required = true)]
    paths: Vec<PathBuf>,

    /// Read the files again and again, until Ctrl-C
    #[arg(long)]
    watch: bool,

    /// The time between two readings of --watch
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = parse_duration, requires = "watch")]
    every: Duration,

    /// How long a request must have been open to count as a wait
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_duration)]
    min_wait: Duration,

    /// List every process and every wait, however many
    #[arg(long)]
    all: bool,

    /// Print JSON; with --watch, one line for each reading
    #[arg(long)]
    json: bool,

    /// Print Prometheus's text format, for a node exporter's textfile collector
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let read = || {
        let (processes, skipped) = files::read(&arguments.paths);
        Job::new(processes, skipped, now_millis(), arguments.min_wait)
    };
    if arguments.watch {
        return watch(arguments, read);
    }
    let job = read();
    for why in &job.skipped {
        complain("warning", format_args!("skipped: {}", text::printable(why)));
    }
    ensure!(!job.processes.is_empty(), text::NO_FILES);
    print(if arguments.json {
        serde_json::to_string_pretty(&json::report(&job))? + "\n"
    } else if arguments.prometheus {
        prometheus::report(&job)
    } else {
        text::report(&job, arguments.all)
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Goes on without files too, since the job may not have started yet.
fn watch(arguments: &Arguments, read: impl Fn() -> Job) -> Result<ExitCode> {
    ensure!(
        arguments.every >= SHORTEST_REFRESH,
        "--every takes 100ms or more"
    );
    loop {
        let job = read();
        let frame = match (arguments.json, io::stdout().is_terminal()) {
            (true, _) => serde_json::to_string(&json::report(&job))? + "\n",
            (false, true) => CLEAR_SCREEN.to_owned() + &text::frame(&job, arguments.all),
            (false, false) => text::frame(&job, arguments.all) + "\n",
        };
        match io::stdout().write_all(frame.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(ExitCode::SUCCESS);
            }
            outcome => outcome.context("cannot write to standard output")?,
        }
        std::thread::sleep(arguments.every);
    }
}
