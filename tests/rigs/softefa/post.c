// Takes work requests, and refuses those that the device's driver would refuse.
#include "softefa.h"

static struct qp *qp_of(struct ibv_qp_ex *verbs)
{
    return CONTAINER(verbs, struct qp, verbs);
}

static void reject(struct qp *qp, const char *why)
{
    if (!qp->batch_error) {
        misuse("posted %s", why);
    }
    qp->batch_error = EINVAL;
}

static void begin(struct ibv_qp_ex *verbs, uint64_t operation, struct request fields)
{
    struct qp *qp = qp_of(verbs);
    struct request *request = malloc(sizeof *request);
    if (!request) {
        fatal("out of memory");
    }
    *request = fields;
    request->qp_slot = verbs->qp_base.handle;
    request->wr_id = verbs->wr_id;
    request->retries_left = qp->rnr_retries;
    *(qp->last ? &qp->last->next : &qp->first) = request;
    qp->last = request;
    if (!(qp->operations & operation)) {
        reject(qp, "an operation that its queue pair lacks");
    }
    if (verbs->qp_base.state != IBV_QPS_RTS) {
        reject(qp, "to a queue pair that is not ready");
    }
    unsigned outstanding = fabric->qps[request->qp_slot].sends_outstanding + ++qp->batched;
    if (outstanding > qp->send_depth && !qp->batch_error) {
        qp->batch_error = ENOMEM;
    }
}

static void send_plain(struct ibv_qp_ex *qp)
{
    begin(qp, IBV_QP_EX_WITH_SEND, (struct request){.opcode = IBV_WC_SEND});
}

static void send_immediate(struct ibv_qp_ex *qp, __be32 immediate)
{
    begin(qp, IBV_QP_EX_WITH_SEND_WITH_IMM,
          (struct request){.opcode = IBV_WC_SEND, .has_immediate = true, .immediate = immediate});
}

static void read_remote(struct ibv_qp_ex *qp, uint32_t key, uint64_t address)
{
    begin(
        qp, IBV_QP_EX_WITH_RDMA_READ,
        (struct request){.opcode = IBV_WC_RDMA_READ, .remote_key = key, .remote_address = address});
}

static void write_plain(struct ibv_qp_ex *qp, uint32_t key, uint64_t address)
{
    begin(qp, IBV_QP_EX_WITH_RDMA_WRITE,
          (struct request){
              .opcode = IBV_WC_RDMA_WRITE, .remote_key = key, .remote_address = address});
}

static void write_immediate(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, __be32 immediate)
{
    begin(qp, IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM,
          (struct request){.opcode = IBV_WC_RDMA_WRITE,
                           .remote_key = key,
                           .remote_address = address,
                           .has_immediate = true,
                           .immediate = immediate});
}

static void set_sges(struct ibv_qp_ex *verbs, size_t count, const struct ibv_sge *sges)
{
    struct qp *qp = qp_of(verbs);
    struct request *request = qp->last;
    if (request->opcode == IBV_WC_SEND ? count > MAX_SEND_SGES : count != 1) {
        return reject(qp, "a request with the wrong number of buffers");
    }
    for (size_t i = 0; i < count; i++) {
        request->sges[i] = sges[i];
        request->length += sges[i].length;
    }
    request->count = count;
    request->has_data = true;
}

static void set_sge(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, uint32_t length)
{
    set_sges(qp, 1, &(struct ibv_sge){.addr = address, .length = length, .lkey = key});
}

static void set_inline_parts(struct ibv_qp_ex *verbs, size_t count,
                             const struct ibv_data_buf *parts)
{
    struct qp *qp = qp_of(verbs);
    struct request *request = qp->last;
    if (request->opcode != IBV_WC_SEND) {
        return reject(qp, "an RDMA request with inline data");
    }
    for (size_t i = 0; i < count; i++) {
        if (parts[i].length > MAX_INLINE_BYTES - request->length) {
            return reject(qp, "too much inline");
        }
        if (parts[i].length) {
            memcpy(request->inline_bytes + request->length, parts[i].addr, parts[i].length);
        }
        request->length += parts[i].length;
    }
    request->sges[0] =
        (struct ibv_sge){.addr = (uintptr_t)request->inline_bytes, .length = request->length};
    request->count = 1;
    request->is_inline = request->has_data = true;
}

