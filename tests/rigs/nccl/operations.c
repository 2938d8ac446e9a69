// Operations on device memory. Each uses new values, and checks every byte of its result.
#include <stdlib.h>
#include <string.h>

#include "job.h"

// A result has this many bytes after it, which must stay zero.
enum { GUARD = 64 };
// The length of each operation in endless traffic.
enum { ENDLESS_BYTES = 1 << 20 };

// The same on all ranks.
static uint64_t operations;

// What a rank contributes to the current operation. `part` tells its contributions apart.
static uint32_t *values_of(int contributor, int part, size_t bytes)
{
    uint32_t *values = calloc(bytes + GUARD, 1);
    NEED(values, "out of memory");
    uint32_t seed = mix(mix(mix(operations) + contributor) + part);
    for (size_t i = 0; i * sizeof *values < bytes; i++) {
        values[i] = (seed + i) * 2654435761 ^ seed;
    }
    memset((char *)values + bytes, 0, GUARD);
    return values;
}

static char *new_output(size_t bytes)
{
    char *output;
    OK(cudaMalloc((void **)&output, bytes + GUARD));
    OK(cudaMemset(output, 0, bytes + GUARD));
    return output;
}

static char *new_input(int part, size_t bytes)
{
    char *input = new_output(bytes);
    uint32_t *values = values_of(rank, part, bytes);
    OK(cudaMemcpy(input, values, bytes, cudaMemcpyHostToDevice));
    free(values);
    return input;
}

// Compares a result and its guard, and frees both arguments.
static void expect(char *output, uint32_t *expected, size_t bytes)
{
    char *got = malloc(bytes + GUARD);
    NEED(got, "out of memory");
    OK(cudaMemcpy(got, output, bytes + GUARD, cudaMemcpyDeviceToHost));
    for (size_t i = 0; i < bytes + GUARD; i++) {
        NEED(got[i] == ((char *)expected)[i], "byte %zu of %zu is wrong", i, bytes);
    }
    free(got);
    free(expected);
    OK(cudaFree(output));
}

void all_reduce(size_t elements)
{
    set_step("all-reduce of %zu elements", elements);
    operations++;
    size_t bytes = elements * sizeof(int32_t);
    char *input = new_input(0, bytes), *output = new_output(bytes);
    OK(ncclAllReduce(input, output, elements, ncclInt32, ncclSum, communicator, stream));
    finish_stream();
    OK(cudaFree(input));

    uint32_t *sum = values_of(0, 0, bytes);
    for (int other = 1; other < ranks; other++) {
        uint32_t *values = values_of(other, 0, bytes);
        for (size_t i = 0; i < elements; i++) {
            sum[i] += values[i];
        }
        free(values);
    }
    expect(output, sum, bytes);
}

static size_t length_between(int sender, int receiver, size_t most, bool is_uneven)
{
    if (!is_uneven) {
        return most;
    }
    uint64_t random = mix(mix(mix(~operations) + sender) + receiver);
    return random % 5 == 0 ? 0 : mix(random) % (most + 1) >> random % 11;
}

static void exchange(size_t most, bool is_uneven)
{
    set_step("all-to-all of %s%zu bytes", is_uneven ? "up to " : "", most);
    operations++;
    char *inputs[MAX_RANKS], *outputs[MAX_RANKS];
    const int others = ranks - 1;
    OK(ncclGroupStart());
    for (int i = 0; i < others; i++) {
        int peer = (rank + 1 + i) % ranks;
        size_t out = length_between(rank, peer, most, is_uneven);
        size_t in = length_between(peer, rank, most, is_uneven);
        inputs[i] = new_input(peer, out);
        outputs[i] = new_output(in);
        OK(ncclSend(inputs[i], out, ncclInt8, peer, communicator, stream));
        OK(ncclRecv(outputs[i], in, ncclInt8, peer, communicator, stream));
    }
    OK(ncclGroupEnd());
    finish_stream();
    for (int i = 0; i < others; i++) {
        int peer = (rank + 1 + i) % ranks;
        size_t in = length_between(peer, rank, most, is_uneven);
        expect(outputs[i], values_of(peer, rank, in), in);
        OK(cudaFree(inputs[i]));
    }
}

void all_to_all(size_t bytes)
{
    exchange(bytes, false);
}

void uneven_all_to_all(size_t most)
{
    exchange(most, true);
}

void send_ahead(int messages, size_t bytes)
{
    set_step("%d sends of %zu bytes ahead of their receives", messages, bytes);
    operations++;
    char *buffers[messages];
    const bool sends = rank == 0, receives = rank == 1;
    for (int i = 0; i < messages && sends; i++) {
        buffers[i] = new_input(i, bytes);
        OK(ncclSend(buffers[i], bytes, ncclInt8, 1, communicator, stream));
    }
    meet_all();
    for (int i = 0; i < messages && receives; i++) {
        buffers[i] = new_output(bytes);
        OK(ncclRecv(buffers[i], bytes, ncclInt8, 0, communicator, stream));
    }
    finish_stream();
    for (int i = 0; i < messages && sends; i++) {
        OK(cudaFree(buffers[i]));
    }
    for (int i = 0; i < messages && receives; i++) {
        expect(buffers[i], values_of(0, i, bytes), bytes);
    }
}

void a_little_of_each(void)
{
    all_reduce(10);
    all_reduce(100000);
    all_to_all(100);
    all_to_all(300000);
}

static void queue_unchecked(enum pattern pattern, const char *input, char *outputs)
{
    if (pattern == ALL_REDUCE) {
        size_t elements = ENDLESS_BYTES / sizeof(int32_t);
        OK(ncclAllReduce(input, outputs, elements, ncclInt32, ncclSum, communicator, stream));
        return;
    }
    OK(ncclGroupStart());
    for (int peer = 0; peer < ranks; peer++) {
        if (peer != rank) {
            char *output = outputs + (size_t)peer * ENDLESS_BYTES;
            OK(ncclSend(input, ENDLESS_BYTES, ncclInt8, peer, communicator, stream));
            OK(ncclRecv(output, ENDLESS_BYTES, ncclInt8, peer, communicator, stream));
        }
    }
    OK(ncclGroupEnd());
}

void start_endless_traffic(enum pattern pattern)
{
    set_step("endless %s", pattern == ALL_REDUCE ? "all-reduce" : "all-to-all");
    // These stay allocated, since only an abort ends their use.
    char *input = new_input(0, ENDLESS_BYTES), *outputs = new_output((size_t)ranks * ENDLESS_BYTES);
    queue_unchecked(pattern, input, outputs);
    cudaEvent_t first_has_ended = mark_stream();
    for (int i = rank == ranks - 1; i < 32; i++) {
        queue_unchecked(pattern, input, outputs);
    }
    OK(watch(first_has_ended, INFINITY));
    meet_all();
}
