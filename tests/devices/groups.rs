//! What the plugin tells NCCL on a host whose `/sys` the test has made. Its NICs are veth
//! interfaces, and nothing is sent.

use std::ffi::{CStr, OsStr, c_int};
use std::process::Command;
use std::{mem, ptr};

use fabwire::internal::abi::{Code, MembersV12, PropertiesV6};
use fabwire::internal::linked_table;
use fabwire::{Config, Device, Engine};

use crate::netns::Network;
use crate::processes::{Line, Peer, roles};
use crate::ranks::{FABWIRE, json, run};
use crate::tree::Tree;

/// A host with the NICs `nic0` to `nic7`. The even ones and the odd ones each share a switch with
/// a GPU.
struct Host(Network, Tree);

impl Host {
    fn new(product: &str) -> Self {
        let (network, tree) = (Network::new(1), Tree::new());
        tree.write("devices/virtual/dmi/id", &[("product_name", product)]);
        for number in 0..8 {
            let root = 1 + number % 2;
            let switch = format!("devices/pci0000:{root}0/0000:{root}0:00.0/0000:{root}1:00.0");
            let slot = |port| {
                format!(
                    "{switch}/0000:{root}2:0{port}.0/0000:{root}{:x}:00.0",
                    port + 3
                )
            };
            tree.write(&slot(9), &[("class", "0x030200")]);
            tree.add(
                &format!("net/nic{number}"),
                &slot(number),
                &[("speed", "100000")],
            );
            network.ip(
                0,
                &format!("link add nic{number} type veth peer name end{number}"),
            );
            network.ip(
                0,
                &format!("address add 198.51.100.{}/32 dev nic{number}", number + 1),
            );
            network.ip(0, &format!("link set end{number} up"));
            network.ip(0, &format!("link set nic{number} up"));
        }
        (0..8).for_each(|number| network.await_carrier(0, &format!("nic{number}")));
        Self(network, tree)
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        // `ip netns exec` has made a mount namespace.
        let mut command = self.0.command(0, "sh");
        command.args(["-c", r#"mount --bind "$0" /sys && exec "$@""#]);
        command.arg(self.1.path("")).arg(program);
        command
    }
}

/// Runs the peer role on a host with `product` as its name.
fn on_host(product: &str, variables: &[(&str, &str)]) {
    let host = Host::new(product);
    Peer::spawn_with(|binary| {
        let mut command = host.command(binary);
        command.envs(variables.iter().copied());
        command
    });
}

/// The name, speed and latency of each device, through the oldest ABI.
fn devices() -> Vec<(String, c_int, f32)> {
    let (table, mut count) = (linked_table(6).unwrap(), 0);
    // SAFETY: the calls follow the contract, and zeroes are valid properties.
    unsafe {
        assert_eq!((table.init.v6)(None), Code::SUCCESS);
        assert_eq!((table.devices)(&mut count), Code::SUCCESS);
        Vec::from_iter((0..count).map(|device| {
            let mut it: PropertiesV6 = mem::zeroed();
            assert_eq!((table.get_properties.v6)(device, &mut it), Code::SUCCESS);
            let name = CStr::from_ptr(it.identity.name).to_str().unwrap();
            (name.to_owned(), it.link.speed, it.link.latency)
        }))
    }
}

/// Whether ABI v12 fuses these devices.
fn fuses(numbers: &[c_int]) -> bool {
    let mut members = MembersV12 {
        count: numbers.len() as c_int,
        devices: [0; 8],
    };
    members.devices[..numbers.len()].copy_from_slice(numbers);
    let make = linked_table(12).unwrap().make_v_device.unwrap();
    // SAFETY: the call follows the contract.
    let code = unsafe { make(&mut -1, ptr::from_mut(&mut members).cast()) };
    assert!([Code::SUCCESS, Code::INVALID_USAGE].contains(&code));
    code == Code::SUCCESS
}

#[test]
fn the_nics_of_a_switch_are_one_device_with_the_platforms_latency() {
    let peer = |_: Line| {
        let devices = devices();
        assert_eq!(
            devices[0],
            ("nic0+nic2+nic4+nic6@tcp".into(), 400_000, 75.0)
        );
        assert_eq!(
            devices[1],
            ("nic1+nic3+nic5+nic7@tcp".into(), 400_000, 75.0)
        );
        assert_eq!(devices[2].0, "eth0@tcp");
        assert!(!fuses(&[0, 1]));

        let engine = Engine::open(&Config::new().rails(3)).unwrap();
        let rails = Vec::from_iter(engine.devices().iter().map(Device::name));
        assert_eq!(rails, ["nic0", "nic2", "nic4"]);
    };
    roles(|| on_host("p5.48xlarge", &[]), peer);
}

#[test]
fn only_up_to_four_nics_with_pci_paths_are_fused() {
    let peer = |_: Line| {
        let devices = devices();
        assert_eq!(devices[0], ("nic0@tcp".into(), 100_000, 0.0));
        assert_eq!(devices[8].0, "eth0@tcp");
        assert!(fuses(&[0, 2, 4, 6]));
        assert!(!fuses(&[0, 8]));
        assert!(!fuses(&[0, 1, 2, 3, 4, 5, 6, 7]));
    };
    roles(|| on_host("DGXH100", &[("FABWIRE_RAILS", "1")]), peer);
}

#[test]
fn every_abi_version_has_the_group_and_its_name_selects_it() {
    const NAME: &str = "nic1+nic3+nic5+nic7@tcp";
    let host = Host::new("p5.48xlarge");
    for version in 6..=12 {
        let mut check = host.command(FABWIRE);
        check.args(format!("check --json --case properties --abi {version}").split(' '));
        let report = json(&run(check.env("FABWIRE_DEVICES", NAME)).output());
        assert_eq!(report["plugin"]["device"], NAME, "v{version}");
    }
}

#[test]
fn the_plugin_warns_once_of_the_variables_that_fabwire_run_sets() {
    let host = Host::new("p5.48xlarge");
    let warnings = |launcher: &[&str]| {
        let mut check = host.command(FABWIRE);
        // This case has several communicators in one process.
        check.args(launcher).args(["check", "--case", "reload"]);
        let ended = run(check.envs([("NCCL_DEBUG", "WARN"), ("NCCL_BUFFSIZE", "4194304")]));
        assert!(ended.status.success(), "{}{}", ended.stdout, ended.stderr);
        let lines = ended.stderr.lines().filter(|it| it.starts_with("reload"));
        Vec::from_iter(lines.filter(|it| it.contains("without")).map(str::to_owned))
    };
    let [warning] = &warnings(&[])[..] else {
        panic!("{:?}", warnings(&[]));
    };
    assert!(
        warning.contains("NCCL_P2P_NET_CHUNKSIZE=524288"),
        "{warning}"
    );
    assert!(!warning.contains("NCCL_BUFFSIZE"), "{warning}");
    assert_eq!(warnings(&["run", "--", FABWIRE]), [""; 0]);
}
