//! What the kernel says about network devices.

use std::fs;
use std::path::{Path, PathBuf};

/// The classes under which RDMA devices appear.
const RDMA_CLASSES: [&str; 2] = ["class/infiniband", "class/cxi"];

const INFINIBAND: &str = "InfiniBand";
const ETHERNET: &str = "Ethernet";

/// The name prefixes of the interfaces that container and virtual machine managers make.
const CONTAINER_PREFIXES: [&str; 15] = [
    "antrea-", "cali", "cilium_", "cni", "docker", "flannel", "kube-", "lxc", "lxdbr", "ovn-k8s",
    "podman", "vboxnet", "virbr", "vmnet", "weave",
];

/// The `DEVTYPE`s of tunnels that pass for Ethernet.
const TUNNEL_KINDS: [&str; 7] = [
    "erspan",
    "geneve",
    "gretap",
    "ip6erspan",
    "ip6gretap",
    "l2tpeth",
    "vxlan",
];

/// The hardware types of the other tunnels. tun and WireGuard have none.
const TUNNEL_TYPES: [u16; 7] = [
    libc::ARPHRD_NONE,
    libc::ARPHRD_PPP,
    libc::ARPHRD_TUNNEL,
    libc::ARPHRD_TUNNEL6,
    libc::ARPHRD_SIT,
    libc::ARPHRD_IPGRE,
    ARPHRD_IP6GRE,
];
const ARPHRD_IP6GRE: u16 = 823;

/// A sysfs tree.
pub(super) struct Sysfs(PathBuf);

/// The facts about one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Hardware {
    pub pci_path: Option<PathBuf>,
    pub numa_node: Option<u32>,
    /// The PCI device id, or 0.
    pub model: u64,
    pub guid: u64,
    pub port: u32,
    pub speed_mbps: Option<u64>,
    /// `InfiniBand` or `Ethernet`. EFA has neither.
    pub link_type: String,
    pub is_down: bool,
    pub role: Role,
}

/// What an interface is there for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// A NIC, or what stands for one: a bond, a VLAN, a container's end of a veth pair.
    Nic,
    /// The interface holds addresses and has no link: a dummy interface, or loopback.
    Unattached,
    Tunnel,
    /// The interface joins this host's containers or virtual machines, or is a port of such a
    /// bridge.
    ContainerBridge,
}

impl Sysfs {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self(root.into())
    }

    /// The host's model as DMI has it. On a cloud's virtual machine it is the instance type.
    pub fn product_name(&self) -> String {
        read(&self.0, "devices/virtual/dmi/id/product_name")
    }

    pub fn interfaces(&self) -> Vec<String> {
        names_in(&self.0.join("class/net"))
    }

    pub fn rdma_devices(&self) -> Vec<String> {
        let classes = RDMA_CLASSES.iter();
        classes
            .flat_map(|class| names_in(&self.0.join(class)))
            .collect()
    }

    /// Whether an RDMA device has an InfiniBand or Ethernet port, as those of verbs do.
    pub fn has_verbs_device(&self) -> bool {
        let mut link_types =
            (self.rdma_devices().into_iter()).map(|it| self.hardware(&it).link_type);
        link_types.any(|link_type| [INFINIBAND, ETHERNET].contains(&link_type.as_str()))
    }

    /// The facts about an RDMA device or a network interface, as far as they are known.
    pub fn hardware(&self, name: &str) -> Hardware {
        let mut rdma = RDMA_CLASSES
            .iter()
            .map(|class| self.0.join(class).join(name));
        let mut hardware = match rdma.find(|folder| folder.exists()) {
            Some(folder) => rdma_device(&folder),
            None => {
                // An address alias such as `eth0:1` has no folder of its own.
                let name = name.split(':').next().unwrap_or(name);
                interface(&self.0.join("class/net").join(name), name)
            }
        };
        if let Some(function) = &hardware.pci_path {
            hardware.numa_node = read(function, "numa_node").parse().ok();
            hardware.model = hexadecimal(&read(function, "device"));
        }
        // NCCL takes devices with one guid for ports of one chip.
        if hardware.guid == 0 {
            hardware.guid = crc32fast::hash(name.as_bytes()).into();
        }
        hardware
    }
}

fn rdma_device(folder: &Path) -> Hardware {
    let ports = folder.join("ports");
    let numbers = names_in(&ports);
    let is_active = |port: &&String| read(&ports.join(port), "state").ends_with("ACTIVE");
    let active = numbers.iter().find(is_active);
    let port = active.or(numbers.first()).map_or("1", String::as_str);
    // As in "100 Gb/sec (4X EDR)" or "2.5 Gb/sec (1X SDR)".
    let rate = read(&ports.join(port), "rate");
    let gigabits = rate.split(' ').next().and_then(|n| n.parse::<f64>().ok());
    Hardware {
        pci_path: pci_path(folder),
        numa_node: None,
        model: 0,
        link_type: read(&ports.join(port), "link_layer"),
        guid: hexadecimal(&read(folder, "node_guid")),
        port: port.parse().unwrap_or(1),
        speed_mbps: gigabits
            .map(|rate| (rate * 1000.0) as u64)
            .filter(|&n| n > 0),
        is_down: !numbers.is_empty() && active.is_none(),
        role: Role::Nic,
    }
}

