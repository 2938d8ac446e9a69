//! The memory of one tcp communicator that has carried a message each way.

use anyhow::Result;

use crate::peers::Links;
use crate::plugin::Plugin;
use crate::process::{Process, Role};
use crate::usage::Memory;
use crate::{row, target};

const COMMUNICATORS: usize = 16;
const TARGET_MIB: f64 = 4.0;

/// The role [`Role::Communicators`].
pub fn measure() -> Result<()> {
    let peers = Process::start(Role::Peers)?;
    let (plugin, mut links) = (Plugin::own(None)?, Links::default());
    let mut add_communicator = || links.add_peers(&[plugin.init()?], &peers);
    // The first one also loads libfabric's providers and starts the progress thread.
    add_communicator()?;
    let before = Memory::now()?;
    (0..COMMUNICATORS).try_for_each(|_| add_communicator())?;
    let each = Memory::now()?.each_since(before, COMMUNICATORS);

    println!();
    row("A further communicator", ["measured", "target", ""]);
    for (kind, kib) in [("resident", each.resident), ("allocated", each.allocated)] {
        let mib = kib / 1024.0;
        let figure = format!("{mib:.1} MiB");
        row(
            kind,
            [figure.as_str(), &target(mib, TARGET_MIB, " MiB"), ""],
        );
    }
    Ok(())
}
