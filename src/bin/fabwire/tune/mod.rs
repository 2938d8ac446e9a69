//! `fabwire tune`: recommends an eager limit, and shows why.

mod advice;
pub mod files;
mod job;
mod replay;
mod sweep;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use fabwire::internal::parse_eager_max_size;

use crate::harness::method::Method;
use crate::harness::report;
use crate::harness::session::Scope;
use crate::harness::team::LaunchArgs;
use crate::print;
use job::JobProfile;

#[derive(Debug, clap::Args)]
pub struct TuneArgs {
    /// Replay the job that wrote these files, or this folder of them, through FABWIRE_STATS_FILE
    #[arg(long, value_name = "PATH", num_args = 1..)]
    profile: Vec<PathBuf>,

    /// The limits to try. 0 is always among them [default: 256 to 128k]
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        allow_hyphen_values = true
    )]
    #[arg(value_parser = parse_eager_max_size)]
    eager_max_size: Vec<usize>,

    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    method: Method,

    #[command(flatten)]
    launch: LaunchArgs,
}

impl TuneArgs {
    /// The limits above 0, in rising order.
    fn candidates(&self, defaults: &[usize]) -> Result<Vec<usize>> {
        let mut limits = match self.eager_max_size.is_empty() {
            true => defaults.to_vec(),
            false => self.eager_max_size.clone(),
        };
        limits.retain(|&limit| limit > 0);
        limits.sort_unstable();
        limits.dedup();
        ensure!(!limits.is_empty(), "--eager-max-size needs a limit above 0");
        Ok(limits)
    }
}

pub fn run(args: &TuneArgs) -> Result<ExitCode> {
    args.method.require_intervals()?;
    args.method
        .conduct(&args.launch, Scope::Pair, "tune", |session| {
            let advice = if args.profile.is_empty() {
                sweep::advise(&args.method, session, &args.candidates(&sweep::LIMITS)?)?
            } else {
                let job = JobProfile::read(&args.profile)?;
                let limits = args.candidates(&replay::LIMITS)?;
                replay::advise(&args.method, session, &limits, job)?
            };
            print(&match args.json {
                true => report::json("tune", &advice)?,
                false => advice.render(),
            })
        })
}
