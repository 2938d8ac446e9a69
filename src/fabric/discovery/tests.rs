//! Device properties and the choice among devices, on sysfs trees made for the test.

use super::*;
use crate::fabric::sysfs::tree::Tree;
use crate::{Config, ErrorKind};

const BRIDGE: &str = "devices/pci0000:00/0000:00:01.0";

/// Two Ethernet NICs, a bond and a host bridge on them, a NIC that is down, what Docker makes,
/// tunnels, and three RDMA devices.
struct Host(Tree);

impl Host {
    fn new() -> Self {
        let host = Self(Tree::new());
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
        host.add(
            "net/lo",
            "",
            &[("address", "00:00:00:00:00:00"), ("type", "772")],
        );
        host.add("net/vpn", "", &[("type", "65534"), ("speed", "10000")]);
        host.add("net/tap", "", &[("type", "1"), ("tun_flags", "0x1002")]);
        host.add(
            "net/overlay",
            "",
            &[("uevent", "DEVTYPE=vxlan\nINTERFACE=overlay")],
        );
        host.add("net/dummy0", "", &[("flags", "0x83")]);
        host.add(
            "net/ipvlan0",
            "",
            &[("flags", "0x83"), ("iflink", "2"), ("ifindex", "7")],
        );
        host.add("net/cilium_host", "", &[]);
        host.add("net/veth9", "", &[("speed", "10000")]);
        host.add("net/docker0", "", &[]);
        for (upper, lower) in [
            ("bond0", "eth1"),
            ("br0", "bond0"),
            ("br-5f2a", "veth9"),
            ("overlay", "eth1"),
            ("br-ov", "overlay"),
            ("overlay.7", "overlay"),
        ] {
            host.add(&format!("net/{upper}"), "", &[]);
            let link = format!("class/net/{upper}/lower_{lower}");
            host.0.link(&link, &format!("class/net/{lower}"));
        }
        host.add("net/br-ov", "", &[("bridge/stp_state", "0")]);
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

    fn add(&self, class_and_name: &str, device: &str, files: &[(&str, &str)]) {
        let below_bridge = format!("{BRIDGE}/{device}");
        let device = if device.is_empty() { "" } else { &below_bridge };
        self.0.add(class_and_name, device, files);
    }

    fn sysfs(&self) -> Sysfs {
        self.0.sysfs()
    }

    /// What `variables` make of offers written as `NAME@ADDRESS`. No endpoint opens on an offer
    /// that ends in `!`.
    fn select<'a>(&self, variables: &str, provider: &str, offers: &'a str) -> Selection<&'a str> {
        let offers = offers.split(' ').map(|offer| {
            let written = offer.trim_end_matches('!');
            let (name, address) = written.split_once('@').unwrap_or((written, ""));
            let candidate = Candidate {
                name: name.into(),
                provider: Provider::new(provider),
                address: address.parse().ok(),
                hardware: self.sysfs().hardware(name),
            };
            (candidate, offer)
        });
        let try_open = |offer: &&str| match offer.ends_with('!') {
            true => Err("fi_endpoint failed".into()),
            false => Ok(()),
        };
        Selection::new(&policy(variables), offers.collect(), try_open)
    }

    fn choose(&self, variables: &str, provider: &str, offers: &str) -> String {
        let chosen = self.select(variables, provider, offers).chosen.into_iter();
        chosen.map(|(_, offer)| offer).collect::<Vec<_>>().join(" ")
    }
}

/// The policy of variables written as `NAME=VALUE NAME=VALUE`.
fn policy(variables: &str) -> Policy {
    let lookup = |name: &str| {
        let mut settings = variables.split(' ').filter_map(|each| each.split_once('='));
        settings.find_map(|(set, value)| (set == name).then(|| value.to_owned()))
    };
    let values = Values {
        devices: lookup("FABWIRE_DEVICES"),
        ..Values::default()
    };
    Policy::new(&values, lookup)
}

const EVERY_INTERFACE: &str = "lo@::1 lo@127.0.0.1 docker0@172.17.0.1 veth9@fe80::9 eth0@fe80::1 \
                               eth0@fd00::1 eth0@192.0.2.1 eth1@192.0.2.2 eth2@192.0.2.3";

