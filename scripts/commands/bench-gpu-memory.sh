# What a message in GPU memory costs on the real efa provider: instructions and device operations.
# Callgrind does the counting, so the figures do not depend on the machine's speed or load.

source "$(dirname "$0")/../lib/gpu.sh"

# sum_counts REPETITIONS FILE...: prints the plugin's instructions for one, and then libfabric's.
# In callgrind's file, `ob=` names the object of the cost lines that follow. The line after `calls=`
# holds the whole cost of a callee, whose object `cob=` gave if it is another. A call to the C
# library or the loader counts for the caller.
sum_counts() {
    PLUGIN=$plugin awk -v repetitions="$1" '
        /^ob=/ { owner = $0 == "ob=" ENVIRON["PLUGIN"] ? "plugin" : /\/libfabric\.so/ ? "libfabric" : "" }
        /^cob=/ { is_to_libc = /\/(libc|libpthread|ld)[-.][^\/]*$/ }
        /^calls=/ { getline; if (is_to_libc) sum[owner] += $2; is_to_libc = 0; next }
        /^[0-9+*-]/ { sum[owner] += $2 }
        END { printf "%.0f %.0f\n", sum["plugin"] / repetitions, sum["libfabric"] / repetitions }' "${@:2}"
}

row() { printf '%-42s %7s %10s %6s %7s %6s\n' "$@"; }

# count TITLE EAGER_LIMIT ARGUMENT...: the arguments are those of tests/rigs/gpu/device_cost.c.
count() {
    local eager=() repetitions sends writes reads own provider
    [[ $2 == default ]] || eager=("FABWIRE_EAGER_MAX_SIZE=$2")
    rm -f "$scratch"/counts.*
    limit 300 env "${eager[@]}" "${on_gpu_rig[@]}" valgrind --quiet --tool=callgrind \
        --toggle-collect='counted_*' --compress-strings=no --callgrind-out-file="$scratch/counts.%p" \
        "$rigs/device_cost" "$plugin" "${@:3}" >"$scratch/operations" || die "cannot count: $1"
    read -r repetitions sends writes reads <"$scratch/operations"
    read -r own provider < <(sum_counts "$repetitions" "$scratch"/counts.*)
    ((own > 0)) || die "callgrind saw no instruction of $plugin"
    row "$1" "$own" "$provider" "$sends" "$writes" "$reads"
}

use_gpu_rig "$@"
((${#words[@]} == 0)) || die "after the prefix come only settings, as NAME=VALUE, not \"${words[0]}\""
need_packages valgrind

say "instructions and device operations for each, at both ends together"
row "" plugin libfabric sends writes reads
count "8 B, host to GPU, receive first" default cost host cuda receive-first 8 1
count "the same, eager off" 0 cost host cuda receive-first 8 1
count "8 B, GPU to GPU, receive first" default cost cuda cuda receive-first 8 1
count "8 B, GPU to GPU, send first" default cost cuda cuda send-first 8 1
count "64 KiB, GPU to GPU, receive first" default cost cuda cuda receive-first 65536 1
count "the same, 8 in flight" default cost cuda cuda receive-first 65536 8
count "a test that finds nothing" default idle
limit 120 "${on_gpu_rig[@]}" "$rigs/device_cost" "$plugin" footprint
