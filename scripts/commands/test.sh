# Every test that needs no root, then the matrix: libfabric version, provider and eager limit.

source "$(dirname "$0")/../lib/suites.sh"
cd "$root"

failures=()

# check_leg VERSION PROVIDER LIMIT [REMARK]: one line if it passes, the whole log if not.
check_leg() {
    local title="libfabric $1, $2, eager limit $3${4:+, $4}" log=$scratch/leg.log began=$SECONDS
    use_leg "$1" "$2" "$3"
    : >"$log"
    if run_leg "$log"; then
        awk -v title="$title" -v seconds=$((SECONDS - began)) '/^test result: ok/ { passed += $4 }
            END { printf "ok      %s: %d tests in %d s\n", title, passed, seconds }' "$log"
    else
        cat "$log"
        echo "FAILED  $title"
        failures+=("$title")
    fi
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
else
    choose_libfabrics system "${LIBFABRIC_VERSIONS[@]}"
    use_libfabric system
    step 2400 "cargo test, on the system's libfabric" \
        env "${libfabric[@]}" cargo test --locked --no-fail-fast
    run_matrix
    [[ " ${versions[*]} " != *" 1.22.0 "* ]] || run_upstream_bindings
fi

report_untested
((${#failures[@]} == 0)) || die "these legs failed:$(printf '\n  %s' "${failures[@]}")"
say "all tests passed on libfabric: ${versions[*]}"
