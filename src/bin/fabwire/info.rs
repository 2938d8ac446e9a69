//! `fabwire info`: what fabwire would use on this host, and why.

use std::process::ExitCode;

use comfy_table::{Table, presets};
use fabwire::internal::{passed_over, settings};
use fabwire::{Config, Device, MemoryKind, libfabric_version};

/// libfabric's own variables that change what it offers.
const LIBFABRIC_VARIABLES: [&str; 2] = ["FI_PROVIDER", "FI_TCP_IFACE"];

pub fn run() -> anyhow::Result<ExitCode> {
    let config = Config::from_env()?;
    let devices = Device::discover(&config);
    let (major, minor) = libfabric_version();
    let mut report = format!(
        "fabwire {}, libfabric {major}.{minor}\n",
        env!("CARGO_PKG_VERSION")
    );

    let header = [
        "device", "provider", "speed", "memory", "port", "guid", "PCI path",
    ];
    let usable = devices.iter().flatten().map(describe);
    report += &section("Usable devices, the best first", header, usable);

    // One row for the devices of a provider that share a reason.
    let mut unused: Vec<[String; 3]> = Vec::new();
    for entry in passed_over(&config)? {
        let provider = entry.provider.unwrap_or_else(|| "-".into());
        match unused.last_mut() {
            Some([same, names, why]) if *same == provider && *why == entry.reason => {
                *names += &format!(", {}", entry.name);
            }
            _ => unused.push([provider, entry.name, entry.reason]),
        }
    }
    report += &section("Not used", ["provider", "devices", "why"], unused);

    let ours =
        settings(&config).map(|(name, value, source)| [name.into(), value, source.to_string()]);
    let theirs = LIBFABRIC_VARIABLES.into_iter().filter_map(|name| {
        let value = std::env::var_os(name)?.to_string_lossy().into_owned();
        Some([name.into(), value, format!("${name}")])
    });
    report += &section("Settings", ["name", "value", "source"], ours.chain(theirs));

    crate::print(&report)?;
    devices?;
    Ok(ExitCode::SUCCESS)
}

fn describe(device: &Device) -> [String; 7] {
    let kinds = [
        (MemoryKind::Host, "host"),
        (MemoryKind::Cuda, "CUDA"),
        (MemoryKind::DmaBuf { fd: -1, offset: 0 }, "dma-buf"),
    ];
    let memory = kinds.into_iter().filter(|&(kind, _)| device.supports(kind));
    let speed = device
        .speed_mbps()
        .map(|mbps| format!("{} Gbit/s", mbps as f64 / 1000.0));
    let pci_path = device.pci_path().map(|path| path.display().to_string());
    [
        device.name().into(),
        device.provider().into(),
        speed.unwrap_or_else(|| "unknown".into()),
        memory.map(|(_, name)| name).collect::<Vec<_>>().join(", "),
        device.port().to_string(),
        format!("{:#x}", device.guid()),
        pci_path.unwrap_or_else(|| "none".into()),
    ]
}

fn section<const N: usize>(
    title: &str,
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_header(header)
        .add_rows(rows);
    match table.is_empty() {
        true => format!("\n{title}: none\n"),
        false => format!("\n{title}:\n{}\n", table.trim_fmt()),
    }
}
