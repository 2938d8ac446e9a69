/*
 * A plugin with one deliberate fault, to show that the cases of `fabwire check` can fail. It
 * wraps the library that TEST_REAL_PLUGIN names, and TEST_FAULT chooses the fault.
 */

#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "nccl_net.h"

ncclNet_v12_t ncclNetPlugin_v12;

static const ncclNet_v12_t *real;
static ncclDebugLogger_t logger;
static char *last_receive;

static bool has(const char *fault)
{
    const char *chosen = getenv("TEST_FAULT");

    return chosen != NULL && strcmp(chosen, fault) == 0;
}

static ncclResult_t init(void **context, uint64_t communicator, ncclNetCommConfig_t *config,
                         ncclDebugLogger_t log, void *profiler)
{
    logger = log;
    if (has("leaks") && dup(STDERR_FILENO) < 0) {
        return ncclSystemError;
    }
    return real->init(context, communicator, config, log, profiler);
}

static ncclResult_t isend(void *comm, void *data, size_t size, int tag, void *mhandle, void *event,
                          void **request)
{
    if (has("crashes") && size == 0) {
        const struct rlimit no_core = {0, 0};

        setrlimit(RLIMIT_CORE, &no_core);
        signal(SIGSEGV, SIG_DFL);
        raise(SIGSEGV);
    }
    if (has("corrupts") && size > 1000) {
        ((unsigned char *)data)[1000] ^= 2;
    }
    if (has("truncates") && size > 16) {
        size = 16;
    }
    return real->isend(comm, data, size, tag, mhandle, event, request);
}

static ncclResult_t irecv(void *comm, int count, void **data, size_t *sizes, int *tags,
                          void **mhandles, void **events, void **request)
{
    last_receive = data[0];
    if (has("overruns") && last_receive != NULL) {
        last_receive[sizes[0]] = 1;
    }
    const ncclResult_t result =
        real->irecv(comm, count, data, sizes, tags, mhandles, events, request);

    /* Which call meets a peer's death first is a matter of timing. */
    return has("hides-errors") ? ncclSuccess : result;
}

static ncclResult_t test(void *request, int *done, int *sizes)
{
    const ncclResult_t result = real->test(request, done, sizes);

    if (has("chatters") && result != ncclSuccess) {
        logger(NCCL_LOG_WARN, ~0UL, "faulty", 0, "still failed with code %d", result);
    }
    return has("hides-errors") ? ncclSuccess : result;
}

static ncclResult_t close_recv(void *comm)
{
    if (has("writes-late") && last_receive != NULL) {
        *last_receive = 1;
    }
    return real->closeRecv(comm);
}

__attribute__((constructor)) static void wrap(void)
{
    void *library = dlopen(getenv("TEST_REAL_PLUGIN"), RTLD_NOW | RTLD_LOCAL);

    real = library != NULL ? dlsym(library, "ncclNetPlugin_v12") : NULL;
    if (real == NULL) {
        abort();
    }
    ncclNetPlugin_v12 = *real;
    ncclNetPlugin_v12.name = "faulty";
    ncclNetPlugin_v12.init = init;
    ncclNetPlugin_v12.isend = isend;
    ncclNetPlugin_v12.irecv = irecv;
    ncclNetPlugin_v12.test = test;
    ncclNetPlugin_v12.closeRecv = close_recv;
    if (has("lacks-finalize")) {
        ncclNetPlugin_v12.finalize = NULL;
    }
}
