//! Which of a provider's devices to use, and in what order. This module itself calls neither
//! libfabric nor the kernel.

use std::cmp::Reverse;
use std::net::IpAddr;

use super::policy::{Policy, family_variable};
use super::provider::{Family, Provider};
use super::sysfs::{Hardware, Role};

/// One address of one device.
#[derive(Clone, Debug)]
pub(super) struct Candidate {
    pub name: String,
    pub provider: Provider,
    pub address: Option<IpAddr>,
    pub hardware: Hardware,
}

/// How surely a device leads to the other hosts of a job, the surest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Routable,
    /// An address on an interface that has no link, such as a dummy. A host whose NICs are all
    /// unnumbered keeps its own address there.
    Unattached,
    LinkLocal,
    Tunnel,
    Bridge,
    Loopback,
    Down,
}

/// The outcome for one provider. Each device appears once.
pub(super) struct Selection<T> {
    /// The best first.
    pub chosen: Vec<(Candidate, T)>,
    pub passed_over: Vec<(Candidate, Objection)>,
}

/// Why a device is not used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Objection {
    /// A clause.
    pub reason: String,
    /// Whether the device was wanted, and failed.
    pub is_failure: bool,
}

impl Candidate {
    fn reach(&self) -> Reach {
        let of_address = match self.address {
            _ if self.hardware.is_down => return Reach::Down,
            Some(address) if address.is_loopback() => return Reach::Loopback,
            // RDMA connection managers resolve link-local addresses.
            _ if self.provider.is_rdma() => return Reach::Routable,
            Some(address) if is_link_local(address) => Reach::LinkLocal,
            _ => Reach::Routable,
        };
        of_address.max(match self.hardware.role {
            Role::Nic => Reach::Routable,
            Role::Unattached => Reach::Unattached,
            Role::Tunnel => Reach::Tunnel,
            Role::ContainerBridge => Reach::Bridge,
        })
    }

    /// Lower is better. The order must come out the same on equal hosts, whose rails pair up by
    /// position.
    fn rank(&self, policy: &Policy) -> impl Ord + use<> {
        let wants_ipv6 = policy.wants_ipv6(&self.provider);
        let address = self.address.map(|it| {
            let is_unwanted = wants_ipv6.is_some_and(|wanted| it.is_ipv6() != wanted);
            (is_unwanted, is_link_local(it), it.is_ipv6())
        });
        (
            self.reach(),
            !policy.spells_out(self),
            // A veth claims 10 Gbit/s whatever it leads to, and virtio claims no speed.
            self.hardware.pci_path.is_none(),
            Reverse(self.hardware.speed_mbps),
            // verbs also lists each port's native InfiniBand address, on which rxm seldom opens.
            address.is_none(),
            address,
            self.name.len(),
            self.name.clone(),
        )
    }

    fn does_not_open(&self, error: &str) -> String {
        match (self.provider.family, self.address) {
            (Family::Verbs, None) => format!(
                "its interface has no IP address, and no endpoint opens without one: {error}"
            ),
            _ => format!("no endpoint opens on it: {error}"),
        }
    }

    /// Whether this is an address alias of `other`, as `eth0:1` is of `eth0`.
    fn is_alias_of(&self, other: &Self) -> bool {
        let interface = self.name.split_once(':').map(|(interface, _)| interface);
        interface == Some(&other.name)
    }
}

fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

