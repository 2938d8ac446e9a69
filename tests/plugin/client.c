/*
 * Usage: client LIBRARY
 *
 * Loads fabwire's plugin in two processes, and moves checked data through every version of the
 * ABI, with eager on and off. It also makes the calls that only a C caller can get wrong.
 */

#include <dlfcn.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "any_version.h"
#include "layout.h"

enum { CAPACITY = 128 * 1024, LIMIT = 8192, DEADLINE_SECONDS = 300, GARBAGE = 0xA5 };

#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == ncclSuccess)
#define REFUSED(call, code, words) CHECK((call) == (code) && strstr(last_warning, words) != NULL)

static struct net net;
static bool is_sender;
static int line;
static int ptr_support;
static char last_warning[1024];
static char start_up_line[1024];
static unsigned char memory[MAX_GROUP][CAPACITY];

static void check(bool holds, const char *condition, int line_number)
{
    if (!holds) {
        fprintf(stderr, "client.c:%d: %s, v%d: not true: %s\nlast warning: %s\n", line_number,
                is_sender ? "sender" : "receiver", net.version, condition, last_warning);
        exit(1);
    }
}

static void logger(ncclDebugLogLevel level, unsigned long subsystems, const char *file,
                   int line_number, const char *format, ...)
{
    char text[sizeof last_warning];
    va_list arguments;

    (void)line_number;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    /* NCCL puts the file into a format, and by default shows only the subsystem INIT. */
    CHECK(strchr(file, '%') == NULL && (subsystems & 1) != 0);
    if (level == NCCL_LOG_WARN) {
        memcpy(last_warning, text, strlen(text) + 1);
    } else if (strstr(text, "libfabric") != NULL) {
        CHECK(strcmp(start_up_line, text) != 0);
        memcpy(start_up_line, text, strlen(text) + 1);
    }
}

static void tell(const void *bytes, size_t size)
{
    CHECK(send(line, bytes, size, MSG_NOSIGNAL) == (ssize_t)size);
}

static void hear(void *bytes, size_t size)
{
    CHECK(recv(line, bytes, size, MSG_WAITALL) == (ssize_t)size);
}

static void meet(void)
{
    char byte = 0;

    tell(&byte, 1);
    hear(&byte, 1);
}

/* Declares `p`, has the plugin fill it, and checks that it wrote every common field and no more. */
#define GET_PROPERTIES(version)                                                                    \
    struct {                                                                                       \
        ncclNetProperties_##version##_t inner;                                                     \
        unsigned char after;                                                                       \
    } box;                                                                                         \
    const ncclNetProperties_##version##_t *p = &box.inner;                                         \
    memset(&box, GARBAGE, sizeof box);                                                             \
    OK(net.version->getProperties(0, &box.inner));                                                 \
    CHECK(box.after == GARBAGE && strlen(p->name) > 0 && (p->ptrSupport & NCCL_PTR_HOST) != 0);    \
    ptr_support = p->ptrSupport;                                                                   \
    CHECK(p->speed >= 0 && p->port >= 0 && p->latency == 0 && p->maxComms > 0);                    \
    CHECK(p->maxRecvs == MAX_GROUP && (p->pciPath == NULL || p->pciPath[0] == '/'))

#define CHECK_SINCE_V9()                                                                           \
    CHECK(p->regIsGlobal == 0 && p->forceFlush == 0 && p->netDeviceType == 0);                     \
    CHECK(p->vProps.ndevs == 1 && p->vProps.devs[0] == 0);                                         \
    CHECK(p->maxP2pBytes == INT_MAX && p->maxCollBytes == INT_MAX)

static void check_properties(void)
{
    if (net.version == 6) {
        GET_PROPERTIES(v6);
    } else if (net.version == 7) {
        GET_PROPERTIES(v7);
        CHECK(p->netDeviceType == 0 && p->netDeviceVersion == 0);
    } else if (net.version == 8) {
        GET_PROPERTIES(v8);
        CHECK(p->regIsGlobal == 0 && p->netDeviceType == 0 && p->netDeviceVersion == 0);
    } else if (net.version <= 10) {
        GET_PROPERTIES(v9);
        CHECK_SINCE_V9();
    } else if (net.version == 11) {
        GET_PROPERTIES(v11);
        CHECK_SINCE_V9();
        CHECK(p->maxMultiRequestSize == 1);
    } else {
        GET_PROPERTIES(v12);
        CHECK_SINCE_V9();
        CHECK(p->maxMultiRequestSize == 1 && p->railId == -1 && p->planeId == -1);
    }
}

/* Makes a device of two rails, where the version can. Returns the device to use. */
static int choose_device(void)
{
    static int physical;
    /* Versions 9 to 11 read a prefix of this. */
    ncclNetVDeviceProps_v12_t members = {.ndevs = 2};
    int count = 0;
    int fused = -1;
    int again = -1;

    /* NCCL would take a device that was fused before it started over for a physical one. */
    OK(net.v6->devices(&count));
    CHECK(count > 0 && (physical == 0 || count == physical));
    physical = count;
    if (net.version < 9) {
        return 0;
    }
    OK(net.v12->makeVDevice(&fused, &members));
    OK(net.v12->makeVDevice(&again, &members));
    OK(net.v6->devices(&count));
    CHECK(fused == physical && again == fused && count == physical + 1);
    members.devs[1] = fused;
    REFUSED(net.v12->makeVDevice(&again, &members), ncclInvalidUsage, "physical");
    return net.version % 2 == 1 ? fused : 0;
}

