//! Finds the provider and the devices to use.

mod explain;
#[cfg(test)]
mod tests;

use std::env;
use std::sync::Once;

#[cfg(feature = "cli")]
pub use explain::passed_over;

use super::device::Device;
use super::info::{Info, libfabric_version};
use super::limits::{DESCRIPTORS_FOR_AN_ENDPOINT, require_descriptors};
use super::policy::Policy;
use super::provider::{EFA_DIRECT, Family, Provider};
use super::selection::{Candidate, Objection, Selection};
use super::socket;
use super::sysfs::Sysfs;
use crate::config::Values;
use crate::error::{Error, ErrorKind, Result};

/// Tried in this order. Any other provider is used only by name, or when these offer nothing.
const PREFERRED: [&str; 5] = [EFA_DIRECT, "efa", "cxi", "verbs;ofi_rxm", "tcp"];

/// The dynamic linker loads an older libfabric without complaint, and Ubuntu 22.04 has 1.11.
const OLDEST_LIBFABRIC: (u32, u32) = (1, 17);

/// Before this libfabric, efa-direct does not say whether a write uses up a receive, and so is
/// used only by name.
const FIRST_SOUND_EFA_DIRECT: (u32, u32) = (2, 4);

/// A device that is not used.
#[derive(Clone, Debug)]
pub struct PassedOver {
    /// The provider that offers the device, if any does.
    pub provider: Option<String>,
    /// The kernel's name for the device.
    pub name: String,
    /// Why the device is not used, as a clause.
    pub reason: String,
    /// Whether the device was wanted, and failed.
    is_failure: bool,
}

struct Search<'a> {
    values: &'a Values,
    policy: Policy,
    sysfs: Sysfs,
    passed_over: Vec<PassedOver>,
}

pub(super) fn discover(values: &Values) -> Result<Vec<Device>> {
    static WARNED: Once = Once::new();
    require_supported(libfabric_version())?;
    // When descriptors are short, providers list fewer devices and give no error.
    require_descriptors(DESCRIPTORS_FOR_AN_ENDPOINT, "look for network devices")?;
    let mut search = Search::new(values);
    let devices = search.run();
    if devices.is_empty() {
        return Err(search.nothing_found());
    }
    let names: Vec<_> = devices.iter().map(Device::name).collect();
    let warnings = search.warnings(&Provider::new(devices[0].provider()), &names);
    if !warnings.is_empty() {
        WARNED.call_once(|| warnings.iter().for_each(|warning| log::warn!("{warning}")));
    }
    Ok(devices)
}

fn require_supported(libfabric: (u32, u32)) -> Result<()> {
    if libfabric >= OLDEST_LIBFABRIC {
        return Ok(());
    }
    let [loaded, oldest] = [libfabric, OLDEST_LIBFABRIC].map(|it| format!("{}.{}", it.0, it.1));
    let message = format!(
        "the libfabric that was loaded is {loaded}, and fabwire needs {oldest} or newer. Install \
         one, such as conda-forge's or that of AWS's EFA installer, and put its folder first on \
         LD_LIBRARY_PATH"
    );
    Err(Error::new(ErrorKind::NoDevice, message))
}

/// Whether `config` leads to an RDMA device.
#[cfg(feature = "cli")]
pub fn chooses_rdma(config: &crate::Config) -> bool {
    let devices = Device::discover(config);
    devices.is_ok_and(|devices| devices[0].candidate().provider.is_rdma())
}

/// The variables of NCCL and aws-ofi-nccl that are set and choose devices, and whether they are
/// obeyed when `provider` is used.
#[cfg(feature = "nccl")]
pub(crate) fn device_variables(values: &Values, provider: &str) -> Vec<super::NcclVariable> {
    let policy = Search::new(values).policy;
    policy.foreign_variables(&Provider::new(provider))
}

impl<'a> Search<'a> {
    fn new(values: &'a Values) -> Self {
        let lookup = |name: &str| Some(env::var_os(name)?.to_string_lossy().into_owned());
        Self {
            values,
            policy: Policy::new(values, lookup),
            sysfs: Sysfs::at("/sys"),
            passed_over: Vec::new(),
        }
    }

