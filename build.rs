//! Finds libfabric, generates its bindings and sets how the outputs are linked.

use std::path::{Path, PathBuf};
use std::{env, panic, process};

const OLDEST_LIBFABRIC: &str = "1.17";
const HEADER: &str = "ffi/libfabric.h";
const LOGGER: &str = "src/bin/fabwire/plugin/logger.c";

fn main() {
    println!("cargo::rerun-if-changed={HEADER}");
    let library = pkg_config::Config::new()
        .atleast_version(OLDEST_LIBFABRIC)
        .probe("libfabric")
        .unwrap_or_else(|cause| {
            let what = format!("libfabric {OLDEST_LIBFABRIC} or newer was not found");
            stop(&what, &cause.to_string())
        });

    // NCCL unloads plugins; our statics and thread-local destructors must outlive that.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    for folder in library.link_paths.iter().filter(|path| !is_system(path)) {
        // RUNPATH, unlike RPATH, lets LD_LIBRARY_PATH choose another libfabric.
        let folder = folder.display();
        println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags,-rpath,{folder}");
    }

    if env::var_os("CARGO_FEATURE_LIBFABRIC_SYS").is_none() {
        generate_bindings(&library.include_paths);
    }

    if env::var_os("CARGO_FEATURE_CLI").is_some() {
        println!("cargo::rerun-if-changed={LOGGER}");
        cc::Build::new().file(LOGGER).compile("fabwire_logger");
    }
}

fn is_system(folder: &Path) -> bool {
    ["/usr/lib", "/usr/lib64", "/lib", "/lib64"]
        .iter()
        .any(|system| folder.starts_with(system))
}

fn generate_bindings(include_paths: &[PathBuf]) {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let shim = out.join("inline_functions.c");
    let builder = bindgen::Builder::default()
        .header(HEADER)
        .clang_args(include_paths.iter().map(|p| format!("-I{}", p.display())))
        .allowlist_function("fi_.*")
        .allowlist_type("fid?_.*")
        .allowlist_var("FI_.*")
        .layout_tests(false)
        // libfabric's data calls are static inline, so they need compiled wrappers.
        .wrap_static_fns(true)
        .wrap_static_fns_suffix("_fabwire")
        .wrap_static_fns_path(&shim);

    // bindgen panics when it finds no libclang.
    panic::catch_unwind(panic::AssertUnwindSafe(|| builder.generate()))
        .unwrap_or_else(|_| stop("libclang was not found", "see bindgen's message above"))
        .unwrap_or_else(|cause| stop("libfabric's headers could not be read", &cause.to_string()))
        .write_to_file(out.join("libfabric.rs"))
        .expect("OUT_DIR is writable");

    cc::Build::new()
        .file(shim)
        .include(".")
        .includes(include_paths)
        .warnings(false)
        .compile("fabwire_inline_functions");
}

fn stop(what: &str, cause: &str) -> ! {
    eprintln!(
        "fabwire: {what}.\n\n\
         On Debian or Ubuntu:  apt-get install libfabric-dev libclang-dev pkg-config\n\
         On Fedora or RHEL:    dnf install libfabric-devel clang-devel pkgconf\n\
         For a libfabric elsewhere, set PKG_CONFIG_PATH to its lib/pkgconfig.\n\n\
         Cause: {}",
        cause.trim()
    );
    process::exit(1)
}
