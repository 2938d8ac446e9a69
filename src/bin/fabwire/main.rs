//! The `fabwire` command.

mod bench;
mod bootstrap;
mod check;
mod harness;
mod info;
mod links;
mod plugin;
mod run;
mod status;
mod tune;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser};

/// RDMA transport on libfabric: inspect it, measure it and check it.
#[derive(Parser)]
#[command(name = "fabwire", version)]
#[command(after_help = "Examples:
  fabwire info
  fabwire run -- torchrun --nproc-per-node 8 train.py")]
enum Command {
    /// Run a command with the variables that make NCCL use fabwire
    #[command(after_help = "Examples:
  fabwire run -- torchrun --nproc-per-node 8 train.py
  FABWIRE_EAGER_MAX_SIZE=0 fabwire run -- python train.py")]
    Run(run::Arguments),

    /// Print the variables that `run` sets, as `export` lines
    #[command(after_help = "Example:
  eval \"$(fabwire env)\"")]
    Env,

    /// Show the libfabric, the usable devices, the limits and the settings in force
    #[command(after_help = "Examples:
  fabwire info
  srun fabwire info --json")]
    Info(info::Arguments),

    /// Measure eager on against off, beside bare libfabric and other NCCL plugins
    #[command(after_help = "Examples:
  fabwire bench --pattern pingpong --sizes 8,8k,1M
  fabwire bench --plugin /opt/lib/libnccl-net-ofi.so --plot speed.svg")]
    Bench(Box<bench::BenchArgs>),

    #[command(name = harness::worker::COMMAND, hide = true)]
    BenchWorker,

    /// Recommend an eager limit for this fabric, or for a job's profile
    #[command(after_help = "Examples:
  fabwire tune
  fabwire tune --profile stats/")]
    Tune(Box<tune::TuneArgs>),

    /// Measure latency and bandwidth between all ranks, and name the slow host, rail or direction
    #[command(after_help = "Examples:
  fabwire links
  srun -N 16 --ntasks-per-node 1 fabwire links --plot links.svg")]
    Links(Box<links::LinksArgs>),

    /// Show a running job from its stats files: rates, stale ranks, and who waits for whom
    #[command(after_help = "Examples:
  fabwire status stats/ --watch
  fabwire status stats/ --prometheus > fabwire.prom")]
    Status(status::Arguments),

    /// Run a meeting point for the ranks of jobs, or change a job's members
    #[command(after_help = "Examples:
  fabwire bootstrap serve node1 node2
  fabwire bootstrap add node3")]
    Bootstrap(bootstrap::Args),

    /// Drive an NCCL net plugin as NCCL does, with no GPU, and report what it gets wrong
    #[command(after_help = "Examples:
  fabwire check
  fabwire check --plugin /opt/lib/libnccl-net.so --case sizes,empty")]
    Check(check::Arguments),

    /// Print a shell's completion script
    #[command(after_help = "Example:
  fabwire completions bash > ~/.local/share/bash-completion/completions/fabwire")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// Writes to standard output. A reader that has left, such as `head`, is no error.
fn print(text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Writes the line in one piece, since several ranks may share standard error.
fn complain(level: &str, message: impl std::fmt::Display) {
    let line = format!("fabwire: {level}: {message}\n");
    eprint!("{line}");
}

/// Prints the library's warnings on standard error.
struct Warnings;

impl log::Log for Warnings {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.level() <= log::Level::Warn
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            complain("warning", record.args());
        }
    }

    fn flush(&self) {}
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    harness::process::keep_exit_statuses();
    if matches!(
        command,
        Command::Info(_)
            | Command::Bench(_)
            | Command::Tune(_)
            | Command::Links(_)
            | Command::Check(_)
    ) {
        let note = |change: &str| {
            let message =
                format!("{change}. Other programs need that too, and `fabwire run` does it");
            complain("note", message);
        };
        // SAFETY: no other thread has been started.
        unsafe { fabwire::internal::prepare_libfabric(note) };
    }
    if matches!(command, Command::Tune(_)) {
        // The shell that recorded a profile still has this, and a replay must not add to that.
        // SAFETY: no other thread has been started.
        unsafe { std::env::remove_var("FABWIRE_STATS_FILE") };
    }
    match command {
        Command::Run(arguments) => run::run(&arguments),
        Command::Env => run::print_exports(),
        Command::Info(arguments) => info::run(&arguments),
        Command::Bench(args) => bench::run(&args),
        Command::BenchWorker => harness::worker::run(),
        Command::Tune(args) => tune::run(&args),
        Command::Links(args) => links::run(&args),
        Command::Status(arguments) => status::run(&arguments),
        Command::Bootstrap(args) => bootstrap::run(args),
        Command::Check(arguments) => check::run(&arguments),
        Command::Completions { shell } => {
            // The generator panics if it cannot write.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "fabwire", &mut script);
            print(script)?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn main() -> ExitCode {
    // A copy would only repeat the warnings of the rank that started it.
    if !harness::team::is_copy() && log::set_logger(&Warnings).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
    run(Command::parse()).unwrap_or_else(|error| {
        complain("error", format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_examples(command: &clap::Command) {
        let name = command.get_name();
        let help = command.get_after_help().map(ToString::to_string);
        let help = help.unwrap_or_else(|| panic!("{name} has no example"));
        for example in help.lines().skip(1) {
            let ours = &example[example.find("fabwire").unwrap()..];
            let ours = ours.split(['>', ')']).next().unwrap();
            Command::command()
                .try_get_matches_from(ours.split_whitespace())
                .unwrap();
        }
        (command.get_subcommands().filter(|it| !it.is_hide_set())).for_each(check_examples);
    }

    #[test]
    fn every_help_has_examples_that_parse() {
        check_examples(&Command::command());
    }
}
