//! Safe owners of libfabric objects, discovery and provider quirks. The only caller of `fi_*`.

mod addresses;
#[cfg(feature = "cli")]
mod bare;
mod cuda;
mod device;
mod discovery;
mod efa;
mod endpoint;
mod failure;
mod info;
mod interface;
mod memory;
mod objects;
#[cfg_attr(
    not(feature = "cli"),
    allow(dead_code, reason = "partly for the plugin and the command")
)]
mod platform;
mod policy;
mod provider;
mod queue;
mod seats;
mod selection;
mod shm;
#[cfg(test)]
pub(crate) mod simulated;
mod socket;
mod sys;
mod sysfs;
#[cfg(test)]
mod tests;
#[cfg_attr(
    not(feature = "cli"),
    allow(dead_code, reason = "partly for the plugin and the command")
)]
mod topology;
mod universe;

#[cfg(feature = "cli")]
pub use bare::Bare;
pub use device::Device;
#[cfg(feature = "nccl")]
pub(crate) use discovery::device_variables;
#[cfg(feature = "cli")]
pub use discovery::{PassedOver, chooses_rdma, passed_over};
pub(crate) use endpoint::Endpoint;
pub use info::libfabric_version;
#[cfg(test)]
use interface::Descriptor;
pub use interface::{Access, MemoryKind};
pub(crate) use interface::{
    Capabilities, Completion, Context, Fabric, Local, MAX_WRITE_PARTS, Operation, PeerAddress,
    Posted, Registration, Remote, Rights, Signal, Suspect,
};
#[cfg(feature = "nccl")]
pub(crate) use platform::EFA_FORK_SAFE;
#[cfg(feature = "nccl")]
pub use platform::{Platform, Variable, fork_safety, wanted_variables};
#[cfg(feature = "nccl")]
pub use policy::NcclVariable;
pub(crate) use topology::best_rails;
#[cfg(feature = "nccl")]
pub use topology::{NicGroup, nic_groups};
#[cfg(feature = "cli")]
pub use universe::universe_size;

use crate::error::{Error, ErrorKind, Result};

/// A number from the kernel, so that it differs in a forked child too.
pub(crate) fn random() -> Result<u64> {
    getrandom::u64().map_err(|cause| {
        let message = format!("the system gave no random bytes: {cause}");
        Error::new(ErrorKind::System, message)
    })
}
