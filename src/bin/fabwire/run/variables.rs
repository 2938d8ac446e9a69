//! Works out the variables for a job on this host. What the user has set wins.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, iter};

use anyhow::{Context, Result, anyhow, ensure};
use fabwire::Config;
use fabwire::internal::{misread_variables, variable, wanted_variables};
use serde_json::Value;

use crate::plugin::search::{self, INSTALLED_FILE, NETWORK_VARIABLE, OWN_NAME, PLUGIN_VARIABLE};

const SEARCH_PATH: &str = "LD_LIBRARY_PATH";

/// Without `NCCL_NET`, NCCL takes its own transports in silence if the plugin does not start.
/// Without the count, NCCL 2.28 and 2.29 lose the plugin after the last communicator.
const ALWAYS: [(&str, &str); 2] = [
    (NETWORK_VARIABLE, OWN_NAME),
    ("NCCL_NET_PLUGIN_REF_COUNT", "1"),
];

type Variables = Vec<(&'static str, OsString)>;

/// Every variable that the job needs, with the user's value where there is one.
pub fn for_this_host() -> Result<Variables> {
    let provider = match provider() {
        Ok(provider) => Some(provider),
        Err(why) => {
            // A bad setting would fail the job only at its first collective.
            let _ = Config::from_env()?;
            log::warn!("no provider's variables are set, because none was found here: {why:#}");
            None
        }
    };
    let mut variables = match variable(PLUGIN_VARIABLE) {
        Some(chosen) => for_chosen_plugin(chosen)?,
        None => for_own_plugin()?,
    };
    let network = variable(NETWORK_VARIABLE);
    if let Some(other) = network.filter(|name| !name.eq_ignore_ascii_case(OWN_NAME)) {
        log::warn!(
            "{NETWORK_VARIABLE}={other:?} is kept, so NCCL will not use fabwire. Unset it to use \
             fabwire"
        );
    }

    let wanted = wanted_variables(provider.as_deref());
    let misread = misread_variables();
    for (name, value) in (ALWAYS.into_iter()).chain(wanted.iter().map(|it| (it.name, it.value))) {
        let given = match misread.iter().find(|it| it.name == name) {
            Some(misread) => misread.meant.clone().map(OsString::from),
            None => variable(name),
        };
        variables.push((name, given.unwrap_or_else(|| value.into())));
    }
    Ok(variables)
}

fn for_own_plugin() -> Result<Variables> {
    let library = search::own_library()?;
    if !library.as_os_str().as_bytes().contains(&b',') {
        return Ok(vec![(PLUGIN_VARIABLE, library.into())]);
    }
    // NCCL would read the path as a list.
    ensure!(
        library.with_file_name(INSTALLED_FILE).is_file(),
        "NCCL cannot load {}, because it splits the path at the comma. Move the folder",
        library.display()
    );
    for_chosen_plugin(OWN_NAME.into())
}

fn for_chosen_plugin(chosen: OsString) -> Result<Variables> {
    let entries: Vec<_> = search::entries(&chosen).collect();
    let is_missing = |entry: &&OsStr| search::is_path(entry) && !Path::new(entry).is_file();
    // These are only warnings: the command may start a container, where the files differ.
    if let Some(missing) = entries.iter().copied().find(is_missing) {
        log::warn!("{PLUGIN_VARIABLE} is kept, but there is no file {missing:?}");
    } else if !chosen.to_string_lossy().contains(OWN_NAME) && variable(NETWORK_VARIABLE).is_none() {
        log::warn!(
            "{PLUGIN_VARIABLE}={chosen:?} is kept, and NCCL will fail unless that is fabwire's \
             plugin. Unset it to use the one beside this command"
        );
    }
    let is_by_name = |entry: &&OsStr| *entry == OWN_NAME || *entry == INSTALLED_FILE;
    let search_path = match entries.iter().any(is_by_name) {
        true => search_path_with_plugin()?,
        false => None,
    };
    let search_path = search_path.map(|folders| (SEARCH_PATH, folders));
    Ok(iter::once((PLUGIN_VARIABLE, chosen))
        .chain(search_path)
        .collect())
}

/// The loader's search path, with a folder in which it finds our plugin by name.
fn search_path_with_plugin() -> Result<Option<OsString>> {
    let given = variable(SEARCH_PATH);
    let mut folders: Vec<_> = given.iter().flat_map(env::split_paths).collect();
    let has_plugin = |folder: &Path| folder.join(INSTALLED_FILE).is_file();
    if folders.iter().any(|folder| has_plugin(folder)) {
        return Ok(given);
    }
    let library = search::own_library().ok();
    // In a checkout the library may be one folder down, in `deps`.
    let mut own_folders = library.iter().flat_map(|it| it.ancestors().skip(1).take(2));
    let Some(folder) = own_folders.find(|folder| has_plugin(folder)) else {
        log::warn!(
            "{PLUGIN_VARIABLE} is kept, but the {INSTALLED_FILE} that it stands for is neither \
             with this command nor on {SEARCH_PATH}. Unset it, or link that name to libfabwire.so"
        );
        return Ok(None);
    };
    // Last, so that it changes no other library that the user's folders hold.
    folders.push(folder.into());
    let joined = env::join_paths(folders);
    Ok(Some(joined.with_context(|| {
        format!("{} cannot be put on {SEARCH_PATH}", folder.display())
    })?))
}

/// The provider that the plugin will choose. Passes on the warnings about that choice, since NCCL
/// shows the plugin's only with `NCCL_DEBUG`.
///
/// Another process finds out, because providers leave descriptors, signal handlers and variables
/// behind, which the command would inherit.
fn provider() -> Result<String> {
    let mut info = Command::new(env::current_exe()?);
    let output = (info.args(["info", "--json"]).stdin(Stdio::null()).output())
        .context("cannot start `fabwire info`")?;
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    match (report["provider"].as_str(), report["error"].as_str()) {
        (Some(provider), _) => {
            for line in String::from_utf8_lossy(&output.stderr).lines() {
                if let Some(warning) = line.strip_prefix("fabwire: warning: ") {
                    log::warn!("{warning}");
                }
            }
            Ok(provider.into())
        }
        (None, Some(error)) => Err(anyhow!("{error}")),
        (None, None) => Err(anyhow!("`fabwire info` ended with {}", output.status)),
    }
}
