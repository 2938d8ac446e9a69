//! What fabwire would use on this host, and why. The fields are part of the JSON of
//! `fabwire info`, so they are only added to.

use serde::Serialize;

use crate::config::{Config, settings, variable};
use crate::error::Result;
use crate::fabric::{Device, MemoryKind, Platform, nic_groups, passed_over};
use crate::nccl::gpu_direct::GpuDirect;
use crate::nccl::launch_script::nccl_variables;

/// libfabric's own variables that change what it offers.
const LIBFABRIC_VARIABLES: [&str; 2] = ["FI_PROVIDER", "FI_TCP_IFACE"];

#[derive(Serialize)]
pub struct Host {
    pub platform: Option<&'static str>,
    pub provider: Option<String>,
    /// Why there is no usable device.
    pub error: Option<String>,
    pub devices: Vec<Usable>,
    pub nccl_devices: Vec<NcclDevice>,
    /// `None` without a usable device.
    pub gpu_direct: Option<GpuDirectOffer>,
    pub not_used: Vec<NotUsed>,
    pub settings: Vec<Setting>,
    pub nccl_variables: Vec<NcclVariable>,
}

#[derive(Serialize)]
pub struct Usable {
    pub name: String,
    pub provider: String,
    pub speed_mbps: Option<u64>,
    pub memory: Vec<&'static str>,
    pub port: u32,
    /// In hexadecimal: many readers of JSON would round a number of 64 bits.
    pub guid: String,
    pub pci_path: Option<String>,
}

/// A device as the plugin offers it to NCCL.
#[derive(Serialize)]
pub struct NcclDevice {
    pub rails: Vec<String>,
    pub speed_mbps: Option<u64>,
}

#[derive(Serialize)]
pub struct GpuDirectOffer {
    pub on: bool,
    /// Why it is not offered on every device.
    pub reason: Option<String>,
    /// Both, as the plugin's start-up line has them.
    #[serde(skip)]
    pub text: String,
}

#[derive(Serialize)]
pub struct NotUsed {
    pub name: String,
    pub provider: Option<String>,
    pub reason: String,
}

#[derive(Serialize)]
pub struct Setting {
    pub name: &'static str,
    pub value: String,
    pub source: String,
}

#[derive(Serialize)]
pub struct NcclVariable {
    pub name: String,
    pub value: String,
    pub obeyed: bool,
    /// Why it is not.
    pub reason: Option<String>,
}

impl Host {
    pub fn survey(config: &Config) -> Result<Self> {
        let (devices, error) = match Device::discover(config) {
            Ok(devices) => (devices, None),
            Err(error) => (Vec::new(), Some(error.to_string())),
        };
        let provider = devices.first().map(Device::provider);
        let nccl_devices = nic_groups(&devices, config.values()?.rails);
        let nccl_devices = nccl_devices.iter().map(|group| NcclDevice {
            rails: group.rails.iter().map(|it| it.name().into()).collect(),
            speed_mbps: Some(group.speed_mbps()).filter(|&speed| speed > 0),
        });
        let gpu_direct = GpuDirect::of(&devices, config)?;
        let not_used = passed_over(config)?.into_iter().map(|it| NotUsed {
            name: it.name,
            provider: it.provider,
            reason: it.reason,
        });
        // Whether a variable is obeyed depends on the provider.
        let variables = provider.map(|provider| nccl_variables(config, provider));
        let variables = variables.transpose()?.unwrap_or_default();
        for variable in &variables {
            let is_missed = provider.is_some_and(|provider| variable.is_missed_on(provider));
            if let Some(complaint) = variable.complaint().filter(|_| is_missed) {
                log::warn!("{complaint}");
            }
        }
        let variables = variables.into_iter().map(|it| NcclVariable {
            name: it.name,
            value: it.value,
            obeyed: it.ignored.is_none(),
            reason: it.ignored,
        });
        Ok(Self {
            platform: Platform::of_this_host().map(|platform| platform.name),
            provider: provider.map(String::from),
            error,
            devices: devices.iter().map(Usable::new).collect(),
            nccl_devices: nccl_devices.collect(),
            gpu_direct: provider.map(|_| GpuDirectOffer {
                on: gpu_direct.is_on(),
                reason: gpu_direct.reason(),
                text: gpu_direct.to_string(),
            }),
            not_used: not_used.collect(),
            settings: Setting::all(config),
            nccl_variables: variables.collect(),
        })
    }
}

impl Usable {
    fn new(device: &Device) -> Self {
        let kinds = [
            (MemoryKind::Host, "host"),
            (MemoryKind::Cuda, "CUDA"),
            (MemoryKind::DmaBuf { fd: -1, offset: 0 }, "dma-buf"),
        ];
        let memory = kinds.into_iter().filter(|&(kind, _)| device.supports(kind));
        Self {
            name: device.name().into(),
            provider: device.provider().into(),
            speed_mbps: device.speed_mbps(),
            memory: memory.map(|(_, name)| name).collect(),
            port: device.port(),
            guid: format!("{:#x}", device.guid()),
            pci_path: device.pci_path().map(|path| path.display().to_string()),
        }
    }
}

impl Setting {
    fn all(config: &Config) -> Vec<Self> {
        let ours = settings(config).map(|(name, value, source)| Self {
            name,
            value,
            source: source.to_string(),
        });
        let theirs = LIBFABRIC_VARIABLES.into_iter().filter_map(|name| {
            Some(Self {
                name,
                value: variable(name)?.to_string_lossy().into(),
                source: format!("${name}"),
            })
        });
        ours.chain(theirs).collect()
    }
}
