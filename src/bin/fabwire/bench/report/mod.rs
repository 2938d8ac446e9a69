//! The results of a run. These types are also the format of `--json`.

pub mod csv;
pub mod plot;
pub mod tables;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use super::Pattern;
use super::contender::{self, Contender};
use super::cores::Placement;
use super::method::Findings;
use super::statistics::{Ratio, median};
use super::worker::Outcome;
use super::workload::{Metric, Workload};

/// Raised when a field goes or changes its meaning, and not when one is added.
const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    format: String,
    version: u32,
    pub setup: Setup,
    pub contenders: Vec<Entry>,
    pub results: Vec<Row>,
}

/// What ran on what.
#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    pub fabwire: String,
    pub optimized: bool,
    pub libfabric: String,
    pub provider: String,
    /// The provider that fabwire chose, if the run left it for the one that a plugin took.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preferred_provider: Option<String>,
    pub device: String,
    #[serde(flatten)]
    pub placement: Placement,
    pub rounds: u16,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub description: String,
    /// The provider that it really opened. `None` if it uses another libfabric, or none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    /// The provider's longest send, if bare is left out of the rows above it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub longest_message: Option<usize>,
    #[serde(flatten)]
    pub contender: Contender,
}

/// One pattern at one size.
#[derive(Debug, Serialize, Deserialize)]
pub struct Row {
    pub pattern: Pattern,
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

/// One contender's figures, each the median over its rounds.
#[derive(Debug, Serialize, Deserialize)]
pub struct Measurement {
    pub contender: String,
    pub median_us: Option<f64>,
    pub p99_us: Option<f64>,
    pub messages_per_second: f64,
    pub bytes_per_second: f64,
    /// Only the Rust API shows its counters.
    pub traffic: Option<Traffic>,
    /// The row's metric, round by round.
    pub rounds: Vec<f64>,
}

/// What the engines counted in the timed parts of all rounds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Traffic {
    /// Of those that the first rank sent.
    pub eager_messages: u64,
    pub rendezvous_messages: u64,
    /// Of both ends together, so advertisements and credits count too.
    pub packets_per_message: f64,
    pub writes_per_message: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Comparison {
    pub subject: String,
    pub reference: String,
    #[serde(flatten)]
    pub ratio: Ratio,
}

/// One timed run of a workload.
pub struct Round {
    messages: u64,
    outcomes: [Outcome; 2],
}

impl Round {
    pub fn new(workload: &Workload, iterations: u64, outcomes: &[Outcome; 2]) -> Self {
        Self {
            messages: workload.messages(iterations),
            outcomes: *outcomes,
        }
    }

    fn rate(&self) -> f64 {
        self.messages as f64 / self.outcomes[0].elapsed.as_secs_f64()
    }

    fn median_and_p99_us(&self) -> Option<[f64; 2]> {
        let times = self.outcomes[0].median_and_p99?;
        Some(times.map(|time| time.as_nanos() as f64 / 1e3))
    }
}

impl Measurement {
    pub fn new(contender: &str, workload: &Workload, rounds: Vec<Round>) -> Self {
        let rates: Vec<f64> = rounds.iter().map(Round::rate).collect();
        let times = rounds.iter().filter_map(Round::median_and_p99_us);
        let (medians, tails): (Vec<f64>, Vec<f64>) = times.map(<(f64, f64)>::from).unzip();
        let typical = |values: &[f64]| (!values.is_empty()).then(|| median(values.to_vec()));
        let rate = median(rates.clone());
        Self {
            contender: contender.to_owned(),
            median_us: typical(&medians),
            p99_us: typical(&tails),
            messages_per_second: rate,
            bytes_per_second: rate * workload.mean_len(),
            traffic: Traffic::new(&rounds),
            rounds: match workload.metric {
                Metric::Latency | Metric::SendTime => medians,
                Metric::Rate => rates,
            },
        }
    }
}

impl Traffic {
    fn new(rounds: &[Round]) -> Option<Self> {
        let (mut eager_messages, mut rendezvous_messages) = (0, 0);
        let (mut messages, mut packets, mut writes) = (0, 0, 0);
        for round in rounds {
            let [ours, theirs] = round.outcomes.map(|outcome| outcome.counters);
            let (ours, theirs) = ours.zip(theirs)?;
            eager_messages += ours.eager;
            rendezvous_messages += ours.rendezvous;
            messages += round.messages;
            packets += ours.packets + theirs.packets;
            writes += ours.writes + theirs.writes;
        }
        Some(Self {
            eager_messages,
            rendezvous_messages,
            packets_per_message: packets as f64 / messages as f64,
            writes_per_message: writes as f64 / messages as f64,
        })
    }

    /// Which way the messages went.
    pub fn path(self) -> String {
        match (self.eager_messages, self.rendezvous_messages) {
            (_, 0) => "eager".to_owned(),
            (0, _) => "rendezvous".to_owned(),
            (eager, rendezvous) => {
                let percent = (100 * eager / (eager + rendezvous)).max(1);
                format!("{percent}% eager")
            }
        }
    }
}

impl Entry {
    /// Whether this is a plugin that did not open `provider`.
    pub fn is_plugin_off(&self, provider: &str) -> bool {
        matches!(self.contender, Contender::Plugin(_)) && self.provider.as_deref() != Some(provider)
    }
}

impl Report {
    /// `plan` lists the cases in the order in which they were measured.
    pub fn new(findings: Findings, plan: &[(Pattern, Workload)]) -> Self {
        let contenders = findings.contenders;
        let row = |((pattern, workload), measurements): (&(Pattern, Workload), Vec<_>)| Row {
            pattern: *pattern,
            size: workload.largest(),
            lateness_us: Some(workload.mix[0].0.lateness.as_nanos() as f64 / 1e3)
                .filter(|_| *pattern == Pattern::Late),
            receives_ahead: Some(workload.receives_ahead).filter(|&count| count > 1),
            metric: workload.metric,
            comparisons: compare(
                contenders.iter().zip(&measurements).map(series),
                workload.metric,
            ),
            measurements,
        };
        Self {
            format: "fabwire-bench".to_owned(),
            version: VERSION,
            setup: findings.setup,
            results: plan.iter().zip(findings.cases).map(row).collect(),
            contenders,
        }
    }

    /// The plugins that are not known to have run on the provider of the other contenders.
    fn plugins_elsewhere(&self) -> impl Iterator<Item = &Entry> {
        (self.contenders.iter()).filter(|entry| entry.is_plugin_off(&self.setup.provider))
    }

    /// What a reader must know about the contenders' providers, a line each.
    pub fn provider_notes(&self) -> Vec<String> {
        let provider = &self.setup.provider;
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

/// `series` holds each contender with its name and its figure in every round.
pub fn compare<'a>(
    series: impl Iterator<Item = (&'a Contender, &'a str, &'a [f64])> + Clone,
    metric: Metric,
) -> Vec<Comparison> {
    let all = || series.clone();
    let pairs = all().flat_map(|reference| all().map(move |subject| (subject, reference)));
    pairs
        .filter(|(subject, reference)| contender::is_compared(subject.0, reference.0))
        .map(|((_, subject, ours), (_, reference, theirs))| Comparison {
            subject: subject.to_owned(),
            reference: reference.to_owned(),
            ratio: Ratio::new(ours, theirs, metric),
        })
        .collect()
}

fn series<'a>(
    (entry, measurement): (&'a Entry, &'a Measurement),
) -> (&'a Contender, &'a str, &'a [f64]) {
    (&entry.contender, &entry.name, &measurement.rounds)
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
