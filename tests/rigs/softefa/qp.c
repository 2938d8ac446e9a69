// Creates, starts and destroys SRD queue pairs.
#include "softefa.h"

static struct qp *qp_of(struct ibv_qp *verbs)
{
    return CONTAINER(verbs, struct qp, verbs.qp_base);
}

static uint64_t supported_operations(void)
{
    uint64_t operations = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    if (settings()->rdma_read) {
        operations |= IBV_QP_EX_WITH_RDMA_READ;
    }
    if (settings()->rdma_write) {
        operations |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    }
    return operations;
}

static bool fits(const struct ibv_qp_cap *wanted)
{
    return wanted->max_send_wr <= MAX_SEND_DEPTH && wanted->max_recv_wr <= MAX_RECEIVE_DEPTH &&
           wanted->max_send_sge <= MAX_SEND_SGES && wanted->max_recv_sge <= MAX_RECEIVE_SGES &&
           wanted->max_inline_data <= MAX_INLINE_BYTES;
}

// Takes the lowest number that is free on the port, so numbers are soon used again.
static unsigned claim_qp(struct shared_qp qp)
{
    bool taken[MAX_QPS_PER_DEVICE] = {0};
    unsigned slot = fabric->qp_slots_used;
    for (unsigned i = fabric->qp_slots_used; i-- > 0;) {
        struct shared_qp *other = &fabric->qps[i];
        bool is_here = same_port(other->port, qp.port);
        // A dead process's queue pair on another port stays, as the mark of a silent host.
        if (other->owner && is_here && !is_alive(other->owner)) {
            other->owner = 0;
        }
        if (!other->owner) {
            slot = i;
        } else if (is_here) {
            taken[other->number] = true;
        }
    }
    if (slot == QP_SLOTS) {
        for (slot = 0; slot < QP_SLOTS && !is_vacant(fabric->qps[slot].owner);) {
            slot++;
        }
    }
    while (qp.number < MAX_QPS_PER_DEVICE && taken[qp.number]) {
        qp.number++;
    }
    if (slot == QP_SLOTS || qp.number == MAX_QPS_PER_DEVICE) {
        return QP_SLOTS;
    }
    if (slot == fabric->qp_slots_used) {
        fabric->qp_slots_used++;
    }
    qp.serial = ++fabric->next_serial;
    fabric->qps[slot] = qp;
    return slot;
}

EXPORT struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context,
                                         struct ibv_qp_init_attr_ex *attributes,
                                         struct efadv_qp_init_attr *efa, uint32_t size)
{
    bool unsolicited = efa->flags & EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV;
    if (attributes->qp_type != IBV_QPT_DRIVER || efa->driver_qp_type != EFADV_QP_DRIVER_TYPE_SRD ||
        attributes->send_ops_flags & ~supported_operations() ||
        (unsolicited && !settings()->unsolicited)) {
        return refuse(EOPNOTSUPP);
    }
    if (!fits(&attributes->cap)) {
        return refuse(EINVAL);
    }
    struct qp *qp = calloc(1, sizeof *qp);
    if (!qp) {
        return NULL;
    }
    fabric_lock();
    unsigned slot = claim_qp((struct shared_qp){
        .owner = self,
        .port = port_of(context),
        .pd = attributes->pd->handle,
        .send_cq = attributes->send_cq->handle,
        .receive_cq = attributes->recv_cq->handle,
        .receive_depth = attributes->cap.max_recv_wr,
        .unsolicited = unsolicited,
    });
    fabric_unlock();
    if (slot == QP_SLOTS) {
        free(qp);
        return refuse(ENOMEM);
    }
    qp->verbs.qp_base = (struct ibv_qp){
        .context = context,
        .qp_context = attributes->qp_context,
        .pd = attributes->pd,
        .send_cq = attributes->send_cq,
        .recv_cq = attributes->recv_cq,
        .handle = slot,
        .qp_num = fabric->qps[slot].number,
        .state = IBV_QPS_RESET,
        .qp_type = IBV_QPT_DRIVER,
    };
    qp->operations = attributes->send_ops_flags;
    qp->send_depth = attributes->cap.max_send_wr;
    qp->rnr_retries = 7;
    install_send_operations(&qp->verbs);
    softefa_counters.queue_pairs++;
    trace("create_qp qp=%u.%u send_depth=%u receive_depth=%u unsolicited=%d level=%u",
          port_of(context).device, fabric->qps[slot].number, qp->send_depth,
          attributes->cap.max_recv_wr, unsolicited, efa->sl);
    return &qp->verbs.qp_base;
}

EXPORT struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
    return &qp_of(qp)->verbs;
}

EXPORT int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
    struct shared_qp *shared = &fabric->qps[qp->handle];
    if (mask & IBV_QP_STATE) {
        qp->state = attributes->qp_state;
    }
    if (mask & IBV_QP_RNR_RETRY) {
        qp_of(qp)->rnr_retries = attributes->rnr_retry;
    }
    fabric_lock();
    if (mask & IBV_QP_QKEY) {
        shared->qkey = attributes->qkey;
    }
    shared->receiving = qp->state == IBV_QPS_RTR || qp->state == IBV_QPS_RTS;
    fabric_unlock();
    return 0;
}

EXPORT int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode operation,
                                      uint32_t flags)
{
    bool supported = operation == IBV_WR_RDMA_WRITE  ? settings()->rdma_write
                     : operation == IBV_WR_RDMA_READ ? settings()->rdma_read
                                                     : true;
    bool promised = supported && settings()->in_order;
    bool wants_details = flags & IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS;
    return promised && wants_details ? IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES : 0;
}

EXPORT int ibv_destroy_qp(struct ibv_qp *qp)
{
    struct shared_qp *shared = &fabric->qps[qp->handle];
    softefa_counters.queue_pairs--;
    trace("destroy_qp qp=%u.%u", shared->port.device, qp->qp_num);
    schedule_cancel(qp->handle);
    fabric_lock();
    if (shared->owner == self) {
        shared->owner = 0;
    }
    fabric_unlock();
    free(qp_of(qp));
    return 0;
}