static void set_inline(struct ibv_qp_ex *qp, void *bytes, size_t length)
{
    set_inline_parts(qp, 1, &(struct ibv_data_buf){.addr = bytes, .length = length});
}

static void set_destination(struct ibv_qp_ex *verbs, struct ibv_ah *ah, uint32_t number,
                            uint32_t qkey)
{
    struct qp *qp = qp_of(verbs);
    if (ah->pd != verbs->qp_base.pd) {
        return reject(qp, "with another domain's address handle");
    }
    qp->last->to = fabric->pds[ah->pd->handle].handles[ah->handle].to;
    qp->last->to_qp = number;
    qp->last->to_qkey = qkey;
    qp->last->has_destination = true;
}

static void start_batch(struct ibv_qp_ex *verbs)
{
    struct qp *qp = qp_of(verbs);
    qp->first = qp->last = NULL;
    qp->batched = qp->batch_error = 0;
}

static void drop_batch(struct ibv_qp_ex *verbs)
{
    for (struct request *request = qp_of(verbs)->first, *next; request; request = next) {
        next = request->next;
        free(request);
    }
    start_batch(verbs);
}

static void count_requests(const struct request *request)
{
    for (; request; request = request->next) {
        if (request->opcode == IBV_WC_SEND) {
            softefa_counters.sends++;
            softefa_counters.bytes_sent += request->length;
        } else if (request->opcode == IBV_WC_RDMA_WRITE) {
            softefa_counters.writes++;
        } else {
            softefa_counters.reads++;
        }
    }
}

static int submit_batch(struct ibv_qp_ex *verbs)
{
    struct qp *qp = qp_of(verbs);
    for (struct request *request = qp->first; request; request = request->next) {
        if (!request->has_data || !request->has_destination) {
            reject(qp, "an unfinished request");
        }
    }
    int error = qp->batch_error;
    if (!error) {
        fabric->qps[verbs->qp_base.handle].sends_outstanding += qp->batched;
        count_requests(qp->first);
        schedule_submit(qp->first);
        qp->first = NULL;
    }
    drop_batch(verbs);
    return error;
}

void install_send_operations(struct ibv_qp_ex *verbs)
{
    verbs->wr_start = start_batch;
    verbs->wr_complete = submit_batch;
    verbs->wr_abort = drop_batch;
    verbs->wr_send = send_plain;
    verbs->wr_send_imm = send_immediate;
    verbs->wr_rdma_read = read_remote;
    verbs->wr_rdma_write = write_plain;
    verbs->wr_rdma_write_imm = write_immediate;
    verbs->wr_set_sge = set_sge;
    verbs->wr_set_sge_list = set_sges;
    verbs->wr_set_inline_data = set_inline;
    verbs->wr_set_inline_data_list = set_inline_parts;
    verbs->wr_set_ud_addr = set_destination;
}

static int post_receive(struct ibv_qp *qp, const struct ibv_recv_wr *wanted)
{
    struct shared_qp *shared = &fabric->qps[qp->handle];
    if (qp->state == IBV_QPS_RESET || (unsigned)wanted->num_sge > MAX_RECEIVE_SGES) {
        return EINVAL;
    }
    if (shared->receive_head - shared->receive_tail >= shared->receive_depth) {
        return ENOMEM;
    }
    struct receive *entry =
        &fabric->receives[qp->handle][shared->receive_head % shared->receive_depth];
    entry->wr_id = wanted->wr_id;
    entry->count = wanted->num_sge;
    for (unsigned i = 0; i < entry->count; i++) {
        entry->sges[i] = wanted->sg_list[i];
        // The hardware's descriptor has 16 bits for it.
        if (entry->sges[i].length > UINT16_MAX) {
            entry->sges[i].length = UINT16_MAX;
        }
    }
    shared->receive_head++;
    return 0;
}

int post_receives(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
    for (struct ibv_recv_wr *wanted = first; wanted; wanted = wanted->next) {
        int error = post_receive(qp, wanted);
        if (error) {
            *bad = wanted;
            return error;
        }
    }
    return 0;
}
