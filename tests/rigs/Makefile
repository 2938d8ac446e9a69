# Builds the rigs into the current folder. scripts/lib/rigs.sh runs it, and makes these links there:
#   source      this folder
#   ffi         the repository's ffi/
#   libfabric   a prefix with the headers of libfabric 1.22 and of rdma-core 65 or newer
#   cuda        CUDA 12's headers
#   nccl        the prefix of NCCL 2.14.3
# Through them no path holds a space, which make cannot take.

FLAGS := -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Wno-unused-parameter -Werror \
	-Isource -Iffi -isystem libfabric/include -isystem cuda -isystem nccl/include
BUILD = $(CC) -O2 -g -pthread $(FLAGS) -o $@ $(filter %.c,$^)
RANKS := $(wildcard source/ranks/ranks.*)
PLUGIN := $(RANKS) $(wildcard source/ranks/plugin.*) ffi/nccl_net.h
GPU := $(PLUGIN) $(wildcard $(addprefix source/gpu/,link.* buffer.* transfer.*)) softcuda/libcuda.so.1

softefa: libsoftefa.so softefa-run
efa-tests: softefa empty_receive survival traffic_class
gpu-tests: softefa device_memory device_cost

libsoftefa.so: $(wildcard source/softefa/*.[ch])
	$(BUILD) -shared -fPIC -fvisibility=hidden -ldl

softefa-run: source/softefa/run
	install $< $@

empty_receive: source/efa/empty_receive.c $(RANKS)
	$(BUILD) -Llibfabric/lib -Wl,-rpath-link,libfabric/lib -lfabric

survival traffic_class: %: source/efa/%.c $(PLUGIN)
	$(BUILD) -ldl

# One library answers to the names of CUDA's driver, its runtime and NVML.
softcuda/libcuda.so.1: $(wildcard source/softcuda/* source/kernels/*)
	mkdir -p $(@D)
	$(BUILD) -shared -fPIC -Wl,-soname,$(@F),--version-script,$(filter %.map,$^) -ldl
	for name in libcuda.so libcudart.so libcudart.so.11.0 libnvidia-ml.so libnvidia-ml.so.1; do \
		ln -sf $(@F) $(@D)/$$name; done

device_memory: $(addprefix source/gpu/,device_memory.c cases.h data.c paths.c lifetime.c) $(GPU)
	$(BUILD) softcuda/libcuda.so.1 -ldl

device_cost: source/gpu/device_cost.c $(GPU)
	$(BUILD) softcuda/libcuda.so.1 -ldl

nccl_job: $(wildcard source/nccl/*) $(RANKS) softcuda/libcuda.so.1
	$(BUILD) nccl/lib/libnccl.so.2 softcuda/libcuda.so.1 -Wl,-rpath-link,softcuda

lint: $(addprefix lint/,$(wildcard source/*/*.c))

# By its real path, on which clang-tidy finds the repository's settings.
lint/%:
	clang-tidy --quiet --header-filter='(^source|tests/rigs)/' "$$(realpath $*)" -- $(FLAGS)

.PHONY: softefa efa-tests gpu-tests lint
