// What the parts of the software EFA device share.
#pragma once

#include <errno.h>
#include <infiniband/efadv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "counters.h"

// Marks a function that stands in for one of libibverbs or libefa.
#define EXPORT __attribute__((visibility("default")))
#define CONTAINER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

// The limits that the device reports and enforces.
enum {
    MAX_DEVICES = 32,
    MAX_SEND_BYTES = 8928,
    MAX_RDMA_BYTES = 1 << 30,
    MAX_INLINE_BYTES = 32,
    MAX_SEND_SGES = 2,
    MAX_RECEIVE_SGES = 3,
    MAX_SEND_DEPTH = 4096,
    MAX_RECEIVE_DEPTH = 32768,
    MAX_CQ_DEPTH = 65536,
    MAX_QPS_PER_DEVICE = 256,
    MAX_HANDLES_PER_PD = 1024,
};

// The sizes of the tables that all processes share.
enum { PD_SLOTS = 512, QP_SLOTS = 512, CQ_SLOTS = 512, MR_SLOTS = 65536 };

// A completion's `vendor_err`, by which libfabric tells failures apart.
enum outcome {
    DONE = 0,
    BAD_LOCAL_KEY = 5,
    TOO_LONG = 6,
    BAD_REMOTE_KEY = 7,
    NO_SUCH_QP = 9,
    NOT_READY = 10,
    RECEIVE_TOO_SHORT = 11,
    RECEIVE_FAILED = 12,
    NO_ANSWER = 13,
    UNKNOWN_PEER = 14,
    FEATURE_MISMATCH = 18,
};

// The handle number of a source for which the receiver has no address handle.
enum { NO_HANDLE = 0xffff };

// settings.c: the environment, read once.

struct settings {
    const char *directory;
    const char *trace_path;
    unsigned devices;
    uint32_t host;
    uint32_t part_id;
    bool rdma_read, rdma_write, unsolicited, in_order;
    // The two ways to register device memory.
    bool peer_memory, dma_buf;
    uint64_t seed;
    uint64_t jitter_ns;
    // How long a request to a dead process takes to time out. 0: its host refuses it at once.
    uint64_t silence_ns;
};
const struct settings *settings(void);

// report.c

extern EXPORT struct counters softefa_counters;

void trace(const char *format, ...) __attribute__((format(printf, 1, 2)));
// Reports a use of the device that hardware would punish.
void misuse(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void fatal(const char *format, ...) __attribute__((format(printf, 1, 2)));

// fabric.c: the state that all processes map. A slot whose `owner` is 0 is free.

struct port {
    uint32_t host, device;
};

struct shared_pd {
    pid_t owner;
    struct port port;
    unsigned handles_used;
    struct {
        struct port to;
        unsigned users;
    } handles[MAX_HANDLES_PER_PD];
};

struct shared_mr {
    pid_t owner;
    uint32_t key;
    unsigned pd, access;
    uint64_t start, length;
    // Where the owner has the bytes. For device memory that is not `start`.
    uint64_t backing;
};

struct completion {
    uint64_t wr_id;
    struct port source;
    uint32_t length, immediate;
    uint32_t qp_serial;
    uint16_t qp_slot, qp_number, source_qp, source_handle;
    uint8_t opcode, outcome;
    bool has_immediate, unsolicited;
};

struct shared_cq {
    pid_t owner;
    unsigned depth;
    _Atomic uint64_t head, tail;
};

struct receive {
    uint64_t wr_id;
    unsigned count;
    struct ibv_sge sges[MAX_RECEIVE_SGES];
};

struct shared_qp {
    pid_t owner;
    uint32_t serial, qkey;
    struct port port;
    unsigned number, pd, send_cq, receive_cq, receive_depth;
    bool receiving, unsolicited;
    _Atomic uint64_t receive_head, receive_tail;
    // Sends whose completions have not been polled.
    _Atomic unsigned sends_outstanding;
};

struct fabric {
    pthread_mutex_t lock;
    _Atomic pid_t holder, thawed;
    bool ready;
    unsigned next_mr, qp_slots_used;
    uint32_t next_serial;
    struct shared_pd pds[PD_SLOTS];
    struct shared_mr mrs[MR_SLOTS];
    struct shared_cq cqs[CQ_SLOTS];
    struct shared_qp qps[QP_SLOTS];
    struct completion completions[CQ_SLOTS][MAX_CQ_DEPTH];
    struct receive receives[QP_SLOTS][MAX_RECEIVE_DEPTH];
};

extern struct fabric *fabric;
extern pid_t self;

void fabric_attach(void);
void fabric_lock(void);
void fabric_unlock(void);
bool is_alive(pid_t process);
// Whether a slot can be taken: it was given back, or its owner has died.
bool is_vacant(pid_t owner);

static inline bool same_port(struct port a, struct port b)
{
    return a.host == b.host && a.device == b.device;
}

// Sets errno, for the calls that fail by returning null.
static inline void *refuse(int error)
{
    errno = error;
    return NULL;
}

// device.c

struct port port_of(struct ibv_context *context);
union ibv_gid gid_of(struct port port);
bool port_from_gid(const union ibv_gid *gid, struct port *port);

// memory.c and address.c. The lookups need the fabric's lock.

bool region_allows(unsigned pd, uint32_t key, uint64_t start, uint64_t length, unsigned access);
// Where the owner of an allowed range has its bytes.
void *region_backing(uint32_t key, uint64_t start);
unsigned handle_for(unsigned pd, struct port port);

// cq.c. The first two need the fabric's lock.

bool cq_is_full(unsigned cq);
void cq_push(unsigned cq, unsigned qp_slot, struct completion completion);
struct ibv_cq_ex *cq_create(struct ibv_context *context, struct ibv_cq_init_attr_ex *attributes);

// qp.c and post.c

struct request {
    struct request *next;
    uint64_t due_ns;
    // Set once the target has acted, and only the sender's completion is left.
    bool delivered;
    enum outcome outcome;
    unsigned retries_left;

    unsigned qp_slot;
    uint64_t wr_id;
    enum ibv_wc_opcode opcode;
    bool has_immediate, is_inline, has_data, has_destination;
    uint32_t immediate, length;
    unsigned count;
    struct ibv_sge sges[MAX_SEND_SGES];
    char inline_bytes[MAX_INLINE_BYTES];
    struct port to;
    uint32_t to_qp, to_qkey, remote_key;
    uint64_t remote_address;
};

struct qp {
    struct ibv_qp_ex verbs;
    uint64_t operations;
    unsigned send_depth, rnr_retries;
    // The requests between `ibv_wr_start` and `ibv_wr_complete`.
    struct request *first, *last;
    unsigned batched;
    int batch_error;
};

void install_send_operations(struct ibv_qp_ex *verbs);
int post_receives(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad);

// wire.c: what a request does. Both need the fabric's lock.

enum outcome wire_deliver(const struct request *request);
void wire_complete(const struct request *request);

// schedule.c: when it does it.

void schedule_submit(struct request *list);
void schedule_progress(void);
void schedule_cancel(unsigned qp_slot);