    fn run(&mut self) -> Vec<Device> {
        if let Some(name) = &self.values.provider {
            return self.first_with_devices([Provider::new(name)]);
        }
        let mut preferred = PREFERRED.to_vec();
        if libfabric_version() < FIRST_SOUND_EFA_DIRECT || self.policy.shuns_efa_rdma {
            preferred.retain(|name| *name != EFA_DIRECT);
        }
        let devices = self.first_with_devices(preferred.into_iter().map(Provider::new));
        if !devices.is_empty() {
            return devices;
        }

        let mut others = Info::providers();
        others.retain(|provider| !PREFERRED.contains(&provider.name.as_str()));
        others.sort_by_key(|provider| provider.family == Family::Shm);
        let was_restricted = !self.passed_over.is_empty() || self.policy.tcp_interface().is_some();
        if !was_restricted || self.policy.wants_shm {
            return self.first_with_devices(others);
        }
        // A setting that matches no device is an error, and no reason to try a worse provider,
        // unless it names a device that only such a provider has.
        let is_new = |device: &Device| {
            let mut known = self.passed_over.iter().map(|entry| &entry.name);
            self.policy.spells_out(device.candidate())
                && !known.any(|name| name == device.name())
                && !self.sysfs.interfaces().iter().any(|it| it == device.name())
        };
        others.retain(|provider| self.offers(provider).iter().any(is_new));
        self.first_with_devices(others)
    }

    fn first_with_devices(&mut self, providers: impl IntoIterator<Item = Provider>) -> Vec<Device> {
        for provider in providers {
            let offers = self.offers(&provider).into_iter();
            let offers = offers.map(|device| (device.candidate().clone(), device));
            let selection = Selection::new(&self.policy, offers.collect(), opener());
            for (candidate, objection) in selection.passed_over {
                self.pass_over(&candidate, objection);
            }
            if !selection.chosen.is_empty() {
                return selection
                    .chosen
                    .into_iter()
                    .map(|(_, device)| device)
                    .collect();
            }
        }
        Vec::new()
    }

    /// One entry for each address of each device.
    fn offers(&self, provider: &Provider) -> Vec<Device> {
        let describe = |info: Info| {
            let name = info.device_name();
            let mut hardware = self.sysfs.hardware(&name);
            hardware.speed_mbps = hardware.speed_mbps.or(info.speed_mbps());
            let candidate = Candidate {
                name,
                provider: info.provider(),
                address: info.socket_address().map(|address| address.ip()),
                hardware,
            };
            Device::new(candidate, info)
        };
        Info::query(provider).into_iter().map(describe).collect()
    }

    fn pass_over(&mut self, candidate: &Candidate, objection: Objection) {
        self.passed_over.push(PassedOver {
            provider: Some(candidate.provider.name.clone()),
            name: candidate.name.clone(),
            reason: objection.reason,
            is_failure: objection.is_failure,
        });
    }
}

/// Makes a function that tells, as cheaply as it can, whether an endpoint opens on a device. Call
/// it for the devices of one provider.
fn opener() -> impl FnMut(&Device) -> Result<(), String> {
    let mut opened: Vec<Device> = Vec::new();
    move |device| {
        let is_alike = |other: &&Device| other.hardware().model == device.hardware().model;
        match (
            device.candidate().provider.family,
            opened.iter().find(is_alike),
        ) {
            // Only the address can be at fault: an IPv6 address cannot be bound until duplicate
            // address detection has passed.
            (Family::Tcp, _) => (device.info().socket_address()).map_or(Ok(()), socket::try_bind),
            // There is no other device to choose, and a trial would install signal handlers.
            (Family::Shm, _) => Ok(()),
            // A host has up to 32 such NICs, and none needs an IP address to be set up, so one
            // trial stands for all of a model.
            (Family::Efa | Family::Cxi, Some(twin)) => {
                device.copy_trial(twin);
                Ok(())
            }
            _ => {
                device.try_open().map_err(|error| error.to_string())?;
                opened.push(device.clone());
                Ok(())
            }
        }
    }
}
