# Builds the command and compares eager on with eager off.

source "$(dirname "$0")/../lib/setup.sh"

need_build_tools
use_usual_libfabric
build_release
# In the foreground and with no limit: it draws on the terminal, and the options decide its length.
env "${libfabric[@]}" "$target/release/fabwire" bench "$@"
