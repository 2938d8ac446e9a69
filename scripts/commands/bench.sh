# Builds the command and compares eager on with eager off.

source "$(dirname "$0")/../lib/rigs.sh"

provider=${FABWIRE_PROVIDER:-${FI_PROVIDER:-}}
[[ ! " $* " =~ \ --provider[\ =]([^\ ]+) ]] || provider=${BASH_REMATCH[1]}

need_build_tools
use_usual_libfabric
device=()
if [[ ${provider,,} == efa* ]] && ! compgen -G '/sys/bus/pci/drivers/efa/*:*' >/dev/null; then
    build_rigs softefa
    device=("$rigs/softefa-run")
fi
# The usual libfabric is older than efa-direct.
if [[ ${provider,,} == efa-direct ]]; then
    choose_libfabrics 2.6.0
    use_libfabric "${versions[0]}"
fi
build_release

warn_of_device() {
    ((${#device[@]})) || return 0
    say "This host has no EFA device, so a software one stands in. ITS TIMES MEAN NOTHING:" \
        "the run shows only that the data arrives, and by which path."
}

warn_of_device
# In the foreground and with no limit: it draws on the terminal, and the options decide its length.
env "${libfabric[@]}" "${device[@]}" "$target/release/fabwire" bench "$@"
warn_of_device
