# What can be tested of the PyTorch example without a GPU. NCCL itself does not run here.

source "$(dirname "$0")/../lib/setup.sh"
cd "$root"

need_torch
export PYTHONDONTWRITEBYTECODE=1
step 300 "the example's unit tests" "$torch_python" -m unittest discover -s examples/pytorch

tarball=$(scripts/dev pack-pytorch)
pack="$scratch/unpacked elsewhere"
mkdir "$pack"
tar --extract --strip-components=1 --file "$tarball" --directory "$pack"
cd "$pack"

export LD_LIBRARY_PATH=$pack/libfabric
ldd lib/libnccl-net-fabwire.so >"$scratch/libraries"
grep -qF "libfabric.so.1 => $pack/" "$scratch/libraries" || die "the pack does not load its own libfabric"
if grep -F -e 'not found' -e "$cache" "$scratch/libraries"; then
    die "the pack lacks the libraries above"
fi
step 600 "the packed plugin, on the packed libfabric" \
    env FABWIRE_DEVICES=lo bin/fabwire check --plugin lib/libnccl-net-fabwire.so
unset LD_LIBRARY_PATH

use_loopback_only
step 600 "the packed example on gloo, starting its own two ranks" \
    "${loopback_only[@]}" "$torch_python" check.py --backend gloo
step 600 "the packed example on gloo, under torchrun with three ranks" \
    "${loopback_only[@]}" env OMP_NUM_THREADS=1 \
    torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=3 check.py --backend gloo
say "this was gloo: the example has not run under real NCCL"
