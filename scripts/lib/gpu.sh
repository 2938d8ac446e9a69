# Runs the plugin with the stand-in for GPU memory, on the software EFA device.

source "$(dirname "${BASH_SOURCE[0]}")/suites.sh"
source "$(dirname "${BASH_SOURCE[0]}")/rigs.sh"

# use_gpu_rig LIBFABRIC_PREFIX [NAME=VALUE...] [WORD...]: builds the rig and the plugin. Sets
# `plugin`, `libfabric_folder`, and the arrays `settings`, `words` and `on_gpu_rig`, which is the
# prefix that runs a program there.
use_gpu_rig() {
    (($#)) || die "name the prefix of a libfabric that was built with CUDA; see docs/rigs.md"
    local folder word
    libfabric_folder='' settings=() words=()
    for folder in "$1/lib" "$1/lib64"; do
        [[ ! -e $folder/libfabric.so.1 ]] || libfabric_folder=$(realpath "$folder")
    done
    [[ $libfabric_folder ]] || die "there is no libfabric.so.1 in \"$1/lib\" or \"$1/lib64\""
    grep -qF libcudart.so "$libfabric_folder/libfabric.so.1" ||
        die "the libfabric in \"$1\" was built without CUDA; see docs/rigs.md"
    # That build may need the user's own rdma-core.
    libfabric_folder+=${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    for word in "${@:2}"; do
        if [[ $word == *=* ]]; then settings+=("$word"); else words+=("$word"); fi
    done

    need_build_tools
    need_cuda_headers
    build_rigs gpu-tests
    use_plugin
    unset NCCL_PROTO
    on_gpu_rig=(env "LD_LIBRARY_PATH=$rigs/softcuda:$libfabric_folder" "${settings[@]}" "$rigs/softefa-run")
}
