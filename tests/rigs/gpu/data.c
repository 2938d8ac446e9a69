// The cases in which every byte must land where it should, and nowhere else.
#include <cuda_runtime_api.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"
#include "transfer.h"

// A check of the stand-in itself, without which the other cases prove little.
void cpu_faults(void)
{
    volatile char *memory;
    OK(cudaMalloc((void **)&memory, PAGE));
    for (int writes = 0; writes < 2; writes++) {
        pid_t child = fork();
        if (!child) {
            setrlimit(RLIMIT_CORE, &(struct rlimit){0});
            _exit(writes ? (*memory = 0) : *memory);
        }
        int status = 0;
        waitpid(child, &status, 0);
        NEED(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV, "the CPU reached device memory");
    }
}

// NCCL has no second try, so every kind of memory that is offered has to work.
void offers_hold(void)
{
    for (enum kind kind = HOST; kind <= DMA_BUF; kind *= 2) {
        if (properties.ptrSupport & kind) {
            printf("rank %d is offered %s memory\n", rank, name_of(kind));
            sweep(kind, kind, 0);
        }
    }
}

void by_address(void)
{
    sweep(CUDA, CUDA, 0);
}

void by_dma_buf(void)
{
    sweep(DMA_BUF, DMA_BUF, 0);
}

void host_to_device(void)
{
    sweep(HOST, CUDA, 0);
    sweep(HOST, DMA_BUF, 0);
}

void device_to_host(void)
{
    sweep(CUDA, HOST, 0);
    sweep(DMA_BUF, HOST, 0);
}

void inside_allocation(void)
{
    size_t lead = 3 * (size_t)PAGE;
    sweep(CUDA, DMA_BUF, lead);
    sweep(DMA_BUF, CUDA, lead);
}

// The tags go in descending order, from a start that varies.
static void send_group(const struct mixed *mixed, int count, uint64_t first_seed)
{
    void *requests[MAX_GROUP];
    for (int i = 0; i < count; i++) {
        int tag = (int)((mix(first_seed) + count - i) % count);
        uint64_t seed = first_seed + tag;
        struct place from = slot(pick(mixed, seed), tag);
        fill(from, some_length(seed), seed);
        requests[i] = start_send(from, some_length(seed), tag);
    }
    for (int i = 0; i < count; i++) {
        finish(requests[i]);
    }
}

static void receive_group(const struct mixed *mixed, int count, uint64_t first_seed)
{
    struct place places[MAX_GROUP];
    void *at[MAX_GROUP], *registrations[MAX_GROUP], *events[MAX_GROUP] = {0}, *request = NULL;
    size_t rooms[MAX_GROUP];
    int tags[MAX_GROUP], lengths[MAX_GROUP];
    for (int i = 0; i < count; i++) {
        places[i] = slot(pick(mixed, first_seed + i), i);
        at[i] = places[i].at;
        registrations[i] = places[i].registration;
        rooms[i] = SLOT - 2 * GUARD;
        tags[i] = i;
        clear(places[i], rooms[i]);
    }
    while (!request) {
        OK(net->irecv(current.comm, count, at, rooms, tags, registrations, events, &request));
    }
    while (!is_done(request, lengths)) {
    }
    flush(count, at, lengths, registrations);
    for (int i = 0; i < count; i++) {
        size_t length = some_length(first_seed + i);
        NEED((size_t)lengths[i] == length, "%d bytes were reported, not %zu", lengths[i], length);
        expect_message(places[i], length, first_seed + i);
    }
}

void grouped(void)
{
    int most = properties.maxRecvs < MAX_GROUP ? properties.maxRecvs : MAX_GROUP;
    struct mixed mixed = open_mixed(MAX_GROUP);
    for (uint64_t round = 0; round < 200; round++) {
        set_step("group %ju", (uintmax_t)round);
        int count = 1 + (int)(mix(round) % most);
        (current.sends ? send_group : receive_group)(&mixed, count, round * MAX_GROUP);
    }
    close_mixed(&mixed);
}

static void *post_in_pipeline(const struct mixed *mixed, unsigned message)
{
    struct place at = slot(pick(mixed, message), message % MAX_DEPTH);
    if (current.sends) {
        fill(at, some_length(message), message);
    } else {
        clear(at, some_length(message));
    }
    return post_end(at, some_length(message));
}

static void check_in_pipeline(const struct mixed *mixed, unsigned message, int length)
{
    set_step("message %u", message);
    NEED((size_t)length == some_length(message), "%d bytes were reported", length);
    struct buffer into = pick(mixed, message);
    flush_message(into, slot(into, message % MAX_DEPTH), length);
    expect_message(slot(into, message % MAX_DEPTH), length, message);
}

// Keeps as many messages in flight as NCCL does, and reuses each slot as soon as it is free.
void pipelined(void)
{
    enum { MESSAGES = 3000 };
    struct mixed mixed = open_mixed(MAX_DEPTH);
    void *requests[MAX_DEPTH];
    for (unsigned started = 0, ended = 0; ended < MESSAGES;) {
        bool has_room = started < MESSAGES && started - ended < MAX_DEPTH;
        void *request = has_room ? post_in_pipeline(&mixed, started) : NULL;
        int lengths[MAX_GROUP];
        if (request) {
            requests[started++ % MAX_DEPTH] = request;
        } else if (ended < started && is_done(requests[ended % MAX_DEPTH], lengths)) {
            if (!current.sends) {
                check_in_pipeline(&mixed, ended, lengths[0]);
            }
            ended++;
        }
    }
    close_mixed(&mixed);
}

static void overflow_receive(enum kind source, size_t length)
{
    enum { ROOM = 500 };
    set_step("%zu bytes from %s memory", length, name_of(source));
    struct buffer buffer = new_buffer(current.sends ? source : CUDA, SLOT);
    struct place at = slot(buffer, 0);
    if (current.sends) {
        fill(at, length, 0);
        // The sender need not learn of it.
        outcome_of_send(at, length);
        meet(other_rank());
    } else {
        NEED(outcome(start_receive(at, ROOM)) != ncclSuccess, "it was reported as received");
        meet(other_rank());
        expect_untouched(at.at + ROOM, SLOT - GUARD - ROOM);
    }
    drop_buffer(buffer);
    close_link();
    open_link();
}

void too_long(void)
{
    for (enum kind source = HOST; source <= CUDA; source *= 2) {
        overflow_receive(source, 1000);
        overflow_receive(source, 100000);
    }
}

// Before 2.24, NCCL gives an empty message the user's address and another buffer's registration.
void empty_outside_registration(void)
{
    struct buffer buffer = new_buffer(CUDA, SLOT);
    struct place elsewhere = buffer.start;
    OK(cudaMalloc((void **)&elsewhere.at, PAGE));
    for (int i = 0; i < 20; i++) {
        NEED(finish(start_end(elsewhere, 0)) == 0, "an empty message had a length");
    }
    warm_up(buffer, 1000);
    OK(cudaFree(elsewhere.at));
    drop_buffer(buffer);
}
