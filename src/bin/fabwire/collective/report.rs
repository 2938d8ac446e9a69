//! The results of the collectives, as tables and CSV. These types are also the format of
//! `--json`.

use serde::Serialize;

use super::Collective;
use super::measure::{Case, Messages};
use crate::bench::contender::{self, Contender};
use crate::bench::report::tables::{Column, marked, method_notes, table};
use crate::bench::report::{Comparison, compare, csv};
use crate::bench::site::Site;
use crate::bench::statistics::median;
use crate::bench::units;
use crate::bench::workload::Metric;
use crate::launch::Team;

/// Raised when a field goes or changes its meaning, and not when one is added.
const VERSION: u32 = 1;

const CSV_HEADER: &str = "pattern,ranks,size,contender,median_us,bus_bytes_per_second,operations,\
                          eager_messages,rendezvous_messages,empty_messages,\
                          reference,ratio,ratio_low,ratio_high,verdict\n";

#[derive(Serialize)]
pub struct Report {
    format: &'static str,
    version: u32,
    setup: Setup,
    contenders: Vec<Entry>,
    results: Vec<Row>,
}

/// What ran on what, as rank 0 sees it.
#[derive(Serialize)]
pub struct Setup {
    fabwire: &'static str,
    optimized: bool,
    libfabric: String,
    provider: String,
    device: String,
    ranks: usize,
    same_host: bool,
    rounds: u16,
}

#[derive(Serialize)]
struct Entry {
    name: String,
    #[serde(flatten)]
    contender: Contender,
}

/// One collective at one size.
#[derive(Serialize)]
pub struct Row {
    pattern: Collective,
    /// Of each rank's input.
    size: usize,
    /// In the order of the contenders.
    measurements: Vec<Measurement>,
    /// Of times, so a ratio below 1 is faster.
    comparisons: Vec<Comparison>,
}

#[derive(Serialize)]
struct Measurement {
    contender: String,
    /// For one operation on the slowest rank.
    median_us: f64,
    bus_bytes_per_second: f64,
    /// How many operations were timed, and what all ranks sent in them.
    operations: u64,
    #[serde(flatten)]
    messages: Messages,
    /// The time, round by round.
    rounds: Vec<f64>,
}

impl Setup {
    pub fn new(site: Site, team: &Team, rounds: u16) -> Self {
        Self {
            fabwire: env!("CARGO_PKG_VERSION"),
            optimized: !cfg!(debug_assertions),
            libfabric: site.libfabric,
            provider: site.provider,
            device: site.device,
            ranks: team.size(),
            same_host: team.is_local(),
            rounds,
        }
    }
}

impl Row {
    /// `cases` has one for each contender.
    pub(super) fn new(
        pattern: Collective,
        ranks: usize,
        contenders: &[Contender],
        cases: &[Case],
    ) -> Self {
        let size = cases[0].size;
        let measure = |(contender, case): (String, &Case)| {
            let median_us = median(case.micros.iter().copied());
            Measurement {
                contender,
                median_us,
                bus_bytes_per_second: size as f64 * pattern.bus_factor(ranks) / median_us * 1e6,
                operations: case.operations,
                messages: case.messages,
                rounds: case.micros.clone(),
            }
        };
        let names = contender::names(contenders);
        let measurements: Vec<_> = names.into_iter().zip(cases).map(measure).collect();
        let series = contenders.iter().zip(&measurements);
        let series = series.map(|(contender, it)| (contender, &*it.contender, &*it.rounds));
        Self {
            pattern,
            size,
            comparisons: compare(series, Metric::Latency),
            measurements,
        }
    }

    fn measurement_of(&self, contender: &str) -> Option<&Measurement> {
        (self.measurements.iter()).find(|it| it.contender == contender)
    }
}

impl Report {
    pub(super) fn new(setup: Setup, contenders: &[Contender], results: Vec<Row>) -> Self {
        let entries = contender::names(contenders)
            .into_iter()
            .zip(contenders.to_vec());
        Self {
            format: "fabwire-collective",
            version: VERSION,
            setup,
            contenders: entries
                .map(|(name, contender)| Entry { name, contender })
                .collect(),
            results,
        }
    }

    pub fn csv(&self) -> String {
        let mut text = CSV_HEADER.to_owned();
        for row in &self.results {
            for it in &row.measurements {
                let figures = [
                    row.pattern.to_string(),
                    self.setup.ranks.to_string(),
                    row.size.to_string(),
                    it.contender.clone(),
                    format!("{:.3}", it.median_us),
                    format!("{:.3}", it.bus_bytes_per_second),
                    it.operations.to_string(),
                    it.messages.eager_messages.to_string(),
                    it.messages.rendezvous_messages.to_string(),
                    it.messages.empty_messages.to_string(),
                ];
                text += &csv::lines(&figures.join(","), &it.contender, &row.comparisons);
            }
        }
        text
    }

    pub fn tables(&self) -> String {
        let it = &self.setup;
        let hosts = if it.same_host {
            "one host"
        } else {
            "several hosts"
        };
        let mut text = format!(
            "fabwire {}, libfabric {}, {} on {}, {} ranks on {hosts}\n{}",
            it.fabwire,
            it.libfabric,
            it.provider,
            it.device,
            it.ranks,
            method_notes(it.rounds, it.optimized),
        );
        for rows in self.results.chunk_by(|a, b| a.pattern == b.pattern) {
            text += &format!(
                "\n== {}: µs for one operation, and its messages (a ratio below 1 is faster)\n",
                rows[0].pattern
            );
            let pairs = &rows[0].comparisons;
            for (index, pair) in pairs.iter().enumerate() {
                let ratios = || rows.iter().map(|row| row.comparisons[index].ratio);
                let (subject, reference) = (&pair.subject, &pair.reference);
                let mut columns = overview(rows, subject);
                columns.extend(figures(rows, reference));
                let heading = format!("{subject}\n/ {reference}");
                columns.push(Column::words(heading, ratios().map(marked)));
                text += &format!("\n{}", table(&columns));
            }
            for name in self.contenders.iter().map(|entry| &entry.name) {
                if !pairs
                    .iter()
                    .any(|it| [&it.subject, &it.reference].contains(&name))
                {
                    text += &format!("\n{}", table(&overview(rows, name)));
                }
            }
        }
        text
    }
}

/// The sizes, the messages of one operation, and a contender's figures.
fn overview(rows: &[Row], contender: &str) -> Vec<Column> {
    let count = |heading, count: fn(Messages) -> u64| {
        column(rows, contender, heading, |it| {
            (count(it.messages) / it.operations).to_string()
        })
    };
    let mut columns = vec![
        Column::figures("\nsize", rows.iter().map(|row| units::size(row.size))),
        count("\nmessages", |it| {
            it.eager_messages + it.rendezvous_messages
        }),
        count("\nempty", |it| it.empty_messages),
        count("\neager", |it| it.eager_messages),
    ];
    columns.extend(figures(rows, contender));
    columns
}

fn figures(rows: &[Row], contender: &str) -> [Column; 2] {
    let time = |it: &Measurement| units::figure(it.median_us);
    let bandwidth = |it: &Measurement| units::figure(it.bus_bytes_per_second / 1e6);
    [
        column(rows, contender, &format!("{contender}\nµs"), time),
        column(rows, contender, "\nbus MB/s", bandwidth),
    ]
}

fn column(
    rows: &[Row],
    contender: &str,
    heading: &str,
    cell: impl Fn(&Measurement) -> String,
) -> Column {
    let measurements = rows.iter().filter_map(|row| row.measurement_of(contender));
    Column::figures(heading, measurements.map(cell))
}
