//! Finds the provider to use, and explains what was passed over.

use std::env;
use std::sync::Once;

use super::device::Device;
use super::failure::{DESCRIPTORS_FOR_AN_ENDPOINT, require_descriptors};
use super::info::{Info, libfabric_version};
use super::provider::{Family, Provider};
use super::selection::{Candidate, Policy, Selection};
use super::sysfs::Sysfs;
use crate::config::{DeviceFilter, Values};
use crate::error::{Error, ErrorKind, Result};

/// Tried in this order. Any other provider is used only by name, or when these offer nothing.
const PREFERRED: [&str; 4] = ["efa", "cxi", "verbs;ofi_rxm", "tcp"];

/// A device that is not used.
#[derive(Clone, Debug)]
pub struct PassedOver {
    /// The provider that offers it, if any does.
    #[cfg_attr(
        not(feature = "cli"),
        allow(dead_code, reason = "only `fabwire info` shows it")
    )]
    pub provider: Option<String>,
    /// The kernel's name for it.
    pub name: String,
    /// Why not, as a clause.
    pub reason: String,
}

struct Search<'a> {
    values: &'a Values,
    policy: Policy<'a>,
    sysfs: Sysfs,
    /// `FI_PROVIDER`.
    visible: Option<String>,
    passed_over: Vec<PassedOver>,
}

pub(super) fn discover(values: &Values) -> Result<Vec<Device>> {
    static WARNED: Once = Once::new();
    // Short of descriptors, providers list fewer devices and give no error.
    require_descriptors(DESCRIPTORS_FOR_AN_ENDPOINT, "look for network devices")?;
    let mut search = Search::new(values);
    let devices = search.run();
    let best = devices.first().ok_or_else(|| search.nothing_found())?;
    if let Some(warning) = search.rdma_warning(best.provider()) {
        WARNED.call_once(|| log::warn!("{warning}"));
    }
    Ok(devices)
}

/// Every device that [`Device::discover`] leaves out, under every provider.
#[cfg(feature = "cli")]
pub fn passed_over(config: &crate::Config) -> Result<Vec<PassedOver>> {
    let mut search = Search::new(config.values()?);
    let devices = search.run();
    let chosen = devices.first().map(Device::provider);
    for provider in Info::providers() {
        let name = Some(provider.name.as_str());
        if name == chosen
            || search
                .passed_over
                .iter()
                .any(|p| p.provider.as_deref() == name)
        {
            continue;
        }
        let reason = match (&search.values.provider, chosen) {
            (Some(wanted), _) => format!("FABWIRE_PROVIDER is {wanted}"),
            _ if provider.family == Family::Shm => "it cannot leave this host".into(),
            (None, Some(chosen)) => format!("{chosen} is preferred"),
            (None, None) => "FABWIRE_PROVIDER does not ask for it".into(),
        };
        let selection = search.select(&provider);
        let chosen = selection.chosen.into_iter().map(|(candidate, _)| candidate);
        for candidate in chosen.chain(selection.passed_over.into_iter().map(|entry| entry.0)) {
            search.pass_over(candidate, &reason);
        }
    }
    for name in search.sysfs.rdma_devices() {
        let is_listed = search.passed_over.iter().any(|entry| entry.name == name);
        if !is_listed && devices.iter().all(|device| device.name() != name) {
            let reason = search.why_not(&name);
            let provider = None;
            search.passed_over.push(PassedOver {
                provider,
                name,
                reason,
            });
        }
    }
    Ok(search.passed_over)
}

impl<'a> Search<'a> {
    fn new(values: &'a Values) -> Self {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let visible = variable("FI_PROVIDER");
        let is_shm =
            |name: &Option<String>| name.as_ref().is_some_and(|n| n.eq_ignore_ascii_case("shm"));
        Self {
            policy: Policy {
                devices: values.devices.as_deref().and_then(DeviceFilter::parse),
                tcp_interface: variable("FI_TCP_IFACE"),
                wants_shm: is_shm(&values.provider) || is_shm(&visible),
            },
            values,
            sysfs: Sysfs::at("/sys"),
            visible,
            passed_over: Vec::new(),
        }
    }

    fn run(&mut self) -> Vec<Device> {
        if let Some(name) = &self.values.provider {
            return self.first_with_devices([Provider::new(name)]);
        }
        let devices = self.first_with_devices(PREFERRED.map(Provider::new));
        // A setting that matches no device is an error, and no reason to try a worse provider.
        let was_restricted = !self.passed_over.is_empty() || self.policy.tcp_interface.is_some();
        if !devices.is_empty() || was_restricted && !self.policy.wants_shm {
            return devices;
        }
        let mut others = Info::providers();
        others.sort_by_key(|provider| provider.family == Family::Shm);
        self.first_with_devices(others)
    }

