//! `fabwire bench --pattern allreduce` and `alltoall`. A run that succeeds has checked its
//! results byte by byte; these tests check its messages and its report.

#[path = "support/ranks.rs"]
mod ranks;

use ranks::{QUICK, fabwire, json, own_library, run};
use serde_json::Value;

fn results(options: &str) -> Vec<Value> {
    let report = json(&run(&mut fabwire(&format!("bench {QUICK} {options}"))).output());
    assert_eq!(report["format"], "fabwire-collective");
    assert_eq!(report["version"], 1);
    report["results"].as_array().unwrap().clone()
}

/// The eager, rendezvous and empty messages of one operation, with eager on and then off.
fn messages(row: &Value) -> [[u64; 3]; 2] {
    [0, 1].map(|contender| {
        let count = |name| row["measurements"][contender][name].as_u64().unwrap();
        let names = ["eager_messages", "rendezvous_messages", "empty_messages"];
        names.map(|name| count(name) / count("operations"))
    })
}

#[test]
fn a_small_input_sends_empty_slices_on_the_path_that_the_limit_allows() {
    let rows = results("--pattern allreduce,alltoall --ranks 3 --sizes 0,20 --eager-max-size 8,0");
    // 20 bytes make shares of 16, 4 and 0. In the ring, each takes 4 hops as 2 slices.
    assert_eq!(messages(&rows[0]), [[0, 0, 0]; 2]);
    assert_eq!(messages(&rows[1]), [[20, 4, 16], [0, 24, 16]]);
    assert_eq!(messages(&rows[2]), [[6, 0, 6], [0, 6, 6]]);
    assert_eq!(messages(&rows[3]), [[4, 2, 2], [0, 6, 2]]);
}

#[test]
fn large_uneven_inputs_take_several_laps_and_slices() {
    let size = (4 << 20) + 70_001;
    let rows = results(&format!(
        "--pattern allreduce,alltoall --ranks 2 --sizes {size}"
    ));
    assert_eq!(messages(&rows[0])[1], [0, 16, 0]);
    assert_eq!(messages(&rows[1])[1], [0, 34, 0]);
    for (row, bus_factor) in rows.iter().zip([1.0, 0.5]) {
        let figure = |name| row["measurements"][0][name].as_f64().unwrap();
        let moved = figure("bus_bytes_per_second") * figure("median_us") / 1e6;
        assert!((moved - bus_factor * f64::from(size)).abs() < 1.0, "{row}");
    }
}

#[test]
fn tables_and_csv_show_eager_on_beside_off() {
    let bench = "bench --pattern allreduce --ranks 2 --sizes 1k --rounds 6 --iterations 1";
    let tables = run(&mut fabwire(bench)).output();
    for words in ["2 ranks", "== allreduce", "1 KiB", "bus MB/s", "/ off"] {
        assert!(tables.contains(words), "{tables}");
    }
    let csv = run(fabwire(bench).arg("--csv")).output();
    let lines: Vec<Vec<&str>> = csv.lines().map(|it| it.split(',').collect()).collect();
    assert_eq!(lines.len(), 3, "{csv}");
    assert!(lines.iter().all(|line| line.len() == lines[0].len()));
    assert_eq!(lines[1][..4], ["allreduce", "2", "1024", "on 8 KiB"]);
    assert_eq!(lines[2][3], "off");
}

#[test]
fn a_plugin_runs_both_collectives_beside_fabwire_and_is_named_in_the_plot() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("plot.svg");
    let bench = format!("bench {QUICK} --pattern allreduce,alltoall --ranks 3 --sizes 20,600k");
    let mut bench = fabwire(&bench);
    bench
        .args(["--plugin", &own_library(), "--plot"])
        .arg(&plot);
    let report = json(&run(&mut bench).output());
    assert_eq!(report["contenders"][2]["plugin_name"], "fabwire");
    for row in report["results"].as_array().unwrap() {
        assert!(row["measurements"][2]["median_us"].as_f64() > Some(0.0));
        assert_eq!(row["comparisons"][1]["reference"], "plugin 1", "{row:#}");
    }
    let svg = std::fs::read_to_string(plot).unwrap();
    for words in ["allreduce: time", "alltoall: time", "plugin 1: fabwire"] {
        assert!(svg.contains(words), "{words}");
    }
}

#[test]
fn collectives_do_not_mix_with_the_patterns_of_two_ranks() {
    run(&mut fabwire("bench --pattern allreduce,stream")).assert_failed("separate runs");
}
