//! Columns of text.

use comfy_table::{CellAlignment, Table, presets};

use crate::harness::statistics::{Ratio, Verdict};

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