    fn first_with_devices(&mut self, providers: impl IntoIterator<Item = Provider>) -> Vec<Device> {
        for provider in providers {
            let selection = self.select(&provider);
            for (candidate, reason) in selection.passed_over {
                self.pass_over(candidate, reason);
            }
            if !selection.chosen.is_empty() {
                let chosen = selection.chosen.into_iter();
                return chosen
                    .map(|(candidate, info)| Device::new(candidate, info))
                    .collect();
            }
        }
        Vec::new()
    }

    fn select(&self, provider: &Provider) -> Selection<Info> {
        let offers = Info::query(provider).into_iter().map(|info| {
            let name = info.device_name();
            let mut hardware = self.sysfs.hardware(&name);
            hardware.speed_mbps = hardware.speed_mbps.or(info.speed_mbps());
            let candidate = Candidate {
                name,
                provider: info.provider(),
                address: info.socket_address().map(|address| address.ip()),
                hardware,
            };
            (candidate, info)
        });
        self.policy.select(offers.collect())
    }

    fn pass_over(&mut self, candidate: Candidate, reason: &str) {
        self.passed_over.push(PassedOver {
            provider: Some(candidate.provider.name),
            name: candidate.name,
            reason: reason.to_owned(),
        });
    }

    fn nothing_found(&self) -> Error {
        let (major, minor) = libfabric_version();
        let wanted = self.values.provider.as_deref();
        let is_about_tcp = wanted.is_none_or(|name| Provider::new(name).family == Family::Tcp);
        let interfaces = self.sysfs.interfaces();
        let interface = self.policy.tcp_interface.as_ref().filter(|_| is_about_tcp);
        let mut message = if let Some(name) = interface.filter(|name| !interfaces.contains(name)) {
            let interfaces = interfaces.join(", ");
            format!("FI_TCP_IFACE={name} names no interface. This host has: {interfaces}")
        } else if !self.passed_over.is_empty() {
            let setting = self.values.devices.as_ref();
            let setting = setting.map(|list| format!(" with FABWIRE_DEVICES={list}"));
            let devices = self
                .passed_over
                .iter()
                .map(|d| format!("{} ({})", d.name, d.reason));
            let devices = devices.collect::<Vec<_>>().join(", ");
            format!(
                "no device is usable{}. There are: {devices}",
                setting.unwrap_or_default()
            )
        } else {
            let usable = Info::providers()
                .into_iter()
                .filter(|p| !Info::query(p).is_empty());
            let usable = usable
                .map(|provider| provider.name)
                .collect::<Vec<_>>()
                .join(", ");
            let usable = if usable.is_empty() { "none" } else { &usable };
            let what = wanted.map(|name| format!(" for the provider {name:?}"));
            format!(
                "libfabric {major}.{minor} has no usable device{}. Providers that have one: {usable}",
                what.unwrap_or_default()
            )
        };
        if let Some(visible) = &self.visible {
            let known = PREFERRED.join(", ");
            message += &format!(
                ". FI_PROVIDER={visible} hides every other provider; fabwire knows {known} and shm"
            );
        }
        Error::new(ErrorKind::NoDevice, message)
    }

    fn rdma_warning(&self, chosen: &str) -> Option<String> {
        if Provider::new(chosen).family != Family::Tcp {
            return None;
        }
        let idle = self.sysfs.rdma_devices().into_iter();
        let idle: Vec<_> = idle
            .map(|name| format!("{name} ({})", self.why_not(&name)))
            .collect();
        (!idle.is_empty()).then(|| {
            format!(
                "using {chosen}, although this host has RDMA hardware: {}",
                idle.join(", ")
            )
        })
    }

    /// Why an RDMA device that the kernel knows is not used.
    fn why_not(&self, device: &str) -> String {
        if let Some(entry) = self.passed_over.iter().find(|entry| entry.name == device) {
            entry.reason.clone()
        } else if let Some(wanted) = &self.values.provider {
            format!("FABWIRE_PROVIDER is {wanted}")
        } else if let Some(visible) = &self.visible {
            format!("FI_PROVIDER is {visible}")
        } else if self.sysfs.hardware(device).is_down {
            "its link is down".into()
        } else {
            "libfabric does not offer it: check that libfabric was built with its provider, that \
             /dev/infiniband is accessible, and for verbs that its interface has an IP address"
                .into()
        }
    }
}

#[cfg(test)]
mod tests;
