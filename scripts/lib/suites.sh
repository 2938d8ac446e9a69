# Builds the multi-process test programs once, so that they can run many times without cargo:
# on other libfabric versions, as root, or in a guest.

source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

PROVIDERS=(tcp 'tcp;ofi_rxm' shm)

# A developer's own settings must not change what a leg means.
unset "${!FABWIRE_@}" OFI_NCCL_EAGER_MAX_SIZE "${!FI_@}" "${!SOFTEFA_@}" "${!SOFTCUDA_@}" \
    "${!NCCL_NET@}" NCCL_SOCKET_IFNAME NCCL_SOCKET_FAMILY NCCL_IB_HCA OFI_NCCL_EXCLUDE_TCP_IF

declare -A suite
cargo_options=()

# build_suites NAME...: sets suite[NAME] to the path of each test program.
build_suites() {
    local name targets=() messages=$scratch/cargo.json
    for name; do targets+=(--test "$name"); done
    step 1200 "building the tests: $*" \
        cargo test --locked --no-run "${cargo_options[@]}" "${targets[@]}" \
        --message-format=json-render-diagnostics >"$messages"
    for name; do
        suite[$name]=$(jq -r --arg name "$name" \
            'select(.target.kind == ["test"] and .target.name == $name) | .executable // empty' "$messages")
    done
}

# use_leg VERSION PROVIDER LIMIT: sets the array `leg` to the variables of one matrix leg.
use_leg() {
    use_libfabric "$1"
    leg=("${libfabric[@]}" "FABWIRE_PROVIDER=$2")
    [[ $2 != tcp* ]] || leg+=(FABWIRE_DEVICES=lo)
    [[ $3 == default ]] || leg+=("FABWIRE_EAGER_MAX_SIZE=$3")
}

# run_suite LOG SECONDS COMMAND...: appends a test program's output to LOG.
# A filter that matches nothing is a failure: a renamed module must not drop out unnoticed.
run_suite() {
    local log=$1 seconds=$2
    shift 2
    echo "\$ ${*@Q}" >>"$log"
    limit "$seconds" "$@" >>"$log" 2>&1 || return
    grep '^test result: ' "$log" | tail -n 1 | grep -q '^test result: ok\. [1-9]' && return
    echo "no test ran" >>"$log"
    return 1
}

# run_leg LOG [WRAPPER...]: runs the engine's and the plugin's tests with the variables in `leg`.
run_leg() {
    local log=$1
    shift
    run_suite "$log" 300 "$@" env "${leg[@]}" "${suite[engine]}" &&
        run_suite "$log" 300 "$@" env "${leg[@]}" "${suite[plugin]}" matrix_
}

failed_legs=()

# report_leg TITLE FUNCTION [ARGUMENT...]: calls FUNCTION with a log file before its arguments.
# Prints one line if it passes, and the whole log if not.
report_leg() {
    local title=$1 log=$scratch/leg.log began=$SECONDS
    : >"$log"
    if "$2" "$log" "${@:3}"; then
        awk -v title="$title" -v seconds=$((SECONDS - began)) '/^test result: ok/ { passed += $4 }
            END { printf "ok      %s: %s%d s\n", title, passed ? passed " tests in " : "", seconds }' "$log"
    else
        cat "$log"
        echo "FAILED  $title"
        failed_legs+=("$title")
    fi
}

require_no_failed_leg() {
    ((${#failed_legs[@]} == 0)) || die "these failed:$(printf '\n  %s' "${failed_legs[@]}")"
}

# build_c_client FILE: the C program that moves data through every version of the plugin's table.
build_c_client() {
    step 120 "building the C client" \
        cc -g -Wall -Wextra -Werror -I"$root/ffi" "$root/tests/plugin/client.c" -ldl -o "$1"
}