#[test]
fn properties_come_from_sysfs() {
    let host = Host::new();
    let facts = |name| {
        let hardware = host.sysfs().hardware(name);
        (hardware.pci_path, hardware.port, hardware.speed_mbps)
    };
    let pci = |function| Some(host.0.path(BRIDGE).join(function));
    assert_eq!(facts("eth0"), (pci("0000:01:00.0"), 1, None));
    assert_eq!(facts("eth1"), (pci("0000:02:00.1"), 2, Some(100_000)));
    assert_eq!(facts("eth1:web"), facts("eth1"));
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
    let chosen = Host::new().choose("", "tcp", EVERY_INTERFACE);
    assert_eq!(chosen, "eth1@192.0.2.2 eth0@192.0.2.1");
}

#[test]
fn a_real_nic_comes_before_a_virtual_one_that_claims_more_speed() {
    let chosen = Host::new().choose("", "tcp", "veth9@10.8.0.1 eth0@192.0.2.1");
    assert_eq!(chosen, "eth0@192.0.2.1 veth9@10.8.0.1");
}

#[test]
fn a_bridge_or_loopback_is_taken_only_when_nothing_leads_further() {
    let host = Host::new();
    let choose = |offers| host.choose("", "tcp", offers);
    assert_eq!(choose("br-5f2a@172.18.0.1 br0@192.0.2.1"), "br0@192.0.2.1");
    assert_eq!(
        choose("lo@127.0.0.1 docker0@172.17.0.1"),
        "docker0@172.17.0.1"
    );
    assert_eq!(choose("eth2@192.0.2.3 lo@::1 lo@127.0.0.1"), "lo@127.0.0.1");
    assert_eq!(host.choose("", "verbs", "mlx5_0 mlx4_0"), "mlx4_0");
}

#[test]
fn tunnels_and_overlays_come_after_any_nic() {
    let host = Host::new();
    for other in [
        "vpn",
        "tap",
        "overlay",
        "overlay.7",
        "br-ov",
        "cilium_host",
        "dummy0",
        "lo:vip",
        "eth0:1",
    ] {
        let choose = |nic| host.choose("", "tcp", &format!("{other}@10.8.0.1 {nic}"));
        assert_eq!(choose("eth0@192.0.2.1"), "eth0@192.0.2.1", "{other}");
        assert_eq!(choose("lo@127.0.0.1"), format!("{other}@10.8.0.1"));
    }
    let choose = |offers| host.choose("", "tcp", offers);
    assert_eq!(choose("vpn@10.8.0.1 eth0@fe80::1"), "eth0@fe80::1");
    assert_eq!(
        choose("dummy0@10.8.0.1 ipvlan0@192.0.2.1"),
        "ipvlan0@192.0.2.1"
    );
}

#[test]
fn the_users_list_wins_over_the_default() {
    let host = Host::new();
    let choose = |list| host.choose(&format!("FABWIRE_DEVICES={list}"), "tcp", EVERY_INTERFACE);
    assert_eq!(choose("lo,eth0"), "eth0@192.0.2.1 lo@127.0.0.1");
    assert_eq!(choose("docker"), "docker0@172.17.0.1");
    assert_eq!(choose("^=eth1"), "eth0@192.0.2.1");
    assert_eq!(choose("eth,eth0"), "eth0@192.0.2.1 eth1@192.0.2.2");
    assert_eq!(choose("eth2"), "eth2@192.0.2.3");
    assert_eq!(choose("=eth"), "");

    assert_eq!(host.choose("FABWIRE_DEVICES=lo", "shm", "shm"), "");
    assert_eq!(
        host.choose("FABWIRE_DEVICES=lo FI_PROVIDER=shm", "shm", "shm"),
        "shm"
    );
}

