//! Lays a [`Report`] out as tables.

use comfy_table::{Table, presets};
use indicatif::BinaryBytes;

use super::report::{Limit, Report};

pub fn render(report: &Report) -> String {
    [
        heading(report),
        devices(report),
        nccl_devices(report),
        not_used(report),
        limits(report),
        settings(report),
        nccl_variables(report),
    ]
    .concat()
}

fn heading(report: &Report) -> String {
    let libfabric = &report.libfabric;
    let mut text = format!(
        "fabwire {}, libfabric {}\n\nlibfabric:   {}\nNCCL plugin: {}\n",
        report.fabwire,
        libfabric.version,
        libfabric.path.as_deref().unwrap_or("unknown"),
        (report.plugin.as_deref()).unwrap_or("none was installed with this command"),
    );
    if let Some(platform) = report.host.platform {
        text += &format!("Platform:    {platform}\n");
    }
    if let Some(gpu_direct) = &report.host.gpu_direct {
        text += &format!("GPUDirect:   {}\n", gpu_direct.text);
    }
    text
}

fn devices(report: &Report) -> String {
    let header = [
        "device", "provider", "speed", "memory", "port", "guid", "PCI path",
    ];
    let rows = report.host.devices.iter().map(|device| {
        [
            device.name.clone(),
            device.provider.clone(),
            speed(device.speed_mbps),
            device.memory.join(", "),
            device.port.to_string(),
            device.guid.clone(),
            device.pci_path.clone().unwrap_or_else(|| "none".into()),
        ]
    });
    section("Usable devices, the best first", header, rows)
}

/// Left out where it would only repeat the usable devices.
fn nccl_devices(report: &Report) -> String {
    if report
        .host
        .nccl_devices
        .iter()
        .all(|it| it.rails.len() == 1)
    {
        return String::new();
    }
    let rows = (report.host.nccl_devices.iter().enumerate())
        .map(|(n, it)| [n.to_string(), speed(it.speed_mbps), it.rails.join(", ")]);
    section("As NCCL sees them", ["device", "speed", "rails"], rows)
}

fn speed(mbps: Option<u64>) -> String {
    mbps.map_or("unknown".into(), |mbps| {
        format!("{} Gbit/s", mbps as f64 / 1000.0)
    })
}

/// One row for the devices of a provider that share a reason.
fn not_used(report: &Report) -> String {
    let runs =
        (report.host.not_used).chunk_by(|a, b| a.provider == b.provider && a.reason == b.reason);
    let rows = runs.map(|run| {
        let names: Vec<_> = run.iter().map(|it| it.name.as_str()).collect();
        let provider = run[0].provider.as_deref().unwrap_or("-");
        [provider.into(), names.join(", "), run[0].reason.clone()]
    });
    section("Not used", ["provider", "devices", "why"], rows)
}

fn limits(report: &Report) -> String {
    let row = |name: &str, limit: &Limit, show: fn(u64) -> String| {
        let show = |value: Option<u64>| value.map_or("unlimited".into(), show);
        [name.into(), show(limit.soft), show(limit.hard)]
    };
    let (memory, files) = (
        &report.limits.locked_memory_bytes,
        &report.limits.descriptors,
    );
    let rows = [
        row("locked memory (ulimit -l)", memory, |bytes| {
            BinaryBytes(bytes).to_string()
        }),
        row("descriptors (ulimit -n)", files, |count| count.to_string()),
    ];
    section("Limits", ["resource", "soft", "hard"], rows)
}

fn settings(report: &Report) -> String {
    let rows =
        (report.host.settings.iter()).map(|it| [it.name, &it.value, &it.source].map(String::from));
    section("Settings", ["name", "value", "source"], rows)
}

fn nccl_variables(report: &Report) -> String {
    if report.host.provider.is_none() {
        return String::new();
    }
    let rows = report.host.nccl_variables.iter().map(|it| {
        let effect = (it.reason.as_ref()).map_or("obeyed".into(), |why| format!("ignored: {why}"));
        [it.name.clone(), it.value.clone(), effect]
    });
    let title = "Network variables of NCCL and aws-ofi-nccl";
    section(title, ["name", "value", "effect"], rows)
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
