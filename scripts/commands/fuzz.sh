# Runs each target in fuzz/ under libFuzzer. The flags are those that cargo-fuzz passes when no
# sanitizer is asked for, so the stable compiler is enough.

source "$(dirname "$0")/../lib/setup.sh"
cd "$root/fuzz"

seconds=${1:-15}
require_count SECONDS "$seconds"
need_build_tools
need_packages g++

flags=(
    --cfg fuzzing -Cdebug-assertions -Cpasses=sancov-module
    -Cllvm-args=-sanitizer-coverage-level=4
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters
    -Cllvm-args=-sanitizer-coverage-pc-table
    -Cllvm-args=-sanitizer-coverage-trace-compares
)
# Naming the machine keeps the flags away from build scripts, which do not link libFuzzer.
machine=$(rustc --print host-tuple)
step 1200 "building the fuzz targets" env RUSTFLAGS="${flags[*]}" \
    cargo build --release --bins --target "$machine" --target-dir "$target/fuzz" \
    --message-format=json-render-diagnostics >"$scratch/cargo.json"
mapfile -t programs < <(jq -r '.executable // empty' "$scratch/cargo.json")
((${#programs[@]})) || die "fuzz/Cargo.toml has no targets"

for program in "${programs[@]}"; do
    name=$(basename "$program")
    mkdir -p "corpus/$name" "artifacts/$name"
    say "fuzzing $name for $seconds s"
    if ! limit $((seconds + 120)) "$program" "corpus/$name" -artifact_prefix="artifacts/$name/" \
        -max_total_time="$seconds" -timeout=20 &>"$scratch/log"; then
        tail -n 60 "$scratch/log"
        die "$name failed; the input is in fuzz/artifacts/$name"
    fi
    tail -n 2 "$scratch/log"
done
