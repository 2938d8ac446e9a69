# Builds the rigs into the current folder. scripts/lib/rigs.sh runs it, and makes these links there:
#   source      this folder
#   ffi         the repository's ffi/
#   libfabric   a prefix with the headers of libfabric 1.22 and of rdma-core 65 or newer
# Through them no path holds a space, which make cannot take.

FLAGS := -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Wno-unused-parameter -Werror \
	-Isource -Iffi -isystem libfabric/include
BUILD = $(CC) -O2 -g -pthread $(FLAGS) -o $@ $(filter %.c,$^)
RANKS := $(wildcard source/ranks/ranks.*)
PLUGIN := $(RANKS) $(wildcard source/ranks/plugin.*) ffi/nccl_net.h

softefa: libsoftefa.so softefa-run
efa-tests: softefa empty_receive survival traffic_class

libsoftefa.so: $(wildcard source/softefa/*.[ch])
	$(BUILD) -shared -fPIC -fvisibility=hidden -ldl

softefa-run: source/softefa/run
	install $< $@

empty_receive: source/efa/empty_receive.c $(RANKS)
	$(BUILD) -Llibfabric/lib -Wl,-rpath-link,libfabric/lib -lfabric

survival traffic_class: %: source/efa/%.c $(PLUGIN)
	$(BUILD) -ldl

lint: $(addprefix lint/,$(wildcard source/*/*.c))

# By its real path, on which clang-tidy finds the repository's settings.
lint/%:
	clang-tidy --quiet --header-filter='(^source|tests/rigs)/' "$$(realpath $*)" -- $(FLAGS)

.PHONY: softefa efa-tests lint
