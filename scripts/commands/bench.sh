# Builds the command and compares eager on with eager off.

source "$(dirname "$0")/../lib/setup.sh"

need_build_tools
# The oldest libfabric with a native tcp provider, and the one that the docs' figures come from.
choose_libfabrics 1.22.0
use_libfabric "${versions[0]}"
step 1800 "building fabwire" cargo build --locked --release --manifest-path "$root/Cargo.toml"
# In the foreground and with no limit: it draws on the terminal, and the options decide its length.
env "${libfabric[@]}" "$target/release/fabwire" bench "$@"
