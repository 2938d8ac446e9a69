//! A device as NCCL sees it, and its properties in each version's layout. It is a group of NICs,
//! or several groups that NCCL has fused.

use std::ffi::{CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::{array, ptr};

use super::abi::{
    Identity, Link, MAX_GROUP, MembersV9, MembersV12, Offload, PTR_HOST, PropertiesHead,
    PropertiesV6, PropertiesV7, PropertiesV8, PropertiesV9, PropertiesV11, PropertiesV12,
};
use super::gpu_direct::Rules;
use crate::fabric::{NicGroup, Platform, TrafficClass};
use crate::{Device, Result};

/// The longest message whose size `test` can report.
pub(super) const MAX_MESSAGE_LEN: usize = c_int::MAX as usize;
/// NCCL allows 255 bytes, and a suffix may follow.
const MAX_NAME_LEN: usize = 240;

pub(super) struct Nic {
    pub name: CString,
    /// The physical devices that this device stands for, by NCCL's numbers: only itself, unless
    /// NCCL fused it.
    pub members: Vec<usize>,
    /// The devices that its engines are opened on.
    pub rails: Vec<Device>,
    pub ptr_support: c_int,
    pci_path: Option<CString>,
    speed_mbps: u64,
}

impl Nic {
    /// Describes `group`, under a name that none of `others` has.
    pub fn new(
        group: NicGroup,
        members: Vec<usize>,
        others: &[&Self],
        rules: Rules,
    ) -> Result<Self> {
        let first = &group.members[0];
        let ptr_support = rules.ptr_support(&group.rails);
        let rails = group.rails.iter().map(|rail| match ptr_support {
            PTR_HOST => rail.for_host_memory(),
            _ => Ok(rail.clone()),
        });
        let names: Vec<_> = group.members.iter().map(Device::name).collect();
        let is_taken = |name: &CString| others.iter().any(|other| other.name == *name);
        let pci_path = first.pci_path().map(|path| path.as_os_str().as_bytes());
        Ok(Self {
            name: unique_name(&names, first.provider(), is_taken),
            ptr_support,
            pci_path: pci_path.and_then(|path| CString::new(path).ok()),
            speed_mbps: group.speed_mbps(),
            members,
            rails: rails.collect::<Result<_>>()?,
        })
    }

    /// A device that takes GPU memory, for an engine that a test has opened.
    #[cfg(test)]
    pub fn simulated() -> Self {
        Self {
            name: c"simulated".into(),
            members: Vec::new(),
            rails: Vec::new(),
            ptr_support: PTR_HOST | super::abi::PTR_CUDA,
            pci_path: None,
            speed_mbps: 0,
        }
    }

    /// The devices that a communicator's engine is opened on, set to its traffic class.
    pub fn rails_in(&self, class: Option<TrafficClass>) -> Result<Vec<Device>> {
        let adjust = |rail: &Device| class.map_or(Ok(rail.clone()), |class| rail.in_class(class));
        self.rails.iter().map(adjust).collect()
    }

    /// Opens ahead what this many communicators need, so that they can connect without a call to
    /// the GPU's driver.
    pub fn prepare(&self, communicators: usize) -> Result<()> {
        self.rails.iter().try_for_each(|rail| {
            let repeats = self.rails.iter().filter(|it| it.name() == rail.name());
            rail.prepare(communicators * repeats.count())
        })
    }

    fn head(&'static self) -> PropertiesHead {
        PropertiesHead {
            identity: Identity {
                name: self.name.as_ptr(),
                pci_path: self
                    .pci_path
                    .as_ref()
                    .map_or(ptr::null(), |path| path.as_ptr()),
                guid: self.rails[0].guid(),
            },
            ptr_support: self.ptr_support,
            // 1 would make NCCL 2.20 to 2.23 rely on oversize sends being cut short.
            reg_is_global: 0,
            force_flush: 0,
            link: Link {
                speed: self.speed_mbps.try_into().unwrap_or(c_int::MAX),
                port: self.rails[0].port() as c_int,
                latency: Platform::of_this_host().map_or(0.0, |platform| platform.latency_us),
                max_comms: 1 << 16,
                max_recvs: MAX_GROUP as c_int,
            },
            offload: Offload {
                kind: 0,
                version: 0,
            },
        }
    }

    fn member_list<const N: usize>(&self) -> [c_int; N] {
        array::from_fn(|index| self.members.get(index).map_or(0, |&member| member as c_int))
    }
}

/// NCCL merges devices of one name, also with those of its own verbs transport, and would then keep
/// that transport's speed and GPUDirect flag. So the provider is part of the name.
fn unique_name(members: &[&str], provider: &str, is_taken: impl Fn(&CString) -> bool) -> CString {
    let core_provider = provider.split(';').next().unwrap_or(provider);
    let mut base = format!("{}@{core_provider}", members.join("+")).into_bytes();
    base.truncate(MAX_NAME_LEN);
    base.retain(|&byte| byte != 0);
    let suffixes = [String::new()]
        .into_iter()
        .chain((2..).map(|n| format!("#{n}")));
    suffixes
        .filter_map(|suffix| CString::new([&base, suffix.as_bytes()].concat()).ok())
        .find(|name| !is_taken(name))
        .unwrap_or_default()
}

impl From<&'static Nic> for PropertiesV6 {
    fn from(nic: &'static Nic) -> Self {
        let head = nic.head();
        Self {
            identity: head.identity,
            ptr_support: head.ptr_support,
            link: head.link,
        }
    }
}

