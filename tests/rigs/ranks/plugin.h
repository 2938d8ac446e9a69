// Calls an NCCL net plugin, through version 11 of its table. Any error that is not returned fails
// the test.
#pragma once

#include "nccl_net.h"
#include "ranks.h"

enum { MAX_GROUP = 8 };

extern const ncclNet_v11_t *net;
// The communicator in use.
extern void *context;
// What new communicators ask for. -1 is none.
extern int traffic_class;

// Loads the plugin and opens a context. Warnings are printed, and with NCCL_DEBUG set, all lines.
void load_plugin(const char *path);
// Makes `context` that of a new communicator.
void open_context(void);
// Whether the plugin's warnings so far hold this text.
bool has_warned(const char *text);

// Registered memory of a comm.
struct place {
    void *comm, *registration;
    char *at;
};

// Each makes one call. `*request` is null after a success if the plugin wants to be called again.
ncclResult_t post_send(struct place from, size_t length, int tag, void **request);
ncclResult_t post_receive(struct place into, size_t room, void **request);

// These call until there is a request.
void *start_send(struct place from, size_t length, int tag);
void *start_receive(struct place into, size_t room);

// `sizes` may be null.
bool is_done(void *request, int *sizes);
// Waits for a request, and returns the size of its first message.
int finish(void *request);
// Waits for a request that may fail.
ncclResult_t outcome(void *request);
// The same for a send, which may also fail as it is posted.
ncclResult_t outcome_of_send(struct place from, size_t length);
