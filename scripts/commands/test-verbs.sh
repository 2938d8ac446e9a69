# The data, empty-message and close tests on a real verbs stack, with eager on and off.

source "$(dirname "$0")/../lib/suites.sh"
source "$(dirname "$0")/../lib/guest.sh"
cd "$root"

MODULES=(data:: empty:: close::)

need_build_tools
(($#)) || set -- 1.22.0 2.0.0
choose_libfabrics "$@"
need_guest
build_suites engine

"${suite[engine]}" --list >"$scratch/tests"
for module in "${MODULES[@]}"; do
    grep -q "^$module" "$scratch/tests" || die "the engine suite has no module $module"
done

{
    echo "cd ${root@Q} && status=0 || exit"
    for version in "${versions[@]}"; do
        for eager in default 0; do
            use_leg "$version" 'verbs;ofi_rxm' "$eager"
            echo "echo '==> libfabric $version, verbs;ofi_rxm, eager limit $eager'"
            # One test at a time: each is two polling processes, and there are two processors.
            echo "env ${leg[*]@Q} ${suite[engine]@Q} --test-threads=1 --color=never ${MODULES[*]} || status=1"
        done
    done
    echo "exit \$status"
} >"$scratch/job"
run_in_guest 1800 "$scratch/job"
report_untested
