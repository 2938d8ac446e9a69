//! `fabwire links` on one host. tests/cluster has it on several, with slow and dead links.

#[path = "support/ranks.rs"]
mod ranks;

use ranks::{fabwire, json, run};

#[test]
fn an_odd_number_of_ranks_measures_every_direction_and_names_nobody() {
    let report = json(&run(&mut fabwire("links --ranks 5 --json")).output());
    assert_eq!(report["format"], "fabwire-links");
    assert_eq!(report["slow_ranks"], serde_json::json!([]));
    let rail = &report["rails"][0];
    assert_eq!(rail["name"], "lo");
    for (from, to) in (0..5).flat_map(|from| (0..5).map(move |to| (from, to))) {
        for figure in ["bytes_per_second", "latency_us"] {
            let is_measured = rail[figure][from][to].as_f64() > Some(0.0);
            assert_eq!(is_measured, from != to, "{rail:#}");
        }
    }
}

#[test]
fn with_no_options_it_prints_the_matrices_of_four_ranks_and_can_draw_them() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("links.svg");
    let text = run(fabwire("links --plot").arg(&plot)).output();
    for words in [
        "lo: bandwidth",
        "lo: one-way latency",
        "to 3",
        "Nothing is slow",
    ] {
        assert!(text.contains(words), "{text}");
    }
    let svg = std::fs::read_to_string(plot).unwrap();
    assert!(svg.starts_with("<svg") && svg.contains("lo: Gbit/s"));
}
