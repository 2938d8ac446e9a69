# Every test that needs no root, then the matrix: libfabric version, provider and eager limit.

source "$(dirname "$0")/../lib/efa.sh"
cd "$root"

# check_leg VERSION PROVIDER LIMIT [REMARK]
check_leg() {
    use_leg "$1" "$2" "$3"
    report_leg "libfabric $1, $2, eager limit $3${4:+, $4}" run_leg
}

run_matrix() {
    local version provider eager
    build_suites engine plugin
    for version in "${versions[@]}"; do
        for provider in "${PROVIDERS[@]}"; do
            for eager in 0 1 default; do check_leg "$version" "$provider" "$eager"; done
        done
    done
}

# `test-efa` has the other versions and kinds of device.
run_efa_legs() {
    local version eager
    for version in "${versions[@]}"; do
        [[ $version == 1.22.0 || $version == 2.0.0 ]] || continue
        build_efa_suites
        for eager in default 0; do check_efa_leg "$version" efa "$eager"; done
    done
}

# Upstream's bindings need newer headers than Debian 12's. They get their own build folder,
# because the library's file name does not change with its features.
run_upstream_bindings() {
    local -x PKG_CONFIG_PATH=$cache/libfabric-1.22.0/lib/pkgconfig CARGO_TARGET_DIR=$target/libfabric-sys
    local cargo_options=(--features libfabric-sys)
    build_suites engine plugin
    check_leg 1.22.0 tcp default "feature libfabric-sys"
}

need_build_tools
if (($#)); then
    choose_libfabrics "$@"
    run_matrix
    run_efa_legs
else
    choose_libfabrics system "${LIBFABRIC_VERSIONS[@]}"
    use_libfabric system
    step 2400 "cargo test, on the system's libfabric" \
        env "${libfabric[@]}" cargo test --locked --no-fail-fast
    run_matrix
    run_efa_legs
    [[ " ${versions[*]} " != *" 1.22.0 "* ]] || run_upstream_bindings
fi

report_untested
require_no_failed_leg
say "all tests passed on libfabric: ${versions[*]}"
