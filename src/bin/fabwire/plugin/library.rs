//! Opens a plugin's library and reads its table.

use std::ffi::{CStr, OsStr};
use std::mem::{MaybeUninit, offset_of};
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use fabwire::internal::abi::{Table, VERSIONS};
use fabwire::internal::{linked_table, variable};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::search::{self, NETWORK_VARIABLE, PLUGIN_VARIABLE};

/// One version of a loaded plugin. The library is unloaded with its last clone.
#[derive(Clone)]
pub struct Plugin {
    pub(super) table: Table,
    pub(super) version: u32,
    path: Option<PathBuf>,
    _library: Option<Arc<Library>>,
}

impl Plugin {
    /// Loads `path`, and takes the table of `version` or else the highest.
    pub fn load(path: &Path, version: Option<u32>) -> Result<Self> {
        // A bare name would only be looked for on the loader's search path.
        let file = path.canonicalize().unwrap_or_else(|_| path.into());
        let library = open(file.as_os_str())
            .with_context(|| format!("cannot load the plugin {}", path.display()))?;
        Self::new(library, version)
            .with_context(|| format!("cannot use the plugin {}", path.display()))
    }

    /// Loads the plugin that NCCL would use with `NCCL_NET_PLUGIN` set to `value`: of those in the
    /// list that load, the one that `NCCL_NET` names, or else the first.
    pub fn load_as_nccl(value: &OsStr, version: Option<u32>) -> Result<Self> {
        ensure!(
            !value.eq_ignore_ascii_case("none"),
            "{PLUGIN_VARIABLE}={value:?} tells NCCL to load no plugin. Unset it, or give --plugin"
        );
        let (mut loaded, mut causes) = (Vec::new(), Vec::new());
        for entry in search::entries(value) {
            let library = search::loader_names(entry).iter().find_map(|name| {
                let failed = |error: &_| causes.push(format!("{error}"));
                open(name).inspect_err(failed).ok()
            });
            match library.map(|library| Self::new(library, version)) {
                Some(Ok(plugin)) => loaded.push(plugin),
                Some(Err(error)) => causes.push(format!("{}: {error:#}", entry.display())),
                None => {}
            }
        }
        let network = variable(NETWORK_VARIABLE).unwrap_or_default();
        let named = loaded
            .iter()
            .find(|it| network.eq_ignore_ascii_case(it.name()));
        named.or(loaded.first()).cloned().ok_or_else(|| {
            causes.push("unset it to check fabwire's own plugin".into());
            let causes = causes.join("; ");
            anyhow!("{PLUGIN_VARIABLE}={value:?} names no plugin that loads: {causes}")
        })
    }

    fn new(library: Library, version: Option<u32>) -> Result<Self> {
        let find = |version| {
            let name = format!("ncclNetPlugin_v{version}");
            // SAFETY: only the symbol's address is taken.
            let symbol = unsafe { library.get::<*const Table>(name.as_bytes()) };
            symbol.ok().map(|address| *address)
        };
        let (table, version) = choose(version, find)?;
        Ok(Self {
            table,
            version,
            path: find(version).and_then(|table| search::file_holding(table.cast())),
            _library: Some(Arc::new(library)),
        })
    }

    /// Loads fabwire's own plugin. `cargo install` leaves no library, so without one this takes
    /// the same code from the executable.
    pub fn own(version: Option<u32>) -> Result<Self> {
        match search::own_library() {
            Ok(path) => Self::load(&path, version),
            Err(_) => Self::linked(version),
        }
    }

    /// fabwire's plugin as it is linked into this executable.
    pub fn linked(version: Option<u32>) -> Result<Self> {
        let (table, version) = choose(version, |each| linked_table(each).map(ptr::from_ref))
            .context("cannot use fabwire's plugin")?;
        Ok(Self {
            table,
            version,
            path: None,
            _library: None,
        })
    }

    /// The file that was loaded. There is none for the code in this executable.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// The name that `NCCL_NET` selects.
    pub fn name(&self) -> String {
        // SAFETY: `read_table` found it non-null, and the library is still loaded.
        let name = unsafe { CStr::from_ptr(self.table.name) };
        name.to_string_lossy().into()
    }

    /// The version of the ABI in use.
    pub fn version(&self) -> u32 {
        self.version
    }
}

fn open(name: &OsStr) -> Result<Library, libloading::Error> {
    // SAFETY: running the library's initialisers is what the user asked for.
    unsafe { Library::open(Some(name), RTLD_NOW | RTLD_LOCAL) }
}

/// `find` gives the address of a version's exported table.
fn choose(wanted: Option<u32>, find: impl Fn(u32) -> Option<*const Table>) -> Result<(Table, u32)> {
    let (oldest, newest) = VERSIONS.into_inner();
    let exported: Vec<_> = VERSIONS.filter(|&each| find(each).is_some()).collect();
    let highest = *exported
        .last()
        .with_context(|| format!("it exports none of ncclNetPlugin_v{oldest} to _v{newest}"))?;
    let version = wanted.unwrap_or(highest);
    let address = find(version)
        .filter(|_| exported.contains(&version))
        .with_context(|| format!("it has versions {exported:?} of the ABI, and not {version}"))?;
    // SAFETY: a symbol of this name is a table of this version.
    Ok((unsafe { read_table(address, version) }?, version))
}

/// # Safety
/// `address` leads to a table of `version`, in which any slot may be null.
unsafe fn read_table(address: *const Table, version: u32) -> Result<Table> {
    const WORD: usize = size_of::<usize>();
    let mut table = MaybeUninit::<Table>::zeroed();
    let words = table.as_mut_ptr().cast::<usize>();
    // SAFETY: both have at least that many bytes. The slots of later versions stay null.
    unsafe { ptr::copy_nonoverlapping(address.cast(), words, Table::size(version) / WORD) };

    let optional = [offset_of!(Table, reg_mr_dma_buf), offset_of!(Table, iflush)];
    let finalize = (version >= 11).then_some(offset_of!(Table, finalize));
    for offset in (0..Table::size(6)).step_by(WORD).chain(finalize) {
        // SAFETY: the offset is within the table.
        let filled = unsafe { words.byte_add(offset).read() } != 0;
        ensure!(
            filled || optional.contains(&offset),
            "ncclNetPlugin_v{version} has a null pointer at offset {offset}, which NCCL uses"
        );
    }
    // SAFETY: every slot that is not an `Option` was found non-null.
    Ok(unsafe { table.assume_init() })
}
