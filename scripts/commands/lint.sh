# Formatters and linters for every language in the repository. Any warning fails.

source "$(dirname "$0")/../lib/rigs.sh"
cd "$root"

need_build_tools
need_packages shellcheck clang-tidy
need_python_environment linters ruff==0.17.8 mypy==2.5.0
if ! { cargo fmt --version && cargo clippy --version; } &>/dev/null; then
    step 600 "installing rustfmt and clippy" rustup component add rustfmt clippy
fi

files() { git ls-files --cached --others --exclude-standard "$@"; }
mapfile -t rust < <(files '*.rs')
mapfile -t shell < <(files .ci/run scripts tests/rigs/softefa/run ':!scripts/lib')
mapfile -t c < <(files '*.c' ':!tests/rigs')

# By file, so that the crates outside this package (fuzz/, tests/dependent) are checked too.
step 120 "rustfmt" rustfmt --edition 2024 --check "${rust[@]}"
# --all-targets leaves out the tests that need root or a launcher.
step 1200 "clippy" cargo clippy --locked --all-targets -- -D warnings
step 1200 "clippy, on the tests that run on request" cargo clippy --locked --test '*' -- -D warnings
step 1200 "clippy, without default features" cargo clippy --locked --no-default-features -- -D warnings
step 1200 "cargo doc" env RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps

step 120 "shellcheck" shellcheck "${shell[@]}"
# What these assign is read by the commands, so alone it looks unused.
step 120 "shellcheck, on the shared files" shellcheck --exclude=SC2034 scripts/lib/*.sh
# One at a time: given several files, clang-tidy 14 sees va_start in the first only.
for file in "${c[@]}"; do
    step 300 "clang-tidy $file" clang-tidy --quiet "$file" -- -Iffi -Wall -Wextra -Werror
done
need_rig_tools
need_cuda_headers
need_nccl
step 900 "clang-tidy, on the rigs" "${make_rigs[@]}" lint

need_torch
for folder in examples/pytorch packaging/wheel; do
    cd "$root/$folder"
    step 120 "ruff format $folder" "$cache/linters/bin/ruff" format --no-cache --check
    step 120 "ruff check $folder" "$cache/linters/bin/ruff" check --no-cache
    step 900 "mypy $folder" \
        "$cache/linters/bin/mypy" --cache-dir "$target/mypy" --python-executable "$torch_python" .
done