#[test]
fn nccls_variables_choose_interfaces_below_our_own_and_libfabrics() {
    let host = Host::new();
    for (variables, expected) in [
        ("NCCL_SOCKET_IFNAME=eth0", "eth0@192.0.2.1"),
        ("NCCL_SOCKET_IFNAME=docker,eth2", "docker0@172.17.0.1"),
        ("NCCL_SOCKET_IFNAME=^eth1,^docker", "eth0@192.0.2.1"),
        ("NCCL_SOCKET_IFNAME=ib", ""),
        ("NCCL_SOCKET_IFNAME='^eth1'\r", "eth0@192.0.2.1"),
        (
            "NCCL_SOCKET_IFNAME=\"\" NCCL_SOCKET_FAMILY=\"AF_INET6\"",
            "eth0@fd00::1",
        ),
        (
            "NCCL_SOCKET_IFNAME= NCCL_IB_HCA=mlx5",
            "eth1@192.0.2.2 eth0@192.0.2.1",
        ),
        ("OFI_NCCL_EXCLUDE_TCP_IF=eth,eth1", "eth0@192.0.2.1"),
        (
            "OFI_NCCL_EXCLUDE_TCP_IF=eth1 NCCL_SOCKET_IFNAME=eth",
            "eth0@192.0.2.1",
        ),
        (
            "NCCL_SOCKET_IFNAME=eth1 FABWIRE_DEVICES=^eth1",
            "eth0@192.0.2.1",
        ),
        ("NCCL_SOCKET_IFNAME=eth1 FI_TCP_IFACE=lo", "lo@127.0.0.1"),
        ("FI_TCP_IFACE=eht0", ""),
        ("NCCL_SOCKET_FAMILY=AF_INET6", "eth0@fd00::1"),
        ("NCCL_SOCKET_FAMILY=AF_INET6 NCCL_SOCKET_IFNAME=eth1", ""),
        (
            "NCCL_SOCKET_FAMILY=AF_INET6 FABWIRE_DEVICES=eth1",
            "eth1@192.0.2.2",
        ),
        ("NCCL_SOCKET_FAMILY=AF_INET6 FABWIRE_DEVICES=lo", "lo@::1"),
    ] {
        assert_eq!(
            host.choose(variables, "tcp", EVERY_INTERFACE),
            expected,
            "{variables}"
        );
    }
}

#[test]
fn a_nic_that_is_wanted_and_of_no_use_is_not_replaced_by_loopback() {
    let host = Host::new();
    let ipv4 = "NCCL_SOCKET_FAMILY=AF_INET";
    assert_eq!(host.choose(ipv4, "tcp", "eth0@fd00::1 lo@127.0.0.1"), "");
    assert_eq!(host.choose("", "tcp", "eth0@fd00::1! lo@127.0.0.1"), "");
}

#[test]
fn nccl_ib_hca_concerns_verbs_alone() {
    let host = Host::new();
    let offers = "mlx4_0@192.0.2.1 mlx5_0@192.0.2.2 mlx5_1@192.0.2.3";
    for (variables, expected) in [
        ("NCCL_IB_HCA=mlx5", "mlx5_1@192.0.2.3"),
        ("NCCL_IB_HCA==mlx4_0:2,mlx5_1:2", "mlx4_0@192.0.2.1"),
        (
            "NCCL_IB_HCA=^=mlx4_0 NCCL_SOCKET_IFNAME=eth0",
            "mlx5_1@192.0.2.3",
        ),
        ("NCCL_IB_HCA=mlx5 FABWIRE_DEVICES=mlx4", "mlx4_0@192.0.2.1"),
    ] {
        assert_eq!(
            host.choose(variables, "verbs", offers),
            expected,
            "{variables}"
        );
    }
    let variables = "NCCL_IB_HCA=mlx5 NCCL_SOCKET_IFNAME=eth0";
    assert_eq!(host.choose(variables, "efa", "rdmap16s0"), "rdmap16s0");
}

