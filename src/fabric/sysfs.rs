//! What the kernel says about network devices.

use std::fs;
use std::path::{Path, PathBuf};

/// The classes under which RDMA devices appear.
const RDMA_CLASSES: [&str; 2] = ["class/infiniband", "class/cxi"];

/// Interfaces that container and virtual machine managers make.
const VIRTUAL_PREFIXES: [&str; 8] = [
    "docker", "virbr", "cni", "podman", "lxcbr", "lxdbr", "flannel", "kube-",
];

/// A sysfs tree.
pub(super) struct Sysfs(PathBuf);

/// The facts about one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Hardware {
    pub pci_path: Option<PathBuf>,
    pub guid: u64,
    pub port: u32,
    pub speed_mbps: Option<u64>,
    pub is_down: bool,
    pub is_container_bridge: bool,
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

    /// The facts about an RDMA device or a network interface, as far as they are known.
    pub fn hardware(&self, name: &str) -> Hardware {
        let mut rdma = RDMA_CLASSES
            .iter()
            .map(|class| self.0.join(class).join(name));
        let mut hardware = match rdma.find(|folder| folder.exists()) {
            Some(folder) => rdma_device(&folder),
            None => interface(&self.0.join("class/net").join(name), name),
        };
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
        guid: hexadecimal(&read(folder, "node_guid")),
        port: port.parse().unwrap_or(1),
        speed_mbps: gigabits
            .map(|rate| (rate * 1000.0) as u64)
            .filter(|&n| n > 0),
        is_down: !numbers.is_empty() && active.is_none(),
        is_container_bridge: false,
    }
}

fn interface(folder: &Path, name: &str) -> Hardware {
    let physical = physical_interface(folder, 4);
    let is_bare_bridge = folder.join("bridge").exists() && physical.is_none();
    Hardware {
        pci_path: physical.as_deref().and_then(pci_path),
        guid: hexadecimal(&read(folder, "address")),
        port: read(folder, "dev_port")
            .parse()
            .map_or(1, |n: u16| u32::from(n) + 1),
        // An unknown speed reads as -1.
        speed_mbps: read(folder, "speed").parse().ok().filter(|&n| n > 0),
        is_down: read(folder, "operstate").ends_with("down"),
        is_container_bridge: is_bare_bridge || VIRTUAL_PREFIXES.iter().any(|p| name.starts_with(p)),
    }
}

/// The interface itself, or the first NIC under a bond, a VLAN or a bridge.
fn physical_interface(folder: &Path, depth: u32) -> Option<PathBuf> {
    if folder.join("device").exists() {
        return Some(folder.to_owned());
    }
    let depth = depth.checked_sub(1)?;
    let mut lower = names_in(folder)
        .into_iter()
        .filter(|name| name.starts_with("lower_"));
    lower.find_map(|name| physical_interface(&folder.join(name), depth))
}

/// The nearest PCI function above a device: virtio, for one, puts a level in between.
fn pci_path(folder: &Path) -> Option<PathBuf> {
    let device = fs::canonicalize(folder.join("device")).ok()?;
    let is_function = |path: &&Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let fields: Vec<_> = name.split([':', '.']).collect();
        fields.len() == 4 && fields.iter().all(|f| u32::from_str_radix(f, 16).is_ok())
    };
    device.ancestors().find(is_function).map(Path::to_owned)
}

/// The last 8 bytes of an address or guid with colons, or 0.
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
