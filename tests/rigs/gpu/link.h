// The one-way link between the two ranks of a test. At first, rank 0 sends and rank 1 receives.
#pragma once

#include "ranks/plugin.h"

struct link {
    bool sends;
    void *comm, *listener;
};

// The link that the other calls use.
extern struct link current;
// Those of device 0.
extern ncclNetProperties_v11_t properties;

// Forks the ranks, loads the plugin in each, and opens the first link.
void start_pair(const char *plugin_path);
// Closes the link and the communicator, and ends the rank as passed.
_Noreturn void end_pair(void);

// Replaces `current` with a new link in its direction.
void open_link(void);
void close_link(void);

// Runs `body` with a new context on a new thread, as NCCL connects each communicator.
void in_new_communicator(void (*body)(void));

int other_rank(void);

// What this rank has asked of the software device so far.
struct usage {
    uint64_t sends, writes, reads, bytes_sent, host_bytes_registered, queue_pairs;
};
struct usage device_usage(void);
