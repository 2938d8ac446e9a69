// All-reduce around a ring, and up and down a tree.
//
// NCCL's proxy works out the number of messages by itself, so the chunks must be those of the real
// kernels. Their sizes are multiples of what the kernel's threads move in one go.
#include "kernels.h"
#include "softcuda/internal.h"

enum { ELEMENT = sizeof(int32_t), ELEMENTS_FOR_THREAD = 8 / ELEMENT };

// What is done with a chunk, as in `struct chunk`.
enum { RECEIVES = 1, ADDS_INPUT = 2, KEEPS = 4, SENDS = 8 };

struct job {
    struct relay relay;
    const struct collective *collective;
    // For a tree.
    int actions;
};

static ssize_t threads_of(const struct job *job)
{
    return (ssize_t)job->collective->warps * THREADS_IN_WARP;
}

// Handles up to `elements` from element `first` on.
static void handle(const struct job *job, int actions, ssize_t first, ssize_t elements)
{
    const struct collective *collective = job->collective;
    const char *input = reach(collective->input, collective->count * ELEMENT);
    char *output = reach(collective->output, collective->count * ELEMENT);
    struct chunk chunk = {
        .receives = actions & RECEIVES,
        .sends = actions & SENDS,
        .input = actions & ADDS_INPUT ? input + first * ELEMENT : NULL,
        .output = actions & KEEPS ? output + first * ELEMENT : NULL,
        .elements = least(elements, (ssize_t)collective->count - first),
    };
    relay_chunk(&job->relay, chunk);
}

// A chunk for each rank goes around once to be added up, and once more to be kept by all.
static void ring_round(const struct job *job, ssize_t start, ssize_t chunk)
{
    ssize_t ranks = job->relay.block.communicator->ranks;
    ssize_t share = job->collective->share, shares = job->collective->shares;
    ssize_t last_hop = 2 * (ranks - 1);
    for (ssize_t hop = 0; hop <= last_hop; hop++) {
        ssize_t owner = (job->relay.block.channel->ring.position + 2 * ranks - 1 - hop) % ranks;
        ssize_t index = job->relay.protocol == LL ? owner * shares + share : share * ranks + owner;
        int actions = (hop > 0 ? RECEIVES : 0) | (hop < ranks ? ADDS_INPUT : 0) |
                      (hop >= ranks - 1 ? KEEPS : 0) | (hop < last_hop ? SENDS : 0);
        handle(job, actions, start + index * chunk, chunk);
    }
}

static void around_ring(struct job job)
{
    struct relay *relay = &job.relay;
    const struct channel *channel = relay->block.channel;
    bool is_simple = relay->protocol == SIMPLE;
    if (is_simple) {
        relay->slices = relay->steps_in_slice = 2;
    }
    connect_relay(relay, COLLECTIVE, (struct ranks){&channel->ring.previous, 1},
                  (struct ranks){&channel->ring.next, 1});

    // With Simple, one warp moves no data.
    ssize_t grain = (threads_of(&job) - (is_simple ? THREADS_IN_WARP : 0)) * ELEMENTS_FOR_THREAD;
    ssize_t full_chunk = elements_in_step(relay) * relay->slices * relay->steps_in_slice;
    ssize_t chunks = (ssize_t)job.collective->shares * relay->block.communicator->ranks;
    ssize_t count = (ssize_t)job.collective->count;
    for (ssize_t start = 0; start < count; start += chunks * full_chunk) {
        ssize_t even = divide_up(count - start, chunks);
        ring_round(&job, start,
                   is_simple ? round_up(least(full_chunk, even), grain)
                             : least(full_chunk, round_up(even, grain)));
    }
}

static void *along_tree(void *item)
{
    const struct job *job = item;
    const struct collective *collective = job->collective;
    ssize_t count = (ssize_t)collective->count, shares = collective->shares;
    ssize_t chunk = elements_in_step(&job->relay), grain = threads_of(job) * ELEMENTS_FOR_THREAD;
    if (job->relay.protocol == SIMPLE) {
        chunk = (ssize_t)collective->tree_chunk;
        // Two warps move no data, and each thread takes eight turns.
        grain = (threads_of(job) - 2L * THREADS_IN_WARP) * ELEMENTS_FOR_THREAD * 8;
    }
    ssize_t round = shares * chunk;
    if (round > count) {
        chunk = round_up(divide_up(count, shares), grain);
    }
    for (ssize_t start = 0; start < count; start += round) {
        handle(job, job->actions, start + collective->share * chunk, chunk);
    }
    return NULL;
}

static void up_and_down_tree(struct job job)
{
    const struct channel *channel = job.relay.block.channel;
    struct ranks parent = {&channel->tree.parent, 1};
    struct ranks children = {channel->tree.children, MAX_CHILDREN};
    struct job jobs[] = {job, job}, *up = &jobs[0], *down = &jobs[1];
    bool is_root = channel->tree.parent == NO_RANK;
    // The root has the sum, and turns it around at once.
    up->actions = RECEIVES | ADDS_INPUT | SENDS | (is_root ? KEEPS : 0);
    connect_relay(&up->relay, COLLECTIVE, children, is_root ? children : parent);
    if (!is_root) {
        down->actions = RECEIVES | KEEPS | SENDS;
        connect_relay(&down->relay, COLLECTIVE, parent, children);
    }
    run_together(along_tree, jobs, sizeof *jobs, is_root ? 1 : 2);
}

void all_reduce(struct block block, enum algorithm algorithm, enum protocol protocol,
                const struct collective *collective)
{
    struct relay relay = {block, protocol, ELEMENT, .slices = 1, .steps_in_slice = 1};
    (algorithm == RING ? around_ring : up_and_down_tree)((struct job){relay, collective, 0});
}
