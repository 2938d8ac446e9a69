//! The report as text that fits 100 columns.

use super::{Report, Row};
use crate::bench::Pattern;
use crate::harness::contender::Contender;
use crate::harness::report::measurement::{Measurement, Operations};
use crate::harness::report::table::{Column, marked, table};
use crate::harness::report::{Entry, units};
use crate::harness::statistics::Ratio;
use crate::harness::workload::{MIXED_SMALL, Metric, WINDOW};

pub fn render(report: &Report) -> String {
    let mut text = report.setup.preamble();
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
        Pattern::Allreduce | Pattern::Alltoall => "µs for one operation".to_owned(),
    };
    let better = match row.metric {
        Metric::Latency | Metric::SendTime | Metric::OperationTime => "below",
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
        let mut columns = vec![self.sizes()];
        columns.extend(self.path(on));
        columns.extend(self.figures(on));
        columns.extend(self.figures(off));
        let ratios = || self.ratios(on, off);
        // A collective's counts leave no room for the verdict in words.
        if self.report.is_collective() {
            columns.push(Column::words("\non / off", ratios().map(marked)));
        } else {
            columns.push(Column::words(
                "\non / off",
                ratios().map(|it| it.to_string()),
            ));
            let verdicts = ratios().map(|it| it.verdict.to_string());
            columns.push(Column::words("\neager on is", verdicts));
        }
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
            Metric::OperationTime => [
                ("µs", |m| m.median_us),
                ("bus MB/s", |m| {
                    Some(m.collective?.bus_bytes_per_second / 1e6)
                }),
            ],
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

    /// Which way the messages went, as far as the contender's counters show.
    fn path(&self, contender: usize) -> Vec<Column> {
        let all = || self.measurements(contender);
        let paths: Option<Vec<_>> = all().map(|m| Some(m.traffic?.path())).collect();
        let count = |heading, count: fn(Operations) -> Option<u64>| {
            let each = |it: Operations| Some((count(it)? / it.operations).to_string());
            let cells: Vec<_> = all().map(|m| each(m.collective?)).collect::<Option<_>>()?;
            Some(Column::figures(heading, cells.into_iter()))
        };
        let columns = [
            paths.map(|paths| Column::words("\npath", paths.into_iter())),
            count("\nmessages", |it| {
                Some(it.eager_messages? + it.rendezvous_messages?)
            }),
            count("\nempty", |it| it.empty_messages),
            count("\neager", |it| it.eager_messages),
        ];
        columns.into_iter().flatten().collect()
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
