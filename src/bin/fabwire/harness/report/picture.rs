//! The file that `--plot` names, and the sheet of panels that is drawn into it.

use std::fs::{self, File};
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use plotters::coord::Shift;
use plotters::prelude::*;

pub const FONT: &str = "sans-serif";

/// The height of a line of the heading.
const HEADING: u32 = 24;

pub type Panel<'a> = DrawingArea<SVGBackend<'a>, Shift>;

#[derive(Clone, Debug)]
pub struct PlotFile(PathBuf);

impl FromStr for PlotFile {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_svg = text.to_ascii_lowercase().ends_with(".svg");
        ensure!(is_svg, "the plot is SVG, so its name must end in .svg");
        Ok(Self(text.into()))
    }
}

impl PlotFile {
    /// Finds out before a long run, and leaves the place as it was in case the run fails.
    pub fn check_writable(&self) -> Result<()> {
        let path = &self.0;
        let outcome = match File::create_new(path) {
            Ok(_) => fs::remove_file(path),
            Err(_) if path.exists() => File::options().append(true).open(path).map(drop),
            Err(error) => Err(error),
        };
        outcome.with_context(|| self.cannot_write())
    }

    pub fn write(&self, svg: &str) -> Result<()> {
        fs::write(&self.0, svg).with_context(|| self.cannot_write())
    }

    fn cannot_write(&self) -> String {
        format!("cannot write the plot {}", self.0.display())
    }
}

/// A heading, a strip for a legend, and a grid of equal panels.
pub struct Sheet {
    pub heading: Vec<String>,
    pub panels: usize,
    pub panel_size: (u32, u32),
}

impl Sheet {
    fn columns(&self) -> usize {
        match self.panels {
            4 => 2,
            panels => panels.min(3),
        }
    }

    pub fn width(&self) -> u32 {
        self.panel_size.0 * self.columns() as u32
    }

    /// The SVG, in which `draw` fills the legend's strip and the panels.
    pub fn render(
        &self,
        legend_height: u32,
        draw: impl FnOnce(&Panel, &[Panel]) -> Result<()>,
    ) -> Result<String> {
        let grid = (self.panels.div_ceil(self.columns()), self.columns());
        let top = 6 + HEADING * self.heading.len() as u32;
        let height = top + legend_height + self.panel_size.1 * grid.0 as u32;
        let mut svg = String::new();
        {
            let canvas = SVGBackend::with_string(&mut svg, (self.width(), height));
            let canvas = canvas.into_drawing_area();
            canvas.fill(&WHITE)?;
            let (heading, body) = canvas.margin(6, 0, 0, 0).split_vertically(top - 6);
            let lines = heading.split_evenly((self.heading.len(), 1));
            for (line, text) in lines.iter().zip(&self.heading) {
                line.titled(text, (FONT, 17))?;
            }
            let (legend, body) = body.split_vertically(legend_height);
            draw(&legend, &body.split_evenly(grid)[..self.panels])?;
            canvas.present()?;
        }
        // The backend escapes markup, but XML has no way to write a name's control characters.
        Ok(svg.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}"))
    }
}
