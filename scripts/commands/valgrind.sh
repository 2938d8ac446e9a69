# The plugin's C client under memcheck. It runs with eager on and off; any error or leak fails.

source "$(dirname "$0")/../lib/suites.sh"
cd "$root"

need_build_tools
need_packages valgrind
choose_libfabrics "$USUAL_LIBFABRIC"
use_leg "${versions[0]}" tcp default
# The library lies beside its test program, so after `test` there is nothing to build.
build_suites plugin
build_c_client "$scratch/client"
# Valgrind runs one thread at a time; without fair turns a polling one starves the others.
step 600 "valgrind, on libfabric ${versions[0]}" env "${leg[@]}" \
    valgrind --error-exitcode=99 --fair-sched=yes --keep-debuginfo=yes \
    --leak-check=full --errors-for-leak-kinds=definite,indirect --show-leak-kinds=definite,indirect \
    --suppressions=tests/plugin/valgrind.supp \
    "$scratch/client" "$(dirname "${suite[plugin]}")/libfabwire.so"
