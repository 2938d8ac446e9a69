//! Which NICs work together, by their places in the PCI tree.
//!
//! NCCL gives each GPU its nearest device. Where a GPU has several NICs under its PCIe switch,
//! they must therefore be one device with several rails, or most of them stay idle.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::device::Device;
use super::sysfs::{Hardware, gpus_below, is_pci_function};
use crate::config::MAX_RAILS;

/// NICs that NCCL sees as one device.
#[derive(Clone, Debug)]
pub struct NicGroup {
    /// The NICs that the group stands for. Never empty.
    pub members: Vec<Device>,
    /// The devices that the group's engines are opened on: the members, unless a number of rails
    /// was set.
    pub rails: Vec<Device>,
}

impl NicGroup {
    /// A group of `members`, which are among `devices`.
    pub(crate) fn new(devices: &[Device], members: Vec<Device>, rail_count: Option<usize>) -> Self {
        let position = |member: &Device| devices.iter().position(|it| it.name() == member.name());
        let own: Vec<_> = members.iter().filter_map(position).collect();
        let rails = rails(&hardware(devices), &own, rail_count.unwrap_or(own.len()));
        let rails = pick(devices, &rails);
        Self { members, rails }
    }

    /// The summed speed of the NICs under the group's rails in Mbit/s, or 0 if that is unknown.
    pub fn speed_mbps(&self) -> u64 {
        speed_mbps(&hardware(&self.rails))
    }

    /// Why these members cannot be the rails of one device, as a clause.
    pub(crate) fn objection(members: &[Device]) -> Option<String> {
        if !(1..=MAX_RAILS).contains(&members.len()) {
            let count = members.len();
            return Some(format!(
                "that makes {count} rails, and 1 to {MAX_RAILS} are allowed"
            ));
        }
        let later = |index: usize| members[index + 1..].iter();
        let mut pairs = (members.iter().enumerate())
            .flat_map(|(index, one)| later(index).map(move |other| (one, other)))
            .filter(|(one, other)| one.name() != other.name());
        pairs.find_map(|(one, other)| {
            let why = mismatch(one.hardware(), other.hardware())?;
            Some(format!("{} and {} {why}", one.name(), other.name()))
        })
    }
}

/// The devices that NCCL is offered, the best first. `rail_count` is `FABWIRE_RAILS`.
pub fn nic_groups(devices: &[Device], rail_count: Option<usize>) -> Vec<NicGroup> {
    let groups = groups(&hardware(devices), rail_count.unwrap_or(MAX_RAILS));
    let describe = |members: &Vec<_>| NicGroup::new(devices, pick(devices, members), rail_count);
    groups.iter().map(describe).collect()
}

/// `count` rails for one engine: the first of `devices`, and then its nearest neighbours.
pub(crate) fn best_rails(devices: &[Device], count: usize) -> Vec<Device> {
    pick(devices, &rails(&hardware(devices), &[0], count))
}

fn hardware(devices: &[Device]) -> Vec<&Hardware> {
    devices.iter().map(Device::hardware).collect()
}

fn pick(devices: &[Device], indices: &[usize]) -> Vec<Device> {
    indices
        .iter()
        .map(|&index| devices[index].clone())
        .collect()
}

/// Why two NICs cannot be fused, as the rest of a sentence that starts with their names.
fn mismatch(one: &Hardware, other: &Hardware) -> Option<String> {
    if one.pci_path.is_none() || other.pci_path.is_none() {
        // NCCL looks for the members' common parent, and fails the communicator without one.
        Some("do not both have a PCI path".into())
    } else if one.link_type != other.link_type {
        let (one, other) = (&one.link_type, &other.link_type);
        Some(format!("have different link types, {one} and {other}"))
    } else {
        is_same_port(one, other).then(|| "are on the same port".into())
    }
}

/// True of a VLAN or an alias and its interface, and of a device that is used for two rails.
fn is_same_port(one: &Hardware, other: &Hardware) -> bool {
    match one.pci_path {
        Some(_) => (&one.pci_path, one.port) == (&other.pci_path, other.port),
        None => one == other,
    }
}

fn speed_mbps(rails: &[&Hardware]) -> u64 {
    let is_new = |index: usize| {
        !rails[..index]
            .iter()
            .any(|it| is_same_port(it, rails[index]))
    };
    let distinct = (0..rails.len()).filter(|&index| is_new(index));
    distinct.filter_map(|index| rails[index].speed_mbps).sum()
}

