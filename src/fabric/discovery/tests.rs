//! Device properties and the choice among devices, on sysfs trees made for the test.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use tempfile::TempDir;

use super::*;
use crate::Config;

const BRIDGE: &str = "devices/pci0000:00/0000:00:01.0";

/// Two Ethernet NICs, a bond and a host bridge on them, a NIC that is down, what Docker makes,
/// and three RDMA devices.
struct Host(TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(TempDir::new().unwrap());
        let mac = ("address", "02:00:00:00:00:01");
        host.add("net/eth0", "0000:01:00.0/virtio3", &[mac, ("speed", "-1")]);
        host.add(
            "net/eth1",
            "0000:02:00.1",
            &[("speed", "100000"), ("dev_port", "1")],
        );
        host.add(
            "net/eth2",
            "0000:03:00.0",
            &[("speed", "400000"), ("operstate", "down")],
        );
        host.add("net/lo", "", &[("address", "00:00:00:00:00:00")]);
        host.add("net/veth9", "", &[("speed", "10000")]);
        host.add("net/docker0", "", &[]);
        for (upper, lower) in [("bond0", "eth1"), ("br0", "bond0"), ("br-5f2a", "veth9")] {
            host.add(&format!("net/{upper}"), "", &[]);
            let link = host.path(&format!("class/net/{upper}/lower_{lower}"));
            symlink(format!("../{lower}"), link).unwrap();
        }
        host.add("net/br0", "", &[("bridge/stp_state", "0")]);
        host.add("net/br-5f2a", "", &[("bridge/stp_state", "0")]);
        let second_port_up = [
            ("node_guid", "b859:9f03:00d4:1a2b"),
            ("ports/1/state", "1: DOWN"),
            ("ports/2/state", "4: ACTIVE"),
            ("ports/2/rate", "2.5 Gb/sec (1X SDR)"),
        ];
        host.add("infiniband/mlx4_0", "0000:04:00.0", &second_port_up);
        host.add(
            "infiniband/mlx5_0",
            "0000:05:00.0",
            &[("ports/1/state", "1: DOWN")],
        );
        host.add("cxi/cxi0", "0000:06:00.0", &[]);
        host
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(path)
    }

    fn add(&self, class_and_name: &str, device: &str, files: &[(&str, &str)]) {
        let folder = self.path("class").join(class_and_name);
        fs::create_dir_all(&folder).unwrap();
        for (file, text) in files {
            fs::create_dir_all(folder.join(file).parent().unwrap()).unwrap();
            fs::write(folder.join(file), format!("{text}\n")).unwrap();
        }
        if !device.is_empty() {
            fs::create_dir_all(self.path(BRIDGE).join(device)).unwrap();
            symlink(format!("../../../{BRIDGE}/{device}"), folder.join("device")).unwrap();
        }
    }

    fn sysfs(&self) -> Sysfs {
        Sysfs::at(self.0.path())
    }

    /// What `policy` makes of offers written as `NAME@ADDRESS`.
    fn choose(&self, policy: &Policy, provider: &str, offers: &str) -> String {
        let offers = offers.split(' ').map(|offer| {
            let (name, address) = offer.split_once('@').unwrap_or((offer, ""));
            let candidate = Candidate {
                name: name.into(),
                provider: Provider::new(provider),
                address: address.parse().ok(),
                hardware: self.sysfs().hardware(name),
            };
            (candidate, offer)
        });
        let chosen = policy.select(offers.collect()).chosen.into_iter();
        chosen.map(|(_, offer)| offer).collect::<Vec<_>>().join(" ")
    }
}

const EVERY_INTERFACE: &str = "lo@::1 lo@127.0.0.1 docker0@172.17.0.1 veth9@fe80::9 eth0@fe80::1 \
                               eth0@fd00::1 eth0@192.0.2.1 eth1@192.0.2.2 eth2@192.0.2.3";

fn listing(list: &str) -> Policy<'_> {
    let devices = DeviceFilter::parse(list);
    Policy {
        devices,
        ..Policy::default()
    }
}

