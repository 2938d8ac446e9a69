# A tarball that runs from wherever it is unpacked, on the machine's own libfabric.

source "$(dirname "$0")/../lib/package.sh"
cd "$root"

lay_out fabwire
pack