impl From<&'static Nic> for PropertiesV7 {
    fn from(nic: &'static Nic) -> Self {
        Self {
            v6: nic.into(),
            offload: nic.head().offload,
        }
    }
}

impl From<&'static Nic> for PropertiesV8 {
    fn from(nic: &'static Nic) -> Self {
        let head = nic.head();
        Self {
            identity: head.identity,
            ptr_support: head.ptr_support,
            reg_is_global: head.reg_is_global,
            link: head.link,
            offload: head.offload,
        }
    }
}

impl From<&'static Nic> for PropertiesV9 {
    fn from(nic: &'static Nic) -> Self {
        Self {
            head: nic.head(),
            members: MembersV9 {
                count: nic.members.len() as c_int,
                devices: nic.member_list(),
            },
            max_p2p_bytes: MAX_MESSAGE_LEN,
            max_coll_bytes: MAX_MESSAGE_LEN,
        }
    }
}

impl From<&'static Nic> for PropertiesV11 {
    fn from(nic: &'static Nic) -> Self {
        Self {
            v9: nic.into(),
            max_multi_request_size: 1,
        }
    }
}

impl From<&'static Nic> for PropertiesV12 {
    fn from(nic: &'static Nic) -> Self {
        let v11 = PropertiesV11::from(nic);
        Self {
            head: v11.v9.head,
            members: MembersV12 {
                count: v11.v9.members.count,
                devices: nic.member_list(),
            },
            max_p2p_bytes: v11.v9.max_p2p_bytes,
            max_coll_bytes: v11.v9.max_coll_bytes,
            max_multi_request_size: v11.max_multi_request_size,
            rail_id: -1,
            plane_id: -1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_unique_and_fit_nccl() {
        let name = unique_name(&["mlx5_0", "mlx5_1"], "verbs;ofi_rxm", |_| false);
        assert_eq!(name, c"mlx5_0+mlx5_1@verbs");
        let taken = |name: &CString| [c"lo@tcp", c"lo@tcp#2"].contains(&name.as_c_str());
        assert_eq!(unique_name(&["lo"], "tcp", taken), c"lo@tcp#3");
        assert!(unique_name(&[&"x".repeat(300)], "tcp", |_| false).count_bytes() <= 255);
    }
}
