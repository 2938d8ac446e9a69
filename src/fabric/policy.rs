//! What the user has said about devices: in our settings, to libfabric, and to NCCL.

use super::provider::{Family, Provider};
use super::selection::Candidate;
use crate::config::{DeviceFilter, Values, unwrapped};

const SOCKET_IFNAME: &str = "NCCL_SOCKET_IFNAME";
const SOCKET_FAMILY: &str = "NCCL_SOCKET_FAMILY";
const IB_HCA: &str = "NCCL_IB_HCA";
const IB_ADDR_FAMILY: &str = "NCCL_IB_ADDR_FAMILY";
const EXCLUDE_TCP_IF: &str = "OFI_NCCL_EXCLUDE_TCP_IF";
const DEVICES: &str = "FABWIRE_DEVICES";
const TCP_IFACE: &str = "FI_TCP_IFACE";

/// The variables that choose devices.
#[derive(Default)]
pub(super) struct Policy {
    /// `FI_PROVIDER`.
    pub visible_providers: Option<String>,
    /// Whether shm was asked for by name.
    pub wants_shm: bool,
    /// Whether `FI_EFA_USE_DEVICE_RDMA` is off. efa-direct would use the NIC's RDMA regardless.
    pub shuns_efa_rdma: bool,
    /// Our own variable and libfabric's come first, because they override the others.
    rules: Vec<Rule>,
}

/// One variable that is set.
pub(super) struct Rule {
    pub variable: &'static str,
    pub value: String,
    effect: Effect,
}

enum Effect {
    List(DeviceFilter),
    Ipv6(bool),
    /// A value that cannot be understood. NCCL ignores such a value too.
    None,
}

/// A variable of NCCL's or aws-ofi-nccl's that is set, and what fabwire makes of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NcclVariable {
    /// The variable's name.
    pub name: String,
    /// What the user set.
    pub value: String,
    /// Why the variable has no effect, as a clause. `None` if it is obeyed.
    pub ignored: Option<String>,
}

/// The variable that chooses between IPv4 and IPv6 on `provider`.
pub(super) fn family_variable(provider: &Provider) -> &'static str {
    match provider.family {
        Family::Verbs => IB_ADDR_FAMILY,
        _ => SOCKET_FAMILY,
    }
}

/// Whether libfabric reads the value of one of its switches as false.
pub(super) fn is_off(value: &str) -> bool {
    let mut words = ["0", "false", "no", "off"].into_iter();
    words.any(|word| value.eq_ignore_ascii_case(word))
}

impl NcclVariable {
    /// A sentence that says why the variable is ignored. `None` if it is obeyed.
    pub fn complaint(&self) -> Option<String> {
        let why = self.ignored.as_ref()?;
        Some(format!("{}={} is ignored: {why}", self.name, self.value))
    }
}

impl Rule {
    fn new(variable: &'static str, value: String) -> Self {
        let list = |filter: Option<_>| filter.map_or(Effect::None, Effect::List);
        let effect = match variable {
            DEVICES => list(DeviceFilter::parse(&value)),
            // libfabric offers loopback beside this interface in some versions, which would turn
            // a misspelt name into a job that cannot leave its host.
            TCP_IFACE => list(DeviceFilter::parse_as_nccl(&format!("={value}"))),
            EXCLUDE_TCP_IF => list(DeviceFilter::parse_as_nccl(&format!("^={value}"))),
            SOCKET_FAMILY | IB_ADDR_FAMILY => match value.to_ascii_uppercase().as_str() {
                "AF_INET" => Effect::Ipv6(false),
                "AF_INET6" => Effect::Ipv6(true),
                _ => Effect::None,
            },
            _ => list(DeviceFilter::parse_as_nccl(&value)),
        };
        Self {
            variable,
            value,
            effect,
        }
    }

    fn is_foreign(&self) -> bool {
        ![DEVICES, TCP_IFACE].contains(&self.variable)
    }

    fn concerns(&self, provider: &Provider) -> bool {
        match self.variable {
            DEVICES => true,
            IB_HCA | IB_ADDR_FAMILY => provider.family == Family::Verbs,
            TCP_IFACE => provider.family == Family::Tcp,
            _ => provider.uses_interfaces(),
        }
    }

    fn list(&self) -> Option<&DeviceFilter> {
        match &self.effect {
            Effect::List(list) => Some(list),
            _ => None,
        }
    }
}

impl Policy {
    /// `lookup` gives a variable's value. An empty one counts as unset.
    pub fn new(values: &Values, lookup: impl Fn(&str) -> Option<String>) -> Self {
        let read = |name| {
            let given = lookup(name)?;
            Some(unwrapped(&given).to_owned()).filter(|text| !text.is_empty())
        };
        let variables = [
            TCP_IFACE,
            SOCKET_IFNAME,
            EXCLUDE_TCP_IF,
            SOCKET_FAMILY,
            IB_HCA,
            IB_ADDR_FAMILY,
        ];
        let ours = values.devices.clone().map(|list| Rule::new(DEVICES, list));
        let theirs = variables.map(|name| read(name).map(|value| Rule::new(name, value)));
        let visible_providers = read("FI_PROVIDER");
        let mut providers = values.provider.iter().chain(&visible_providers);
        Self {
            wants_shm: providers.any(|name| name.eq_ignore_ascii_case("shm")),
            shuns_efa_rdma: read("FI_EFA_USE_DEVICE_RDMA").is_some_and(|value| is_off(&value)),
            visible_providers,
            rules: ours
                .into_iter()
                .chain(theirs.into_iter().flatten())
                .collect(),
        }
    }

