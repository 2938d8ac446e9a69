//! The report as an SVG picture, with a panel for each pattern.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{Measurement, Report, Row};
use crate::bench::contender::Contender;
use crate::bench::statistics::Verdict;
use crate::bench::units;
use crate::bench::workload::Metric;

const PANEL: (u32, u32) = (520, 390);
/// The room of one contender in the legend.
const KEY: (u32, u32) = (170, 22);
const FONT: &str = "sans-serif";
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
    let patterns: Vec<&[Row]> = report.patterns().collect();
    let columns = if patterns.len() == 4 {
        2
    } else {
        patterns.len().min(3)
    };
    let lines = patterns.len().div_ceil(columns);
    let width = PANEL.0 * columns as u32;
    let keys = report.contenders.len() as u32;
    let legend_height = KEY.1 * keys.div_ceil(width / KEY.0);
    let size = (width, 30 + legend_height + PANEL.1 * lines as u32);
    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        canvas.fill(&WHITE)?;
        let setup = &report.setup;
        let mut title = format!(
            "{} on {}, libfabric {}, rounds: {}",
            setup.provider, setup.device, setup.libfabric, setup.rounds
        );
        for entry in report.plugins_elsewhere() {
            let provider = entry.provider.as_deref().unwrap_or("an unknown transport");
            title += &format!("; {} on {provider}", entry.name);
        }
        let body = canvas.margin(6, 0, 0, 0).titled(&title, (FONT, 17))?;
        let (legend, body) = body.split_vertically(legend_height);
        draw_legend(&legend, report)?;
        for (area, rows) in body.split_evenly((lines, columns)).iter().zip(patterns) {
            draw_panel(area, report, rows)?;
        }
        canvas.present()?;
    }
    Ok(svg)
}

fn colour(report: &Report, contender: usize) -> RGBColor {
    match report.contenders[contender].contender {
        Contender::Bare => BASELINE,
        _ => COLOURS[contender % COLOURS.len()],
    }
}

/// It has a strip of its own, because inside a panel it could cover a line.
fn draw_legend(area: &DrawingArea<SVGBackend, Shift>, report: &Report) -> Result<()> {
    let width = area.dim_in_pixel().0;
    let per_line = (width / KEY.0).min(report.contenders.len() as u32);
    let margin = (width - per_line * KEY.0) / 2 + 40;
    let style = TextStyle::from((FONT, 15)).pos(Pos::new(HPos::Left, VPos::Center));
    for (at, entry) in (0..).zip(&report.contenders) {
        let (x, y) = (margin + at % per_line * KEY.0, at / per_line * KEY.1 + 12);
        let line = colour(report, at as usize).stroke_width(3);
        let key = EmptyElement::at((x as i32, y as i32))
            + PathElement::new([(0, 0), (20, 0)], line)
            + Text::new(entry.name.clone(), (26, 0), &style);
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
        Metric::Latency | Metric::SendTime => measurement.median_us?,
        Metric::Rate => measurement.bytes_per_second / 1e6,
    };
    (value > 0.0).then_some(value)
}

/// The last size at which eager measurably wins and the next, if there are both.
pub(super) fn crossover(report: &Report, rows: &[Row]) -> Option<[usize; 2]> {
    let limit = |on: usize| Some(report.contenders[on].contender.variant()?.eager_max_size);
    let (on, off) = report.on_and_off().max_by_key(|&(on, _)| limit(on))?;
    let wins = |row: &Row| {
        let verdict = row.ratio(on, off).map(|ratio| ratio.verdict);
        // Above the limit both take the same path, and a win is chance.
        Some(row.size) <= limit(on) && verdict == Some(Verdict::Faster)
    };
    let last = rows.iter().rposition(wins)?;
    Some([rows[last].size, rows.get(last + 1)?.size])
}

fn draw_panel(area: &DrawingArea<SVGBackend, Shift>, report: &Report, rows: &[Row]) -> Result<()> {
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
        .x_desc("message size")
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
        let note = format!("crossover: eager wins up to {}", units::size(last));
        let text = Text::new(note, (offset, 4), label(anchor));
        chart.draw_series([EmptyElement::at((x, highest)) + text])?;
    }
    Ok(())
}