static void *make_comm(int device)
{
    /* NCCL promises a handle neither alignment nor zeroes. */
    unsigned char bytes[NCCL_NET_HANDLE_MAXSIZE + 2];
    unsigned char *handle = bytes + 1;
    void *listener = NULL;
    void *comm = NULL;

    memset(bytes, GARBAGE, sizeof bytes);
    if (is_sender) {
        hear(handle, NCCL_NET_HANDLE_MAXSIZE);
    } else {
        OK(net_listen(&net, device, handle, &listener));
        CHECK(handle[NCCL_NET_HANDLE_MAXSIZE] == GARBAGE);
        tell(handle, NCCL_NET_HANDLE_MAXSIZE);
    }
    while (comm == NULL) {
        OK(is_sender ? net_connect(&net, device, handle, &comm) : net_accept(&net, listener, &comm));
        sched_yield();
    }
    OK(net.v6->closeListen(listener));
    return comm;
}

static bool is_done(void *request, int *sizes)
{
    int done = GARBAGE;

    CHECK(request != NULL);
    OK(net.v6->test(request, &done, sizes));
    CHECK(done == 0 || done == 1);
    sched_yield();
    return done == 1;
}

static void wait_for(void *request, int *sizes)
{
    while (!is_done(request, sizes)) {
    }
}

static unsigned char payload(int tag, int offset)
{
    return (unsigned char)(1 + (net.version + tag * 31 + offset) % 251);
}

/* Moves `count` messages into one receive. They are sent in reverse. */
static void move_group(void *comm, void *mhandle, int count, const int *lengths)
{
    struct buffers buffers = {.count = count};
    void *requests[MAX_GROUP];
    int sizes[MAX_GROUP] = {0};

    for (int tag = count - 1; tag >= 0; tag--) {
        for (int offset = 0; offset <= lengths[tag] && offset < CAPACITY; offset++) {
            memory[tag][offset] = is_sender ? payload(tag, offset) : 0;
        }
        buffers.data[tag] = memory[tag];
        buffers.sizes[tag] = CAPACITY;
        buffers.tags[tag] = tag;
        buffers.mhandles[tag] = mhandle;
        if (is_sender) {
            OK(net_isend(&net, comm, memory[tag], lengths[tag], tag, mhandle, &requests[tag]));
        }
    }
    if (!is_sender) {
        void *request = (void *)NCCL_NET_OPTIONAL_RECV_COMPLETION;

        OK(net_irecv(&net, comm, buffers, &request));
        wait_for(request, sizes);
        /* Host memory needs no flush, and a null request says so. */
        OK(net.v6->iflush(comm, count, buffers.data, sizes, buffers.mhandles, &request));
        CHECK(request == NULL);
    }
    for (int tag = count - 1; tag >= 0; tag--) {
        if (is_sender) {
            wait_for(requests[tag], &sizes[tag]);
        }
        CHECK(sizes[tag] == lengths[tag]);
        for (int offset = 0; offset < lengths[tag]; offset++) {
            CHECK(memory[tag][offset] == payload(tag, offset));
        }
        CHECK(is_sender || lengths[tag] == CAPACITY || memory[tag][lengths[tag]] == 0);
    }
}

/* A send is done before its receive is posted exactly if it is eager. */
static void check_path(void *comm, void *mhandle, size_t size, bool is_eager)
{
    void *data = size > 0 ? memory[0] : NULL;
    void *request = NULL;

    /* The handle of an empty message is never looked at. */
    mhandle = size > 0 ? mhandle : &request;
    if (is_sender) {
        OK(net_isend(&net, comm, data, size, 0, mhandle, &request));
        if (is_eager) {
            wait_for(request, NULL);
        }
        for (int poll = 0; !is_eager && poll < 20; poll++) {
            CHECK(!is_done(request, NULL));
        }
    }
    meet();
    if (!is_sender) {
        OK(net_irecv(&net, comm, (struct buffers){1, {data}, {size}, {0}, {mhandle}}, &request));
    }
    if (!is_sender || !is_eager) {
        wait_for(request, NULL);
    }
}

/* Posts one buffer that the plugin must refuse. */
static ncclResult_t post_wrongly(void *comm, void *data, size_t size, void *mhandle)
{
    void *request = &request;
    const ncclResult_t result =
        is_sender ? net_isend(&net, comm, data, size, 0, mhandle, &request)
                  : net_irecv(&net, comm, (struct buffers){1, {data}, {size}, {0}, {mhandle}},
                              &request);

    CHECK(request == NULL);
    return result;
}

