//! Safe owners of libfabric objects, discovery and provider quirks. The only caller of `fi_*`.

mod addresses;
#[cfg(feature = "cli")]
mod bare;
mod device;
mod discovery;
mod domain;
mod efa;
mod endpoint;
mod failure;
mod gpu;
mod gpu_reach;
mod info;
mod interface;
mod limits;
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
#[cfg(feature = "nccl")]
mod traffic_class;
mod universe;

#[cfg(feature = "cli")]
pub use bare::Bare;
pub use device::Device;
#[cfg(feature = "nccl")]
pub(crate) use discovery::device_variables;
#[cfg(feature = "cli")]
pub use discovery::{chooses_rdma, passed_over};
pub(crate) use endpoint::Endpoint;
pub use info::libfabric_version;
pub use interface::{Access, MemoryKind};
pub(crate) use interface::{
    Capabilities, Completion, Context, Descriptor, Fabric, Found, Local, MAX_WRITE_PARTS,
    Operation, PeerAddress, Posted, Registrar, Registration, Remote, Rights, Signal, Sleep,
    Suspect,
};
#[cfg(feature = "nccl")]
pub(crate) use platform::{EFA_FORK_SAFE, TCP_SMALL_BUFFERS};
#[cfg(feature = "nccl")]
pub use platform::{Platform, Variable, fork_safety, wanted_variables};
#[cfg(feature = "nccl")]
pub use policy::NcclVariable;
pub(crate) use topology::best_rails;
#[cfg(feature = "nccl")]
pub use topology::{NicGroup, nic_groups};
#[cfg(feature = "nccl")]
pub(crate) use traffic_class::TrafficClass;
#[cfg(feature = "cli")]
pub use universe::universe_size;

use crate::error::{Error, ErrorKind, Result};

/// The first two numbers of this kernel's release.
fn kernel_version() -> (u32, u32) {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    version_of(&release)
}

fn version_of(release: &str) -> (u32, u32) {
    let mut numbers = (release.split(|c: char| !c.is_ascii_digit())).map(|n| n.parse().ok());
    let mut next = || numbers.next().flatten().unwrap_or(0);
    (next(), next())
}

/// Whether one of libfabric's switches is set to a value that it takes for "on".
fn is_switched_on(name: &str) -> bool {
    let value = std::env::var(name).unwrap_or_default();
    ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str())
}

/// The fabric that the public API and the plugin run on. Their unit tests can put the simulator in
/// its place.
#[cfg(not(test))]
pub(crate) type AnyFabric = Endpoint;
#[cfg(test)]
pub(crate) type AnyFabric = simulated::Either;

/// A random number from the kernel, so that a forked child does not repeat its parent's numbers.
pub(crate) fn random() -> Result<u64> {
    getrandom::u64().map_err(|cause| {
        let message = format!("the system gave no random bytes: {cause}");
        Error::new(ErrorKind::System, message)
    })
}
