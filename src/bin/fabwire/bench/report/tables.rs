//! The report as text that fits 100 columns.

use comfy_table::{CellAlignment, Table, presets};

use super::{Entry, Measurement, Report, Row, Setup};
use crate::bench::Pattern;
use crate::bench::contender::Contender;
use crate::bench::statistics::{MIN_ROUNDS, Ratio, Verdict};
use crate::bench::units;
use crate::bench::workload::{MIXED_SMALL, Metric, WINDOW};

/// A heading, which may take two lines, and a cell for each row. The last ones may be missing.
pub struct Column {
    heading: String,
    cells: Vec<String>,
    alignment: CellAlignment,
}

impl Column {
    pub fn figures(heading: impl Into<String>, cells: impl Iterator<Item = String>) -> Self {
        Self {
            heading: heading.into(),
            cells: cells.collect(),
            alignment: CellAlignment::Right,
        }
    }

    pub fn words(heading: impl Into<String>, cells: impl Iterator<Item = String>) -> Self {
        Self {
            alignment: CellAlignment::Left,
            ..Self::figures(heading, cells)
        }
    }
}

/// Lays columns out side by side.
pub fn table(columns: &[Column]) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.set_header(columns.iter().map(|column| &column.heading));
    for row in 0..columns[0].cells.len() {
        table.add_row(
            columns
                .iter()
                .map(|column| column.cells.get(row).map_or("", String::as_str)),
        );
    }
    for (layout, column) in table.column_iter_mut().zip(columns) {
        layout.set_padding((0, 2));
        layout.set_cell_alignment(column.alignment);
    }
    table.trim_fmt() + "\n"
}

/// A ratio with a mark where the difference is not measurable.
pub fn marked(ratio: Ratio) -> String {
    match ratio.verdict {
        Verdict::NoMeasurableDifference => format!("{ratio} ~"),
        _ => ratio.to_string(),
    }
}

/// What ran on what, and how to read a ratio.
pub fn preamble(setup: &Setup) -> String {
    let Setup {
        fabwire,
        libfabric,
        provider,
        device,
        rounds,
        ..
    } = setup;
    let [first, second] = setup.placement.cpus;
    let place = match setup.placement {
        placement if placement.shares_cpu() => format!("both ends on CPU {first}"),
        placement if placement.same_host => format!("one host, CPUs {first} and {second}"),
        _ => "two hosts".to_owned(),
    };
    let mut text =
        format!("fabwire {fabwire}, libfabric {libfabric}, {provider} on {device}, {place}\n");
    text += &method_notes(*rounds, setup.optimized);
    if setup.placement.shares_cpu() {
        text += "The ends take turns on one CPU, so these figures mostly show the scheduler.\n";
    }
    text
}

/// How far the figures can be trusted.
pub fn method_notes(rounds: u16, optimized: bool) -> String {
    let mut text = match usize::from(rounds) {
        MIN_ROUNDS.. => format!(
            "Medians of {rounds} interleaved rounds. Ratios have 95% intervals; \
             ~ marks no measurable difference.\n"
        ),
        _ => format!("Rounds: {rounds}. Confidence intervals take at least {MIN_ROUNDS}.\n"),
    };
    if !optimized {
        text += "This is a debug build, many times slower than `cargo build --release`.\n";
    }
    text
}

pub fn render(report: &Report) -> String {
    let mut text = preamble(&report.setup);
    text.extend(report.provider_notes().into_iter().map(|note| note + "\n"));
    let names = report.contenders.iter().map(|entry| entry.name.clone());
    let legend = report.contenders.iter().map(describe);
    text += &table(&[Column::words("", names), Column::words("", legend)]);
    for rows in report.patterns() {
        text += &format!("\n{}\n", title(&rows[0]));
        for columns in (Section { report, rows }).tables() {
            text += &format!("\n{}", table(&columns));
        }
    }
    text
}

fn describe(entry: &Entry) -> String {
    let mut text = entry.description.clone();
    if let Some(provider) = &entry.provider {
        text += &format!(" ({provider})");
    }
    match &entry.contender {
        Contender::Fabwire(variant) if variant.idle_channels > 0 => {
            text += &format!(", {} idle channels each way", variant.idle_channels);
        }
        Contender::Plugin(choice) => {
            text += &format!("\n{}", choice.path.display());
            for (name, value) in &choice.variables {
                text += &format!("\n{name}={value}");
            }
        }
        _ => {}
    }
    text
}

/// What a pattern does, and which way its ratios point.
fn title(row: &Row) -> String {
    let lateness = units::figure(row.lateness_us.unwrap_or(0.0));
    let mixture = format!("{MIXED_SMALL} B and the given size at random");
    let what = match row.pattern {
        Pattern::Pingpong => "one-way latency in µs".to_owned(),
        Pattern::Stream => format!("{WINDOW} in flight"),
        Pattern::Late => format!("µs until a send completes, its receive {lateness} µs late"),
        Pattern::Mixed => format!("{mixture}, {WINDOW} in flight"),
        Pattern::MixedPingpong => mixture,
    };
    let better = match row.metric {
        Metric::Latency | Metric::SendTime => "below",
        Metric::Rate => "above",
    };
    let mut title = format!("== {}: {what} (a ratio {better} 1 is faster)", row.pattern);
    if let Some(count) = row.receives_ahead {
        title += &format!("\n{count} receives posted ahead");
    }
    title
}