/// Divides `nics` into groups of at most `widest`, in the order of each group's best NIC.
///
/// Equal NICs under one switch are shared out among the GPUs there that have no nearer NIC.
fn groups(nics: &[&Hardware], widest: usize) -> Vec<Vec<usize>> {
    let homes = homes(nics);
    let mut pools: Vec<Vec<usize>> = Vec::new();
    for (index, nic) in nics.iter().enumerate() {
        let fits = |&other: &usize| {
            homes[index].is_some()
                && homes[index] == homes[other]
                && nic.speed_mbps == nics[other].speed_mbps
                && mismatch(nic, nics[other]).is_none()
        };
        match pools.iter_mut().find(|pool| pool.iter().all(fits)) {
            Some(pool) => pool.push(index),
            None => pools.push(vec![index]),
        }
    }

    let mut groups = Vec::new();
    for mut pool in pools {
        // Rails pair up by position, and the order of PCI addresses is the same on equal hosts.
        pool.sort_by_key(|&index| (&nics[index].pci_path, nics[index].port));
        let gpus = homes[pool[0]].map_or(1, |home| home.gpus);
        let count = gpus.max(pool.len().div_ceil(widest)).min(pool.len());
        let start = |group: usize| group * pool.len() / count;
        groups.extend((0..count).map(|group| pool[start(group)..start(group + 1)].to_vec()));
    }
    groups.sort_by_key(|group| group.iter().copied().min());
    groups
}

/// The switch at which a NIC meets the GPUs that it serves.
#[derive(Clone, Copy, PartialEq)]
struct Home<'a> {
    switch: &'a Path,
    gpus: usize,
}

fn homes<'a>(nics: &[&'a Hardware]) -> Vec<Option<Home<'a>>> {
    let bridges = |nic: &&'a Hardware| {
        let above = nic
            .pci_path
            .iter()
            .flat_map(|path| path.ancestors().skip(1));
        above.take_while(|path| is_pci_function(path))
    };
    let mut gpus = BTreeMap::<&Path, Vec<PathBuf>>::new();
    let mut has_gpus = |bridge: &&'a Path| {
        let below = gpus.entry(bridge).or_insert_with(|| gpus_below(bridge));
        !below.is_empty()
    };
    let switches: Vec<_> = (nics.iter().map(|nic| bridges(nic).find(&mut has_gpus))).collect();
    if switches.iter().all(Option::is_none) {
        // A switch shows as two bridges: its downstream port, and above that its upstream port.
        let nearest = |nic| bridges(nic).nth(1).map(|switch| Home { switch, gpus: 1 });
        return nics.iter().map(nearest).collect();
    }
    let home = |switch: &'a Path| {
        let lower =
            || (switches.iter().flatten()).filter(|it| **it != switch && it.starts_with(switch));
        let is_unserved = |gpu: &&PathBuf| !lower().any(|lower| gpu.starts_with(lower));
        let gpus = gpus[switch].iter().filter(is_unserved).count();
        (gpus > 0).then_some(Home { switch, gpus })
    };
    switches
        .iter()
        .map(|switch| switch.and_then(home))
        .collect()
}

/// `count` rails for `members`: the members themselves, then the nearest NICs of the same link
/// type, and then the same list again if that is too short.
fn rails(nics: &[&Hardware], members: &[usize], count: usize) -> Vec<usize> {
    let first = nics[members[0]];
    let following = (members[0]..nics.len()).chain(0..members[0]);
    let mut others: Vec<_> = following
        .filter(|index| !members.contains(index) && nics[*index].link_type == first.link_type)
        .collect();
    others.sort_by_key(|&index| {
        let nic = nics[index];
        let paths = first.pci_path.as_ref().zip(nic.pci_path.as_ref());
        let shared_levels = paths.map_or(0, |(one, other)| {
            one.iter().zip(other).take_while(|(a, b)| a == b).count()
        });
        let adds_nothing = members.iter().any(|&it| is_same_port(nics[it], nic));
        (
            adds_nothing,
            Reverse(shared_levels),
            nic.numa_node != first.numa_node,
        )
    });
    members
        .iter()
        .chain(&others)
        .copied()
        .cycle()
        .take(count)
        .collect()
}

#[cfg(test)]
mod tests;
