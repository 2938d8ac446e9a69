# Times `fabwire status` on the files of a large job in which all ranks wait for the last.

source "$(dirname "$0")/../lib/setup.sh"

RANKS=4096
PEERS=64
RUNS=5

need_build_tools
build_release
mkdir "$scratch/job"
say "writing $RANKS files, each with $PEERS peers and $((PEERS / 2)) open requests"
jq -c --argjson ranks $RANKS --argjson peers $PEERS '
    def name: {host: "node\(. / 8 | floor)", pid: (1000 + .), process: "0-\(.)"};
    . as $example | range($ranks) as $rank
    | [range(1; $peers + 1) | ($rank + .) % $ranks | name] as $names
    | (if $rank == $ranks - 1 then 0 else $peers / 2 end) as $open
    | $example + ($rank | name) + {
        rank: $rank, world_size: $ranks, written_at_millis: (now * 1000 | floor), interval_millis: 600000,
        peers: [range($peers) | $example.peers[0] + $names[.] + {open: (if . < $open then 1 else 0 end)}],
        open_requests: [$names[:$open][] | $example.open_requests[0] + {peer: .}]
    }' "$root/tests/fixtures/stats-running.json" | split --lines=1 --suffix-length=4 - "$scratch/job/"

status=("$target/release/fabwire" status "$scratch/job")
"${status[@]}" >"$scratch/report"
grep "^End of the chain: rank $((RANKS - 1)) " "$scratch/report" || die "the last rank was not named"
say "the median of $RUNS runs on $(du -sh "$scratch/job" | cut -f 1) of cached files, with $(nproc) cores"
TIMEFORMAT='%R s, with %U s of user time and %S s of system time'
for option in '' --json --prometheus; do
    printf '%-14s' "${option:-text}"
    for ((run = 0; run < RUNS; run++)); do
        { time "${status[@]}" ${option:+"$option"} >/dev/null; } 2>&1
    done | sort -n | sed -n "$((RUNS / 2 + 1))p"
done
