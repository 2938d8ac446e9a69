# Builds the stand-ins for hardware that are in tests/rigs.

source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

rigs=$target/rigs
make_rigs=(make --silent --keep-going --jobs "$(nproc)" --directory "$rigs" --file source/Makefile)

# link_into_rigs NAME PATH: see tests/rigs/Makefile.
link_into_rigs() {
    mkdir -p "$rigs"
    ln -sfn "$2" "$rigs/$1"
}

need_rig_tools() {
    need_packages make
    need_libfabric 1.22.0 || die "the rigs need micromamba, mamba or conda, to get rdma-core's headers"
    link_into_rigs source "$root/tests/rigs"
    link_into_rigs ffi "$root/ffi"
    link_into_rigs libfabric "$cache/libfabric-1.22.0"
}

# The rigs stand in for CUDA's libraries, so they take its headers alone.
need_cuda_headers() {
    need_conda_environment cuda-headers --no-deps cuda-{cudart-dev,crt-dev,cccl}_linux-64=12.6 ||
        die "the rigs need micromamba, mamba or conda, to get CUDA's headers"
    link_into_rigs cuda "$cache/cuda-headers/targets/x86_64-linux/include"
}

# This build links CUDA's runtime dynamically, so that a stand-in can replace it. Newer ones do not.
need_nccl() {
    need_conda_environment nccl-2.14.3 --no-deps nccl=2.14.3.1=h0800d71_0 ||
        die "the rigs need micromamba, mamba or conda, to get NCCL"
    link_into_rigs nccl "$cache/nccl-2.14.3"
}

# Sets `plugin` to the library to test: that of TEST_PLUGIN, or else a fresh release build.
use_plugin() {
    [[ ${TEST_PLUGIN:-} ]] || build_release
    plugin=$(realpath -e "${TEST_PLUGIN:-$target/release/libfabwire.so}") || die "there is no such plugin"
}

# build_rigs TARGET...
build_rigs() {
    need_rig_tools
    step 600 "building the rigs: $*" "${make_rigs[@]}" "$@"
}
