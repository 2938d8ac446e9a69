//! The report as one table for a spreadsheet.

use super::{Comparison, Report, Row};
use crate::harness::report::measurement::{Measurement, Operations};

const PAIR_HEADER: &str = "pattern,size,contender,median_us,p99_us,messages_per_second,\
                           bytes_per_second,eager_messages,rendezvous_messages,\
                           packets_per_message,writes_per_message";
const COLLECTIVE_HEADER: &str = "pattern,ranks,size,contender,median_us,bus_bytes_per_second,\
                                 operations,eager_messages,rendezvous_messages,empty_messages";

/// No field needs quoting: names and verdicts are ours, and hold no comma.
pub fn render(report: &Report) -> String {
    let header = match report.is_collective() {
        true => COLLECTIVE_HEADER,
        false => PAIR_HEADER,
    };
    let mut text = format!("{header},reference,ratio,ratio_low,ratio_high,verdict\n");
    for row in &report.results {
        for measurement in &row.measurements {
            let figures = match measurement.collective {
                Some(it) => collective_figures(row, report.setup.ranks, measurement, it),
                None => pair_figures(row, measurement),
            };
            text += &lines(&figures, &measurement.contender, &row.comparisons);
        }
    }
    text
}

/// A contender's `figures` once for each comparison of which it is the subject, or once alone.
fn lines(figures: &str, contender: &str, comparisons: &[Comparison]) -> String {
    let line = |comparison: Option<&Comparison>| {
        let ratio = comparison.map(|comparison| comparison.ratio);
        let interval = ratio.and_then(|ratio| ratio.interval);
        let fields = [
            comparison.map(|comparison| comparison.reference.clone()),
            number(ratio.map(|ratio| ratio.ratio)),
            number(interval.map(|[low, _]| low)),
            number(interval.map(|[_, high]| high)),
            ratio.map(|ratio| ratio.verdict.to_string()),
        ];
        let fields = fields.map(Option::unwrap_or_default).join(",");
        format!("{figures},{fields}\n")
    };
    let mut its = comparisons.iter().filter(|it| it.subject == contender);
    let mut text = line(its.next());
    text.extend(its.map(Some).map(line));
    text
}

fn number(value: Option<f64>) -> Option<String> {
    value.map(|value| format!("{value:.3}"))
}

fn collective_figures(
    row: &Row,
    ranks: usize,
    measurement: &Measurement,
    it: Operations,
) -> String {
    let count = |count: Option<u64>| count.map(|count| count.to_string());
    let fields = [
        Some(row.pattern.to_string()),
        Some(ranks.to_string()),
        Some(row.size.to_string()),
        Some(measurement.contender.clone()),
        number(measurement.median_us),
        number(Some(it.bus_bytes_per_second)),
        count(Some(it.operations)),
        count(it.eager_messages),
        count(it.rendezvous_messages),
        count(it.empty_messages),
    ];
    fields.map(Option::unwrap_or_default).join(",")
}

fn pair_figures(row: &Row, measurement: &Measurement) -> String {
    let traffic = measurement.traffic;
    let fields = [
        Some(row.pattern.to_string()),
        Some(row.size.to_string()),
        Some(measurement.contender.clone()),
        number(measurement.median_us),
        number(measurement.p99_us),
        number(Some(measurement.messages_per_second)),
        number(Some(measurement.bytes_per_second)),
        traffic.map(|traffic| traffic.eager_messages.to_string()),
        traffic.map(|traffic| traffic.rendezvous_messages.to_string()),
        number(traffic.map(|traffic| traffic.packets_per_message)),
        number(traffic.map(|traffic| traffic.writes_per_message)),
    ];
    fields.map(Option::unwrap_or_default).join(",")
}
