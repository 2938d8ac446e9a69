//! The bandwidths as an SVG picture, with a square for each rail.

use std::ops::Range;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::matrix::Matrix;
use super::report::{MOST_RANKS_IN_FULL, RailReport, Report, gigabits};
use crate::harness::report::picture::{FONT, Panel, Sheet};

/// The side of a rail's square, and its top left corner in the panel.
const SIDE: usize = 576;
const CORNER: (i32, i32) = (110, 60);
/// With more ranks, a cell shows the slowest direction among several.
const MOST_CELLS: usize = 64;
const MOST_FINDINGS_SHOWN: usize = 3;
/// The room for a finding, in characters.
const LINE: usize = 90;

/// From no bandwidth to the usual one. It stays readable without colour vision.
const SCALE: [RGBColor; 3] = [
    RGBColor(213, 94, 0),
    RGBColor(250, 225, 170),
    RGBColor(86, 180, 233),
];
const FAILED: RGBColor = RGBColor(60, 60, 60);

pub fn render(report: &Report) -> Result<String> {
    let subject = report.setup.subject.heading();
    let mut heading = vec![format!("{subject}, {} ranks", report.hosts.len())];
    for finding in report.findings.iter().take(MOST_FINDINGS_SHOWN) {
        heading.push(report.describe(finding).chars().take(LINE).collect());
    }
    let sheet = Sheet {
        heading,
        panels: report.rails.len(),
        panel_size: (SIDE as u32 + 220, SIDE as u32 + 80),
    };
    sheet.render(30, |legend, panels| {
        draw_legend(legend)?;
        let mut panels = panels.iter().zip(&report.rails);
        panels.try_for_each(|(panel, rail)| draw_rail(panel, rail))
    })
}

/// The colour of this share of the usual bandwidth.
fn colour(share: f32) -> RGBColor {
    let place = 2.0 * share.clamp(0.0, 1.0);
    let lower = (place as usize).min(1);
    let (from, to, part) = (SCALE[lower], SCALE[lower + 1], place - lower as f32);
    let mix = |from: u8, to: u8| (f32::from(from) * (1.0 - part) + f32::from(to) * part) as u8;
    RGBColor(mix(from.0, to.0), mix(from.1, to.1), mix(from.2, to.2))
}

fn label(panel: &Panel, text: &str, at: (i32, i32), anchor: HPos) -> Result<()> {
    let style = TextStyle::from((FONT, 15)).pos(Pos::new(anchor, VPos::Center));
    Ok(panel.draw_text(text, &style, at)?)
}

fn draw_legend(area: &Panel) -> Result<()> {
    let keys = [
        (colour(1.0), "usual or more"),
        (colour(0.5), "half of that"),
        (colour(0.0), "next to none"),
        (FAILED, "failed"),
    ];
    let left = area.dim_in_pixel().0 as i32 / 2 - 280;
    for ((colour, name), x) in keys.into_iter().zip((left..).step_by(150)) {
        area.draw(&Rectangle::new([(x, 7), (x + 16, 23)], colour.filled()))?;
        label(area, name, (x + 22, 15), HPos::Left)?;
    }
    Ok(())
}

fn draw_rail(panel: &Panel, RailReport { name, matrix, .. }: &RailReport) -> Result<()> {
    let ranks = matrix.ranks();
    let per_cell = ranks.div_ceil(MOST_CELLS);
    let cells = ranks.div_ceil(per_cell);
    let members = |cell: usize| cell * per_cell..ranks.min((cell + 1) * per_cell);
    let edge = |cell: usize| (cell * SIDE / cells) as i32;
    let middle = |cell: usize| edge(cell).midpoint(edge(cell + 1));
    let (left, top) = CORNER;

    let title = format!("{name}: Gbit/s from the rank of a row to that of a column");
    label(panel, &title, (left + SIDE as i32 / 2, 18), HPos::Center)?;
    for cell in (0..cells).step_by(cells.div_ceil(16)) {
        let rank = members(cell).start.to_string();
        label(panel, &rank, (left + middle(cell), top - 12), HPos::Center)?;
        label(panel, &rank, (left - 8, top + middle(cell)), HPos::Right)?;
    }
    let usual = matrix.usual.map_or(1.0, |it| it.bytes_per_second);
    for (row, column) in (0..cells).flat_map(|row| (0..cells).map(move |it| (row, it))) {
        let Some(rate) = slowest(matrix, members(row), members(column)) else {
            continue;
        };
        let fill = if rate > 0.0 {
            colour(rate / usual)
        } else {
            FAILED
        };
        let corners = [0, 1].map(|step| {
            (
                left + edge(column + step) - step as i32,
                top + edge(row + step) - step as i32,
            )
        });
        panel.draw(&Rectangle::new(corners, fill.filled()))?;
        if ranks <= MOST_RANKS_IN_FULL && rate > 0.0 {
            let centre = (left + middle(column), top + middle(row));
            label(panel, &gigabits(rate), centre, HPos::Center)?;
        }
    }
    Ok(())
}

/// In bytes per second, and 0 for a failure. `None` for a rank with itself.
fn slowest(matrix: &Matrix, from: Range<usize>, to: Range<usize>) -> Option<f32> {
    let all = from.flat_map(|from| to.clone().map(move |to| [from, to]));
    let rates = all.filter(|[from, to]| from != to).map(|it| matrix.get(it));
    rates
        .map(|it| it.map_or(0.0, |it| it.bytes_per_second))
        .reduce(f32::min)
}
