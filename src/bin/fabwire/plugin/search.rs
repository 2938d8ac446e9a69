//! Finds a plugin's file: fabwire's own beside the command, and the one that NCCL would open.

use std::ffi::{CStr, OsStr, OsString, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

/// The variable that tells NCCL which library to open.
pub const PLUGIN_VARIABLE: &str = "NCCL_NET_PLUGIN";

/// The variable that tells NCCL which network to insist on.
pub const NETWORK_VARIABLE: &str = "NCCL_NET";

/// What our plugin is called in both.
pub const OWN_NAME: &str = "fabwire";

/// The file that NCCL looks for when the plugin is given as [`OWN_NAME`].
pub const INSTALLED_FILE: &str = "libnccl-net-fabwire.so";

const BUILT_FILE: &str = "libfabwire.so";

/// The library that was built or installed with this executable.
pub fn own_library() -> Result<PathBuf> {
    let executable = env::current_exe().context("cannot find this command's own file")?;
    library_beside(&executable).with_context(|| {
        format!(
            "no plugin was installed with {}: there is no {INSTALLED_FILE} or {BUILT_FILE} \
             beside it or in ../lib. `cargo install` installs no libraries. In a checkout, run \
             `cargo build --release`, and then either use target/release/fabwire or copy \
             target/release/{BUILT_FILE} beside this command. Or set {PLUGIN_VARIABLE} to the \
             plugin's path",
            executable.display()
        )
    })
}

fn library_beside(executable: &Path) -> Option<PathBuf> {
    let folder = executable.parent()?;
    // `cargo test` and `cargo run` refresh only the copy in `deps`.
    let (latest, linked) = (
        folder.join("deps").join(BUILT_FILE),
        folder.join(BUILT_FILE),
    );
    if let Some(identity) = file_identity(&latest) {
        let is_current = file_identity(&linked) == Some(identity);
        return Some(if is_current { linked } else { latest });
    }
    let prefix = folder.parent().unwrap_or(folder);
    let folders = [folder.into(), prefix.join("lib"), prefix.join("lib64")];
    (folders.iter())
        .flat_map(|folder| [INSTALLED_FILE, BUILT_FILE].map(|name| folder.join(name)))
        .find(|path| path.is_file())
}

fn file_identity(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|it| (it.dev(), it.ino()))
}

/// The plugins in a value of [`PLUGIN_VARIABLE`], which is a list from NCCL 2.27.
pub fn entries(value: &OsStr) -> impl Iterator<Item = &OsStr> {
    let entries = value.as_bytes().split(|&byte| byte == b',');
    entries.filter(|it| !it.is_empty()).map(OsStr::from_bytes)
}

/// Whether the loader takes `entry` as a path, and not as a name to search for.
pub fn is_path(entry: &OsStr) -> bool {
    entry.as_bytes().contains(&b'/')
}

/// What NCCL hands to `dlopen` for one of the [`entries`], in its order, and then what RCCL does.
pub fn loader_names(entry: &OsStr) -> Vec<OsString> {
    let mut names = vec![entry.to_owned()];
    if !is_path(entry) {
        for start in ["libnccl-net-", "librccl-net-"] {
            names.push(OsString::from_iter([start.as_ref(), entry, ".so".as_ref()]));
        }
    }
    names
}

/// The loaded file that holds `address`.
pub fn file_holding(address: *const c_void) -> Option<PathBuf> {
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: the address is only compared, and all zeros are a valid `Dl_info`.
    let name = unsafe {
        libc::dladdr(address, found.as_mut_ptr());
        found.assume_init().dli_fname
    };
    // SAFETY: it is a C string of the loader's, which lasts while the file is loaded.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?;
    path::absolute(OsStr::from_bytes(name.to_bytes())).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The library of `bin/fabwire` in a tree of `files`, each a hard link to its `original`.
    fn found(files: &[(&str, &str)]) -> Option<String> {
        let root = tempfile::tempdir().unwrap();
        for (name, original) in files {
            let (path, original) = (root.path().join(name), root.path().join(original));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&original, "").unwrap();
            fs::hard_link(original, path).unwrap();
        }
        let library = library_beside(&root.path().join("bin/fabwire"))?;
        Some(library.strip_prefix(&root).unwrap().display().to_string())
    }

    #[test]
    fn the_library_is_found_in_each_layout() {
        for name in [
            "bin/deps/libfabwire.so",
            "bin/libfabwire.so",
            "lib/libnccl-net-fabwire.so",
            "lib64/libnccl-net-fabwire.so",
        ] {
            assert_eq!(found(&[(name, "a")]).as_deref(), Some(name));
        }
        assert_eq!(found(&[("lib/libnccl-net.so", "a")]), None);
    }

    #[test]
    fn a_checkout_never_gives_a_stale_library() {
        let (latest, linked) = ("bin/deps/libfabwire.so", "bin/libfabwire.so");
        assert_eq!(found(&[(latest, "a"), (linked, "a")]).unwrap(), linked);
        assert_eq!(found(&[(latest, "a"), (linked, "b")]).unwrap(), latest);
    }
}
