//! `fabwire info`: what fabwire would use on this host, and why.

mod report;
mod text;

use std::process::ExitCode;

use anyhow::{Result, bail};
use fabwire::Config;

use report::Report;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let report = Report::gather(&Config::from_env()?)?;
    crate::print(match arguments.json {
        true => serde_json::to_string_pretty(&report)? + "\n",
        false => text::render(&report),
    })?;
    match report.host.error {
        Some(error) => bail!(error),
        None => Ok(ExitCode::SUCCESS),
    }
}
