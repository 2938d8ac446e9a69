# The PyTorch example with the plugin and a libfabric, for a GPU machine with no network.

source "$(dirname "$0")/../lib/package.sh"
cd "$root"

lay_out fabwire-pytorch
install -t "$tree" examples/pytorch/check.py
install -m 644 -t "$tree" examples/pytorch/{collectives,evidence}.py

use_usual_libfabric
# Everything that the plugin loads, except the C runtime: that must be the machine's own.
env "${libfabric[@]}" ldd "$tree/lib/libnccl-net-fabwire.so" |
    sed -nE 's/^\s*(\S+) => (\/.*) \(0x.*/\1 \2/p' |
    grep -vE '^lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so' |
    while read -r name path; do install -D "$path" "$tree/libfabric/$name"; done
pack
