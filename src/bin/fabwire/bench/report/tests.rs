//! Every form of the report, from a stored run.

use serde_json::Value;

use super::*;
use crate::harness::contender::{Contender, Variant};
use crate::harness::statistics::Verdict;

/// A real run, which stays as it is: programs that read version 1 rely on it.
const VERSION_1: &str = include_str!("../../../../../tests/fixtures/bench-v1.json");

fn stored() -> Report {
    serde_json::from_str(VERSION_1).unwrap()
}

/// `new` without the fields that `old` lacks.
fn cut_to(new: &Value, old: &Value) -> Value {
    match (new, old) {
        (_, Value::Object(old)) => {
            let field =
                |(name, old): (&String, _)| Some((name.clone(), cut_to(new.get(name)?, old)));
            Value::Object(old.iter().filter_map(field).collect())
        }
        (Value::Array(new), Value::Array(old)) => {
            (new.iter().zip(old).map(|(new, old)| cut_to(new, old))).collect()
        }
        _ => new.clone(),
    }
}

#[test]
fn version_1_reads_back_and_is_written_with_every_field_the_same() {
    let original: Value = serde_json::from_str(VERSION_1).unwrap();
    let written = stored().json().unwrap().parse().unwrap();
    assert_eq!(cut_to(&written, &original), original);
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

/// The stored ping-pongs, of 8 B and 64 KiB, with another limit and other verdicts on eager.
fn with_verdicts(limit: usize, verdicts: [Verdict; 2]) -> Report {
    let mut report = stored();
    report.results.truncate(2);
    report.contenders[0].contender = Contender::Fabwire(Variant::plain(limit));
    for (row, verdict) in report.results.iter_mut().zip(verdicts) {
        (row.comparisons.iter_mut()).for_each(|it| it.ratio.verdict = verdict);
    }
    report
}

#[test]
fn the_plot_marks_only_a_crossover_that_was_measured() {
    use Verdict::{Faster, NoMeasurableDifference, Slower};
    let plot = |limit, verdicts| plot::render(&with_verdicts(limit, verdicts)).unwrap();
    let measured = plot(65536, [Faster, Slower]);
    assert!(measured.contains("crossover: eager wins at 8 B"));
    assert!(measured.contains("and loses at 64 KiB"));
    for (limit, verdicts) in [
        (8192, [Faster, Slower]),
        (65536, [Faster, NoMeasurableDifference]),
        (65536, [Slower, Faster]),
    ] {
        assert!(!plot(limit, verdicts).contains("crossover"), "{verdicts:?}");
    }
}

#[test]
fn the_legend_says_eager_and_keeps_a_plugins_name_as_text() {
    let mut report = stored();
    report.contenders[2].contender = Contender::Plugin("net.so".parse().unwrap());
    report.contenders[2].plugin_name = Some("<b>&\u{1b}".to_owned());
    let svg = plot::render(&report).unwrap();
    for words in [
        "eager on 8 KiB",
        "eager off",
        ": &lt;b&gt;&amp;\u{fffd}",
        "stream: bandwidth",
    ] {
        assert!(svg.contains(words), "{words}");
    }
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
