//! Says what discovery passed over and why, as errors, warnings and a list.

use std::env;

use super::{PREFERRED, PassedOver, Search};
use crate::config::misread_variables;
use crate::error::{Error, ErrorKind};
use crate::fabric::info::{Info, libfabric_version};
use crate::fabric::limits::Shortage;
use crate::fabric::provider::{EFA_DIRECT, Family, Provider};

/// Every device that [`Device::discover`](crate::Device::discover) leaves out, under every
/// provider.
#[cfg(feature = "cli")]
pub fn passed_over(config: &crate::Config) -> crate::Result<Vec<PassedOver>> {
    let mut search = Search::new(config.values()?);
    let devices = search.run();
    let chosen = devices.first().map(crate::Device::provider);
    let mut entries = search.passed_over.clone();
    for provider in Info::providers() {
        let name = Some(provider.name.as_str());
        if name == chosen || entries.iter().any(|it| it.provider.as_deref() == name) {
            continue;
        }
        let reason = match (&search.values.provider, chosen) {
            (Some(wanted), _) => format!("FABWIRE_PROVIDER is {wanted}"),
            _ if provider.family == Family::Shm => "it cannot leave this host".into(),
            (None, Some(chosen)) => format!("{chosen} is preferred"),
            (None, None) => "FABWIRE_PROVIDER does not ask for it".into(),
        };
        let offers = search.offers(&provider);
        let names = distinct(offers.iter().map(|device| device.name().to_owned()));
        entries.extend(names.into_iter().map(|name| PassedOver {
            provider: Some(provider.name.clone()),
            name,
            reason: reason.clone(),
            is_failure: false,
        }));
    }
    for name in search.sysfs.rdma_devices() {
        let is_listed = entries.iter().any(|entry| entry.name == name);
        if !is_listed && devices.iter().all(|device| device.name() != name) {
            entries.push(PassedOver {
                provider: None,
                reason: search.why_not(&name),
                name,
                is_failure: false,
            });
        }
    }
    Ok(entries)
}

fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}

/// Writes names and reasons as `a, b (reason), c (other reason)`.
fn with_reasons<'a>(entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let entries = distinct(entries);
    let runs = entries.chunk_by(|one, other| one.1 == other.1).map(|run| {
        let names: Vec<_> = run.iter().map(|(name, _)| *name).collect();
        format!("{} ({})", names.join(", "), run[0].1)
    });
    runs.collect::<Vec<_>>().join(", ")
}

/// libfabric's variables that are set, except those that discovery understands. Many can silently
/// hide a provider, such as a queue size or a device name that the provider does not have.
fn libfabric_variables() -> Option<String> {
    let misread = misread_variables();
    let set = env::vars_os().filter_map(|(name, value)| {
        let (name, value) = (name.into_string().ok()?, value.to_string_lossy());
        let fault = (misread.iter().find(|it| it.name == name)).map(|it| match it.meant {
            None => "empty, so unset it",
            Some(_) => "libfabric reads the white space and quotes too",
        });
        let is_understood = ["FI_PROVIDER", "FI_TCP_IFACE"].contains(&name.as_str());
        match fault {
            _ if !name.starts_with("FI_") || name.starts_with("FI_LOG_") => None,
            Some(fault) => Some(format!("{name}={value:?} ({fault})")),
            None => (!is_understood).then(|| format!("{name}={value}")),
        }
    });
    let set = set.collect::<Vec<_>>().join(" ");
    (!set.is_empty()).then_some(set)
}

impl PassedOver {
    fn name_and_reason(&self) -> (&str, &str) {
        (&self.name, &self.reason)
    }
}