#[test]
fn properties_come_from_sysfs() {
    let host = Host::new();
    let facts = |name| {
        let hardware = host.sysfs().hardware(name);
        (hardware.pci_path, hardware.port, hardware.speed_mbps)
    };
    let pci = |function| Some(host.path(BRIDGE).join(function));
    assert_eq!(facts("eth0"), (pci("0000:01:00.0"), 1, None));
    assert_eq!(facts("eth1"), (pci("0000:02:00.1"), 2, Some(100_000)));
    assert_eq!(facts("br0"), (pci("0000:02:00.1"), 1, None));
    assert_eq!(facts("mlx4_0"), (pci("0000:04:00.0"), 2, Some(2500)));
    assert_eq!(facts("cxi0"), (pci("0000:06:00.0"), 1, None));
    assert_eq!(facts("lo"), (None, 1, None));
    assert_eq!(facts("absent"), (None, 1, None));

    let guid = |name| host.sysfs().hardware(name).guid;
    assert_eq!(guid("eth0"), 0x0200_0000_0001);
    assert_eq!(guid("mlx4_0"), 0xb859_9f03_00d4_1a2b);
    assert_ne!(guid("lo"), guid("cxi0"));
}

#[test]
fn by_default_each_routable_nic_appears_once_with_ipv4_and_the_fastest_first() {
    let chosen = Host::new().choose(&Policy::default(), "tcp", EVERY_INTERFACE);
    assert_eq!(chosen, "eth1@192.0.2.2 eth0@192.0.2.1");
}

#[test]
fn a_bridge_or_loopback_is_taken_only_when_nothing_leads_further() {
    let host = Host::new();
    let choose = |offers| host.choose(&Policy::default(), "tcp", offers);
    assert_eq!(choose("br-5f2a@172.18.0.1 br0@192.0.2.1"), "br0@192.0.2.1");
    assert_eq!(
        choose("lo@127.0.0.1 docker0@172.17.0.1"),
        "docker0@172.17.0.1"
    );
    assert_eq!(choose("eth2@192.0.2.3 lo@::1 lo@127.0.0.1"), "lo@127.0.0.1");
    assert_eq!(
        host.choose(&Policy::default(), "verbs", "mlx5_0 mlx4_0"),
        "mlx4_0"
    );
}

#[test]
fn the_users_list_wins_over_the_default() {
    let host = Host::new();
    let choose = |list| host.choose(&listing(list), "tcp", EVERY_INTERFACE);
    assert_eq!(choose("lo,eth0"), "eth0@192.0.2.1 lo@127.0.0.1");
    assert_eq!(choose("docker"), "docker0@172.17.0.1");
    assert_eq!(choose("^=eth1"), "eth0@192.0.2.1");
    assert_eq!(choose("=eth"), "");

    let mut policy = listing("lo");
    assert_eq!(host.choose(&policy, "shm", "shm"), "");
    policy.wants_shm = true;
    assert_eq!(host.choose(&policy, "shm", "shm"), "shm");
}

#[test]
fn fi_tcp_iface_never_falls_back_to_loopback() {
    let host = Host::new();
    let choose = |name: &str| {
        let tcp_interface = Some(name.into());
        let policy = Policy {
            tcp_interface,
            ..Policy::default()
        };
        host.choose(&policy, "tcp;ofi_rxm", EVERY_INTERFACE)
    };
    assert_eq!(choose("lo"), "lo@127.0.0.1");
    assert_eq!(choose("eht0"), "");
}

#[test]
fn tcp_on_a_host_with_rdma_hardware_gets_a_warning_with_the_reasons() {
    let (host, values) = (Host::new(), Values::default());
    let mut search = Search::new(&values);
    (search.sysfs, search.visible) = (host.sysfs(), None);
    let warning = search.rdma_warning("tcp").unwrap();
    assert!(
        warning.contains("mlx4_0 (libfabric does not offer it"),
        "{warning}"
    );
    assert!(warning.contains("mlx5_0 (its link is down)"), "{warning}");
    search.visible = Some("tcp".into());
    assert!(
        search
            .rdma_warning("tcp")
            .unwrap()
            .contains("cxi0 (FI_PROVIDER is tcp)")
    );
    assert_eq!(search.rdma_warning("verbs;ofi_rxm"), None);
    search.sysfs = Sysfs::at(host.path("empty"));
    assert_eq!(search.rdma_warning("tcp"), None);
}

#[test]
fn a_provider_or_device_that_does_not_exist_lists_those_that_do() {
    for (config, expected) in [
        (Config::new().provider("tpc"), ["\"tpc\"", "tcp", "shm"]),
        (
            Config::new().devices("nic7"),
            ["FABWIRE_DEVICES=nic7", "lo (", "leaves it out"],
        ),
    ] {
        let error = Device::discover(&config).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NoDevice);
        assert!(
            expected.iter().all(|part| error.to_string().contains(part)),
            "{error}"
        );
    }
}
