//! The report as an SVG picture, with a panel for each pattern.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{Report, Row};
use crate::harness::contender::Contender;
use crate::harness::report::measurement::Measurement;
use crate::harness::report::picture::{FONT, Panel, Sheet};
use crate::harness::report::{Entry, units};
use crate::harness::statistics::Verdict;
use crate::harness::workload::Metric;

/// The height of one contender in the legend.
const KEY_HEIGHT: u32 = 22;
const GRID: RGBColor = RGBColor(228, 228, 228);
const BASELINE: RGBColor = RGBColor(130, 130, 130);

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

pub fn render(report: &Report) -> Result<String> {
    let setup = &report.setup;
    let mut heading = vec![format!(
        "{} on {}, libfabric {}, rounds: {}",
        setup.subject.provider, setup.device, setup.subject.libfabric, setup.rounds
    )];
    if report.is_collective() {
        heading[0] += &format!(", ranks: {}", setup.ranks);
    }
    heading.extend(setup.chosen_pair());
    for entry in report.plugins_elsewhere() {
        let provider = entry.provider.as_deref().unwrap_or("an unknown transport");
        heading.push(format!("{} on {provider}", entry.name));
    }
    let sheet = Sheet {
        heading,
        panels: report.patterns().count(),
        panel_size: (520, 390),
    };
    let labels: Vec<String> = report.contenders.iter().map(label).collect();
    let longest = labels.iter().map(|it| it.chars().count()).max();
    let key_width = (50 + 8 * longest.unwrap_or(0) as u32).min(sheet.width());
    let lines = (labels.len() as u32).div_ceil(sheet.width() / key_width);
    sheet.render(KEY_HEIGHT * lines, |legend, panels| {
        draw_legend(legend, report, &labels, key_width)?;
        let mut panels = panels.iter().zip(report.patterns());
        panels.try_for_each(|(area, rows)| draw_panel(area, report, rows))
    })
}

/// A picture travels without the tables, so its legend must explain itself.
fn label(entry: &Entry) -> String {
    let name = &entry.name;
    match (&entry.contender, &entry.plugin_name) {
        (Contender::Fabwire(_), _) => format!("fabwire, eager {name}"),
        (Contender::Bare, _) => format!("{name} libfabric"),
        (Contender::Plugin(_), Some(its_name)) => format!("{name}: {its_name}"),
        (Contender::Plugin(_), None) => name.clone(),
    }
}

fn colour(report: &Report, contender: usize) -> RGBColor {
    match report.contenders[contender].contender {
        Contender::Bare => BASELINE,
        _ => COLOURS[contender % COLOURS.len()],
    }
}

/// It has a strip of its own, because inside a panel it could cover a line.
fn draw_legend(area: &Panel, report: &Report, labels: &[String], key_width: u32) -> Result<()> {
    let width = area.dim_in_pixel().0;
    let per_line = (width / key_width).min(labels.len() as u32);
    let margin = (width - per_line * key_width) / 2 + 12;
    let style = TextStyle::from((FONT, 15)).pos(Pos::new(HPos::Left, VPos::Center));
    for (at, label) in (0..).zip(labels) {
        let (x, y) = (
            margin + at % per_line * key_width,
            at / per_line * KEY_HEIGHT + 12,
        );
        let line = colour(report, at as usize).stroke_width(3);
        let key = EmptyElement::at((x as i32, y as i32))
            + PathElement::new([(0, 0), (20, 0)], line)
            + Text::new(label.clone(), (26, 0), &style);
        area.draw(&key)?;
    }
    Ok(())
}

/// Sizes lie on a scale of powers of two, with the empty message one step left of one byte.
fn position(size: usize) -> f64 {
    (size as f64).max(0.5).log2()
}

/// What a measurement shows on the vertical axis. An empty message has no bandwidth.
fn height(row: &Row, measurement: &Measurement) -> Option<f64> {
    let value = match row.metric {
        Metric::Latency | Metric::SendTime | Metric::OperationTime => measurement.median_us?,
        Metric::Rate => measurement.bytes_per_second / 1e6,
    };
    (value > 0.0).then_some(value)
}

