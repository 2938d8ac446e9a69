# Repeats the multi-process tests to find rare failures. Rounds take the matrix's legs in turn.

source "$(dirname "$0")/../lib/suites.sh"
cd "$root"

rounds=${1:-}
require_count ROUNDS "$rounds"
shift
version=$USUAL_LIBFABRIC
pin=()
while (($#)); do
    case $1 in
    --one-core)
        core=$(awk '/^Cpus_allowed_list:/ { print $2 + 0 }' /proc/self/status)
        pin=(taskset --cpu-list "$core")
        ;;
    --libfabric)
        version=${2:-}
        (($# > 1)) && shift
        ;;
    *) die "soak has no option \"$1\"; it takes --one-core and --libfabric VERSION" ;;
    esac
    shift
done

need_build_tools
choose_libfabrics "$version"
build_suites engine plugin ranks collectives

# run_round LOG PROVIDER LIMIT
run_round() {
    use_leg "${versions[0]}" "$2" "$3"
    run_leg "$1" "${pin[@]}" || return
    # The tests of whole jobs choose their own settings, so once in each cycle of legs is enough.
    [[ $2 == tcp && $3 == default ]] || return 0
    run_suite "$1" 600 "${pin[@]}" env "${libfabric[@]}" "${suite[ranks]}" &&
        run_suite "$1" 600 "${pin[@]}" env "${libfabric[@]}" "${suite[collectives]}"
}

limits=(default 0 1)
logs=$target/soak/$(date +%Y%m%d-%H%M%S)
mkdir -p "$logs"
failed=0
for ((round = 0; round < rounds; round++)); do
    provider=${PROVIDERS[round % ${#PROVIDERS[@]}]}
    eager=${limits[round / ${#PROVIDERS[@]} % ${#limits[@]}]}
    title="round $((round + 1)) of $rounds: $provider, eager limit $eager"
    log=$logs/round-$((round + 1)).log
    if run_round "$log" "$provider" "$eager"; then
        echo "ok      $title"
        rm "$log"
    else
        echo "FAILED  $title; see $log"
        failed=$((failed + 1))
    fi
done

echo "soak: $((rounds - failed)) passed, $failed failed"
((failed == 0)) || die "the logs of the failed rounds are in $logs"
rmdir "$logs"
