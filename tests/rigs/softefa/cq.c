// Completion queues: rings that any process fills under the fabric's lock, and one drains.
#include <sched.h>

#include "softefa.h"

// Lets a peer run on a machine with fewer cores than polling processes.
enum { EMPTY_POLLS_BEFORE_YIELD = 16 };

struct cq {
    struct ibv_cq_ex verbs;
    struct efadv_cq efa;
    struct completion current;
    unsigned empty_polls;
};

static struct cq *cq_of(struct ibv_cq_ex *verbs)
{
    return CONTAINER(verbs, struct cq, verbs);
}

bool cq_is_full(unsigned cq)
{
    struct shared_cq *shared = &fabric->cqs[cq];
    return shared->head - shared->tail >= shared->depth;
}

void cq_push(unsigned cq, unsigned qp_slot, struct completion completion)
{
    struct shared_cq *shared = &fabric->cqs[cq];
    if (cq_is_full(cq)) {
        misuse("overflowed a completion queue of process %d, %u deep", shared->owner,
               shared->depth);
        return;
    }
    completion.qp_slot = qp_slot;
    completion.qp_serial = fabric->qps[qp_slot].serial;
    completion.qp_number = fabric->qps[qp_slot].number;
    fabric->completions[cq][shared->head % shared->depth] = completion;
    shared->head++;
}

static enum ibv_wc_status status_of(enum outcome outcome)
{
    switch (outcome) {
    case DONE:
        return IBV_WC_SUCCESS;
    case BAD_LOCAL_KEY:
        return IBV_WC_LOC_PROT_ERR;
    case TOO_LONG:
        return IBV_WC_LOC_LEN_ERR;
    case BAD_REMOTE_KEY:
        return IBV_WC_REM_ACCESS_ERR;
    case NO_SUCH_QP:
        return IBV_WC_REM_INV_RD_REQ_ERR;
    case NOT_READY:
        return IBV_WC_RNR_RETRY_EXC_ERR;
    case RECEIVE_TOO_SHORT:
        return IBV_WC_REM_INV_REQ_ERR;
    case RECEIVE_FAILED:
        return IBV_WC_BAD_RESP_ERR;
    case NO_ANSWER:
        return IBV_WC_RESP_TIMEOUT_ERR;
    default:
        return IBV_WC_REM_OP_ERR;
    }
}

static int next_poll(struct ibv_cq_ex *verbs)
{
    struct shared_cq *shared = &fabric->cqs[verbs->handle];
    struct completion *current = &cq_of(verbs)->current;
    if (shared->tail == shared->head) {
        return ENOENT;
    }
    *current = fabric->completions[verbs->handle][shared->tail % shared->depth];
    shared->tail++;
    struct shared_qp *qp = &fabric->qps[current->qp_slot];
    if (!qp->owner || qp->serial != current->qp_serial) {
        return EINVAL;
    }
    if (!(current->opcode & IBV_WC_RECV)) {
        qp->sends_outstanding--;
    }
    verbs->wr_id = current->wr_id;
    verbs->status = status_of(current->outcome);
    return 0;
}

static int start_poll(struct ibv_cq_ex *verbs, struct ibv_poll_cq_attr *attributes)
{
    schedule_progress();
    int result = next_poll(verbs);
    if (result == ENOENT && ++cq_of(verbs)->empty_polls % EMPTY_POLLS_BEFORE_YIELD == 0) {
        sched_yield();
    }
    return result;
}

static void end_poll(struct ibv_cq_ex *verbs)
{
}
static enum ibv_wc_opcode read_opcode(struct ibv_cq_ex *cq)
{
    return cq_of(cq)->current.opcode;
}
static uint32_t read_outcome(struct ibv_cq_ex *cq)
{
    return cq_of(cq)->current.outcome;
}
static uint32_t read_length(struct ibv_cq_ex *cq)
{
    return cq_of(cq)->current.length;
}
static __be32 read_immediate(struct ibv_cq_ex *cq)
{
    return cq_of(cq)->current.immediate;
}
static uint32_t read_qp_number(struct ibv_cq_ex *cq)
{
    return cq_of(cq)->current.qp_number;
}
static uint32_t read_source_qp(struct ibv_cq_ex *cq)
{
    return cq_of(cq)->current.source_qp;
}
static uint32_t read_handle(struct ibv_cq_ex *cq)
{
    return cq_of(cq)->current.source_handle;
}
static uint8_t read_zero(struct ibv_cq_ex *cq)
{
    return 0;
}

