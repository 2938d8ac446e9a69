//! The results of a run. These types are also the format of `--json`.

pub mod csv;
pub mod plot;
pub mod tables;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use super::Pattern;
use crate::harness::contender::is_compared;
use crate::harness::method::Race;
use crate::harness::report::measurement::Measurement;
use crate::harness::report::{self, Entry, Setup};
use crate::harness::statistics::Ratio;
use crate::harness::workload::{Metric, Workload};

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub setup: Setup,
    pub contenders: Vec<Entry>,
    pub results: Vec<Row>,
}

/// One pattern at one size.
#[derive(Debug, Serialize, Deserialize)]
pub struct Row {
    pub pattern: Pattern,
    /// Of a message, or of each rank's input to a collective.
    pub size: usize,
    /// For the pattern `late`.
    pub lateness_us: Option<f64>,
    /// For a ping-pong that keeps more than one receive posted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receives_ahead: Option<usize>,
    pub metric: Metric,
    /// In the order of the contenders. Bare, the last, has none above its longest message.
    pub measurements: Vec<Measurement>,
    pub comparisons: Vec<Comparison>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Comparison {
    pub subject: String,
    pub reference: String,
    #[serde(flatten)]
    pub ratio: Ratio,
}

impl Report {
    /// `plan` lists the cases in the order in which they were measured.
    pub fn new(race: Race<'_>, plan: &[(Pattern, Workload)]) -> Self {
        let (cases, contenders) = (race.measurements(), race.contenders);
        let row = |((pattern, workload), measurements): (&(Pattern, Workload), Vec<_>)| Row {
            pattern: *pattern,
            size: workload.largest(),
            lateness_us: Some(workload.mix[0].0.lateness.as_nanos() as f64 / 1e3)
                .filter(|_| *pattern == Pattern::Late),
            receives_ahead: Some(workload.receives_ahead).filter(|&count| count > 1),
            metric: workload.metric,
            comparisons: compare(&contenders, &measurements, workload.metric),
            measurements,
        };
        Self {
            setup: race.setup,
            results: plan.iter().zip(cases).map(row).collect(),
            contenders,
        }
    }

    fn is_collective(&self) -> bool {
        self.results[0].pattern.is_collective()
    }

    pub fn json(&self) -> anyhow::Result<String> {
        match self.is_collective() {
            true => report::json("collective", self),
            false => report::json("bench", self),
        }
    }

    /// The plugins that are not known to have run on the provider of the other contenders.
    fn plugins_elsewhere(&self) -> impl Iterator<Item = &Entry> {
        (self.contenders.iter()).filter(|entry| entry.is_plugin_off(&self.setup.subject.provider))
    }

    /// What a reader must know about the contenders' providers, a line each.
    pub fn provider_notes(&self) -> Vec<String> {
        let provider = &self.setup.subject.provider;
        let followed = self.setup.preferred_provider.iter().map(|preferred| {
            format!(
                "A plugin did not take {preferred} here, so fabwire and bare run on its {provider}."
            )
        });
        let elsewhere = self.plugins_elsewhere().map(|entry| {
            let name = &entry.name;
            match &entry.provider {
                Some(its) => format!("NOT COMPARABLE: {name} runs on {its}, and fabwire on {provider}."),
                None => format!("NOT COMPARABLE: {name} does not use this libfabric, so its transport is unknown."),
            }
        });
        let limited = self.contenders.iter().filter_map(|entry| {
            let (name, longest) = (&entry.name, entry.longest_message?);
            Some(format!("{provider} sends at most {longest} bytes at once, so {name} is left out above that."))
        });
        followed.chain(elsewhere).chain(limited).collect()
    }

    /// The rows of each pattern.
    fn patterns(&self) -> impl Iterator<Item = &[Row]> {
        self.results.chunk_by(|a, b| a.pattern == b.pattern)
    }

    /// The positions of each contender with eager on, and of its twin with eager off.
    fn on_and_off(&self) -> impl Iterator<Item = (usize, usize)> {
        let variant = |entry: &Entry| entry.contender.variant();
        let variants = self.contenders.iter().map(variant);
        variants
            .clone()
            .enumerate()
            .filter_map(move |(on, variant)| {
                let twin = variant.filter(|v| v.eager_max_size > 0)?.with_limit(0);
                Some((on, variants.clone().position(|other| other == Some(twin))?))
            })
    }
}

fn compare(entries: &[Entry], measurements: &[Measurement], metric: Metric) -> Vec<Comparison> {
    let all = || entries.iter().zip(measurements);
    let pairs = all().flat_map(|reference| all().map(move |subject| (subject, reference)));
    pairs
        .filter(|(subject, reference)| is_compared(&subject.0.contender, &reference.0.contender))
        .map(|((_, subject), (_, reference))| Comparison {
            subject: subject.contender.clone(),
            reference: reference.contender.clone(),
            ratio: Ratio::new(&subject.rounds, &reference.rounds, metric),
        })
        .collect()
}

impl Row {
    /// By the positions of the two contenders.
    fn ratio(&self, subject: usize, reference: usize) -> Option<Ratio> {
        let name = |at: usize| Some(&self.measurements.get(at)?.contender);
        let (subject, reference) = (name(subject)?, name(reference)?);
        let is_it = |c: &&Comparison| c.subject == *subject && c.reference == *reference;
        self.comparisons.iter().find(is_it).map(|found| found.ratio)
    }
}
