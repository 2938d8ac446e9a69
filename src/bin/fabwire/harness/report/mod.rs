//! The parts of every report: what ran on what, each contender's figures, tables and pictures.
//! The types here are also parts of the JSON formats.

pub mod measurement;
pub mod picture;
pub mod table;
pub mod units;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::contender::Contender;
use super::cores::Placement;
use super::site::Site;
use super::statistics::MIN_ROUNDS;

/// Raised when a field goes or changes its meaning, and not when one is added.
pub const VERSION: u32 = 1;

/// `report` as JSON, under the name of its format.
pub fn json(format: &str, report: &impl Serialize) -> Result<String> {
    #[derive(Serialize)]
    struct Document<'a, T> {
        format: String,
        version: u32,
        #[serde(flatten)]
        report: &'a T,
    }
    let document = Document {
        format: format!("fabwire-{format}"),
        version: VERSION,
        report,
    };
    Ok(serde_json::to_string_pretty(&document)? + "\n")
}

/// The build and the fabric that a run measured.
#[derive(Debug, Serialize, Deserialize)]
pub struct Subject {
    pub fabwire: String,
    pub optimized: bool,
    pub libfabric: String,
    pub provider: String,
    /// What a job would use, if the run took loopback or shared memory in its place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub better_device: Option<String>,
}

impl Subject {
    pub fn new(site: &Site) -> Self {
        Self {
            fabwire: env!("CARGO_PKG_VERSION").to_owned(),
            optimized: !cfg!(debug_assertions),
            libfabric: site.libfabric.clone(),
            provider: site.provider.clone(),
            better_device: site.better_device.clone(),
        }
    }

    /// The start of a report's first line.
    pub fn heading(&self) -> String {
        let (fabwire, libfabric, provider) = (&self.fabwire, &self.libfabric, &self.provider);
        format!("fabwire {fabwire}, libfabric {libfabric}, {provider}")
    }

    /// Why the figures may not be a job's, a line each.
    pub fn caveats(&self) -> String {
        let mut text = String::new();
        if let Some(device) = &self.better_device {
            text += &format!(
                "This measured loopback, although a job would use {device}.\n\
                 To measure the network, run it on two hosts: under a launcher, or with --listen.\n"
            );
        }
        if !self.optimized {
            text += "This is a debug build, many times slower than `cargo build --release`.\n";
        }
        text
    }
}

/// How contenders were compared, as rank 0 sees it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    #[serde(flatten)]
    pub subject: Subject,
    /// The provider that fabwire chose, if the run left it for the one that a plugin took.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preferred_provider: Option<String>,
    pub device: String,
    #[serde(default)]
    pub ranks: usize,
    /// The ends of a pattern of two ranks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pair: Option<[End; 2]>,
    #[serde(flatten)]
    pub placement: Placement,
    pub rounds: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct End {
    pub rank: usize,
    pub host: String,
}

impl Setup {
    /// What ran on what, and how to read a ratio.
    pub fn preamble(&self) -> String {
        let (placement, ranks, rounds) = (&self.placement, self.ranks, self.rounds);
        let place = match (placement.cpus, placement.same_host) {
            (None, true) => format!("{ranks} ranks on one host"),
            (None, false) => format!("{ranks} ranks on several hosts"),
            (Some([cpu, _]), _) if placement.shares_cpu => format!("both ends on CPU {cpu}"),
            (Some([first, second]), true) => format!("one host, CPUs {first} and {second}"),
            (Some(_), false) => "two hosts".to_owned(),
        };
        let mut text = format!("{} on {}, {place}\n", self.subject.heading(), self.device);
        if let Some(pair) = self.chosen_pair() {
            text += &format!("Measured between {pair}. `fabwire links` measures every pair.\n");
        }
        text += &match rounds {
            MIN_ROUNDS.. => format!(
                "Medians of {rounds} interleaved rounds. Ratios have 95% intervals; \
                 ~ marks no measurable difference.\n"
            ),
            _ => format!("Rounds: {rounds}. Confidence intervals take at least {MIN_ROUNDS}.\n"),
        };
        if placement.shares_cpu {
            text += "Ranks take turns on a CPU, so these figures mostly show the scheduler.\n";
        }
        text + &self.subject.caveats()
    }

    /// The two ranks that were measured, if there were others.
    pub fn chosen_pair(&self) -> Option<String> {
        let ends = self.pair.as_ref().filter(|_| self.ranks > 2)?.each_ref();
        let [first, last] = ends.map(|end| format!("rank {} ({})", end.rank, end.host));
        Some(format!("{first} and {last}, of {} ranks", self.ranks))
    }
}

/// A contender, and what it turned out to run on.
#[derive(Debug, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub description: String,
    /// What a plugin calls itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plugin_name: Option<String>,
    /// The provider that it really opened. `None` if it uses another libfabric, or none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    /// The provider's longest send, if bare is left out of the rows above it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub longest_message: Option<usize>,
    #[serde(flatten)]
    pub contender: Contender,
}

impl Entry {
    /// Whether this is a plugin that did not open `provider`.
    pub fn is_plugin_off(&self, provider: &str) -> bool {
        matches!(self.contender, Contender::Plugin(_)) && self.provider.as_deref() != Some(provider)
    }
}
