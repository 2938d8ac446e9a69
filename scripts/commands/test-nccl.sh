# Real NCCL 2.14.3 on a stand-in for CUDA: over its own Socket transport, and over fabwire.
# A job that fails on Socket too shows a fault of the rig or of NCCL, not of fabwire.

source "$(dirname "$0")/../lib/nccl.sh"
cd "$root"

NETWORKS=(socket tcp efa efa-direct)

check_socket() {
    on_network=(NCCL_NET=Socket) transport='NET/Socket/0(/Shared)?' stats_rule='' libfabric_folder=$scratch
    check_nccl_jobs "NCCL's Socket" "${DATA_JOBS[@]}" "${FAILURE_JOBS[@]}"
}

# check_fabwire VERSION PROVIDER WORD...: the words go after `env`, and lead fabwire to that provider.
check_fabwire() {
    need_libfabric "$1"
    libfabric_folder=$cache/libfabric-$1/lib
    local eager
    for eager in on off; do
        use_fabwire "$2" $eager
        on_network+=("${@:3}")
        check_nccl_jobs "$2, libfabric $1, eager $eager" "${DATA_JOBS[@]}" "${FAILURE_JOBS[@]}"
    done
}

for network; do
    [[ " ${NETWORKS[*]} " == *" $network "* ]] ||
        die "there is no network \"$network\"; choose from: ${NETWORKS[*]}"
done
(($#)) || set -- "${NETWORKS[@]}"

need_build_tools
use_plugin
build_nccl_rig
on_device=(SOFTEFA_JITTER_US=50 "$rigs/softefa-run")
for network; do
    case $network in
    socket) check_socket ;;
    tcp) check_fabwire 1.22.0 tcp FABWIRE_DEVICES=lo ;;
    efa) check_fabwire 1.22.0 efa "${on_device[@]}" ;;
    efa-direct) check_fabwire 2.6.0 efa-direct "${on_device[@]}" ;;
    esac
done
require_no_failed_leg