static unsigned read_flags(struct ibv_cq_ex *cq)
{
    return cq_of(cq)->current.has_immediate ? IBV_WC_WITH_IMM : 0;
}

// The source's address is given only where no handle names it.
static int read_source_gid(struct efadv_cq *efa, union ibv_gid *gid)
{
    const struct completion *current = &CONTAINER(efa, struct cq, efa)->current;
    if (current->source_handle != NO_HANDLE) {
        return -ENOENT;
    }
    *gid = gid_of(current->source);
    return 0;
}

static bool is_unsolicited(struct efadv_cq *efa)
{
    return CONTAINER(efa, struct cq, efa)->current.unsolicited;
}

struct ibv_cq_ex *cq_create(struct ibv_context *context, struct ibv_cq_init_attr_ex *attributes)
{
    if (attributes->channel) {
        return refuse(EOPNOTSUPP);
    }
    if (!attributes->cqe || attributes->cqe > MAX_CQ_DEPTH) {
        return refuse(EINVAL);
    }
    unsigned depth = 1, slot = 0;
    while (depth < attributes->cqe) {
        depth *= 2;
    }
    struct cq *cq = calloc(1, sizeof *cq);
    if (!cq) {
        return NULL;
    }
    fabric_lock();
    while (slot < CQ_SLOTS && !is_vacant(fabric->cqs[slot].owner)) {
        slot++;
    }
    if (slot < CQ_SLOTS) {
        fabric->cqs[slot] = (struct shared_cq){.owner = self, .depth = depth};
    }
    fabric_unlock();
    if (slot == CQ_SLOTS) {
        free(cq);
        return refuse(ENOMEM);
    }
    cq->verbs = (struct ibv_cq_ex){
        .context = context,
        .cq_context = attributes->cq_context,
        .handle = slot,
        .cqe = (int)depth,
        .start_poll = start_poll,
        .next_poll = next_poll,
        .end_poll = end_poll,
        .read_opcode = read_opcode,
        .read_vendor_err = read_outcome,
        .read_byte_len = read_length,
        .read_imm_data = read_immediate,
        .read_qp_num = read_qp_number,
        .read_src_qp = read_source_qp,
        .read_wc_flags = read_flags,
        .read_slid = read_handle,
        .read_sl = read_zero,
        .read_dlid_path_bits = read_zero,
    };
    cq->efa =
        (struct efadv_cq){.wc_read_sgid = read_source_gid, .wc_is_unsolicited = is_unsolicited};
    trace("create_cq depth=%u", attributes->cqe);
    return &cq->verbs;
}

EXPORT struct ibv_cq_ex *efadv_create_cq(struct ibv_context *context,
                                         struct ibv_cq_init_attr_ex *attributes,
                                         struct efadv_cq_init_attr *efa, uint32_t size)
{
    if (efa->wc_flags & EFADV_WC_EX_WITH_IS_UNSOLICITED && !settings()->unsolicited) {
        return refuse(EOPNOTSUPP);
    }
    return cq_create(context, attributes);
}

EXPORT struct efadv_cq *efadv_cq_from_ibv_cq_ex(struct ibv_cq_ex *cq)
{
    return &cq_of(cq)->efa;
}

// There are no hardware rings to hand out, so libfabric keeps to the verbs calls.
EXPORT int efadv_query_cq(struct ibv_cq *cq, struct efadv_cq_attr *answer, uint32_t size)
{
    return EOPNOTSUPP;
}

EXPORT struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    return refuse(EOPNOTSUPP);
}

EXPORT void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
}

EXPORT int ibv_destroy_cq(struct ibv_cq *cq)
{
    bool busy = false;
    fabric_lock();
    for (unsigned i = 0; i < fabric->qp_slots_used; i++) {
        const struct shared_qp *qp = &fabric->qps[i];
        busy |= qp->owner == self && (qp->send_cq == cq->handle || qp->receive_cq == cq->handle);
    }
    if (!busy && fabric->cqs[cq->handle].owner == self) {
        fabric->cqs[cq->handle].owner = 0;
    }
    fabric_unlock();
    if (busy) {
        return EBUSY;
    }
    free(cq_of((struct ibv_cq_ex *)cq));
    return 0;
}
