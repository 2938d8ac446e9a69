# The command and the examples under the real mpirun and torchrun.

source "$(dirname "$0")/../lib/suites.sh"
cd "$root"

need_build_tools
need_packages openmpi-bin
need_torch
step 1200 "building the examples" cargo build --locked --examples
build_suites launchers
use_loopback_only
step 900 "launchers" "${loopback_only[@]}" "${suite[launchers]}"
