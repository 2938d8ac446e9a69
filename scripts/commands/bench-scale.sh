# What many peers, many comms and many communicators cost, each beside its target.

source "$(dirname "$0")/../lib/setup.sh"
cd "$root"

need_build_tools
use_usual_libfabric
step 1800 "building the benchmark" cargo bench --locked --bench scale --no-run
step 600 "measuring" env "${libfabric[@]}" cargo bench --locked --quiet --bench scale