/// The last size at which eager measurably wins, and the next at which it measurably loses.
///
/// Both must be within the limit. Above it eager on and off take the same path, so the limit
/// itself says nothing about where they would cross.
fn crossover(report: &Report, rows: &[Row]) -> Option<[usize; 2]> {
    let limit = |on: usize| Some(report.contenders[on].contender.variant()?.eager_max_size);
    let (on, off) = report.on_and_off().max_by_key(|&(on, _)| limit(on))?;
    let is = |row: &Row, verdict| {
        Some(row.size) <= limit(on) && row.ratio(on, off).is_some_and(|it| it.verdict == verdict)
    };
    let win = rows.iter().rposition(|row| is(row, Verdict::Faster))?;
    let loss = rows.iter().position(|row| is(row, Verdict::Slower))?;
    (win < loss).then(|| [rows[win].size, rows[loss].size])
}

fn draw_panel(area: &Panel, report: &Report, rows: &[Row]) -> Result<()> {
    let points = |contender: usize| {
        let point = move |row: &Row| {
            Some((
                position(row.size),
                height(row, row.measurements.get(contender)?)?,
            ))
        };
        rows.iter().filter_map(point)
    };
    let all = || (0..report.contenders.len()).flat_map(points);
    let lowest = all().map(|(_, y)| y).reduce(f64::min).unwrap_or(1.0) / 1.5;
    let highest = all().map(|(_, y)| y).reduce(f64::max).unwrap_or(1.0) * 2.0;
    // A whole decade, or the axis might have no label.
    let highest = highest.max(10.0 * lowest);
    let sizes = position(rows[0].size) - 0.7..position(rows[rows.len() - 1].size) + 0.7;
    let (quantity, unit) = match rows[0].metric {
        Metric::Latency => ("one-way latency", "µs"),
        Metric::SendTime => ("time until a send completes", "µs"),
        Metric::OperationTime => ("time of one operation", "µs"),
        Metric::Rate => ("bandwidth", "MB/s"),
    };

    let mut chart = ChartBuilder::on(area)
        .caption(format!("{}: {quantity}", rows[0].pattern), (FONT, 19))
        .margin(14)
        .x_label_area_size(42)
        .y_label_area_size(58)
        .build_cartesian_2d(sizes.clone(), (lowest..highest).log_scale())?;
    chart
        .configure_mesh()
        .x_labels(0)
        .y_label_formatter(&|value| format!("{}", *value as f32))
        .x_desc(match report.is_collective() {
            true => "input of each rank",
            false => "message size",
        })
        .y_desc(unit)
        .label_style((FONT, 14))
        .bold_line_style(GRID)
        .light_line_style(GRID.mix(0.4))
        .max_light_lines(8)
        .draw()?;

    // The sizes that were measured, as many as have room.
    let label = |horizontal| TextStyle::from((FONT, 14)).pos(Pos::new(horizontal, VPos::Top));
    let mut free_from = f64::MIN;
    for row in rows {
        let x = position(row.size);
        chart.draw_series(LineSeries::new([(x, lowest), (x, highest)], GRID))?;
        if x >= free_from {
            let text = Text::new(units::size(row.size), (0, 8), label(HPos::Center));
            let (left, top) = area.get_base_pixel();
            let (across, down) = chart.backend_coord(&(x, lowest));
            area.draw(&(EmptyElement::at((across - left, down - top)) + text))?;
            free_from = x + (sizes.end - sizes.start) / 9.0;
        }
    }

    for contender in 0..report.contenders.len() {
        let style = colour(report, contender).filled().stroke_width(2);
        chart.draw_series(LineSeries::new(points(contender), style).point_size(3))?;
    }

    if let Some([last, next]) = crossover(report, rows) {
        let x = position(last).midpoint(position(next));
        let ends = [(x, lowest), (x, highest)];
        chart.draw_series(DashedLineSeries::new(ends, 6, 4, BLACK.into()))?;
        let (offset, anchor) = match x > sizes.start.midpoint(sizes.end) {
            true => (-6, HPos::Right),
            false => (6, HPos::Left),
        };
        let notes = [
            format!("crossover: eager wins at {}", units::size(last)),
            format!("and loses at {}", units::size(next)),
        ];
        chart.draw_series(notes.into_iter().zip([4, 20]).map(|(note, down)| {
            EmptyElement::at((x, highest)) + Text::new(note, (offset, down), label(anchor))
        }))?;
    }
    Ok(())
}
