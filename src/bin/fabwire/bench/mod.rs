//! `fabwire bench`: eager on against off, beside bare libfabric and other plugins.

pub mod contender;
mod cores;
mod lineup;
pub mod method;
mod process;
pub mod report;
pub mod session;
pub mod site;
pub mod statistics;
pub mod units;
pub mod worker;
pub mod workload;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use clap::builder::{PossibleValue, RangedU64ValueParser};
use fabwire::Config;
use fabwire::internal::{config_values, parse_eager_max_size, parse_size};
use serde::{Deserialize, Serialize};

use crate::collective::{self, Collective};
use crate::launch::LaunchArgs;
use crate::print;
use contender::{Api, Contender, PluginChoice, Variant};
use method::{Case, Method};
use report::Report;
use session::Session;
use workload::{Shape, WINDOW, Workload};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Each worker maps nine times the largest size.
const MAX_SIZE: usize = 256 * MIB;

#[derive(Debug, clap::Args)]
pub struct BenchArgs {
    /// The workloads
    #[arg(long, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "pingpong,stream,late")]
    pattern: Vec<Choice>,

    /// Message sizes or a collective's inputs, such as 0,8,64k,1M [default: 0 to 4 MiB, as suits the pattern]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_message_size)]
    sizes: Vec<usize>,

    /// Eager limits, such as 8k,64k,off [default: FABWIRE_EAGER_MAX_SIZE or 8k, and off]
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    #[arg(value_parser = parse_eager_max_size)]
    eager_max_size: Vec<usize>,

    /// Also measure this NCCL net plugin, with these variables set for it. May be repeated
    #[arg(long, value_name = "PATH[,NAME=VALUE...]")]
    plugin: Vec<PluginChoice>,

    /// How fabwire is called [default: nccl with --plugin, otherwise rust]
    #[arg(long, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    api: Vec<Api>,

    /// Numbers of rails, such as 1,2 [default: FABWIRE_RAILS]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=4))]
    rails: Vec<usize>,

    /// Also measure fabwire with this many idle channels open in each direction
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true)]
    idle_channels: usize,

    /// Leave out bare fi_send and fi_recv
    #[arg(long)]
    no_bare: bool,

    /// Receives that each end of a ping-pong keeps posted. NCCL keeps 4 or 8
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=WINDOW as u64))]
    receives_ahead: usize,

    /// How late the receiver is in the pattern `late`
    #[arg(long, value_name = "TIME", default_value = "100us")]
    #[arg(value_parser = humantime::parse_duration)]
    lateness: Duration,

    /// Print JSON instead of tables
    #[arg(long, conflicts_with = "csv", help_heading = "Output")]
    json: bool,

    /// Print CSV instead of tables
    #[arg(long, help_heading = "Output")]
    csv: bool,

    /// Also draw latency and bandwidth against size
    #[arg(long, value_name = "FILE.svg", help_heading = "Output", value_parser = parse_plot)]
    plot: Option<PathBuf>,

    #[command(flatten)]
    method: Method,

    #[command(flatten)]
    launch: LaunchArgs,
}

/// A value of `--pattern`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Choice {
    Pair(Pattern),
    Collective(Collective),
}