/// The tables of one pattern. Contenders go by their positions.
struct Section<'a> {
    report: &'a Report,
    rows: &'a [Row],
}

impl Section<'_> {
    /// Eager on beside off, and then each reference with the ratios of others to it.
    fn tables(&self) -> Vec<Vec<Column>> {
        let twins: Vec<(usize, usize)> = self.report.on_and_off().collect();
        let mut tables: Vec<_> = twins
            .iter()
            .map(|&(on, off)| self.side_by_side(on, off))
            .collect();
        // Sizes rise, so whoever is missing from the first row is missing from all.
        let all = 0..self.rows[0].measurements.len();
        for reference in all.clone() {
            let is_subject = |&subject: &usize| {
                self.rows[0].ratio(subject, reference).is_some()
                    && !twins.contains(&(subject, reference))
            };
            let subjects: Vec<usize> = all.clone().filter(is_subject).collect();
            tables.extend(subjects.chunks(2).map(|some| self.against(reference, some)));
            let is_shown = twins
                .iter()
                .any(|&(on, off)| [on, off].contains(&reference));
            if subjects.is_empty() && !is_shown {
                let mut columns = self.against(reference, &[]);
                columns.extend(self.path(reference));
                columns.extend(self.packets(reference));
                tables.push(columns);
            }
        }
        tables
    }

    fn side_by_side(&self, on: usize, off: usize) -> Vec<Column> {
        let verdicts = self.ratios(on, off).map(|ratio| ratio.verdict.to_string());
        let ratios = self.ratios(on, off).map(|ratio| ratio.to_string());
        let mut columns = vec![self.sizes()];
        columns.extend(self.path(on));
        columns.extend(self.figures(on));
        columns.extend(self.figures(off));
        columns.push(Column::words("\non / off", ratios));
        columns.push(Column::words("\neager on is", verdicts));
        columns
    }

    fn against(&self, reference: usize, subjects: &[usize]) -> Vec<Column> {
        let mut columns = vec![self.sizes()];
        columns.extend(self.figures(reference));
        for &subject in subjects {
            let heading = format!("{}\n/ {}", self.name(subject), self.name(reference));
            let ratios = self.ratios(subject, reference).map(marked);
            columns.push(Column::words(heading, ratios));
            columns.extend(self.packets(subject));
        }
        columns
    }

    fn name(&self, contender: usize) -> &str {
        &self.report.contenders[contender].name
    }

    fn measurements(&self, contender: usize) -> impl Iterator<Item = &Measurement> {
        self.rows
            .iter()
            .filter_map(move |row| row.measurements.get(contender))
    }

    fn ratios(&self, subject: usize, reference: usize) -> impl Iterator<Item = Ratio> {
        (self.rows.iter()).filter_map(move |row| row.ratio(subject, reference))
    }

    fn sizes(&self) -> Column {
        Column::figures("\nsize", self.rows.iter().map(|row| units::size(row.size)))
    }

    fn figures(&self, contender: usize) -> [Column; 2] {
        type Figure = fn(&Measurement) -> Option<f64>;
        let figures: [(&str, Figure); 2] = match self.rows[0].metric {
            Metric::Latency | Metric::SendTime => {
                [("median", |m| m.median_us), ("p99", |m| m.p99_us)]
            }
            Metric::Rate => [
                ("kmsg/s", |m| Some(m.messages_per_second / 1e3)),
                ("MB/s", |m| Some(m.bytes_per_second / 1e6)),
            ],
        };
        // The name spreads over both columns, which keeps a long one from widening the table.
        let name = self.name(contender);
        let halves = name.split_at(name.find('(').unwrap_or(name.len()));
        let column = |name: &str, (heading, figure): (&str, Figure)| {
            let figures = self.measurements(contender).map(figure);
            let cells = figures.map(|value| value.map(units::figure).unwrap_or_default());
            Column::figures(format!("{}\n{heading}", name.trim()), cells)
        };
        [column(halves.0, figures[0]), column(halves.1, figures[1])]
    }

    fn path(&self, contender: usize) -> Option<Column> {
        let paths = self
            .measurements(contender)
            .map(|m| Some(m.traffic?.path()));
        let paths: Vec<String> = paths.collect::<Option<_>>()?;
        Some(Column::words("\npath", paths.into_iter()))
    }

    fn packets(&self, contender: usize) -> Option<Column> {
        let traffic: Option<Vec<_>> = self.measurements(contender).map(|m| m.traffic).collect();
        let cells = traffic?.into_iter().map(|traffic| {
            let (packets, writes) = (traffic.packets_per_message, traffic.writes_per_message);
            format!("{packets:.2} + {writes:.2}")
        });
        Some(Column::figures("packets +\nwrites/msg", cells))
    }
}
