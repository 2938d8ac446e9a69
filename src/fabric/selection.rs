//! Which of a provider's devices to use, and in what order. It calls nothing outside.

use std::cmp::Reverse;
use std::net::IpAddr;

use super::provider::{Family, Provider};
use super::sysfs::Hardware;
use crate::config::DeviceFilter;

/// One address of one device.
#[derive(Clone, Debug)]
pub(super) struct Candidate {
    pub name: String,
    pub provider: Provider,
    pub address: Option<IpAddr>,
    pub hardware: Hardware,
}

/// How far a device leads, the farthest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Routable,
    LinkLocal,
    Bridge,
    Loopback,
    Down,
}

/// What the user asked for.
#[derive(Default)]
pub(super) struct Policy<'a> {
    /// `FABWIRE_DEVICES`.
    pub devices: Option<DeviceFilter<'a>>,
    /// `FI_TCP_IFACE`. libfabric offers loopback beside it in some versions, which would turn a
    /// misspelt name into a job that cannot leave its host.
    pub tcp_interface: Option<String>,
    /// Whether shm was asked for by name.
    pub wants_shm: bool,
}

/// The outcome for one provider. Each device appears once.
pub(super) struct Selection<T> {
    /// The best first.
    pub chosen: Vec<(Candidate, T)>,
    /// With the reason.
    pub passed_over: Vec<(Candidate, &'static str)>,
}

impl Candidate {
    fn reach(&self) -> Reach {
        match self.address {
            _ if self.hardware.is_down => Reach::Down,
            // RDMA connection managers resolve link-local addresses, and offer loopback for any NIC.
            _ if self.provider.is_rdma() => Reach::Routable,
            Some(address) if address.is_loopback() => Reach::Loopback,
            _ if self.hardware.is_container_bridge => Reach::Bridge,
            Some(address) if is_link_local(address) => Reach::LinkLocal,
            _ => Reach::Routable,
        }
    }

    /// Lower is better. It must come out the same on equal hosts, whose rails pair up by position.
    fn rank(&self) -> impl Ord + use<> {
        let address = self
            .address
            .map(|a| (a.is_loopback(), is_link_local(a), a.is_ipv6()));
        let speed = Reverse(self.hardware.speed_mbps);
        (
            self.reach(),
            speed,
            address,
            self.name.len(),
            self.name.clone(),
        )
    }
}

fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

impl Policy<'_> {
    pub fn select<T>(&self, mut offers: Vec<(Candidate, T)>) -> Selection<T> {
        offers.sort_by_cached_key(|(candidate, _)| candidate.rank());
        let (mut chosen, mut passed_over) = (Vec::<(Candidate, T)>::new(), Vec::new());
        let mut seen = std::collections::HashSet::new();
        for (candidate, offer) in offers {
            if !seen.insert(candidate.name.clone()) {
                continue;
            }
            let best = chosen.first().map(|(best, _)| best.reach());
            match self.objection(&candidate, best) {
                Some(reason) => passed_over.push((candidate, reason)),
                None => chosen.push((candidate, offer)),
            }
        }
        Selection {
            chosen,
            passed_over,
        }
    }

    fn objection(&self, candidate: &Candidate, best: Option<Reach>) -> Option<&'static str> {
        let family = candidate.provider.family;
        if family == Family::Shm && self.wants_shm {
            return None;
        }
        let interface = self
            .tcp_interface
            .as_ref()
            .filter(|_| family == Family::Tcp);
        if interface.is_some_and(|name| *name != candidate.name) {
            return Some("FI_TCP_IFACE names another interface");
        }
        if let Some(filter) = &self.devices {
            if !filter.admits(&candidate.name, candidate.hardware.port) {
                return Some("FABWIRE_DEVICES leaves it out");
            }
            if filter.includes() {
                return None;
            }
        }
        match candidate.reach() {
            Reach::Down if interface.is_none() => Some("its link is down"),
            reach if best.is_none_or(|best| best == reach) => None,
            Reach::LinkLocal => Some("it has only a link-local address"),
            Reach::Bridge => Some("it is a container bridge"),
            _ => Some("it is loopback, and another device leads further"),
        }
    }
}