fn interface(folder: &Path, name: &str) -> Hardware {
    let physical = physical_interface(folder, 4);
    let hardware_type = read(folder, "type").parse();
    let is_in_bridge = folder.join("bridge").exists() || folder.join("brport").exists();
    let has_no_arp = hexadecimal(&read(folder, "flags")) & libc::IFF_NOARP as u64 != 0;
    let role = if is_tunnel(folder) || !is_in_bridge && physical.is_none() && is_on_a_tunnel(folder)
    {
        Role::Tunnel
    } else if folder.join("device").exists() {
        Role::Nic
    } else if is_in_bridge && physical.is_none()
        || CONTAINER_PREFIXES
            .iter()
            .any(|start| name.starts_with(start))
    {
        Role::ContainerBridge
    } else if hardware_type == Ok(libc::ARPHRD_LOOPBACK) || has_no_arp && !has_peer(folder) {
        Role::Unattached
    } else {
        Role::Nic
    };
    let is_infiniband = hardware_type == Ok(libc::ARPHRD_INFINIBAND);
    Hardware {
        pci_path: physical.as_deref().and_then(pci_path),
        numa_node: None,
        model: 0,
        link_type: if is_infiniband { INFINIBAND } else { ETHERNET }.into(),
        guid: hexadecimal(&read(folder, "address")),
        port: read(folder, "dev_port")
            .parse()
            .map_or(1, |n: u16| u32::from(n) + 1),
        // An unknown speed reads as -1.
        speed_mbps: read(folder, "speed").parse().ok().filter(|&n| n > 0),
        is_down: read(folder, "operstate").ends_with("down"),
        role,
    }
}

fn is_tunnel(folder: &Path) -> bool {
    let event = read(folder, "uevent");
    let kind = event.lines().find_map(|line| line.strip_prefix("DEVTYPE="));
    let hardware_type = read(folder, "type").parse();
    folder.join("tun_flags").exists()
        || kind.is_some_and(|kind| TUNNEL_KINDS.contains(&kind))
        || hardware_type.is_ok_and(|number| TUNNEL_TYPES.contains(&number))
}

/// True of a VLAN or a macvlan whose parent is a tunnel.
fn is_on_a_tunnel(folder: &Path) -> bool {
    lower_interfaces(folder).any(|lower| is_tunnel(&lower))
}

fn lower_interfaces(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let names = names_in(folder).into_iter();
    (names.filter(|name| name.starts_with("lower_"))).map(|name| folder.join(name))
}

/// Whether the interface hands its packets to another, as veth and ipvlan do.
fn has_peer(folder: &Path) -> bool {
    read(folder, "iflink") != read(folder, "ifindex")
}

/// The interface itself, or the first NIC under a bond, a VLAN or a bridge.
fn physical_interface(folder: &Path, depth: u32) -> Option<PathBuf> {
    if folder.join("device").exists() {
        return Some(folder.to_owned());
    }
    let depth = depth.checked_sub(1).filter(|_| !is_tunnel(folder))?;
    lower_interfaces(folder).find_map(|lower| physical_interface(&lower, depth))
}

/// The nearest PCI function above a device: virtio, for one, puts a level in between.
fn pci_path(folder: &Path) -> Option<PathBuf> {
    let device = fs::canonicalize(folder.join("device")).ok()?;
    let function = device.ancestors().find(|path| is_pci_function(path));
    function.map(Path::to_owned)
}

/// Whether the folder is named like `0000:4f:00.0`.
pub(super) fn is_pci_function(folder: &Path) -> bool {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let fields: Vec<_> = name.split([':', '.']).collect();
    fields.len() == 4 && fields.iter().all(|f| u32::from_str_radix(f, 16).is_ok())
}

/// The GPUs at any depth below a PCI bridge.
pub(super) fn gpus_below(bridge: &Path) -> Vec<PathBuf> {
    let children = names_in(bridge).into_iter().map(|name| bridge.join(name));
    let functions = children.filter(|child| is_pci_function(child));
    functions
        .flat_map(|child| {
            if is_gpu(&child) {
                vec![child]
            } else {
                gpus_below(&child)
            }
        })
        .collect()
}

fn is_gpu(function: &Path) -> bool {
    const NVIDIA_AND_AMD: [u64; 2] = [0x10de, 0x1002];
    match hexadecimal(&read(function, "class")) >> 8 {
        // A 3D controller, another display controller, or a processing accelerator.
        0x0302 | 0x0380 | 0x1200 => true,
        // A server's management controller is a VGA controller too.
        0x0300 => NVIDIA_AND_AMD.contains(&hexadecimal(&read(function, "vendor"))),
        _ => false,
    }
}

/// The last 8 bytes of a number with `0x`, or of an address or guid with colons. Otherwise 0.
fn hexadecimal(text: &str) -> u64 {
    let digits = text.chars().filter_map(|c| c.to_digit(16));
    digits.fold(0, |number, digit| number << 4 | u64::from(digit))
}

fn read(folder: &Path, file: &str) -> String {
    let text = fs::read_to_string(folder.join(file)).unwrap_or_default();
    text.trim().to_owned()
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .filter_map(|e| e.file_name().into_string().ok())
        .collect();
    names.sort();
    names
}

#[cfg(test)]
pub(super) mod tree;

#[cfg(test)]
impl tree::Tree {
    pub(super) fn sysfs(&self) -> Sysfs {
        Sysfs::at(self.path(""))
    }
}
