//! `fabwire check`: drives an NCCL net plugin as NCCL does, and reports what it gets wrong.
//!
//! The `supervisor` starts this executable again for each `rank` of a case, so that a crash or a
//! hang is a result. The `cases` move their data with a `flow`.

mod cases;
mod flow;
mod rank;
mod supervisor;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::builder::{PossibleValue, PossibleValuesParser};
use fabwire::internal::{parse_timeout, variable};

use crate::harness::report;
use crate::plugin::Plugin;
use crate::plugin::search::{NETWORK_VARIABLE, PLUGIN_VARIABLE};
use cases::{CASES, Case};
use supervisor::{Outcome, Verdict};

#[derive(clap::Args)]
pub struct Arguments {
    /// The plugin's library [default: the one that NCCL_NET_PLUGIN names, or else fabwire's own]
    #[arg(long, value_name = "PATH")]
    plugin: Option<PathBuf>,

    /// The version of NCCL's net ABI [default: the highest that the plugin has]
    #[arg(long, value_name = "VERSION", value_parser = clap::value_parser!(u32).range(6..=12))]
    abi: Option<u32>,

    /// Run only these cases
    #[arg(long, value_name = "NAME", value_delimiter = ',',
          value_parser = PossibleValuesParser::new(
              CASES.iter().map(|case| PossibleValue::new(case.name).help(case.about))))]
    case: Vec<String>,

    /// How long a case may take before it counts as hung
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_timeout)]
    timeout: Duration,

    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,

    /// Be this rank of the one case that is named
    #[arg(long, hide = true, requires = "case")]
    rank: Option<usize>,
}

impl Arguments {
    fn load(&self) -> Result<Plugin> {
        match (&self.plugin, variable(PLUGIN_VARIABLE)) {
            (Some(path), _) => Plugin::load(path, self.abi),
            (None, Some(value)) => Plugin::load_as_nccl(&value, self.abi),
            (None, None) => Plugin::own(self.abi),
        }
    }

    fn cases(&self) -> impl Iterator<Item = &'static Case> {
        let is_chosen = |case: &&Case| self.case.iter().any(|name| name == case.name);
        CASES
            .iter()
            .filter(move |case| self.case.is_empty() || is_chosen(case))
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    if let Some((number, case)) = arguments.rank.zip(arguments.cases().next()) {
        rank::run(arguments, case, number);
    }

    // Even loading runs the plugin's code, so that too is left to a process of its own.
    let plugin = supervisor::describe(arguments)?;
    let mut out = io::stdout();
    let width = arguments.cases().map(|case| case.name.len()).max();
    let width = width.unwrap_or(0);
    let [name, device] = ["name", "device"].map(|key| plugin[key].as_str().unwrap_or(""));
    let network = variable(NETWORK_VARIABLE).filter(|_| arguments.plugin.is_none());
    if let Some(other) = network.filter(|network| !network.eq_ignore_ascii_case(name)) {
        log::warn!("with {NETWORK_VARIABLE}={other:?}, NCCL will not use the plugin {name}");
    }
    if !arguments.json {
        let file = plugin["path"].as_str().unwrap_or("this command");
        writeln!(
            out,
            "plugin {name}, ABI v{}, device {device}\nloaded from {file}\n",
            plugin["abi"]
        )?;
        writeln!(out, "{:width$}  result     time  detail", "case")?;
    }

    let mut rows = Vec::new();
    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    for case in arguments.cases() {
        let Outcome {
            verdict,
            detail,
            time,
            ..
        } = supervisor::supervise(arguments, case)?;
        *match verdict {
            Verdict::Pass => &mut passed,
            Verdict::Skip => &mut skipped,
            Verdict::Fail | Verdict::Crash | Verdict::Hang => &mut failed,
        } += 1;
        let (name, result, seconds) = (case.name, verdict.name(), time.as_secs_f64());
        if !arguments.json {
            // A pass has the error that its case provoked, which would read as a fault.
            let detail = if verdict == Verdict::Pass {
                ""
            } else {
                &detail
            };
            let row = format!("{name:width$}  {result:6} {seconds:6.1} s  {detail}");
            writeln!(out, "{}", row.trim_end())?;
        }
        rows.push(serde_json::json!({
            "name": name, "about": case.about, "result": result,
            "detail": detail, "seconds": seconds,
        }));
    }

    if arguments.json {
        let report = serde_json::json!({
            "plugin": plugin,
            "passed": passed, "failed": failed, "skipped": skipped, "cases": rows,
        });
        write!(out, "{}", report::json("check", &report)?)?;
    } else {
        writeln!(out, "\n{passed} passed, {failed} failed, {skipped} skipped")?;
    }
    Ok(ExitCode::from(u8::from(failed > 0)))
}
