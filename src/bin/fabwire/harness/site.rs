//! The fabric that a rank measures, and the environment that leads its workers there.

use anyhow::Result;
use fabwire::internal::{chooses_rdma, config_values};
use fabwire::{Config, Device};
use serde::{Deserialize, Serialize};

use super::contender::Contender;
use super::cores::Allowance;
use super::worker::EFA_DIRECT;

const LOOPBACK: &str = "=lo";

/// What a rank has to measure with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    pub libfabric: String,
    pub provider: String,
    pub device: String,
    /// What a job would use, where `device` is loopback or shared memory.
    pub better_device: Option<String>,
    pub allowance: Allowance,
    /// Whether we chose loopback, the user having chosen nothing.
    on_loopback: bool,
    /// Whether an option or `FABWIRE_PROVIDER` named the provider.
    pub provider_is_named: bool,
}

impl Site {
    pub fn survey(provider: Option<&str>, is_local: bool) -> Result<Self> {
        let mut config = Config::from_env()?;
        if let Some(provider) = provider {
            config = config.provider(provider);
        }
        let is_chosen = config_values(&config)?.devices.is_some() || is_set("FI_TCP_IFACE");
        // An RDMA device is what its host's user wants measured. shm has no loopback device.
        let loopback = (is_local && !is_chosen && !chooses_rdma(&config))
            .then(|| Device::discover(&config.clone().devices(LOOPBACK)).ok())
            .flatten();
        let on_loopback = loopback.is_some();
        let devices = loopback.map_or_else(|| Device::discover(&config), Ok)?;
        let (major, minor) = fabwire::libfabric_version();
        Ok(Self {
            libfabric: format!("{major}.{minor}"),
            provider: devices[0].provider().to_owned(),
            device: devices[0].name().to_owned(),
            better_device: is_within_host(&devices[0]).then(best_device).flatten(),
            allowance: Allowance::of_this_process()?,
            on_loopback,
            provider_is_named: config_values(&config)?.provider.is_some(),
        })
    }

    /// The settings that lead an engine of this process to the same fabric.
    pub fn config(&self) -> Result<Config> {
        let config = Config::from_env()?.provider(&self.provider);
        Ok(match self.on_loopback {
            true => config.devices(LOOPBACK),
            false => config,
        })
    }

    /// What a contender's worker gets on top of our own environment. Later entries win.
    pub fn variables(&self, contender: &Contender) -> Vec<(String, String)> {
        let mut variables = Vec::new();
        let mut set = |name: &str, value: &str| variables.push((name.into(), value.into()));
        set("FABWIRE_PROVIDER", &self.provider);
        if self.on_loopback {
            set("FABWIRE_DEVICES", LOOPBACK);
        }
        match contender {
            Contender::Fabwire(variant) => {
                let limit = variant.eager_max_size.to_string();
                set("FABWIRE_EAGER_MAX_SIZE", &limit);
                if let Some(rails) = variant.rails {
                    set("FABWIRE_RAILS", &rails.to_string());
                }
            }
            Contender::Plugin(choice) => {
                let defaults = self.foreign_defaults().filter(|(name, _)| !is_set(name));
                defaults.for_each(|(name, value)| set(name, value));
                variables.extend_from_slice(&choice.variables);
            }
            Contender::Bare => {}
        }
        variables
    }

    /// Leads other plugins to the same fabric, as far as their settings are known.
    fn foreign_defaults(&self) -> impl Iterator<Item = (&str, &str)> {
        let loopback = [
            ("FI_TCP_IFACE", "lo"),
            ("NCCL_SOCKET_IFNAME", "lo"),
            // aws-ofi-nccl's own list holds lo too.
            ("OFI_NCCL_EXCLUDE_TCP_IF", "docker0"),
        ];
        let loopback = loopback.into_iter().filter(|_| self.device == "lo");
        let provider = match self.provider.as_str() {
            EFA_DIRECT => "efa",
            other => other,
        };
        loopback.chain([("FI_PROVIDER", provider)])
    }
}

fn is_within_host(device: &Device) -> bool {
    device.name() == "lo" || device.provider() == "shm"
}

/// What fabwire takes when no setting says otherwise, if that leads to other hosts.
fn best_device() -> Option<String> {
    let best = Device::discover(&Config::new()).ok()?.swap_remove(0);
    (!is_within_host(&best)).then(|| format!("{} ({})", best.name(), best.provider()))
}

fn is_set(name: &str) -> bool {
    fabwire::internal::variable(name).is_some()
}
