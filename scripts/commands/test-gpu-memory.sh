# The plugin with GPU memory on the real efa provider: every case, or those that are named.
# CI does not run this, because no registry has a libfabric that was built with CUDA.

source "$(dirname "$0")/../lib/gpu.sh"
source "$(dirname "$0")/../lib/nccl.sh"

# run_case LOG CASE [NAME=VALUE...]
run_case() {
    limit 180 env SOFTEFA_JITTER_US=50 "${@:3}" "${on_gpu_rig[@]}" \
        "$rigs/device_memory" "$plugin" "$2" >>"$1" 2>&1
}

# check_case CASE [NAME=VALUE...]
check_case() { report_leg "$*" run_case "$@"; }

# Hosts on which some kind of GPU memory cannot work, and so must not be offered.
check_lesser_hosts() {
    check_case offers-hold SOFTEFA_DMABUF=0
    check_case offers-hold SOFTEFA_PEER_MEMORY=0
    check_case offers-hold SOFTEFA_DMABUF=0 SOFTEFA_PEER_MEMORY=0
    check_case offers-hold SOFTCUDA_DEVICES=0
    check_case offers-hold SOFTEFA_GENERATION=p4d NCCL_PROTO=Simple
    check_case offers-hold SOFTEFA_GENERATION=c5n NCCL_PROTO=Simple
    check_case offers-hold FI_EFA_USE_DEVICE_RDMA=0 NCCL_PROTO=Simple
    check_case polled-memory-is-written-by-nic SOFTEFA_GENERATION=p4d SOFTEFA_IN_ORDER=1
}

# The stand-ins share no PCIe switch, so NCCL has to be told to use GPUDirect in each direction.
check_under_nccl() {
    local eager
    build_nccl_rig
    for eager in on off; do
        use_fabwire 'efa(-direct)?' $eager
        transport='NET/fabwire/0/GDRDMA(/Shared)?'
        on_network+=(NCCL_NET_GDR_LEVEL=SYS NCCL_NET_GDR_READ=1 SOFTEFA_JITTER_US=50 "${settings[@]}"
            "$rigs/softefa-run")
        check_nccl_jobs "NCCL with GPUDirect, eager $eager" "${DATA_JOBS[@]}" "${FAILURE_JOBS[@]}"
    done
}

use_gpu_rig "$@"
listed=$("${on_gpu_rig[@]}" "$rigs/device_memory")
mapfile -t cases <<<"$listed"
cases+=(lesser-hosts nccl)
for name in "${words[@]}"; do
    [[ " ${cases[*]} " == *" $name "* ]] || die "there is no case \"$name\"; choose from: ${cases[*]}"
done

((${#words[@]} == 0)) || cases=("${words[@]}")
for name in "${cases[@]}"; do
    case $name in
    lesser-hosts) check_lesser_hosts ;;
    nccl) check_under_nccl ;;
    *) check_case "$name" ;;
    esac
done
require_no_failed_leg
