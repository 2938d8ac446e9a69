# Runs real NCCL on the stand-in for CUDA.

source "$(dirname "${BASH_SOURCE[0]}")/suites.sh"
source "$(dirname "${BASH_SOURCE[0]}")/rigs.sh"

unset "${!NCCL_@}"

# A job is CASE RANKS [NAME=VALUE...], with a case of tests/rigs/nccl/nccl_job.c.
# Left alone, NCCL chooses the algorithm and the protocol by size.
DATA_JOBS=(
    "all-reduce 2"
    "all-reduce 3"
    "all-reduce 3 NCCL_ALGO=Ring NCCL_PROTO=Simple"
    "all-reduce 3 NCCL_ALGO=Ring NCCL_PROTO=LL"
    "all-reduce 3 NCCL_ALGO=Tree NCCL_PROTO=Simple"
    "all-reduce 3 NCCL_ALGO=Tree NCCL_PROTO=LL"
    "send-receive 2"
    "send-receive 3"
)
FAILURE_JOBS=(
    "killed-in-all-reduce 2"
    "killed-in-all-reduce 3"
    "killed-in-all-to-all 2"
    "killed-in-all-to-all 3"
    "frozen 3"
    "aborts 2"
    "aborts 3"
)

# Needs `plugin`.
build_nccl_rig() {
    need_cuda_headers
    need_nccl
    build_rigs softefa nccl_job
    use_loopback_only
    # NCCL 2.14 takes no path for a plugin.
    mkdir "$scratch/plugin"
    ln -s "$plugin" "$scratch/plugin/libnccl-net-fabwire.so"
}

# What the callers of check_nccl_jobs set.
# The folder of the libfabric to load.
libfabric_folder=
# Variables, and then perhaps a wrapper, to go after `env`.
on_network=()
# What NCCL's log must name for every connection, as a regular expression.
transport=
# What the stats file of each rank must satisfy, in jq. Empty without fabwire.
stats_rule=

# run_nccl_job LOG CASE RANKS [NAME=VALUE...]
run_nccl_job() {
    local log=$1 stats=$scratch/stats status=0 output filter
    rm -rf "$stats" && mkdir "$stats"
    # Only the start of the log is kept, and the rig's verdict: a failing NCCL can log without end.
    exec {output}> >(awk 'NR <= 2000 || /FAILED/' >>"$log")
    filter=$!
    limit 180 "${loopback_only[@]}" env \
        "LD_LIBRARY_PATH=$rigs/softcuda:$rigs/nccl/lib:$scratch/plugin:$libfabric_folder" \
        NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,NET \
        "FABWIRE_STATS_FILE=${stats//%/%%}/%p.json" "${@:4}" "${on_network[@]}" \
        "$rigs/nccl_job" "$2" "$3" 1>&"$output" 2>&1 || status=$?
    exec {output}>&-
    wait "$filter"
    ((status == 0)) || return "$status"
    if ! grep -q ' via ' "$log" || grep ' via ' "$log" | grep -Eqv " via $transport\$"; then
        echo "not every connection was via $transport" >>"$log"
        return 1
    fi
    [[ $stats_rule && $2 == send-receive ]] || return 0
    jq --exit-status --slurp --argjson ranks "$3" "length == \$ranks and all($stats_rule)" \
        "$stats"/*.json >/dev/null 2>>"$log" && return
    jq --compact-output 'del(.size_classes)' "$stats"/*.json >>"$log"
    echo "the stats of each rank must satisfy: $stats_rule" >>"$log"
    return 1
}

# use_fabwire PROVIDER on|off: makes fabwire the network, with eager on or off.
# PROVIDER is a regular expression for the one that it must choose.
use_fabwire() {
    on_network=(NCCL_NET=fabwire NCCL_NET_PLUGIN=fabwire)
    transport='NET/fabwire/0(/Shared)?'
    stats_rule="(.provider | test(\"^$1\$\")) and (.counters.sent | .empty_messages > 0 and .rendezvous_bytes > 0"
    if [[ $2 == on ]]; then
        stats_rule+=" and .eager_bytes > 0)"
    else
        on_network+=(FABWIRE_EAGER_MAX_SIZE=0)
        stats_rule+=" and .eager_messages == 0)"
    fi
}

# check_nccl_jobs TITLE JOB...
check_nccl_jobs() {
    local job words
    for job in "${@:2}"; do
        read -ra words <<<"$job"
        report_leg "$1: ${words[0]} on ${words[1]} ranks${words[2]:+, ${words[*]:2}}" \
            run_nccl_job "${words[@]}"
    done
}