    /// `FI_TCP_IFACE`.
    pub fn tcp_interface(&self) -> Option<&str> {
        let rule = self.rules.iter().find(|rule| rule.variable == TCP_IFACE);
        rule.map(|rule| rule.value.as_str())
    }

    /// Why `rule` has no effect on the devices of `provider`.
    fn why_ignored(&self, rule: &Rule, provider: &Provider) -> Option<String> {
        let overrides = |other: &&Rule| !other.is_foreign() && other.concerns(provider);
        match rule.effect {
            _ if !rule.concerns(provider) => Some(format!("it does not concern {provider}")),
            Effect::None if [SOCKET_FAMILY, IB_ADDR_FAMILY].contains(&rule.variable) => {
                Some("it is neither AF_INET nor AF_INET6".into())
            }
            Effect::None => Some("it names no device".into()),
            Effect::List(_) if rule.is_foreign() => {
                let winner = self.rules.iter().find(overrides)?;
                Some(format!("{} overrides it", winner.variable))
            }
            _ => None,
        }
    }

    /// The rules that apply to the devices of `provider`.
    pub fn rules_for(&self, provider: &Provider) -> impl Iterator<Item = &Rule> {
        let rules = self.rules.iter();
        rules.filter(|rule| self.why_ignored(rule, provider).is_none())
    }

    /// The first variable whose list leaves `candidate` out, given the names of all devices.
    pub fn excluded_by(&self, candidate: &Candidate, present: &[String]) -> Option<&'static str> {
        let excludes = |rule: &&Rule| {
            // NCCL compares the ports of RDMA devices only.
            let has_ports = [DEVICES, IB_HCA].contains(&rule.variable);
            let port = has_ports.then_some(candidate.hardware.port);
            (rule.list()).is_some_and(|list| !list.admits(&candidate.name, port, present))
        };
        let rule = self.rules_for(&candidate.provider).find(excludes);
        rule.map(|rule| rule.variable)
    }

    /// Whether some list says which devices of `provider` to use, and not just which to avoid.
    pub fn is_explicit(&self, provider: &Provider) -> bool {
        let mut lists = self.rules_for(provider).filter_map(Rule::list);
        lists.any(DeviceFilter::includes)
    }

    /// Whether a list that says which devices to use covers the interface `name`.
    pub fn asks_for(&self, provider: &Provider, name: &str) -> bool {
        let mut lists = self.rules_for(provider).filter_map(Rule::list);
        lists.any(|list| list.includes() && list.admits(name, None, &[]))
    }

    /// Whether our own variable or libfabric's says which devices to use. Such a list is followed
    /// whatever NCCL was told.
    pub fn insists(&self, provider: &Provider) -> bool {
        let own = self.rules_for(provider).filter(|rule| !rule.is_foreign());
        own.filter_map(Rule::list).any(DeviceFilter::includes)
    }

    /// Whether a list has the whole name of `candidate`.
    pub fn spells_out(&self, candidate: &Candidate) -> bool {
        let mut lists = self.rules_for(&candidate.provider).filter_map(Rule::list);
        lists.any(|list| list.spells_out(&candidate.name))
    }

    /// Whether `NCCL_SOCKET_FAMILY` allows the address of `candidate`.
    pub fn allows_address(&self, candidate: &Candidate) -> bool {
        let provider = &candidate.provider;
        // `NCCL_IB_ADDR_FAMILY` is only a preference, to NCCL too.
        let demanded = self
            .wants_ipv6(provider)
            .filter(|_| provider.uses_interfaces());
        let both = demanded.zip(candidate.address);
        both.is_none_or(|(wants_ipv6, address)| address.is_ipv6() == wants_ipv6)
    }

    /// Which address family the user wants for `provider`, if any.
    pub fn wants_ipv6(&self, provider: &Provider) -> Option<bool> {
        self.rules_for(provider).find_map(|rule| match rule.effect {
            Effect::Ipv6(wanted) => Some(wanted),
            _ => None,
        })
    }

    /// The warnings about values that would apply to `provider`, and cannot be understood.
    pub fn complaints(&self, provider: &Provider) -> impl Iterator<Item = String> {
        let is_bad = |rule: &&Rule| matches!(rule.effect, Effect::None) && rule.concerns(provider);
        let bad = self.rules.iter().filter(is_bad);
        bad.filter_map(|rule| self.describe(rule, provider).complaint())
    }

    /// What becomes of NCCL's and aws-ofi-nccl's variables when `provider` is used.
    #[cfg_attr(
        not(feature = "nccl"),
        allow(dead_code, reason = "only the plugin and the command show it")
    )]
    pub fn foreign_variables(&self, provider: &Provider) -> Vec<NcclVariable> {
        let foreign = self.rules.iter().filter(|rule| rule.is_foreign());
        foreign.map(|rule| self.describe(rule, provider)).collect()
    }

    fn describe(&self, rule: &Rule, provider: &Provider) -> NcclVariable {
        NcclVariable {
            name: rule.variable.into(),
            value: rule.value.clone(),
            ignored: self.why_ignored(rule, provider),
        }
    }
}
