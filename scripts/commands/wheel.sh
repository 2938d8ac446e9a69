# A wheel with the command and the plugin, which uses the machine's own libfabric.

source "$(dirname "$0")/../lib/package.sh"
cd "$root"

GLIBC=2.28

need_build_tools
need_python_environment wheel-tools cargo-zigbuild==0.24.1 ziglang==0.17.1 \
    build==1.6.1 hatchling==1.33.0 auditwheel==6.8.2 patchelf==0.19.3.0
PATH=$cache/wheel-tools/bin:$PATH

# zig links for a glibc older than this machine's. It brings its own headers for that glibc, and
# must see libfabric's without this machine's others.
libfabric_only=$target/wheel/libfabric
mkdir -p "$libfabric_only"
ln -sfn "$(pkg-config --variable=includedir libfabric)/rdma" "$libfabric_only/rdma"
machine=$(rustc --print host-tuple)
step 1800 "building fabwire for glibc $GLIBC" \
    env CPATH="$libfabric_only" \
    cargo zigbuild --locked --release --target "$machine.$GLIBC" --target-dir "$target/wheel"
built=$target/wheel/$machine/release

project=$scratch/project
cp -r packaging/wheel "$project"
cp README.md LICENSE-APACHE LICENSE-MIT "$project"
add_crate_licences "$project/third-party"
add_programs "$built" "$project/fabwire"
version_of "$built" >"$project/VERSION"

step 300 "packing the wheel" python -m build --wheel --no-isolation --outdir "$scratch/untagged" "$project" >&2
# The wheel gets its platform tag only if the symbols that it needs allow that.
step 300 "checking and tagging the wheel" auditwheel repair --exclude libfabric.so.1 --only-plat \
    --plat "manylinux_${GLIBC/./_}_$(uname -m)" --wheel-dir "$scratch/tagged" "$scratch"/untagged/*.whl >&2
deliver "$scratch"/tagged/*.whl