impl<T> Selection<T> {
    /// Takes each device at its best address that `try_open` accepts.
    pub fn new(
        policy: &Policy,
        mut offers: Vec<(Candidate, T)>,
        mut try_open: impl FnMut(&T) -> Result<(), String>,
    ) -> Self {
        let names = |keep: &dyn Fn(&Candidate) -> bool| -> Vec<String> {
            let kept = offers.iter().filter(|(candidate, _)| keep(candidate));
            kept.map(|(candidate, _)| candidate.name.clone()).collect()
        };
        let (present, in_family) = (names(&|_| true), names(&|it| policy.allows_address(it)));
        offers.retain(|(it, _)| policy.allows_address(it) || !in_family.contains(&it.name));
        offers.sort_by_cached_key(|(candidate, _)| candidate.rank(policy));

        let mut this = Self {
            chosen: Vec::new(),
            passed_over: Vec::new(),
        };
        // The surest reach of a wanted device that turned out to be of no use.
        let mut lost = Reach::Down;
        for (candidate, offer) in offers {
            let is_same = |other: &Candidate| other.name == candidate.name;
            if this.chosen.iter().any(|(other, _)| is_same(other)) {
                continue;
            }
            let (reason, is_failure) = match this.unwanted(policy, &candidate, &present, lost) {
                Some(reason) => (reason, false),
                None if !policy.allows_address(&candidate)
                    && !policy.insists(&candidate.provider) =>
                {
                    lost = lost.min(candidate.reach());
                    ("it has no address of the NCCL_SOCKET_FAMILY".into(), false)
                }
                None if !this.shares_family(&candidate) && !policy.spells_out(&candidate) => {
                    let reason = this.other_family(&candidate.provider);
                    (reason, candidate.provider.is_rdma())
                }
                None => match try_open(&offer) {
                    Ok(()) => {
                        this.passed_over.retain(|(other, _)| !is_same(other));
                        this.chosen.push((candidate, offer));
                        continue;
                    }
                    Err(error) => {
                        lost = lost.min(candidate.reach());
                        (candidate.does_not_open(&error), true)
                    }
                },
            };
            if !this.passed_over.iter().any(|(other, _)| is_same(other)) {
                this.passed_over
                    .push((candidate, Objection { reason, is_failure }));
            }
        }
        this
    }

    /// Whether `candidate` has the address family of the best device. NCCL may connect any of one
    /// host's devices to any of another's, and IPv4 does not reach IPv6.
    fn shares_family(&self, candidate: &Candidate) -> bool {
        let best = self.chosen.first().and_then(|(best, _)| best.address);
        let both = best.zip(candidate.address);
        both.is_none_or(|(best, own)| best.is_ipv6() == own.is_ipv6())
    }

    /// The reason for passing over a device that has no address of the best device's family.
    fn other_family(&self, provider: &Provider) -> String {
        let best = &self.chosen[0].0;
        let (family, other) = match best.address {
            Some(IpAddr::V6(_)) => ("IPv6", "AF_INET"),
            _ => ("IPv4", "AF_INET6"),
        };
        let (name, variable) = (&best.name, family_variable(provider));
        format!("it lacks {family}, which {name} uses; {variable}={other} chooses the other family")
    }

    /// Why `candidate` is not wanted beside the devices that were chosen before it.
    fn unwanted(
        &self,
        policy: &Policy,
        candidate: &Candidate,
        present: &[String],
        lost: Reach,
    ) -> Option<String> {
        let (provider, reach) = (&candidate.provider, candidate.reach());
        if provider.family == Family::Shm && policy.wants_shm {
            return None;
        }
        if let Some(variable) = policy.excluded_by(candidate, present) {
            return Some(format!("{variable} leaves it out"));
        }
        // A prefix such as `mlx5` also covers the ports that have no cable or no address.
        let is_cut_off = reach == Reach::Down || reach == Reach::Loopback && provider.is_rdma();
        let is_named = match is_cut_off {
            true => policy.insists(provider) && policy.spells_out(candidate),
            false => policy.is_explicit(provider),
        };
        if is_named {
            return None;
        }
        let mut chosen = self.chosen.iter().map(|(chosen, _)| chosen);
        if let Some(interface) = chosen.clone().find(|it| candidate.is_alias_of(it)) {
            return Some(format!("it is another address of {}", interface.name));
        }
        let is_best = match chosen.next() {
            Some(best) => best.reach() == reach,
            // Settling for less than a NIC would make a job that cannot leave its host.
            None => lost > Reach::Tunnel || reach <= Reach::Tunnel,
        };
        let reason = match reach {
            Reach::Down => "its link is down",
            Reach::Loopback if provider.is_rdma() => "its interface has no IP address",
            Reach::Routable => return None,
            _ if is_best => return None,
            Reach::Unattached => "its address is on no link",
            Reach::LinkLocal => "it has only a link-local address",
            Reach::Tunnel => "it is a tunnel or an overlay, and a NIC comes first",
            Reach::Bridge => "it is a container bridge",
            Reach::Loopback => "it is loopback, and another device leads further",
        };
        Some(reason.into())
    }
}
