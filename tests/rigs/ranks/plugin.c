#include "plugin.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const ncclNet_v11_t *net;
void *context;
int traffic_class = -1;

static pthread_mutex_t warnings_lock = PTHREAD_MUTEX_INITIALIZER;
static char warnings[1 << 16];

static void log_line(ncclDebugLogLevel level, unsigned long subsystems, const char *file, int line,
                     const char *format, ...)
{
    char text[2048];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    if (level <= NCCL_LOG_WARN || getenv("NCCL_DEBUG")) {
        fprintf(stderr, "rank %d logs: %s\n", rank, text);
    }
    if (level <= NCCL_LOG_WARN) {
        pthread_mutex_lock(&warnings_lock);
        size_t used = strlen(warnings);
        snprintf(warnings + used, sizeof warnings - used, "%s\n", text);
        pthread_mutex_unlock(&warnings_lock);
    }
}

bool has_warned(const char *text)
{
    pthread_mutex_lock(&warnings_lock);
    bool is_there = strstr(warnings, text) != NULL;
    pthread_mutex_unlock(&warnings_lock);
    return is_there;
}

void load_plugin(const char *path)
{
    void *library = dlopen(path, RTLD_NOW);
    net = library ? dlsym(library, "ncclNetPlugin_v11") : NULL;
    NEED(net, "%s", dlerror());
    open_context();
}

void open_context(void)
{
    static uint64_t communicators;
    ncclNetCommConfig_t config = {.trafficClass = traffic_class};
    OK(net->init(&context, ++communicators, &config, log_line, NULL));
}

ncclResult_t post_send(struct place from, size_t length, int tag, void **request)
{
    *request = NULL;
    return net->isend(from.comm, from.at, length, tag, from.registration, NULL, request);
}

ncclResult_t post_receive(struct place into, size_t room, void **request)
{
    void *at = into.at, *event = NULL;
    int tag = 0;
    *request = NULL;
    return net->irecv(into.comm, 1, &at, &room, &tag, &into.registration, &event, request);
}

void *start_send(struct place from, size_t length, int tag)
{
    void *request = NULL;
    while (!request) {
        OK(post_send(from, length, tag, &request));
    }
    return request;
}

void *start_receive(struct place into, size_t room)
{
    void *request = NULL;
    while (!request) {
        OK(post_receive(into, room, &request));
    }
    return request;
}

bool is_done(void *request, int *sizes)
{
    int done = 0;
    OK(net->test(request, &done, sizes));
    return done;
}

int finish(void *request)
{
    int sizes[MAX_GROUP] = {-1};
    while (!is_done(request, sizes)) {
    }
    return sizes[0];
}

ncclResult_t outcome(void *request)
{
    int done = 0;
    ncclResult_t result = ncclSuccess;
    while (!done && result == ncclSuccess) {
        result = net->test(request, &done, NULL);
        // This may last for a peer timeout, in which other tests can use the core.
        idle_for(100e-6);
    }
    return result;
}

ncclResult_t outcome_of_send(struct place from, size_t length)
{
    void *request = NULL;
    ncclResult_t result = ncclSuccess;
    while (!request && result == ncclSuccess) {
        result = post_send(from, length, 0, &request);
    }
    return result == ncclSuccess ? outcome(request) : result;
}
