# One rail against two, between two network namespaces joined by two links of a fixed rate.
# The links are the bottleneck, not the processor, so two rails should give twice the bandwidth.

source "$(dirname "$0")/../lib/setup.sh"

RATE=1gbit
hosts=("fabwire-$$-0" "fabwire-$$-1")
# RFC 5737 keeps these out of real networks. A subnet for each link keeps its traffic on it.
SUBNETS=(192.0.2 198.51.100)

need_build_tools
need_packages iproute2
use_usual_libfabric
build_release
need_root "making network namespaces"

undo() {
    for host in "${hosts[@]}"; do "${as_root[@]}" ip netns delete "$host" || true; done
}

# on HOST COMMAND...
on() { "${as_root[@]}" ip netns exec "${hosts[$1]}" "${@:2}"; }

for host in 0 1; do
    "${as_root[@]}" ip netns add "${hosts[host]}"
    on "$host" ip link set lo up
done
for link in 0 1; do
    on 0 ip link add "rail$link" type veth peer name "rail$link" netns "${hosts[1]}"
    for host in 0 1; do
        on "$host" ip address add "${SUBNETS[link]}.$((host + 1))/24" dev "rail$link"
        on "$host" tc qdisc add dev "rail$link" root tbf rate "$RATE" burst 128kb latency 50ms
        on "$host" ip link set "rail$link" up
    done
done
# The kernel reports a carrier up to a second late, and libfabric skips a link without one.
for host in 0 1; do
    on "$host" timeout 30 sh -c 'while ip link show type veth | grep state | grep -qv "state UP"; do sleep 0.1; done'
done

for default in --rails=1,2 --pattern=stream --sizes=256k,1M,4M --duration=100ms; do
    [[ " $*" == *" ${default%=*}"* ]] || set -- "$default" "$@"
done
token=$(</proc/sys/kernel/random/uuid)
say "two links of $RATE each way, on libfabric ${versions[0]}"
for host in 1 0; do
    start 1800 "${as_root[@]}" ip netns exec "${hosts[host]}" env "${libfabric[@]}" \
        FABWIRE_PROVIDER=tcp FABWIRE_DEVICES=rail FABWIRE_BOOTSTRAP_TOKEN="$token" \
        RANK="$host" WORLD_SIZE=2 FABWIRE_BOOTSTRAP="${SUBNETS[0]}.1:29400" \
        "$target/release/fabwire" bench --no-bare "$@"
done
collect
collect
