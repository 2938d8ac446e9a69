# On a real verbs stack: starting with no setting, then the data, empty-message and close tests
# with eager on and off.

source "$(dirname "$0")/../lib/suites.sh"
source "$(dirname "$0")/../lib/guest.sh"
cd "$root"

MODULES=(data:: empty:: close::)
# One test at a time: each is two polling processes, and there are two processors.
OPTIONS=(--test-threads=1 --color=never)

need_build_tools
(($#)) || set -- 1.22.0 2.0.0
choose_libfabrics "$@"
need_guest
build_suites engine verbs

"${suite[engine]}" --list >"$scratch/tests"
for module in "${MODULES[@]}"; do
    grep -q "^$module" "$scratch/tests" || die "the engine suite has no module $module"
done

{
    echo "cd ${root@Q} && status=0 || exit"
    # The library needs one variable on Soft-RoCE. As a user would, take it from fabwire's message.
    echo "named=\$(${target@Q}/debug/fabwire info 2>&1 | grep -om1 'FI_UNIVERSE_SIZE=[0-9]*') || exit"
    for version in "${versions[@]}"; do
        use_libfabric "$version"
        echo "echo '==> libfabric $version, no setting'"
        echo "env ${libfabric[*]@Q} ${suite[verbs]@Q} ${OPTIONS[*]} || status=1"
        for eager in default 0; do
            use_leg "$version" 'verbs;ofi_rxm' "$eager"
            echo "echo '==> libfabric $version, verbs;ofi_rxm, eager limit $eager'"
            echo "env \"\$named\" ${leg[*]@Q} ${suite[engine]@Q} ${OPTIONS[*]} ${MODULES[*]} || status=1"
        done
    done
    echo "exit \$status"
} >"$scratch/job"
run_in_guest 1800 "$scratch/job"
report_untested
