//! Who this process is, for its peers' error messages.

use std::fs;

use crate::protocol::Identity;

pub(crate) fn of_this_process() -> Identity {
    let host = fs::read_to_string("/proc/sys/kernel/hostname");
    let pid_space = || {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let namespace = fs::read_link("/proc/self/ns/pid").ok()?;
        let both = format!("{boot}{}", namespace.display());
        Some(crc32fast::hash(both.as_bytes()))
    };
    Identity::new(
        host.as_deref().map_or("an unnamed host", str::trim),
        std::process::id(),
        pid_space().unwrap_or(0),
    )
}
