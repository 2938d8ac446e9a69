// What a process has asked of its devices. A test finds `softefa_counters` with dlsym.
#pragma once

#include <stdint.h>

struct counters {
    _Atomic uint64_t sends, writes, reads, bytes_sent, host_bytes_registered, queue_pairs;
};
