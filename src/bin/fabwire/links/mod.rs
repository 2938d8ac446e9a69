//! `fabwire links`: measures every pair of ranks on every rail, and names what is slow.
//!
//! All ranks run the same steps and hold the same figures. A `probe` measures one pair, the
//! `survey` does so for all in the rounds of a `schedule`, and the `diagnosis` finds the causes.

mod diagnosis;
mod heat_map;
mod matrix;
mod probe;
mod rails;
mod report;
mod schedule;
mod survey;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use fabwire::internal::{parse_duration, parse_timeout};

use crate::harness::report::picture::PlotFile;
use crate::harness::team::{self, LaunchArgs, Team};
use crate::harness::workload::parse_message_size;
use crate::print;
use report::Report;

/// The fewest ranks among which one can be told from the rest, and one more to pair them all.
const DEFAULT_RANKS: usize = 4;

#[derive(Debug, clap::Args)]
pub struct LinksArgs {
    /// Print JSON instead of tables
    #[arg(long, help_heading = "Output")]
    json: bool,

    /// Also draw the bandwidths as a heat map
    #[arg(long, value_name = "FILE.svg", help_heading = "Output")]
    plot: Option<PlotFile>,

    #[command(flatten)]
    options: Options,

    #[command(flatten)]
    launch: LaunchArgs,
}

/// What all ranks must agree on.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Method", about = None, long_about = None)]
struct Options {
    /// The libfabric provider, such as efa or tcp [default: FABWIRE_PROVIDER, or the best]
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,

    /// The size of the messages that measure bandwidth
    #[arg(long, value_name = "SIZE", default_value = "512k", value_parser = parse_message_size)]
    size: usize,

    /// How long bandwidth is measured in each direction of each pair
    #[arg(long, value_name = "TIME", default_value = "50ms", value_parser = parse_duration)]
    duration: Duration,

    /// Call a direction slow below this share of the usual bandwidth
    #[arg(long, value_name = "PERCENT", default_value = "50", value_parser = parse_percent)]
    slow_below: u8,

    /// Count a pair as failed when connecting, or one burst of messages, takes this long
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = parse_timeout)]
    timeout: Duration,
}

fn parse_percent(text: &str) -> Result<u8, &'static str> {
    let percent = text.trim().trim_end_matches('%').parse().ok();
    (percent.filter(|it| (1..100).contains(it))).ok_or("expected a whole number from 1 to 99")
}

pub fn run(args: &LinksArgs) -> Result<ExitCode> {
    ensure!(
        args.options.size > 0,
        "empty messages have no bandwidth: raise --size"
    );
    let team = team::join(&args.launch, DEFAULT_RANKS)?;
    ensure!(team.size() >= 2, "a link takes two ranks, and there is one");
    team.require_agreement(&format!("links {:?}", args.options))?;
    team.conclude(measure(args, &team))
}

fn measure(args: &LinksArgs, team: &Team) -> Result<ExitCode> {
    on_rank_zero(team, || {
        args.plot.iter().try_for_each(PlotFile::check_writable)
    })?;
    let rails = rails::agree(team, args.options.provider.as_deref())?;
    // The report says which pairs failed, and why.
    log::set_max_level(log::LevelFilter::Off);
    let matrices = survey::run(team, &rails, &args.options)?;
    let report = Report::new(team, &rails, &args.options, matrices);
    // A launcher may end all ranks when the first one fails, so none does before the report is out.
    on_rank_zero(team, || {
        print(match args.json {
            true => report.json()?,
            false => report.tables(),
        })?;
        (args.plot.iter()).try_for_each(|file| file.write(&heat_map::render(&report)?))
    })?;
    Ok(ExitCode::from(u8::from(!report.findings.is_empty())))
}

/// Has rank 0 do `work` while the others wait. All get its error.
fn on_rank_zero(team: &Team, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let outcome = (team.rank() == 0).then(|| work().map_err(|error| format!("{error:#}")));
    match team.broadcast(outcome)? {
        Ok(()) => Ok(()),
        Err(error) if team.rank() == 0 => bail!(error),
        Err(error) => bail!("rank 0 stopped: {error}"),
    }
}
