# The legs on the software EFA device that `test` leaves out, or the one that the arguments name.

source "$(dirname "$0")/../lib/efa.sh"
cd "$root"

LEGS=(
    "2.6.0 efa default"
    "2.6.0 efa-direct default"
    "2.6.0 efa-direct 0 SOFTEFA_GENERATION=p5en"
    "2.0.0 efa default SOFTEFA_GENERATION=p5en SOFTEFA_DEVICES=2 FABWIRE_RAILS=2"
    "1.22.0 efa default SOFTEFA_GENERATION=p4d"
)
if (($#)); then
    (($# >= 3)) || die "a leg is VERSION PROVIDER LIMIT [NAME=VALUE...], such as: ${LEGS[2]}"
    LEGS=("$*")
fi

need_build_tools
build_efa_suites
for line in "${LEGS[@]}"; do
    read -ra words <<<"$line"
    need_libfabric "${words[0]}"
    check_efa_leg "${words[@]}"
done
require_no_failed_leg
