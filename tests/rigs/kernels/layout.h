// What NCCL 2.14.3's host code gives its kernels. These layouts are internal to that release, and
// differ in others. Only the fields that the stand-in reads are named.
#pragma once

#include <assert.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum protocol { LL, LL128, SIMPLE, PROTOCOLS };
enum algorithm { TREE, RING, ALGORITHMS = 4 };

enum {
    // A connection's buffer is a ring of this many steps.
    STEPS = 8,
    MAX_CHANNELS = 32,
    MAX_CHILDREN = 3,
    // In one work.
    MAX_COLLECTIVES = 9,
    MAX_TRANSFERS = 16,
    THREADS_IN_WARP = 32,
    NO_RANK = -1,
};

// One direction between a kernel and NCCL's proxy thread, which calls the net plugin.
// The producer counts filled steps in `*tail`, and the consumer counts freed ones in `*head`.
struct connection {
    char *buffers[PROTOCOLS];
    _Atomic uint64_t *tail, *head;
    char unused[24];
    // By step: the bytes that the proxy is to send.
    _Atomic int *sizes;
    // By step: where the proxy has placed it. Null unless several connections share the buffer.
    _Atomic int *offsets;
    // How far the kernels have got.
    uint64_t step;
    char unused_too[8];
};
static_assert(sizeof(struct connection) == 96, "");

// Collectives and send/receive have connections of their own.
enum traffic { COLLECTIVE, POINT_TO_POINT, TRAFFIC_KINDS };

struct peer {
    struct connection to[TRAFFIC_KINDS], from[TRAFFIC_KINDS];
};

struct channel {
    // By rank.
    struct peer *peers;
    struct {
        int previous, next;
        void *unused;
        int position;
    } ring;
    struct {
        int unused;
        int parent, children[MAX_CHILDREN];
    } tree;
    char unused[100];
    // Tells the host how much of its queue of work it may reuse.
    _Atomic uint32_t *work_taken;
};
static_assert(offsetof(struct channel, tree.parent) == 36 && sizeof(struct channel) == 160, "");

struct communicator {
    int rank, ranks;
    int buffer_bytes[PROTOCOLS];
    char unused[12];
    _Atomic uint32_t *is_aborted;
    struct channel *channels;
};
static_assert(offsetof(struct communicator, channels) == 40, "");

// One channel's share of a collective.
struct collective {
    bool is_used : 1;
    uint8_t warps;
    const char *input;
    char *output;
    // In elements. The host chooses the chunk only for a tree with the Simple protocol.
    size_t count, tree_chunk;
    char unused[4];
    uint8_t share, shares;
    char unused_too[10];
};
static_assert(offsetof(struct collective, share) == 44 && sizeof(struct collective) == 56, "");

// One channel's share of a send or a receive.
struct transfer {
    int peer : 30;
    unsigned protocol : 2;
    enum __attribute__((packed)) { NO_TRANSFER, SEND, RECEIVE } direction;
    char unused[2];
    // In the first of a work's transfers: how many there are.
    uint8_t transfers;
    uint32_t address_high, address_low, bytes_high, bytes_low;
    int chunk_bytes;
};
static_assert(sizeof(struct transfer) == 28, "");

// A kernel gets a list of these for each channel.
struct work {
    union {
        // The index of the next work, unless this is the last.
        int32_t next;
        uint32_t taken_mark;
    };
    uint16_t function;
    bool is_last : 1, is_queued : 1;
    uint8_t unused;
    union {
        struct collective collectives[MAX_COLLECTIVES];
        struct transfer transfers[MAX_TRANSFERS];
    };
};
static_assert(offsetof(struct work, transfers) == 8 && sizeof(struct work) == 512, "");

// The values of `function`. Send/receive comes first, then one function for each of 10 data types.
// The rest are ordered by collective, 6 reductions, data type, algorithm and protocol.
enum {
    SEND_AND_RECEIVE = 0,
    // All-reduce is collective 4, the sum is reduction 0, and int32 is data type 2.
    FIRST_INT32_SUM = 1 + 10 + ((4 * 6 + 0) * 10 + 2) * ALGORITHMS * PROTOCOLS,
};
