# The command and the examples under the real mpirun and torchrun, and across namespaces.

source "$(dirname "$0")/../lib/suites.sh"
cd "$root"

need_build_tools
need_packages iproute2 openmpi-bin openssl
need_torch
step 1200 "building the examples" cargo build --locked --examples
build_suites launchers meeting_points
use_loopback_only
step 900 "launchers" "${loopback_only[@]}" "${suite[launchers]}"
need_root "making network namespaces"
# One at a time: a script cannot be run while another test's child has inherited it open for writing.
step 600 "meeting points" "${as_root[@]}" env PATH="$PATH" "${suite[meeting_points]}" --test-threads=1
