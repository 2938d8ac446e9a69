# The tests that need several hosts, which they make as network namespaces.

source "$(dirname "$0")/../lib/suites.sh"
cd "$root"

need_build_tools
need_packages iproute2 nftables
use_usual_libfabric
# Built as the caller, so that root leaves no files in the build folder.
step 1200 "building the examples" cargo build --locked --examples
build_suites two_hosts cluster devices
need_root "making network namespaces"
for name in two_hosts cluster devices; do
    step 600 "$name, on libfabric ${versions[0]}" "${as_root[@]}" env "${libfabric[@]}" "${suite[$name]}"
done
