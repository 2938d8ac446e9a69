/* Calls the functions whose arguments differ between versions, each through its own table. */

#ifndef ANY_VERSION_H
#define ANY_VERSION_H

#include "nccl_net.h"

enum { MAX_GROUP = 8 };

struct net {
    int version;
    void *context;
    /* `v6` also serves for the functions that never changed. */
    union {
        void *symbol;
        const ncclNet_v6_t *v6;
        const ncclNet_v7_t *v7;
        const ncclNet_v8_t *v8;
        const ncclNet_v9_t *v9;
        const ncclNet_v10_t *v10;
        const ncclNet_v11_t *v11;
        const ncclNet_v12_t *v12;
    };
};

/* The arguments of a receive. */
struct buffers {
    int count;
    void *data[MAX_GROUP];
    size_t sizes[MAX_GROUP];
    int tags[MAX_GROUP];
    void *mhandles[MAX_GROUP];
};

static ncclNetCommConfig_t default_config = {.trafficClass = -1};

static inline ncclResult_t net_init(struct net *net, ncclDebugLogger_t log)
{
    if (net->version >= 11) {
        return net->v11->init(&net->context, 1, &default_config, log, NULL);
    }
    return net->version == 10 ? net->v10->init(log, NULL) : net->v6->init(log);
}

static inline ncclResult_t net_finalize(const struct net *net)
{
    return net->version >= 11 ? net->v11->finalize(net->context) : ncclSuccess;
}

static inline ncclResult_t net_listen(const struct net *net, int device, void *handle, void **out)
{
    return net->version >= 11 ? net->v11->listen(net->context, device, handle, out)
                              : net->v6->listen(device, handle, out);
}

static inline ncclResult_t net_connect(const struct net *net, int device, void *handle, void **out)
{
    if (net->version >= 11) {
        return net->v11->connect(net->context, device, handle, out, NULL);
    }
    if (net->version == 10) {
        return net->v10->connect(device, &default_config, handle, out, NULL);
    }
    return net->version >= 7 ? net->v7->connect(device, handle, out, NULL)
                             : net->v6->connect(device, handle, out);
}

static inline ncclResult_t net_accept(const struct net *net, void *listener, void **out)
{
    return net->version >= 7 ? net->v7->accept(listener, out, NULL)
                             : net->v6->accept(listener, out);
}

static inline ncclResult_t net_register(const struct net *net, void *comm, void *data, size_t size,
                                        int type, void **out)
{
    return net->version >= 8 ? net->v8->regMr(comm, data, size, type, out)
                             : net->v6->regMr(comm, data, (int)size, type, out);
}

static inline ncclResult_t net_isend(const struct net *net, void *comm, void *data, size_t size,
                                     int tag, void *mhandle, void **out)
{
    if (net->version >= 10) {
        return net->v10->isend(comm, data, size, tag, mhandle, NULL, out);
    }
    return net->version == 9 ? net->v9->isend(comm, data, size, tag, mhandle, out)
                             : net->v6->isend(comm, data, (int)size, tag, mhandle, out);
}

static inline ncclResult_t net_irecv(const struct net *net, void *comm, struct buffers b, void **out)
{
    int narrow[MAX_GROUP];

    if (net->version >= 10) {
        return net->v10->irecv(comm, b.count, b.data, b.sizes, b.tags, b.mhandles, NULL, out);
    }
    if (net->version == 9) {
        return net->v9->irecv(comm, b.count, b.data, b.sizes, b.tags, b.mhandles, out);
    }
    for (int i = 0; i < MAX_GROUP; i++) {
        narrow[i] = (int)b.sizes[i];
    }
    return net->v6->irecv(comm, b.count, b.data, narrow, b.tags, b.mhandles, out);
}

#endif
