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

# build_rigs TARGET...
build_rigs() {
    need_rig_tools
    step 600 "building the rigs: $*" "${make_rigs[@]}" "$@"
}
