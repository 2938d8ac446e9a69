/*
 * Usage: instructions LIBRARY message|idle COUNT
 *
 * The work that `scripts/dev instructions` counts under callgrind: COUNT messages of 8 bytes, or
 * COUNT calls of test that find nothing. One thread plays both ends of a ping-pong, so no call
 * spins and the count repeats from run to run.
 */

#include <dlfcn.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nccl_net.h"

/* NCCL posts receives of this capacity, however short the message. */
enum { CAPACITY = 128 * 1024, MESSAGE_SIZE = 8, WARM_UP_MESSAGES = 600, PAGE = 4096 };

#define OK(call) require((call) == ncclSuccess, #call)

/* A comm, with the memory that it sends from or receives into. */
struct comm {
    void *handle;
    void *memory;
    void *registration;
};

/* One end of the ping-pong: a communicator of its own, with a comm in each direction. */
struct end {
    void *context;
    struct comm sender;
    struct comm receiver;
    void *open_receive;
};

static const ncclNet_v11_t *net;
static struct end ends[2];

static void require(bool holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "instructions: failed: %s\n", what);
        exit(1);
    }
}

static void print_warnings(ncclDebugLogLevel level, unsigned long subsystems, const char *file,
                           int line, const char *format, ...)
{
    va_list arguments;

    (void)subsystems;
    (void)file;
    (void)line;
    if (level == NCCL_LOG_WARN) {
        va_start(arguments, format);
        vfprintf(stderr, format, arguments);
        va_end(arguments);
        fputc('\n', stderr);
    }
}

static void give_memory(struct comm *comm)
{
    comm->memory = aligned_alloc(PAGE, CAPACITY);
    require(comm->memory != NULL, "aligned_alloc");
    memset(comm->memory, 0, CAPACITY);
    OK(net->regMr(comm->handle, comm->memory, CAPACITY, NCCL_PTR_HOST, &comm->registration));
}

static void connect_ends(struct end *from, struct end *to)
{
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *listener = NULL;

    OK(net->listen(to->context, 0, handle, &listener));
    while (from->sender.handle == NULL || to->receiver.handle == NULL) {
        if (from->sender.handle == NULL) {
            OK(net->connect(from->context, 0, handle, &from->sender.handle, NULL));
        }
        if (to->receiver.handle == NULL) {
            OK(net->accept(listener, &to->receiver.handle, NULL));
        }
    }
    OK(net->closeListen(listener));
    give_memory(&from->sender);
    give_memory(&to->receiver);
}

static void post_receive(struct end *end)
{
    struct comm *comm = &end->receiver;
    size_t capacity = CAPACITY;
    int tag = 0;
    void *event = NULL;

    end->open_receive = NULL;
    while (end->open_receive == NULL) {
        OK(net->irecv(comm->handle, 1, &comm->memory, &capacity, &tag, &comm->registration, &event,
                      &end->open_receive));
    }
}

static bool is_done(void *request)
{
    int done = 0;
    int size = 0;

    OK(net->test(request, &done, &size));
    require(!done || size == MESSAGE_SIZE, "a message keeps its size");
    return done;
}

/* `to` has a receive open. The receive for the answer is posted before the send that provokes it. */
static void pass_message(struct end *from, struct end *to)
{
    const struct comm *comm = &from->sender;
    void *send = NULL;
    bool is_sent = false;
    bool is_received = false;

    post_receive(from);
    while (send == NULL) {
        OK(net->isend(comm->handle, comm->memory, MESSAGE_SIZE, 0, comm->registration, NULL, &send));
    }
    while (!is_sent || !is_received) {
        is_sent = is_sent || is_done(send);
        is_received = is_received || is_done(to->open_receive);
    }
}

static void ping_pong(long messages)
{
    for (long i = 0; i < messages; i++) {
        pass_message(&ends[i % 2], &ends[1 - i % 2]);
    }
}

/* Callgrind counts from the entry of this function to its return, and finds it by its name. */
__attribute__((noinline)) void counted_work(bool is_idle, long count)
{
    if (!is_idle) {
        ping_pong(count);
        return;
    }
    for (long i = 0; i < count; i++) {
        require(!is_done(ends[1].open_receive), "nothing arrives while nothing is sent");
    }
}

int main(int argc, char **argv)
{
    ncclNetCommConfig_t config = {.trafficClass = -1};

    require(argc == 4, "the arguments are LIBRARY message|idle COUNT");
    void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
    net = library != NULL ? dlsym(library, "ncclNetPlugin_v11") : NULL;
    if (net == NULL) {
        fprintf(stderr, "instructions: %s\n", dlerror());
        return 1;
    }
    OK(net->init(&ends[0].context, 1, &config, print_warnings, NULL));
    OK(net->init(&ends[1].context, 1, &config, print_warnings, NULL));
    connect_ends(&ends[1], &ends[0]);
    connect_ends(&ends[0], &ends[1]);

    post_receive(&ends[1]);
    ping_pong(WARM_UP_MESSAGES);
    counted_work(strcmp(argv[2], "idle") == 0, strtol(argv[3], NULL, 10));

    OK(net->finalize(ends[0].context));
    OK(net->finalize(ends[1].context));
    return 0;
}
