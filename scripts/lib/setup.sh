# Installs what is missing: system packages, conda-forge environments and Python tools.

source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# Tests and packages are built on the system's headers; these are chosen at run time.
LIBFABRIC_VERSIONS=(1.22.0 2.0.0 2.6.0)
# The oldest libfabric with a native tcp provider, and the one that the docs' figures come from.
USUAL_LIBFABRIC=1.22.0

lists_are_fresh=false
update_package_lists() {
    ! $lists_are_fresh || return 0
    lists_are_fresh=true
    need_root "updating the package lists"
    # One unreachable source fails the update, yet the others may well hold what we need.
    limit 600 "${as_root[@]}" apt-get update -qq >&2 ||
        say "some package lists could not be updated"
}

# need_packages NAME...
need_packages() {
    if ! has dpkg-query; then
        say "this is not Debian or Ubuntu; assuming the equivalents of: $*"
        return
    fi
    local name missing=()
    for name; do
        dpkg-query -W -f '${db:Status-Status}\n' "$name" 2>/dev/null | grep -qx installed ||
            missing+=("$name")
    done
    ((${#missing[@]})) || return 0
    need_root "installing ${missing[*]}"
    update_package_lists
    step 1200 "installing ${missing[*]}" "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

need_build_tools() {
    has cargo || die "cargo was not found; install Rust, and put ~/.cargo/bin on PATH"
    need_packages gcc libc6-dev pkg-config libclang-dev libfabric-dev git jq
}

conda_client() {
    command -v micromamba || command -v mamba || command -v conda
}

# need_conda_environment NAME SPECIFICATION...: makes $cache/NAME. Fails if there is no client.
need_conda_environment() {
    local prefix=$cache/$1 client
    shift
    # Written last, so that an interrupted installation is made again.
    local stamp=$prefix/.installed
    [[ -f $stamp && $(<"$stamp") == "$*" ]] && return
    client=$(conda_client) || return 1
    rm -rf "$prefix"
    mkdir -p "$cache"
    step 1800 "installing $* from conda-forge into $prefix" \
        "$client" create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@" >&2
    echo "$*" >"$stamp"
}

# need_libfabric VERSION: fails if it is not here and there is no conda client to get it with.
need_libfabric() {
    case $1 in
    system) ;;
    1.22.0) need_conda_environment "libfabric-$1" "libfabric=$1" ;;
    2.0.0 | 2.6.0) need_conda_environment "libfabric-$1" "libfabric1=$1" ;;
    *) die "unknown libfabric \"$1\"; choose from: system ${LIBFABRIC_VERSIONS[*]}" ;;
    esac
}

# choose_libfabrics VERSION...: sets `versions` to those that can be had, or else to the system's,
# and `untested` to the rest. CI must not pass on fewer versions than it claims.
choose_libfabrics() {
    versions=() untested=()
    local version
    for version; do
        if need_libfabric "$version"; then versions+=("$version"); else untested+=("$version"); fi
    done
    if ((${#untested[@]})) && [[ ${CI:-} == true ]]; then
        die "libfabric ${untested[*]} cannot be installed without micromamba, mamba or conda"
    fi
    ((${#versions[@]})) || versions=(system)
    report_untested
}

report_untested() {
    ((${#untested[@]})) || return 0
    say "NOT TESTED: libfabric ${untested[*]}. Install micromamba, mamba or conda to get them." \
        "The system's libfabric is $(pkg-config --modversion libfabric)."
}

# use_libfabric VERSION: sets the array `libfabric` to the variables that load it, for `env`.
# The tests compare TEST_LIBFABRIC_VERSION with the library that they really loaded.
use_libfabric() {
    local number=$1 folder=$cache/libfabric-$1/lib
    if [[ $1 == system ]]; then
        number=$(pkg-config --modversion libfabric)
        folder=$(pkg-config --variable=libdir libfabric)
    fi
    libfabric=("LD_LIBRARY_PATH=$folder" "TEST_LIBFABRIC_VERSION=$(cut -d. -f1,2 <<<"$number")")
}

# Puts torchrun on PATH, and names the Python that has PyTorch in `torch_python`.
need_torch() {
    local prefix=$cache/torch
    if ! need_conda_environment torch pytorch-cpu=2.13 python=3.12; then
        prefix=$cache/torch-venv
        need_python_environment torch-venv 'torch==2.13.*' numpy
    fi
    torch_python=$prefix/bin/python
    # Last, so that the environment's other programs hide none of the system's.
    PATH=$PATH:$prefix/bin
}

# need_python_environment NAME REQUIREMENT...: makes the virtual environment $cache/NAME.
need_python_environment() {
    local prefix=$cache/$1
    shift
    local stamp=$prefix/.installed
    [[ -f $stamp && $(<"$stamp") == "$*" ]] && return
    need_packages python3-venv
    step 300 "making $prefix" python3 -m venv --clear "$prefix"
    step 1800 "installing $*" "$prefix/bin/pip" install --quiet "$@"
    echo "$*" >"$stamp"
}

# mpirun and torchrun listen on every address. Sets the array `loopback_only` to a prefix that
# leaves a command no network but loopback, or to nothing if we may not make a namespace.
use_loopback_only() {
    loopback_only=()
    unshare --net true 2>/dev/null || return 0
    need_packages iproute2
    loopback_only=(unshare --net sh -c 'ip link set lo up && exec "$@"' sh)
}

use_usual_libfabric() {
    choose_libfabrics "$USUAL_LIBFABRIC"
    use_libfabric "${versions[0]}"
}

build_release() {
    step 1800 "building fabwire" cargo build --locked --release --manifest-path "$root/Cargo.toml"
}