impl ValueEnum for Choice {
    fn value_variants<'a>() -> &'a [Self] {
        static ALL: LazyLock<Vec<Choice>> = LazyLock::new(|| {
            let pairs = Pattern::value_variants().iter().copied().map(Choice::Pair);
            let collectives = Collective::value_variants().iter().copied();
            pairs.chain(collectives.map(Choice::Collective)).collect()
        });
        &ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        match self {
            Self::Pair(pattern) => pattern.to_possible_value(),
            Self::Collective(collective) => collective.to_possible_value(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Pattern {
    /// One message at a time, there and back
    #[value(alias = "ping-pong")]
    Pingpong,
    /// Eight messages in flight, one way
    Stream,
    /// A receiver that posts late
    Late,
    /// A stream of small and large messages at random
    Mixed,
    /// The same mixture, one message at a time
    MixedPingpong,
}

impl std::fmt::Display for Pattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let value = self.to_possible_value().ok_or(std::fmt::Error)?;
        f.write_str(value.get_name())
    }
}

impl Pattern {
    fn default_sizes(self) -> Vec<usize> {
        match self {
            Self::Pingpong | Self::Stream => {
                let kibibytes = [1, 4, 8, 16, 64, 256, 1024, 4096].map(|count| count * KIB);
                [&[0, 8, 128], &kibibytes[..]].concat()
            }
            Self::Late => vec![0, 8, 8 * KIB, 64 * KIB],
            Self::Mixed | Self::MixedPingpong => vec![64 * KIB, MIB],
        }
    }

    fn workload(self, size: usize, args: &BenchArgs) -> Workload {
        match self {
            Self::Pingpong => Workload::ping_pong(size).ahead(args.receives_ahead),
            Self::Stream => Workload::stream(size),
            Self::Late => Workload::late(size, args.lateness),
            Self::Mixed => Workload::mixed(Shape::Stream, size),
            Self::MixedPingpong => {
                Workload::mixed(Shape::PingPong, size).ahead(args.receives_ahead)
            }
        }
    }
}

fn parse_message_size(text: &str) -> Result<usize> {
    let size = parse_size(text)?;
    ensure!(size <= MAX_SIZE, "the most is {}", units::size(MAX_SIZE));
    Ok(size)
}

fn parse_plot(text: &str) -> Result<PathBuf> {
    let is_svg = text.to_ascii_lowercase().ends_with(".svg");
    ensure!(is_svg, "the plot is SVG, so its name must end in .svg");
    Ok(text.into())
}

/// The given values without repeats, or the defaults if none was given.
fn chosen<T: PartialEq + Copy>(given: &[T], defaults: &[T]) -> Vec<T> {
    let values = if given.is_empty() { defaults } else { given };
    let is_first = |&(at, value): &(usize, &T)| !values[..at].contains(value);
    let firsts = values.iter().enumerate().filter(is_first);
    firsts.map(|(_, &value)| value).collect()
}

impl BenchArgs {
    /// The eager limits to compare. By default there is one above 0, whatever is configured.
    fn limits(&self) -> Result<Vec<usize>> {
        let on = match config_values(&Config::from_env()?)?.eager_max_size {
            0 => config_values(&Config::new())?.eager_max_size,
            configured => configured,
        };
        Ok(chosen(&self.eager_max_size, &[on, 0]))
    }

    fn contenders(&self) -> Result<Vec<Contender>> {
        let limits = self.limits()?;
        let default_api = match self.plugin.is_empty() {
            true => Api::Rust,
            false => Api::Nccl,
        };
        let rail_counts: Vec<_> = self.rails.iter().copied().map(Some).collect();
        let mut contenders = Vec::new();
        for api in chosen(&self.api, &[default_api]) {
            for rails in chosen(&rail_counts, &[None]) {
                for idle_channels in chosen(&[0, self.idle_channels], &[]) {
                    contenders.extend(limits.iter().map(|&eager_max_size| {
                        Contender::Fabwire(Variant {
                            api,
                            eager_max_size,
                            rails,
                            idle_channels,
                        })
                    }));
                }
            }
        }
        contenders.extend(self.plugin.iter().cloned().map(Contender::Plugin));
        contenders.extend((!self.no_bare).then_some(Contender::Bare));
        Ok(contenders)
    }

    fn sizes(&self, defaults: &[usize]) -> Vec<usize> {
        let mut sizes = chosen(&self.sizes, defaults);
        sizes.sort_unstable();
        sizes
    }

    fn plan(&self, patterns: &[Pattern]) -> Vec<(Pattern, Workload)> {
        let mut plan = Vec::new();
        for &pattern in patterns {
            let sizes = self.sizes(&pattern.default_sizes());
            let workload = |size| (pattern, pattern.workload(size, self));
            plan.extend(sizes.into_iter().map(workload));
        }
        plan
    }
}

pub fn run(args: &BenchArgs) -> Result<ExitCode> {
    let (mut patterns, mut collectives) = (Vec::new(), Vec::new());
    for choice in chosen(&args.pattern, &[]) {
        match choice {
            Choice::Pair(pattern) => patterns.push(pattern),
            Choice::Collective(collective) => collectives.push(collective),
        }
    }
    let is_ping_pong = |pattern: &_| matches!(pattern, Pattern::Pingpong | Pattern::MixedPingpong);
    ensure!(
        args.receives_ahead == 1 || patterns.iter().any(is_ping_pong),
        "--receives-ahead applies only to the patterns pingpong and mixed-pingpong"
    );
    if collectives.is_empty() {
        let work = |session: &mut Session<'_>| point_to_point(args, &patterns, session);
        return args.method.conduct(&args.launch, work);
    }
    ensure!(
        patterns.is_empty(),
        "collectives and the patterns of two ranks need separate runs"
    );
    on_all_ranks(args, collectives).map(|()| ExitCode::SUCCESS)
}

fn on_all_ranks(args: &BenchArgs, collectives: Vec<Collective>) -> Result<()> {
    for (option, is_given) in [
        ("--plugin", !args.plugin.is_empty()),
        ("--api nccl", args.api.contains(&Api::Nccl)),
        ("--idle-channels", args.idle_channels > 0),
        ("--plot", args.plot.is_some()),
    ] {
        ensure!(
            !is_given,
            "{option} does not apply to allreduce or alltoall"
        );
    }
    let mut contenders = args.contenders()?;
    contenders.retain(|contender| *contender != Contender::Bare);
    let plan = collective::Plan {
        collectives,
        sizes: args.sizes(&collective::DEFAULT_SIZES),
        contenders,
        method: &args.method,
    };
    print(&match collective::run(&plan, &args.launch)? {
        None => return Ok(()),
        Some(report) if args.json => serde_json::to_string_pretty(&report)? + "\n",
        Some(report) if args.csv => report.csv(),
        Some(report) => report.tables(),
    })
}

fn point_to_point(args: &BenchArgs, patterns: &[Pattern], session: &mut Session<'_>) -> Result<()> {
    let cannot_write = |path: &Path| format!("cannot write the plot {}", path.display());
    if let Some(path) = &args.plot {
        check_writable(path).with_context(|| cannot_write(path))?;
    }
    let plan = args.plan(patterns);
    let case = |(pattern, workload): &(Pattern, Workload)| Case {
        label: format!("{pattern} {}", units::size(workload.largest())),
        workload: workload.clone(),
    };
    let cases: Vec<Case> = plan.iter().map(case).collect();
    let findings = args.method.measure(session, &args.contenders()?, &cases)?;
    let report = Report::new(findings, &plan);
    if args.json || args.csv {
        // The tables have these notes in their head.
        (report.provider_notes().iter()).for_each(|note| log::warn!("{note}"));
    }
    print(&match (args.json, args.csv) {
        (true, _) => serde_json::to_string_pretty(&report)? + "\n",
        (_, true) => report::csv::render(&report),
        _ => report::tables::render(&report),
    })?;
    if let Some(path) = &args.plot {
        fs::write(path, report::plot::render(&report)?).with_context(|| cannot_write(path))?;
    }
    Ok(())
}

/// Finds out before a long run, and leaves the place as it was in case the run fails.
fn check_writable(path: &Path) -> io::Result<()> {
    match File::create_new(path) {
        Ok(_) => fs::remove_file(path),
        Err(_) if path.exists() => File::options().append(true).open(path).map(drop),
        Err(error) => Err(error),
    }
}
