//! How verbs starts, on Soft-RoCE. `scripts/dev test-verbs` runs this as root in its guest, which
//! has the device `rxe0`, one test at a time and with no variable but those that a test sets.

#[path = "support/ranks.rs"]
mod ranks;

use std::process::Command;

use fabwire::{Config, Device, ErrorKind};
use ranks::{Ended, FABWIRE, QUICK, json, run};

fn fabwire(arguments: &str, variables: &[(&str, &str)]) -> Ended {
    let mut command = Command::new(FABWIRE);
    command.args(arguments.split(' '));
    run(command.envs(variables.iter().copied()))
}

/// The device on which the plugin moves a message, and the command's warnings.
fn checked_device(variables: &[(&str, &str)]) -> (String, String) {
    let ended = fabwire("check --json --timeout 150 --case connect-order", variables);
    assert!(ended.status.success(), "{}{}", ended.stdout, ended.stderr);
    let report = json(&ended.stdout);
    let device = report["plugin"]["device"].as_str().unwrap();
    (device.to_owned(), ended.stderr)
}

fn shell(script: &str) {
    run(Command::new("sh").args(["-ec", script])).output();
}

/// The device `rxe1`, on the interface `roce1`.
struct SecondDevice;

impl SecondDevice {
    fn new(address: Option<&str>) -> Self {
        shell(
            "ip link add roce1 type dummy
             ip link set roce1 addrgenmode none
             ip link set roce1 up
             rdma link add rxe1 type rxe netdev roce1",
        );
        if let Some(address) = address {
            shell(&format!("ip address add {address} dev roce1"));
        }
        Self
    }
}

impl Drop for SecondDevice {
    fn drop(&mut self) {
        shell("rdma link delete rxe1; ip link delete roce1");
    }
}

#[test]
fn the_plugin_runs_on_verbs_with_no_setting() {
    assert_eq!(checked_device(&[]).0, "rxe0@verbs");
}

#[test]
fn the_bench_runs_on_verbs_with_no_setting() {
    let report = json(&fabwire(&format!("bench {QUICK} --sizes 0,64k"), &[]).output());
    assert_eq!(report["setup"]["provider"], "verbs;ofi_rxm");
}

#[test]
fn a_rendezvous_ends_on_a_shared_receive_queue() {
    let arguments = format!("bench {QUICK} --sizes 0,64k");
    let report = json(&fabwire(&arguments, &[("FI_OFI_RXM_USE_SRX", "1")]).output());
    assert_eq!(report["setup"]["provider"], "verbs;ofi_rxm");
}

#[test]
fn the_library_names_a_universe_size_with_which_the_device_opens() {
    let error = Device::discover(&Config::new().provider("verbs")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoDevice);
    let message = error.to_string();
    let (_, rest) = message.split_once("FI_UNIVERSE_SIZE=").expect(&message);
    let size = rest.split(',').next().unwrap();
    let info = fabwire("info", &[("FI_UNIVERSE_SIZE", size)]);
    assert_eq!(info.stderr, "");
    assert!(info.output().contains("verbs;ofi_rxm is preferred"));
}

#[test]
fn a_device_on_which_no_endpoint_opens_gives_way_to_tcp_with_its_reason() {
    let (device, warnings) = checked_device(&[("FI_UNIVERSE_SIZE", "1024")]);
    assert_eq!(device, "lo@tcp");
    let reason = "rxe0 (no endpoint opens on it: fi_enable failed";
    assert!(warnings.contains(reason), "{warnings}");
}

#[test]
fn a_device_without_an_address_is_passed_over_with_its_reason() {
    let _device = SecondDevice::new(None);
    let (device, warnings) = checked_device(&[]);
    assert_eq!(device, "rxe0@verbs");
    let reason = "not using rxe1 (its interface has no IP address";
    assert!(warnings.contains(reason), "{warnings}");
}

#[test]
fn nccl_ib_hca_chooses_the_device_at_any_kind_of_address() {
    for address in [
        "198.51.100.1/24",
        "2001:db8::1/64 nodad",
        "fe80::1/64 nodad",
    ] {
        let _device = SecondDevice::new(Some(address));
        let (device, _) = checked_device(&[("NCCL_IB_HCA", "^=rxe0:1")]);
        assert_eq!(device, "rxe1@verbs", "{address}");
    }
}

#[test]
fn a_traffic_class_that_cannot_be_had_gets_a_warning_from_the_launch_and_the_plugin() {
    let variables = [("NCCL_IB_TC", "106"), ("NCCL_DEBUG", "WARN")];
    for warnings in [
        fabwire("run true", &variables).stderr,
        checked_device(&variables).1,
    ] {
        assert!(warnings.contains("NCCL_IB_TC=106 is ignored"), "{warnings}");
    }
}

#[test]
fn a_libfabric_variable_that_hides_the_device_is_named() {
    let warnings = fabwire("info", &[("FI_VERBS_DEVICE_NAME", "mlx5_0")]).stderr;
    assert!(
        warnings.contains("FI_VERBS_DEVICE_NAME=mlx5_0"),
        "{warnings}"
    );
}
