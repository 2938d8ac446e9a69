//! `fabwire links` with default options, on healthy hosts and on some with a fault.

use serde_json::{Value, json};

use crate::netns::{INTERFACE, Network};
use crate::ranks::{self, FABWIRE, Process};
use crate::start;

/// The report, after every rank has ended with 1 if it has a finding, and otherwise with 0.
fn links(network: &Network, hosts: usize) -> Value {
    let started = start(network, hosts, FABWIRE, "links --json");
    let ended = Vec::from_iter(started.into_iter().map(Process::end));
    assert_eq!(ended[0].stderr, "");
    let report = ranks::json(&ended[0].stdout);
    let status = i32::from(report["findings"] != json!([]));
    assert!(ended.iter().all(|it| it.status.code() == Some(status)));
    report
}

/// The one finding, and its text apart.
#[track_caller]
fn finding(report: &Value) -> (Value, String) {
    let [finding] = &report["findings"].as_array().unwrap()[..] else {
        panic!("{report:#}");
    };
    let mut finding = finding.clone();
    let text = finding.as_object_mut().unwrap().remove("text").unwrap();
    (finding, text.as_str().unwrap().to_owned())
}

#[test]
fn a_healthy_set_names_nobody() {
    let report = links(&Network::new(4), 4);
    assert_eq!(report["findings"], json!([]), "{report:#}");
    assert_eq!(report["slow_ranks"], json!([]));
    assert_eq!(report["rails"][0]["name"], INTERFACE);
}

#[test]
fn a_host_that_can_send_only_100_mbit_is_named() {
    let network = Network::new(4);
    network.limit_rate(2, "100mbit");
    let report = links(&network, 4);
    let expected = json!({
        "kind": "host", "ranks": [2], "way": "sending", "symptom": "bandwidth", "rails": ["eth0"],
    });
    assert_eq!(finding(&report).0, expected);
    assert_eq!(report["slow_ranks"], json!([2]));
    let rate = report["rails"][0]["bytes_per_second"][2][0].as_f64();
    assert!(rate < Some(110e6 / 8.0), "{report:#}");
}

#[test]
fn a_slow_direction_on_the_second_rail_is_named_and_then_that_whole_rail() {
    let network = Network::new(2);
    network.add_cable("eth1", "198.51.100.");
    network.limit_rate_on(1, "eth1", "100mbit");
    let expected = json!({
        "kind": "direction", "from": [1], "to": [0], "symptom": "bandwidth", "rails": ["eth1"],
    });
    assert_eq!(finding(&links(&network, 2)).0, expected);

    network.limit_rate_on(0, "eth1", "100mbit");
    let expected = json!({ "kind": "rail", "symptom": "bandwidth", "rails": ["eth1"] });
    assert_eq!(finding(&links(&network, 2)).0, expected);
}

#[test]
fn a_host_that_lacks_a_rails_device_is_named() {
    let network = Network::new(2);
    network.add_cable("eth1", "198.51.100.");
    network.ip(1, "address flush dev eth1");
    let (finding, text) = finding(&links(&network, 2));
    assert_eq!(finding["symptom"], "failure");
    assert!(
        text.contains("rank 1: it has no usable device like eth1"),
        "{text}"
    );
}

#[test]
fn a_host_whose_data_is_dropped_is_named_and_the_others_are_still_measured() {
    let network = Network::new(4);
    // The meeting point's port is below those that the kernel hands out.
    network.set_firewall(3, &["tcp sport > 32767 tcp dport > 32767 drop"]);
    let report = links(&network, 4);
    let expected = json!({
        "kind": "host", "ranks": [3], "way": "both", "symptom": "failure", "rails": ["eth0"],
    });
    assert_eq!(finding(&report).0, expected);
    assert!(report["rails"][0]["bytes_per_second"][1][2].is_f64());
}