#[test]
fn verbs_takes_an_ip_address_on_which_an_endpoint_opens() {
    let host = Host::new();
    let choose = |offers| host.choose("", "verbs", offers);
    assert_eq!(
        choose("rxe0 rxe0@127.0.0.1 rxe0@192.0.2.1"),
        "rxe0@192.0.2.1"
    );
    assert_eq!(choose("rxe0 rxe0@fe80::1 rxe0@192.0.2.1!"), "rxe0@fe80::1");

    let ipv6 = |offers| host.choose("NCCL_IB_ADDR_FAMILY=AF_INET6", "verbs", offers);
    assert_eq!(ipv6("rxe0@192.0.2.1 rxe0@fd00::1"), "rxe0@fd00::1");
    assert_eq!(ipv6("rxe0 rxe0@192.0.2.1"), "rxe0@192.0.2.1");

    let selection = host.select("", "verbs", "rxe0! rxe0@127.0.0.1 rxe1@192.0.2.1");
    assert_eq!(selection.chosen.len(), 1);
    let [(failed, objection)] = &selection.passed_over[..] else {
        panic!("{:?}", selection.passed_over);
    };
    assert_eq!(
        objection.reason,
        "its interface has no IP address, and no endpoint opens without one: fi_endpoint failed"
    );

    let values = Values::default();
    let mut search = Search::new(&values);
    search.pass_over(failed, objection.clone());
    let warnings = search.warnings(&failed.provider, &["rxe1"]);
    assert_eq!(warnings, [format!("not using rxe0 ({})", objection.reason)]);
}

#[test]
fn the_devices_share_the_address_family_of_the_best() {
    let host = Host::new();
    let offers = "eth0@192.0.2.1 eth0@fd00::1 eth1@fd00::2 eth3@192.0.2.3";
    assert_eq!(host.choose("", "tcp", offers), "eth1@fd00::2 eth0@fd00::1");
    assert_eq!(
        host.choose("FABWIRE_DEVICES=eth1,eth3", "tcp", offers),
        "eth1@fd00::2 eth3@192.0.2.3"
    );

    let offers = "rxe0@192.0.2.1 rxe0@fe80::1 rxe1@fe80::2 rxe1!";
    let selection = host.select("NCCL_IB_HCA=rxe", "verbs", offers);
    assert_eq!(selection.chosen.len(), 1);
    let objection = &selection.passed_over[0].1;
    assert!(objection.is_failure && objection.reason.contains("NCCL_IB_ADDR_FAMILY=AF_INET6"));
    assert_eq!(
        host.choose("NCCL_IB_ADDR_FAMILY=AF_INET6", "verbs", offers),
        "rxe0@fe80::1 rxe1@fe80::2"
    );
}

#[test]
fn each_of_nccls_variables_is_obeyed_or_says_why_not() {
    let policy = policy(
        "FABWIRE_DEVICES=eth NCCL_SOCKET_IFNAME=ib NCCL_SOCKET_FAMILY=ipv6 NCCL_IB_HCA=mlx5",
    );
    let tcp = Provider::new("tcp");
    let variables = policy.foreign_variables(&tcp).into_iter();
    assert_eq!(
        Vec::from_iter(variables.filter_map(|variable| variable.ignored)),
        [
            "FABWIRE_DEVICES overrides it",
            "it is neither AF_INET nor AF_INET6",
            "it does not concern tcp"
        ]
    );
    assert_eq!(policy.complaints(&tcp).count(), 1);
    assert_eq!(policy.complaints(&Provider::new("efa")).count(), 0);
}

#[test]
fn tcp_on_a_host_with_rdma_hardware_gets_a_warning_with_the_reasons() {
    let (host, values) = (Host::new(), Values::default());
    let mut search = Search::new(&values);
    (search.sysfs, search.policy) = (host.sysfs(), policy(""));
    let warning = |search: &Search, name| search.warnings(&Provider::new(name), &[]).concat();
    for part in [
        "mlx4_0 (libfabric does not offer it",
        "mlx5_0 (its link is down)",
    ] {
        assert!(warning(&search, "tcp").contains(part), "{part}");
    }
    search.policy = policy("FI_PROVIDER=tcp");
    assert!(warning(&search, "tcp").contains("mlx4_0, mlx5_0, cxi0 (FI_PROVIDER is tcp)"));
    assert_eq!(warning(&search, "verbs;ofi_rxm"), "");
    search.sysfs = Tree::new().sysfs();
    assert_eq!(warning(&search, "tcp"), "");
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

#[test]
fn a_libfabric_that_is_too_old_is_refused_with_its_version() {
    assert!(require_supported((1, 17)).is_ok() && require_supported((2, 0)).is_ok());
    let error = require_supported((1, 11)).unwrap_err().to_string();
    assert!(error.contains("is 1.11, and fabwire needs 1.17"), "{error}");
}
