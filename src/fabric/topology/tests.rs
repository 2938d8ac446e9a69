//! Groups and rails, on sysfs trees in the shapes of real hosts.

use super::*;
use crate::fabric::sysfs::tree::Tree;

const EFA: (&str, &str) = ("Unknown", "100 Gb/sec (4X EDR)");
const INFINIBAND: (&str, &str) = ("InfiniBand", "400 Gb/sec (4X NDR)");
const ROCE: (&str, &str) = ("Ethernet", "400 Gb/sec (4X NDR)");

/// NICs are numbered in the order in which they are added.
struct Host {
    tree: Tree,
    nics: Vec<Hardware>,
}

/// The upstream port of a switch that has a root complex of its own.
fn switch(number: usize) -> String {
    let bus = 0x10 + number * 0x10;
    format!(
        "devices/pci0000:{bus:02x}/0000:{bus:02x}:00.0/0000:{:02x}:00.0",
        bus + 1
    )
}

/// The function below a downstream port of `switch`.
fn slot(switch: &str, port: usize) -> String {
    format!("{switch}/0000:02:{port:02x}.0/0000:{:02x}:00.0", port + 3)
}

impl Host {
    fn new() -> Self {
        let (tree, nics) = (Tree::new(), Vec::new());
        Self { tree, nics }
    }

    /// `switches` switches, each with `gpus` GPUs and `nics` NICs.
    fn regular(switches: usize, gpus: usize, nics: usize, link: (&str, &str)) -> Self {
        let mut host = Self::new();
        for switch in (0..switches).map(switch) {
            (0..nics).for_each(|port| host.nic(&slot(&switch, port), link));
            (nics..nics + gpus).for_each(|port| host.gpu(&slot(&switch, port)));
        }
        host
    }

    fn gpu(&self, place: &str) {
        self.tree
            .write(place, &[("class", "0x030200"), ("vendor", "0x10de")]);
    }

    fn nic(&mut self, place: &str, (link_type, rate): (&str, &str)) {
        let name = format!("nic{}", self.nics.len());
        let files = [("ports/1/link_layer", link_type), ("ports/1/rate", rate)];
        self.tree.add(&format!("infiniband/{name}"), place, &files);
        self.nics.push(self.tree.sysfs().hardware(&name));
    }

    fn groups(&self, widest: usize) -> Vec<Vec<usize>> {
        groups(&Vec::from_iter(&self.nics), widest)
    }

    fn rails(&self, members: &[usize], count: usize) -> Vec<usize> {
        rails(&Vec::from_iter(&self.nics), members, count)
    }

    fn speed(&self, rails: &[usize]) -> u64 {
        speed_mbps(&Vec::from_iter(rails.iter().map(|&it| &self.nics[it])))
    }
}

/// `0..count` in runs of `width`.
fn runs(count: usize, width: usize) -> Vec<Vec<usize>> {
    Vec::from_iter(0..count)
        .chunks(width)
        .map(Vec::from)
        .collect()
}

#[test]
fn a_p5_has_8_devices_of_4_rails_with_their_summed_speed() {
    let host = Host::regular(8, 1, 4, EFA);
    assert_eq!(host.groups(4), runs(32, 4));
    assert_eq!(host.speed(&[4, 5, 6, 7]), 400_000);
}

#[test]
fn fewer_rails_make_more_devices_so_that_no_nic_is_idle() {
    let host = Host::regular(8, 1, 4, EFA);
    assert_eq!(host.groups(3), runs(32, 2));
    assert_eq!(host.groups(1), runs(32, 1));
}

#[test]
fn a_p5en_shares_each_switch_between_its_2_gpus() {
    let host = Host::regular(4, 2, 4, EFA);
    assert_eq!(host.groups(4), runs(16, 2));
    assert_eq!(host.rails(&[6, 7], 4), [6, 7, 4, 5]);
}

#[test]
fn a_p4d_shows_no_switch_and_has_no_groups() {
    let mut host = Host::new();
    for (bus, node) in [("10", "0"), ("90", "1"), ("20", "0"), ("a0", "1")] {
        let place = |slot| format!("devices/pci0000:{bus}/0000:{bus}:{slot}.0");
        host.tree.write(&place("1b"), &[("numa_node", node)]);
        host.nic(&place("1b"), EFA);
        host.gpu(&place("1c"));
        host.gpu(&place("1d"));
    }
    assert_eq!(host.groups(4), runs(4, 1));
    assert_eq!(host.rails(&[0], 2), [0, 2]);
}

#[test]
fn a_dgx_a100_keeps_a_nic_for_each_gpu() {
    assert_eq!(Host::regular(4, 2, 2, INFINIBAND).groups(4), runs(8, 1));
}

#[test]
fn a_dgx_h100_keeps_its_storage_nics_out_of_the_gpus_devices() {
    let mut host = Host::new();
    for upper in (0..8).map(switch) {
        let inner = slot(&upper, 0);
        host.nic(&slot(&inner, 0), INFINIBAND);
        host.gpu(&slot(&inner, 1));
    }
    (1..3).for_each(|port| host.nic(&slot(&switch(0), port), INFINIBAND));
    assert_eq!(host.groups(4), runs(10, 1));
}

#[test]
fn names_that_alternate_between_switches_do_not_mislead() {
    let mut host = Host::new();
    for port in [1, 0] {
        (0..2).for_each(|number| host.nic(&slot(&switch(number), port), EFA));
    }
    assert_eq!(host.groups(4), [[2, 0], [3, 1]]);
    assert_eq!(host.rails(&[0], 3), [0, 2, 1]);
}

#[test]
fn a_management_controllers_display_is_no_gpu() {
    let host = Host::regular(1, 1, 2, EFA);
    let display = [("class", "0x030000"), ("vendor", "0x1a03")];
    host.tree.write(&slot(&switch(0), 9), &display);
    assert_eq!(host.groups(4), [[0, 1]]);
}

#[test]
fn only_equal_nics_on_ports_of_their_own_work_together() {
    let mut host = Host::regular(1, 1, 2, INFINIBAND);
    host.nic(&slot(&switch(0), 5), ROCE);
    host.nic(&slot(&switch(0), 6), ("InfiniBand", "100 Gb/sec (4X EDR)"));
    host.nic(&slot(&switch(0), 0), INFINIBAND);
    host.nic("", INFINIBAND);
    assert_eq!(host.groups(4), [&[0, 1][..], &[2], &[3], &[4], &[5]]);
    assert_eq!(host.rails(&[2], 2), [2, 2]);
    assert_eq!(host.speed(&[0, 4, 0]), 400_000);

    let why = |other: usize| mismatch(&host.nics[0], &host.nics[other]).unwrap_or_default();
    assert_eq!(why(1), "");
    assert!(why(2).contains("InfiniBand and Ethernet"));
    assert!(why(4).contains("same port"));
    assert!(why(5).contains("PCI path"));
}
