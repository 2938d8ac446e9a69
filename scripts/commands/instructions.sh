# Counts the plugin's instructions for a message and for a fruitless `test`, against their budgets.
# Callgrind does the counting, so the figures do not depend on the machine's speed or load.

source "$(dirname "$0")/../lib/suites.sh"

REPETITIONS=4000
over_budget=()

# sum_counts FILE: prints the plugin's own instructions for one repetition, and then everyone's.
# In callgrind's file, `ob=` names the object of the cost lines that follow. The line after
# `calls=` holds the cost of a callee, which is also listed by itself.
sum_counts() {
    PLUGIN=$plugin awk -v repetitions=$REPETITIONS '
        /^ob=/ { is_own = $0 == "ob=" ENVIRON["PLUGIN"] }
        /^calls=/ { getline; next }
        /^[0-9+*-]/ { all += $2; if (is_own) own += $2 }
        END { printf "%.0f %.0f\n", own / repetitions, all / repetitions }' "$1"
}

# count TITLE BUDGET EAGER_LIMIT message|idle [VARIABLE=VALUE...]
count() {
    local title=$1 budget=$2 counts=$scratch/callgrind.out own all remark=
    use_leg "$USUAL_LIBFABRIC" shm "$3"
    limit 300 env "${leg[@]}" "${@:5}" valgrind --quiet --tool=callgrind \
        --toggle-collect='counted_work*' --compress-strings=no --callgrind-out-file="$counts" \
        "$scratch/instructions" "$plugin" "$4" $REPETITIONS || die "cannot count: $title"
    read -r own all < <(sum_counts "$counts")
    ((own > 0)) || die "callgrind saw no instruction of $plugin"
    if ((own > budget)); then
        over_budget+=("$title")
        remark='  OVER BUDGET'
    fi
    row "$title" "$own" "$budget" "$all$remark"
}

# count_both TITLE BUDGET EAGER_LIMIT message|idle: a stats file raises the budget by 15%.
count_both() {
    count "$@"
    count "$1, stats file" $(($2 * 115 / 100)) "$3" "$4" "FABWIRE_STATS_FILE=${scratch//%/%%}/%p.json"
}

row() { printf '%-38s %6s %7s  %s\n' "$@"; }

(($# <= 1)) || die "instructions takes one argument at most, the path of a plugin"
need_build_tools
need_packages valgrind
need_libfabric "$USUAL_LIBFABRIC" ||
    die "the budgets are for libfabric $USUAL_LIBFABRIC; install micromamba, mamba or conda to get it"
(($#)) || build_release
plugin=$(realpath -e "${1:-$target/release/libfabwire.so}") || die "there is no such plugin"
step 120 "building the counted program" cc -O2 -Wall -Wextra -Werror -I"$root/ffi" \
    "$root/benches/instructions.c" -ldl -o "$scratch/instructions"

say "instructions at both ends together, on shm with libfabric $USUAL_LIBFABRIC"
row "" own budget "with libfabric and libc"
count_both "8 B, eager" 800 default message
count_both "8 B, rendezvous" 1500 0 message
count_both "a test that finds nothing" 60 default idle
((${#over_budget[@]} == 0)) || die "over budget:$(printf '\n  %s' "${over_budget[@]}")"