impl Search<'_> {
    pub(super) fn nothing_found(&self) -> Error {
        let wanted = self.values.provider.as_deref();
        let is_about_tcp = wanted.is_none_or(|name| Provider::new(name).family == Family::Tcp);
        let interfaces = self.sysfs.interfaces();
        let is_absent = |name: &&str| {
            let mut known = interfaces
                .iter()
                .chain(self.passed_over.iter().map(|it| &it.name));
            is_about_tcp && !known.any(|it| it == name)
        };
        let mut message = if let Some(name) = self.policy.tcp_interface().filter(is_absent) {
            let interfaces = interfaces.join(", ");
            format!("FI_TCP_IFACE={name} names no interface. This host has: {interfaces}")
        } else if self.passed_over.is_empty() {
            self.nothing_offered()
        } else {
            self.nothing_usable()
        };
        let wants_shm = wanted.map_or(self.policy.wants_shm, |name| {
            Provider::new(name).family == Family::Shm
        });
        // SAFETY: the call has no precondition.
        let processors = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize;
        // shm hides itself unless there is room for an endpoint on each processor.
        if let Some(shortage) = Shortage::of_shared_memory(processors).filter(|_| wants_shm) {
            message += &format!(". {}", shortage.advice());
        }
        if let Some(visible) = &self.policy.visible_providers {
            // FI_PROVIDER does not know efa-direct, which is a fabric of the provider efa.
            let known = PREFERRED.into_iter().filter(|name| *name != EFA_DIRECT);
            let known = known.collect::<Vec<_>>().join(", ");
            message += &format!(
                ". FI_PROVIDER={visible} hides every other provider; fabwire knows {known} and shm"
            );
        }
        if let Some(variables) = libfabric_variables() {
            message += &format!(". libfabric may be hiding providers or devices for {variables}");
        }
        Error::new(ErrorKind::NoDevice, message)
    }

    fn nothing_usable(&self) -> String {
        let providers = self
            .passed_over
            .iter()
            .filter_map(|it| it.provider.as_deref());
        let providers: Vec<_> = providers.map(Provider::new).collect();
        let rules = providers.iter().flat_map(|it| self.policy.rules_for(it));
        let settings = distinct(rules.map(|rule| format!("{}={}", rule.variable, rule.value)));
        let with = if settings.is_empty() { "" } else { " with " };
        let idle = match providers.iter().find(|it| it.uses_interfaces()) {
            Some(provider) => self.wanted_and_not_offered(provider),
            None => Vec::new(),
        };
        let idle = idle.iter().map(|(name, why)| (name.as_str(), *why));
        let offered = self.passed_over.iter().map(PassedOver::name_and_reason);
        let devices = with_reasons(idle.chain(offered));
        format!(
            "no device is usable{with}{}. There are: {devices}",
            settings.join(" and ")
        )
    }

    /// The interfaces that a device list asks for and libfabric does not offer, each with the
    /// reason.
    fn wanted_and_not_offered(&self, provider: &Provider) -> Vec<(String, &'static str)> {
        let mut names = self.sysfs.interfaces();
        names.retain(|name| {
            self.policy.asks_for(provider, name)
                && self.passed_over.iter().all(|entry| entry.name != *name)
        });
        let explain = |name: String| match self.sysfs.hardware(&name).is_down {
            true => (name, "its link is down"),
            false if self.policy.tcp_interface().is_some_and(|it| it != name) => {
                (name, "FI_TCP_IFACE hides it")
            }
            false => (name, "it has no IP address"),
        };
        names.into_iter().map(explain).collect()
    }

    fn nothing_offered(&self) -> String {
        let (major, minor) = libfabric_version();
        let mut usable = Info::providers();
        usable.retain(|provider| !Info::query(provider).is_empty());
        let usable = Vec::from_iter(usable.into_iter().map(|provider| provider.name)).join(", ");
        let usable = if usable.is_empty() { "none" } else { &usable };
        let what =
            (self.values.provider.as_ref()).map(|name| format!(" for the provider {name:?}"));
        format!(
            "libfabric {major}.{minor} has no usable device{}. Providers that have one: {usable}",
            what.unwrap_or_default()
        )
    }

    /// What the user should know although the devices `chosen`, of `provider`, can be used.
    pub(super) fn warnings(&self, provider: &Provider, chosen: &[&str]) -> Vec<String> {
        let mut warnings: Vec<_> = self.policy.complaints(provider).collect();
        let idle_rdma = match provider.family {
            Family::Tcp => self.sysfs.rdma_devices(),
            _ => Vec::new(),
        };
        if !idle_rdma.is_empty() {
            let reasons: Vec<_> = idle_rdma.iter().map(|name| self.why_not(name)).collect();
            let idle = (idle_rdma.iter().zip(&reasons)).map(|(name, why)| (&**name, &**why));
            let idle = with_reasons(idle);
            warnings.push(format!(
                "using {provider}, although this host has RDMA hardware: {idle}"
            ));
        }
        let failed = self.passed_over.iter().filter(|entry| {
            entry.is_failure && !chosen.contains(&&*entry.name) && !idle_rdma.contains(&entry.name)
        });
        let failed = with_reasons(failed.map(PassedOver::name_and_reason));
        warnings.extend((!failed.is_empty()).then(|| format!("not using {failed}")));
        warnings
    }

    /// Why an RDMA device that the kernel knows is not used.
    fn why_not(&self, device: &str) -> String {
        if let Some(entry) = self.passed_over.iter().rfind(|entry| entry.name == device) {
            entry.reason.clone()
        } else if let Some(wanted) = &self.values.provider {
            format!("FABWIRE_PROVIDER is {wanted}")
        } else if let Some(visible) = &self.policy.visible_providers {
            format!("FI_PROVIDER is {visible}")
        } else if self.sysfs.hardware(device).is_down {
            "its link is down".into()
        } else {
            let variables = libfabric_variables().map(|set| format!(". It may be hidden by {set}"));
            format!(
                "libfabric does not offer it: check that libfabric was built with its provider, \
                 that /dev/infiniband is accessible, and for verbs that its interface has an IP \
                 address{}",
                variables.unwrap_or_default()
            )
        }
    }
}
