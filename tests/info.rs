//! `fabwire info`, and through it how the environment steers discovery. Nothing is sent.

#![cfg(feature = "cli")]

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

struct Outcome {
    succeeded: bool,
    /// With each run of spaces made one.
    report: String,
    complaints: String,
}

fn info(variables: &[(&str, &str)]) -> Outcome {
    info_with(&[], variables)
}

fn info_with(options: &[&str], variables: &[(&str, &str)]) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fabwire"));
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if ["FABWIRE_", "FI_", "OFI_NCCL_", "NCCL_"]
            .iter()
            .any(|prefix| text.starts_with(prefix))
        {
            command.env_remove(name);
        }
    }
    let output = command
        .arg("info")
        .args(options)
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    let words: Vec<_> = report.split(' ').filter(|word| !word.is_empty()).collect();
    Outcome {
        succeeded: output.status.success(),
        report: words.join(" "),
        complaints: String::from_utf8(output.stderr).unwrap(),
    }
}

#[test]
fn it_shows_the_version_the_devices_and_each_settings_source() {
    let Outcome {
        succeeded,
        report,
        complaints,
    } = info(&[
        ("FABWIRE_DEVICES", "=lo"),
        ("OFI_NCCL_EAGER_MAX_SIZE", "4 KB"),
        ("FABWIRE_BOOTSTRAP_TOKEN", "hunter2"),
        ("FABWIRE_RAIL", "2"),
    ]);
    assert!(succeeded, "{complaints}");
    let (major, minor) = fabwire::libfabric_version();
    for part in [
        &format!("libfabric {major}.{minor}\n"),
        "\n lo tcp",
        "\n shm shm it cannot leave this host",
        "FABWIRE_EAGER_MAX_SIZE 4096 $OFI_NCCL_EAGER_MAX_SIZE",
        "FABWIRE_PEER_TIMEOUT 30s default",
    ] {
        assert!(report.contains(part), "{part:?} is not in {report}");
    }
    assert!(!report.contains("hunter2"));
    assert_eq!(complaints.matches("Did you mean FABWIRE_RAILS?").count(), 1);
}

#[test]
fn the_provider_and_interface_variables_are_obeyed() {
    let lo = ("FABWIRE_DEVICES", "=lo");
    for (variables, expected) in [
        (&[("FI_PROVIDER", "shm")][..], "shm shm "),
        (&[("FI_PROVIDER", "shm"), lo], "shm shm "),
        (&[("FABWIRE_PROVIDER", "shm"), lo], "shm shm "),
        (&[("FABWIRE_DEVICES", "shm")], "shm shm "),
        (
            &[("FI_PROVIDER", "tcp"), ("NCCL_SOCKET_IFNAME", "lo")],
            "lo tcp",
        ),
        (&[("FI_PROVIDER", "tcp"), ("FI_TCP_IFACE", "lo")], "lo tcp"),
        (&[("FI_PROVIDER", ""), lo], "lo tcp"),
        (&[("FI_PROVIDER", "shm\r")], "shm shm "),
        (&[("FI_PROVIDER", "tcp;ofi_rxm"), lo], "lo tcp;ofi_rxm "),
        (
            &[("FABWIRE_PROVIDER", "TCP;ofi_rxm"), lo],
            "lo tcp;ofi_rxm ",
        ),
    ] {
        let Outcome {
            report, complaints, ..
        } = info(variables);
        let best = report.split("PCI path\n ").nth(1).expect(&complaints);
        assert!(best.starts_with(expected), "{variables:?}: {report}");
    }
}

