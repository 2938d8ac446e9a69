//! A network device, as one provider offers it.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use super::discovery;
use super::gpu_reach::{self, Reach};
use super::info::Info;
use super::interface::MemoryKind;
use super::objects::Objects;
use super::selection::Candidate;
use super::sysfs::Hardware;
use crate::config::Config;
use crate::error::{Error, Result};

/// A network device that an engine can be opened on. Cloning is cheap.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    candidate: Candidate,
    info: Info,
    trial: OnceLock<Result<Trial>>,
}

/// What can only be learnt by opening a trial endpoint on the device.
#[derive(Clone)]
#[cfg_attr(
    not(feature = "nccl"),
    allow(dead_code, reason = "partly for the plugin")
)]
struct Trial {
    /// How GPU memory is registered, or why it cannot be.
    gpu: Result<Reach, String>,
    promises_order: bool,
    emulates_writes: bool,
}

impl Device {
    /// The devices that the settings choose, the best first. They share one provider, and there
    /// is at least one.
    ///
    /// By default RDMA providers come before tcp, and tunnels, container bridges, loopback and
    /// `shm` are left out while any other device exists. So is a device on which no endpoint
    /// opens. Unless `config` lists devices, `NCCL_SOCKET_IFNAME` and `NCCL_IB_HCA` are obeyed.
    ///
    /// # Errors
    /// [`ErrorKind::NoDevice`](crate::ErrorKind::NoDevice) lists the providers or devices that
    /// do exist.
    pub fn discover(config: &Config) -> Result<Vec<Device>> {
        discovery::discover(config.values()?)
    }

    pub(super) fn new(candidate: Candidate, info: Info) -> Self {
        Self(Arc::new(Inner {
            candidate,
            info,
            trial: OnceLock::new(),
        }))
    }

    /// The kernel's name for the device, such as `eth0` or `mlx5_0`. No two discovered devices
    /// share a name.
    pub fn name(&self) -> &str {
        &self.0.candidate.name
    }

    /// The libfabric provider, such as `tcp` or `verbs;ofi_rxm`.
    pub fn provider(&self) -> &str {
        &self.0.candidate.provider.name
    }

    /// The sysfs folder of the device's PCI function, with every link resolved. Virtual devices
    /// have none.
    pub fn pci_path(&self) -> Option<&Path> {
        self.0.candidate.hardware.pci_path.as_deref()
    }

    /// The device's node GUID or MAC address, or a number made from its name if it has neither.
    pub fn guid(&self) -> u64 {
        self.0.candidate.hardware.guid
    }

    /// The device's port on the NIC, counted from 1.
    pub fn port(&self) -> u32 {
        self.0.candidate.hardware.port
    }

    /// The link's speed in Mbit/s, if it is known.
    pub fn speed_mbps(&self) -> Option<u64> {
        self.0.candidate.hardware.speed_mbps
    }

    /// Whether memory of this kind can be registered. The fields of
    /// [`MemoryKind::DmaBuf`] do not matter here.
    pub fn supports(&self, kind: MemoryKind) -> bool {
        match kind {
            MemoryKind::Host => true,
            MemoryKind::Cuda => self.gpu().is_ok(),
            MemoryKind::DmaBuf { .. } => self.gpu().is_ok_and(|reach| reach.offers_dma_bufs),
        }
    }

    fn gpu(&self) -> Result<Reach, String> {
        if !self.0.info.offers_device_memory() {
            return Err(gpu_reach::not_offered(&self.0.candidate.provider));
        }
        let trial = self.run_trial().as_ref();
        trial.map_err(Error::to_string)?.gpu.clone()
    }

    /// Fails if no endpoint opens on the device.
    pub(super) fn try_open(&self) -> Result<()> {
        self.run_trial().clone().map(drop)
    }

    /// Spares this device a trial endpoint, by taking the results of `twin`, a NIC of the same
    /// model.
    pub(super) fn copy_trial(&self, twin: &Self) {
        self.0.trial.get_or_init(|| twin.run_trial().clone());
    }

    fn run_trial(&self) -> &Result<Trial> {
        self.0.trial.get_or_init(|| {
            let objects = Objects::open(&self.0.info)?;
            Ok(Trial {
                gpu: objects.gpu.clone(),
                promises_order: objects.promises_order,
                emulates_writes: objects.reported().emulates_writes,
            })
        })
    }

    pub(super) fn candidate(&self) -> &Candidate {
        &self.0.candidate
    }

    pub(super) fn hardware(&self) -> &Hardware {
        &self.0.candidate.hardware
    }

    pub(super) fn info(&self) -> &Info {
        &self.0.info
    }
}

/// What only the NCCL plugin asks.
#[cfg(feature = "nccl")]
impl Device {
    /// Why GPU memory cannot be registered, as a clause.
    pub(crate) fn why_no_gpu_memory(&self) -> Option<String> {
        self.gpu().err()
    }

    /// Why each aligned 128 bytes of a write may become visible out of order, as a clause.
    pub(crate) fn why_no_write_order(&self) -> Option<String> {
        let provider = &self.0.candidate.provider;
        let trial = (provider.is_rdma()).then(|| self.run_trial().as_ref().ok());
        let platform = super::Platform::of_this_host();
        match trial.flatten() {
            // EFA's promise is about the NIC's own writes.
            Some(trial) if trial.emulates_writes => {
                Some(format!("{provider} emulates writes on this NIC"))
            }
            Some(trial) if trial.promises_order => None,
            _ if platform.is_some_and(|it| it.orders(provider)) => None,
            _ => Some(format!("{provider} promises no order within a write")),
        }
    }

    /// The same device, whose endpoints take host memory only.
    pub(crate) fn for_host_memory(&self) -> Result<Self> {
        self.changed(Info::forgo_device_memory)
    }

    /// The same device, whose endpoints send in `class`.
    pub(crate) fn in_class(&self, class: super::TrafficClass) -> Result<Self> {
        self.changed(|info| info.set_traffic_class(class))
    }

    fn changed(&self, change: impl FnOnce(&mut Info)) -> Result<Self> {
        let mut info = self.0.info.duplicate()?;
        change(&mut info);
        Ok(Self(Arc::new(Inner {
            candidate: self.0.candidate.clone(),
            info,
            trial: self.0.trial.clone(),
        })))
    }

    /// Makes now the calls to the GPU's driver that opening this many endpoints would otherwise
    /// make later, when they could deadlock with NCCL.
    pub(crate) fn prepare(&self, endpoints: usize) -> Result<()> {
        super::domain::open_ahead(&self.0.info, endpoints)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("name", &self.name())
            .field("provider", &self.provider())
            .finish_non_exhaustive()
    }
}
