//! `fabwire bench --pattern allreduce` and `alltoall`: eager on against off, on N ranks.

mod link;
mod measure;
mod operation;
pub mod report;
mod slicing;

use anyhow::{Context, Result, ensure};
use fabwire::Engine;

use crate::bench::contender::{self, Contender};
use crate::bench::method::{Method, progress_bar};
use crate::bench::site::Site;
use crate::bench::units;
use crate::launch::{self, LaunchArgs, Team};
use link::Watch;
use measure::{Case, Runner};
pub use operation::Collective;
use report::{Report, Row, Setup};

/// Enough for a small input to leave some ranks with nothing.
const DEFAULT_RANKS: usize = 4;
pub const DEFAULT_SIZES: [usize; 7] = [8, 1 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20];

/// What to measure. Every rank has the same.
#[derive(Debug)]
pub struct Plan<'a> {
    pub collectives: Vec<Collective>,
    pub sizes: Vec<usize>,
    /// Variants of fabwire that differ in their limit or their rails.
    pub contenders: Vec<Contender>,
    pub method: &'a Method,
}

/// Meets the other ranks and measures with them. Only rank 0 gets the report.
pub fn run(plan: &Plan<'_>, launch: &LaunchArgs) -> Result<Option<Report>> {
    // A bad provider or device is reported once, before there are copies to repeat it.
    Site::survey(plan.method.provider.as_deref(), true)?;
    let team = launch::join(launch, DEFAULT_RANKS)?;
    ensure!(team.size() >= 2, "a collective takes at least two ranks");
    let report = plan.carry_out(&team);
    let report = report.with_context(|| format!("rank {}", team.rank()))?;
    Ok((team.rank() == 0).then_some(report))
}

impl Plan<'_> {
    fn carry_out(&self, team: &Team) -> Result<Report> {
        let site = Site::survey(self.method.provider.as_deref(), team.is_local())?;
        self.require_agreement(team, &site)?;
        let engines = self.open_engines(&site)?;
        let names = contender::names(&self.contenders);
        let rounds = usize::from(self.method.rounds);
        let progress = progress_bar(self.collectives.len() * self.sizes.len() * rounds)?;
        if team.rank() != 0 {
            progress.set_draw_target(indicatif::ProgressDrawTarget::hidden());
        }
        let patience = self.method.timeout;

        let mut rows = Vec::new();
        for &collective in &self.collectives {
            let connect = |engine| Runner::new(collective, Watch { team, patience }, engine);
            let mut runners = engines.iter().map(connect).collect::<Result<Vec<_>>>()?;
            let cases_of = |&size| runners.iter().map(move |_| Case::new(size)).collect();
            let mut cases: Vec<Vec<Case>> = self.sizes.iter().map(cases_of).collect();
            // As between two ranks, rounds are the outer loop and contenders take turns first.
            for round in 0..rounds {
                for (cases, &size) in cases.iter_mut().zip(&self.sizes) {
                    let label = format!("{collective} {}", units::size(size));
                    progress.set_message(format!("round {}/{rounds}, {label}", round + 1));
                    for turn in (round..round + names.len()).map(|turn| turn % names.len()) {
                        let outcome = runners[turn].add_round(&mut cases[turn], self.method);
                        outcome.with_context(|| format!("`{}` failed in {label}", names[turn]))?;
                    }
                    progress.inc(1);
                }
            }
            let row = |cases: &Vec<_>| Row::new(collective, team.size(), &self.contenders, cases);
            rows.extend(cases.iter().map(row));
        }
        let setup = Setup::new(site, team, self.method.rounds);
        Ok(Report::new(setup, &self.contenders, rows))
    }

    /// Ranks that were started by hand may differ, and would then wait for each other.
    fn require_agreement(&self, team: &Team, site: &Site) -> Result<()> {
        let ours = format!("{} {} {self:?}", env!("CARGO_PKG_VERSION"), site.provider);
        let all = team.all_gather(ours.as_bytes())?;
        if let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) {
            anyhow::bail!(
                "ranks 0 and {rank} differ in their options, eager limit, provider or version \
                 of fabwire"
            );
        }
        Ok(())
    }

    /// One for each contender: an engine with eager off has no pool, as in a real job.
    fn open_engines(&self, site: &Site) -> Result<Vec<Engine>> {
        let config = site.config()?;
        let variants = self.contenders.iter().filter_map(Contender::variant);
        let configs = variants.map(|variant| {
            let config = config.clone().eager_max_size(variant.eager_max_size);
            variant
                .rails
                .into_iter()
                .fold(config, fabwire::Config::rails)
        });
        configs.map(|config| Ok(Engine::open(&config)?)).collect()
    }
}
