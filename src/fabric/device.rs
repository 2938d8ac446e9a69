//! A network device, as one provider offers it.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use super::discovery;
use super::info::Info;
use super::interface::MemoryKind;
use super::objects::Objects;
use super::platform::Platform;
use super::provider::Family;
use super::selection::Candidate;
use super::sysfs::Hardware;
use crate::config::Config;
use crate::error::Result;

/// A network device that an engine can be opened on. Cloning is cheap.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    candidate: Candidate,
    info: Info,
    trial: OnceLock<Result<Trial>>,
}

/// What only an open endpoint can tell.
#[derive(Clone, Copy, Default)]
struct Trial {
    cuda: bool,
    dmabuf: bool,
    writes_in_order: bool,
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

    /// The kernel's name for it, such as `eth0` or `mlx5_0`. No two discovered devices share one.
    pub fn name(&self) -> &str {
        &self.0.candidate.name
    }

    /// The libfabric provider, such as `tcp` or `verbs;ofi_rxm`.
    pub fn provider(&self) -> &str {
        &self.0.candidate.provider.name
    }

    /// Its PCI function's folder in sysfs, with every link resolved. Virtual devices have none.
    pub fn pci_path(&self) -> Option<&Path> {
        self.0.candidate.hardware.pci_path.as_deref()
    }

    /// Its node GUID or MAC address, or a number made from its name if it has neither.
    pub fn guid(&self) -> u64 {
        self.0.candidate.hardware.guid
    }

    /// Its port on the NIC, counted from 1.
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
            _ if !self.0.info.offers_device_memory() => false,
            MemoryKind::Cuda => self.trial().cuda,
            MemoryKind::DmaBuf { .. } => self.trial().dmabuf,
        }
    }

    /// Whether each aligned 128 bytes of a write become visible in order, as LL128 needs. The
    /// user's `setting` counts first, then what the provider reports or the platform is known for.
    #[cfg_attr(
        not(feature = "nccl"),
        allow(dead_code, reason = "only the plugin asks")
    )]
    pub(crate) fn writes_in_order(&self, setting: Option<bool>) -> bool {
        let family = self.0.candidate.provider.family;
        setting.unwrap_or_else(|| {
            matches!(family, Family::Efa | Family::Verbs) && self.trial().writes_in_order
        })
    }

    /// Fails if no endpoint opens on it.
    pub(super) fn try_open(&self) -> Result<()> {
        self.run_trial().clone().map(drop)
    }

    /// Spares this device a trial endpoint: it can do what `twin`, a NIC of its model, can.
    pub(super) fn copy_trial(&self, twin: &Self) {
        self.0.trial.get_or_init(|| twin.run_trial().clone());
    }

    fn trial(&self) -> Trial {
        self.run_trial().clone().unwrap_or_default()
    }

    fn run_trial(&self) -> &Result<Trial> {
        self.0.trial.get_or_init(|| {
            let objects = Objects::open(&self.0.info)?;
            let capabilities = objects.provider.capabilities(objects.reported());
            Ok(Trial {
                cuda: capabilities.cuda,
                dmabuf: capabilities.dmabuf,
                writes_in_order: objects.writes_in_order
                    || Platform::of_this_host().is_some_and(|it| it.orders(&objects.provider)),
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

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("name", &self.name())
            .field("provider", &self.provider())
            .finish_non_exhaustive()
    }
}
