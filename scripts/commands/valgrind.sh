# The plugin's C client under memcheck, with eager on and off. Any error or leak fails.

source "$(dirname "$0")/../lib/suites.sh"
cd "$root"

need_build_tools
need_packages valgrind
choose_libfabrics 1.22.0
# The library lies beside its test program, so after `test` there is nothing to build.
build_suites plugin
build_c_client "$scratch/client"
for eager in default 0; do
    use_leg "${versions[0]}" tcp "$eager"
    # Valgrind runs one thread at a time; without fair turns a polling one starves the others.
    step 600 "valgrind, libfabric ${versions[0]}, eager limit $eager" env "${leg[@]}" \
        valgrind --error-exitcode=99 --fair-sched=yes --leak-check=full --keep-debuginfo=yes \
        --errors-for-leak-kinds=definite,indirect --show-leak-kinds=definite,indirect \
        "$scratch/client" "$(dirname "${suite[plugin]}")/libfabwire.so"
done
