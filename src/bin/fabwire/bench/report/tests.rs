//! Every form of the report, from a stored run.

use super::*;

/// A real run, which stays as it is: programs that read version 1 rely on it.
const VERSION_1: &str = include_str!("../../../../../tests/fixtures/bench-v1.json");

fn stored() -> Report {
    serde_json::from_str(VERSION_1).unwrap()
}

#[test]
fn version_1_reads_back_and_is_written_the_same() {
    let report = stored();
    assert_eq!(report.version, VERSION);
    let original: serde_json::Value = serde_json::from_str(VERSION_1).unwrap();
    assert_eq!(serde_json::to_value(&report).unwrap(), original);
}

#[test]
fn the_tables_fit_100_columns_and_show_every_comparison() {
    let report = stored();
    let text = tables::render(&report);
    assert!(text.lines().all(|l| l.chars().count() <= 100), "{text}");
    for comparison in report.results.iter().flat_map(|row| &row.comparisons) {
        assert!(text.contains(&comparison.ratio.to_string()), "{text}");
    }
    assert!(text.contains("no measurable difference"), "{text}");
}

#[test]
fn the_csv_has_a_full_line_for_each_comparison_and_for_bare() {
    let report = stored();
    let text = csv::render(&report);
    assert!(text.lines().all(|line| line.split(',').count() == 16));
    let lines = report.results.iter().map(|row| row.comparisons.len() + 1);
    assert_eq!(text.lines().count(), 1 + lines.sum::<usize>());
}

#[test]
fn the_plot_marks_where_eager_stops_winning() {
    let report = stored();
    let ping_pong = report.patterns().next().unwrap();
    assert_eq!(plot::crossover(&report, ping_pong), Some([8, 65536]));
    assert_eq!(plot::crossover(&report, &ping_pong[..1]), None);
    let svg = plot::render(&report).unwrap();
    assert!(svg.contains("crossover: eager wins up to 8 B"));
    assert!(svg.contains("stream: bandwidth"));
}

#[test]
fn a_plugin_whose_provider_is_unknown_is_not_passed_off_as_comparable() {
    let mut report = stored();
    assert_eq!(report.provider_notes(), [""; 0]);
    report.contenders[1].contender = Contender::Plugin("sockets.so".parse().unwrap());
    let note = "NOT COMPARABLE: off does not use this libfabric";
    assert!(tables::render(&report).contains(note));
    let svg = plot::render(&report).unwrap();
    assert!(svg.contains("off on an unknown transport"));
}