/* None of these harms the comm. */
static void check_refusals(void *comm, void *mhandle)
{
    char handle[NCCL_NET_HANDLE_MAXSIZE] = {0};
    void *out = &out;

    REFUSED(post_wrongly(comm, memory, (size_t)INT_MAX + 1, mhandle), ncclInvalidUsage,
            "2147483648");
    REFUSED(post_wrongly(comm, memory, 8, NULL), ncclInternalError, "registration");
    CHECK(post_wrongly(comm, memory[1], sizeof memory, mhandle) == ncclInternalError);
    REFUSED(net_irecv(&net, comm, (struct buffers){.count = 0}, &out), ncclInternalError, "1 to 8");
    REFUSED(net_irecv(&net, comm, (struct buffers){.count = 9}, &out), ncclInternalError, "not 9");
    REFUSED(net_register(&net, comm, memory, 8, 64, &out), ncclInternalError, "unknown type");
    if (ptr_support == NCCL_PTR_HOST) {
        REFUSED(net_register(&net, comm, memory, 8, NCCL_PTR_CUDA, &out), ncclInternalError, "Cuda");
        REFUSED(net.v6->regMrDmaBuf(comm, memory, 8, NCCL_PTR_CUDA, 0, -1, &out), ncclInternalError,
                "DmaBuf");
    }
    REFUSED(net_listen(&net, 999, handle, &out), ncclInternalError, "no device 999");
    out = &out;
    REFUSED(net_connect(&net, 0, handle, &out), ncclInvalidUsage, "handle");
    CHECK(out == NULL);

    /* NCCL makes these calls after a failed regMr, connect or accept. */
    OK(net.v6->deregMr(comm, NULL));
    OK(net.v6->closeSend(NULL));
    OK(net.v6->closeRecv(NULL));
    OK(net_register(&net, comm, NULL, 0, NCCL_PTR_HOST, &out));
    OK(net.v6->deregMr(comm, out));
}

/* A full comm declines, and closing it discards its requests and its registration. */
static void fill_and_close(void *comm, void *mhandle)
{
    void *request = &request;
    int posted = 0;

    meet();
    for (; !is_sender && request != NULL; posted++) {
        OK(net_irecv(&net, comm, (struct buffers){1, {memory}, {8}, {0}, {mhandle}}, &request));
    }
    CHECK(is_sender || posted > 32);
    meet();
    OK(is_sender ? net.v6->closeSend(comm) : net.v6->closeRecv(comm));
}

static void run_version(bool is_eager)
{
    static const int lengths[MAX_GROUP] = {8, 0, CAPACITY, LIMIT, LIMIT + 1, 1, 70000, LIMIT - 1};
    void *mhandle = NULL;

    CHECK(strcmp(net.v6->name, "fabwire") == 0);
    setenv("FABWIRE_EAGER_MAX_SIZE", "plenty", 1);
    REFUSED(net_init(&net, logger), ncclInvalidUsage, "FABWIRE_EAGER_MAX_SIZE");
    setenv("FABWIRE_EAGER_MAX_SIZE", is_eager ? "8 KiB" : "off", 1);
    OK(net_init(&net, logger));
    CHECK(strstr(start_up_line, is_eager ? "eager max size 8192" : "eager max size 0") != NULL);
    check_properties();

    void *comm = make_comm(choose_device());
    OK(net_register(&net, comm, memory, sizeof memory, NCCL_PTR_HOST, &mhandle));
    check_refusals(comm, mhandle);
    check_path(comm, mhandle, 0, is_eager);
    check_path(comm, mhandle, LIMIT, is_eager);
    check_path(comm, mhandle, LIMIT + 1, false);
    for (int i = 0; i < MAX_GROUP; i++) {
        move_group(comm, mhandle, 1, &lengths[i]);
    }
    move_group(comm, mhandle, 2, lengths);
    move_group(comm, mhandle, MAX_GROUP, lengths);
    fill_and_close(comm, mhandle);
    OK(net_finalize(&net));
}

int main(int argc, char **argv)
{
    int lines[2];
    int status = 0;

    if (argc != 2) {
        fprintf(stderr, "usage: %s LIBRARY\n", argv[0]);
        return 2;
    }
    if (getenv("FABWIRE_PROVIDER") == NULL) {
        setenv("FABWIRE_DEVICES", "=lo", 0);
    }
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, lines) == 0);
    const pid_t child = fork();
    CHECK(child >= 0);
    is_sender = child == 0;
    line = lines[is_sender ? 1 : 0];
    close(lines[is_sender ? 0 : 1]);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(DEADLINE_SECONDS);

    for (int round = 0; round < 2; round++) {
        for (net.version = 6; net.version <= 12; net.version++) {
            char name[32];
            void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);

            check(library != NULL, library == NULL ? dlerror() : "", __LINE__);
            snprintf(name, sizeof name, "ncclNetPlugin_v%d", net.version);
            net.symbol = dlsym(library, name);
            check(net.symbol != NULL, name, __LINE__);
            run_version(round == 0);
            CHECK(dlclose(library) == 0);
            if (!is_sender) {
                printf("v%d passed: %s\n", net.version, start_up_line);
            }
        }
    }
    CHECK(is_sender || (waitpid(child, &status, 0) == child && status == 0));
    return 0;
}
