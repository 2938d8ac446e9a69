//! The plugin's one warning about variables that the job should have been started with.
//!
//! The plugin never sets them: other threads may be reading the environment, and NCCL has read
//! some of them already.

use std::ffi::c_int;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LAZY};

use super::context::Scope;
use crate::config::variable;
use crate::fabric::{
    EFA_FORK_SAFE, Platform, TCP_SMALL_BUFFERS, Variable, fork_safety, wanted_variables,
};

const KEEP_LOADED: Variable = Variable {
    name: "NCCL_NET_PLUGIN_REF_COUNT",
    value: "1",
    without: "NCCL 2.28 and 2.29 lose the plugin after the last communicator",
};

/// Where NCCL looks for a topology file by itself.
const DEFAULT_TOPOLOGY: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";

/// What to say to a job on `provider` whose communicators have `scope`.
pub(super) fn warning(provider: &str, scope: Scope) -> Option<String> {
    let is_set = |name| variable(name).is_some();
    let mut wanted = wanted_variables(Some(provider));
    wanted.retain(|variable| *variable != EFA_FORK_SAFE || fork_safety().is_some());
    // This variable only saves memory, which is not worth a warning.
    wanted.retain(|variable| *variable != TCP_SMALL_BUFFERS);
    // NCCL has had contexts since 2.28. What 2.28 and 2.29 forget is the plugin's name.
    let forgets = || nccl_version().is_none_or(|version| version < 23000);
    if scope == Scope::Context && is_set("NCCL_NET_PLUGIN") && forgets() {
        wanted.insert(0, KEEP_LOADED);
    }
    wanted.retain(|variable| !is_set(variable.name));

    let has_topology = is_set("NCCL_TOPO_FILE")
        || is_set("NCCL_NET_GDR_LEVEL")
        || Path::new(DEFAULT_TOPOLOGY).exists();
    let platform = Platform::of_this_host();
    describe(
        &wanted,
        platform.filter(|it| it.hides_switches && !has_topology),
    )
}

fn describe(missing: &[Variable], lacks_topology: Option<&Platform>) -> Option<String> {
    let runs = missing.chunk_by(|one, other| one.without == other.without);
    let mut sentences: Vec<_> = runs
        .map(|run| {
            let settings = run.iter().map(|it| format!("{}={}", it.name, it.value));
            format!(
                "without {}, {}",
                Vec::from_iter(settings).join(" "),
                run[0].without
            )
        })
        .collect();
    if !missing.is_empty() {
        sentences.push("`fabwire run -- COMMAND` sets what is missing".into());
    }
    sentences.extend(lacks_topology.map(|platform| {
        format!(
            "{} hides its PCIe switches, so NCCL declines GPUDirect unless NCCL_TOPO_FILE names a \
             file that describes them",
            platform.name
        )
    }));
    (!sentences.is_empty()).then(|| sentences.join("; "))
}

/// The loaded NCCL's version, as in 22809 for 2.28.9. `None` if NCCL is linked statically into the
/// program.
fn nccl_version() -> Option<c_int> {
    let mut version = 0;
    // SAFETY: RTLD_NOLOAD finds only a library that is loaded and initialised already, and the
    // function has this type in every NCCL.
    let result = unsafe {
        let nccl = Library::open(Some("libnccl.so.2"), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
        let get = nccl.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"ncclGetVersion");
        get.ok()?(&mut version)
    };
    (result == 0).then_some(version)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_warning_names_each_variable_and_what_it_prevents() {
        assert_eq!(describe(&[], None), None);
        let warning = describe(&[KEEP_LOADED, EFA_FORK_SAFE], None).unwrap();
        for part in [
            "REF_COUNT=1, NCCL 2.28",
            "FORK_SAFE=1, a fork",
            "fabwire run",
        ] {
            assert!(warning.contains(part), "{warning}");
        }
    }
}