#[test]
fn what_does_not_exist_is_an_error_that_lists_what_does() {
    for (variables, parts) in [
        (&[("FABWIRE_PROVIDER", "tpc")][..], ["\"tpc\"", "shm"]),
        (&[("FI_PROVIDER", "tpc")], ["FI_PROVIDER=tpc", "shm"]),
        (
            &[("FI_PROVIDER", "tcp"), ("FI_TCP_IFACE", "nic7")],
            ["FI_TCP_IFACE=nic7", "lo"],
        ),
        (
            &[("FABWIRE_DEVICES", "nic7")],
            ["FABWIRE_DEVICES=nic7", "lo"],
        ),
        (
            &[("FI_PROVIDER", "tcp"), ("NCCL_SOCKET_IFNAME", "nic7")],
            ["NCCL_SOCKET_IFNAME=nic7", "lo"],
        ),
        (
            &[("FI_PROVIDER", "^tcp,net,udp,sockets,shm,sm2,efa,verbs")],
            ["FI_PROVIDER=^tcp", "none"],
        ),
        (
            &[
                ("FABWIRE_PROVIDER", "verbs"),
                ("FI_VERBS_DEVICE_NAME", "nic7"),
            ],
            ["FI_VERBS_DEVICE_NAME=nic7", "tcp"],
        ),
        (
            &[("FABWIRE_EAGER_MAX_SIZE", "lots")],
            ["FABWIRE_EAGER_MAX_SIZE=\"lots\"", "1 MiB"],
        ),
    ] {
        let Outcome {
            succeeded,
            complaints,
            ..
        } = info(variables);
        assert!(!succeeded, "{variables:?}");
        assert!(
            parts.iter().all(|part| complaints.contains(part)),
            "{complaints}"
        );
    }
}

#[test]
fn json_has_the_loaded_libfabric_the_devices_and_what_becomes_of_nccl_variables() {
    let variables = [
        ("NCCL_SOCKET_IFNAME", "=lo"),
        ("FABWIRE_PROVIDER", "tcp"),
        ("FABWIRE_RAILS", "2"),
        ("NCCL_IB_TIMEOUT", "22"),
        ("NCCL_IB_HCA", ""),
        ("FABWIRE_BOOTSTRAP_TOKEN", "hunter2"),
    ];
    let printed = info_with(&["--json"], &variables).report;
    assert!(!printed.contains("hunter2"));
    let report: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!(report["format"], "fabwire-info");
    assert_eq!(report["version"], 1);
    assert_eq!(report["devices"][0]["name"], "lo");
    assert_eq!(report["nccl_devices"][0]["rails"], json!(["lo", "lo"]));
    let effects = report["nccl_variables"].as_array().unwrap().iter();
    let effects: Value = effects
        .map(|it| json!([it["name"], it["obeyed"]]))
        .collect();
    let expected = json!([["NCCL_IB_TIMEOUT", false], ["NCCL_SOCKET_IFNAME", true]]);
    assert_eq!(effects, expected);

    // This test has the same libfabric loaded.
    let path = report["libfabric"]["path"].as_str().unwrap();
    let file = fs::canonicalize(path).unwrap();
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    assert!(path.contains("libfabric.so") && maps.contains(file.to_str().unwrap()));

    let text = info(&variables).report;
    for part in [
        path,
        "IFNAME =lo obeyed",
        "TIMEOUT 22 ignored: FABWIRE_PEER",
    ] {
        assert!(text.contains(part), "{part:?} is not in {text}");
    }
}

#[test]
fn json_without_a_usable_device_holds_the_error() {
    let outcome = info_with(&["--json"], &[("FABWIRE_DEVICES", "nic7")]);
    let report: Value = serde_json::from_str(&outcome.report).unwrap();
    assert!(!outcome.succeeded && report["provider"].is_null());
    assert!(report["error"].as_str().unwrap().contains("nic7"));
}

#[test]
fn the_limits_are_those_of_the_process() {
    let script = r#"ulimit -n 400 && ulimit -Sn 300 && ulimit -l 32 && exec "$0" info --json"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", script, env!("CARGO_BIN_EXE_fabwire")]);
    let output = shell.env("FABWIRE_DEVICES", "=lo").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let expected = json!({
        "locked_memory_bytes": { "soft": 32768, "hard": 32768 },
        "descriptors": { "soft": 300, "hard": 400 },
    });
    assert_eq!(report["limits"], expected);
}
