//! `fabwire bench`: eager on against off, beside bare libfabric and other plugins.

mod pattern;
mod report;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use fabwire::Config;
use fabwire::internal::{config_values, parse_eager_max_size};

use crate::harness::contender::{Api, Contender, PluginChoice, Variant};
use crate::harness::method::{Case, Method};
use crate::harness::report::picture::PlotFile;
use crate::harness::report::units;
use crate::harness::session::{Scope, Session};
use crate::harness::team::LaunchArgs;
use crate::harness::workload::{WINDOW, Workload, parse_message_size};
use crate::print;
use pattern::Pattern;
use report::Report;

#[derive(Debug, clap::Args)]
pub struct BenchArgs {
    /// The workloads
    #[arg(long, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "pingpong,stream,late")]
    pattern: Vec<Pattern>,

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
    #[arg(long, value_name = "FILE.svg", help_heading = "Output")]
    plot: Option<PlotFile>,

    #[command(flatten)]
    method: Method,

    #[command(flatten)]
    launch: LaunchArgs,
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

    fn contenders(&self, scope: Scope) -> Result<Vec<Contender>> {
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
        // A collective needs its messages in order, which bare does not promise.
        contenders.extend((!self.no_bare && scope == Scope::Pair).then_some(Contender::Bare));
        Ok(contenders)
    }

    fn plan(&self) -> Vec<(Pattern, Workload)> {
        let mut plan = Vec::new();
        for pattern in chosen(&self.pattern, &[]) {
            let mut sizes = chosen(&self.sizes, &pattern.default_sizes());
            sizes.sort_unstable();
            let workload = |size| pattern.workload(size, self.receives_ahead, self.lateness);
            plan.extend(sizes.into_iter().map(|size| (pattern, workload(size))));
        }
        plan
    }
}

pub fn run(args: &BenchArgs) -> Result<ExitCode> {
    let is_ping_pong = |pattern: &_| matches!(pattern, Pattern::Pingpong | Pattern::MixedPingpong);
    ensure!(
        args.receives_ahead == 1 || args.pattern.iter().any(is_ping_pong),
        "--receives-ahead applies only to the patterns pingpong and mixed-pingpong"
    );
    let is_collective = args.pattern[0].is_collective();
    ensure!(
        (args.pattern.iter()).all(|it| it.is_collective() == is_collective),
        "collectives and the patterns of two ranks need separate runs"
    );
    let scope = if is_collective {
        Scope::All
    } else {
        Scope::Pair
    };
    let (plan, contenders) = (args.plan(), args.contenders(scope)?);
    let options = match scope {
        Scope::Pair => "bench".to_owned(),
        Scope::All => format!("bench {plan:?} {contenders:?} {:?}", args.method),
    };
    let work = |session: &mut Session<'_>| measure(args, &plan, &contenders, session);
    args.method.conduct(&args.launch, scope, &options, work)
}

fn measure(
    args: &BenchArgs,
    plan: &[(Pattern, Workload)],
    contenders: &[Contender],
    session: &mut Session<'_>,
) -> Result<()> {
    args.plot.iter().try_for_each(PlotFile::check_writable)?;
    let case = |(pattern, workload): &(Pattern, Workload)| Case {
        label: format!("{pattern} {}", units::size(workload.largest())),
        workload: workload.clone(),
    };
    let cases: Vec<Case> = plan.iter().map(case).collect();
    let report = Report::new(args.method.measure(session, contenders, &cases)?, plan);
    if args.json || args.csv {
        // The tables have these notes in their head.
        (report.provider_notes().iter()).for_each(|note| log::warn!("{note}"));
    }
    if let Some(pair) = report.setup.chosen_pair().filter(|_| args.csv) {
        log::warn!("this measured only {pair}");
    }
    print(&match (args.json, args.csv) {
        (true, _) => report.json()?,
        (_, true) => report::csv::render(&report),
        _ => report::tables::render(&report),
    })?;
    (args.plot.iter()).try_for_each(|file| file.write(&report::plot::render(&report)?))
}
