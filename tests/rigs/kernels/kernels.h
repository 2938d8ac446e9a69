// Plays NCCL 2.14.3's kernels on CPU threads: all-reduce as a sum of int32, and send and receive,
// with the Simple and LL protocols. Each message has the size that the real kernel gives it.
#pragma once

#include <sys/types.h>

#include "layout.h"

#pragma GCC visibility push(hidden)

// What the threads of one channel have in common. The CPU can reach both.
struct block {
    const struct communicator *communicator;
    const struct channel *channel;
};

// kernel.c

// Calls `function` for each item at once, on new threads, and waits for them all.
void run_together(void *(*function)(void *), void *items, size_t item_bytes, int count);
// One round of a wait. Ends the thread if the communicator was aborted.
void pause_or_abort(struct block block);

// relay.c

struct ranks {
    const int *list;
    int count;
};

// Takes data from some connections, adds it up, and passes it to others.
struct relay {
    struct block block;
    enum protocol protocol;
    size_t element_bytes;
    // A chunk goes as this many messages, each of which takes this many steps.
    int slices, steps_in_slice;
    struct connection *sources[MAX_CHILDREN], *targets[MAX_CHILDREN];
    int source_count, target_count;
};

// Completes a relay whose fields up to `steps_in_slice` are set. NO_RANK in a list is skipped.
void connect_relay(struct relay *relay, enum traffic traffic, struct ranks from, struct ranks to);
// The payload that fits one step.
ssize_t elements_in_step(const struct relay *relay);

// What is done with a chunk: `input` and, with `receives`, the sources are added up. The sum goes
// to `output` and, with `sends`, to the targets. Either pointer may be null.
struct chunk {
    bool receives, sends;
    const char *input;
    char *output;
    // Below zero counts as zero. An empty chunk still goes as messages.
    ssize_t elements;
};
void relay_chunk(const struct relay *relay, struct chunk chunk);

// all_reduce.c

void all_reduce(struct block block, enum algorithm algorithm, enum protocol protocol,
                const struct collective *collective);

// send_receive.c

void send_and_receive(struct block block, const struct transfer *transfers);

static inline ssize_t least(ssize_t a, ssize_t b)
{
    return a < b ? a : b;
}

static inline ssize_t divide_up(ssize_t value, ssize_t divisor)
{
    return (value + divisor - 1) / divisor;
}

static inline ssize_t round_up(ssize_t value, ssize_t multiple)
{
    return divide_up(value, multiple) * multiple;
}

#pragma GCC visibility pop
