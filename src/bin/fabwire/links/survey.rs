//! Measures all pairs, and then once more by themselves those that looked slow.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressDrawTarget};

use super::Options;
use super::matrix::{Figures, Matrix};
use super::probe::Prober;
use super::rails::{Rail, Rails};
use super::schedule::{self, Ends};
use crate::harness::cores::Allowance;
use crate::harness::method::progress_bar;
use crate::harness::team::Team;

/// How often a slow pair is measured again, each time for twice as long.
const RETRIES: u32 = 3;

/// A rank that stays slow with this many partners is not measured again with the rest.
const ENOUGH_SLOW: usize = 8;

/// A rank that has failed with this many working partners, and worked with none, is given up. Each
/// further try would hold all ranks up for `--timeout`.
const ENOUGH_FAILURES: usize = 3;

/// The start of the error of a pair with such a rank.
pub const NOT_TRIED: &str = "not tried";

struct Survey<'a> {
    team: &'a Team,
    prober: Prober<'a>,
}

/// The matrix of each rail.
pub fn run(team: &Team, rails: &Rails, options: &Options) -> Result<Vec<Matrix>> {
    let is_crowded = Allowance::are_crowded(&rails.allowances);
    let slow_below = f32::from(options.slow_below) / 100.0;
    let survey = Survey {
        team,
        prober: Prober::new(options, is_crowded)?,
    };
    let progress = progress_bar(rails.list.len() * (schedule::all_pairs(team.size()).len() + 1))?;
    if team.rank() != 0 {
        progress.set_draw_target(ProgressDrawTarget::hidden());
    }

    let mut matrices = Vec::new();
    for rail in &rails.list {
        progress.set_message(rail.name.clone());
        let mut matrix = Matrix::new(&team.hosts, slow_below);
        for pairs in schedule::all_pairs(team.size()) {
            survey.round(rail, &mut matrix, &pairs, options.duration)?;
            progress.inc(1);
        }
        matrices.push(matrix);
    }
    // Rails of one nominal speed are held to the best of them, so that a slow rail shows.
    let quartiles: Vec<_> = matrices.iter().map(Matrix::quartiles).collect();
    for (rail, matrix) in rails.list.iter().zip(&mut matrices) {
        let all = rails.list.iter().zip(&quartiles);
        let alike = all.filter(|(other, _)| other.speed_mbps == rail.speed_mbps);
        matrix.usual = alike.filter_map(|(_, it)| *it).reduce(Figures::best);
        survey.confirm(rails, rail, matrix, options.duration, &progress)?;
        progress.inc(1);
    }
    Ok(matrices)
}

impl Survey<'_> {
    /// Pairs of one round may share a NIC or a CPU, and a host may be busy for a moment. So each
    /// slow pair gets further tries while nothing else runs on its two machines.
    fn confirm(
        &self,
        rails: &Rails,
        rail: &Rail,
        matrix: &mut Matrix,
        duration: Duration,
        progress: &ProgressBar,
    ) -> Result<()> {
        let is_slow = |matrix: &Matrix, [a, b]: Ends| {
            matrix.is_doubtful([a, b]) || matrix.is_doubtful([b, a])
        };
        for retry in 0..RETRIES {
            // A failure costs a whole timeout, so it gets one more try only.
            let suspects = matrix
                .judged()
                .filter(|&it| matrix.is_doubtful(it))
                .filter(|&it| retry == 0 || matrix.get(it).is_some());
            let pairs: BTreeSet<Ends> = suspects.map(|[a, b]| [a.min(b), a.max(b)]).collect();
            let mut waiting = Vec::from_iter(pairs);
            let mut confirmed = vec![0; matrix.ranks()];
            while !waiting.is_empty() {
                progress.set_message(format!("{}: {} slow pairs again", rail.name, waiting.len()));
                let pairs = schedule::take_apart(&mut waiting, |it| &rails.allowances[it].machine);
                self.round(rail, matrix, &pairs, duration.saturating_mul(1 << retry))?;
                for rank in pairs
                    .into_iter()
                    .filter(|&it| is_slow(matrix, it))
                    .flatten()
                {
                    confirmed[rank] += 1;
                }
                waiting.retain(|ends| ends.iter().all(|&rank| confirmed[rank] < ENOUGH_SLOW));
            }
        }
        Ok(())
    }

    /// Measures `pairs` at the same time. Every rank calls it, and learns all results.
    fn round(
        &self,
        rail: &Rail,
        matrix: &mut Matrix,
        pairs: &[Ends],
        duration: Duration,
    ) -> Result<()> {
        let (team, rank) = (self.team, self.team.rank());
        let ours = pairs.iter().find(|ends| ends.contains(&rank));
        let partner = ours.map(|[a, b]| a + b - rank);

        // Each rank gives a handle or the reason why it has none, exactly once.
        let has_offered = Cell::new(false);
        let offer = |offer: Result<Vec<u8>, String>| {
            has_offered.set(true);
            team.gather(&offer)
        };
        let mut probe = partner.map(|partner| {
            let given_up = [rank, partner]
                .into_iter()
                .find(|&it| is_given_up(matrix, it));
            if let Some(rank) = given_up {
                anyhow::bail!("{NOT_TRIED}, since rank {rank} has failed with every partner");
            }
            let probe = self.prober.connect(rail, &|handle| {
                let theirs = offer(Ok(handle.to_vec()))?.swap_remove(partner);
                theirs.map_err(anyhow::Error::msg)
            });
            // What fails before the partner is involved is this rank's own fault.
            match has_offered.get() {
                true => probe,
                false => probe.with_context(|| format!("rank {rank}")),
            }
        });
        if !has_offered.get() {
            let why = probe
                .iter()
                .flat_map(|it| it.as_ref().err())
                .map(|it| format!("{it:#}"));
            offer(Err(why.collect()))?;
        }

        let result = probe.as_mut().zip(partner).map(|(probe, partner)| {
            let probe = probe.as_mut().map_err(|error| format!("{error:#}"))?;
            let figures = probe.measure(rank < partner, duration);
            figures.map_err(|error| format!("{error:#}"))
        });
        // The connection outlives this, so that the partner has finished too.
        let mut results = team.gather(&result)?;
        for &[a, b] in pairs {
            let lacked_cpu = [a, b]
                .map(|it| &results[it])
                .iter()
                .any(|it| matches!(it, Some(Ok(it)) if it.lacked_cpu));
            for direction @ [from, _] in [[a, b], [b, a]] {
                let result = results[from].take().context("the ranks are out of step")?;
                matrix.record(direction, result.map(|it| Figures { lacked_cpu, ..it }));
            }
        }
        Ok(())
    }
}

fn is_given_up(matrix: &Matrix, rank: usize) -> bool {
    let works = |rank| {
        (0..matrix.ranks())
            .any(|to| matrix.groups[to] != matrix.groups[rank] && matrix.get([rank, to]).is_some())
    };
    let failures = matrix.errors.range([rank, 0]..[rank + 1, 0]);
    let mut telling = failures.filter(|([_, partner], _)| works(*partner));
    !works(rank) && telling.nth(ENOUGH_FAILURES - 1).is_some()
}
