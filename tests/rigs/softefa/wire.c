// Carries out one request. The sender does the target's part too, so that a target makes progress
// without polling, as it does on hardware.
#include <sys/uio.h>

#include "softefa.h"

static unsigned slot_of(const struct shared_qp *qp)
{
    return qp - fabric->qps;
}

static const char *name_of(const struct request *request)
{
    switch (request->opcode) {
    case IBV_WC_SEND:
        return request->has_immediate ? "send_imm" : "send";
    case IBV_WC_RDMA_WRITE:
        return request->has_immediate ? "write_imm" : "write";
    default:
        return "read";
    }
}

static enum outcome after_death(void)
{
    return settings()->silence_ns ? NO_ANSWER : NO_SUCH_QP;
}

static bool all_allowed(unsigned pd, const struct ibv_sge *sges, unsigned count, unsigned access)
{
    for (unsigned i = 0; i < count; i++) {
        if (!region_allows(pd, sges[i].lkey, sges[i].addr, sges[i].length, access)) {
            return false;
        }
    }
    return true;
}

static enum outcome check_source(const struct request *request)
{
    unsigned pd = fabric->qps[request->qp_slot].pd;
    unsigned access = request->opcode == IBV_WC_RDMA_READ ? IBV_ACCESS_LOCAL_WRITE : 0;
    if (request->length > (request->opcode == IBV_WC_SEND ? MAX_SEND_BYTES : MAX_RDMA_BYTES)) {
        misuse("posted a %s of %u bytes, which is too long", name_of(request), request->length);
        return TOO_LONG;
    }
    if (!request->is_inline && !all_allowed(pd, request->sges, request->count, access)) {
        misuse("has a %s of %u bytes outside its regions", name_of(request), request->length);
        return BAD_LOCAL_KEY;
    }
    return DONE;
}

static struct shared_qp *find_target(const struct request *request)
{
    for (unsigned i = 0; i < fabric->qp_slots_used; i++) {
        struct shared_qp *qp = &fabric->qps[i];
        if (qp->owner && qp->number == request->to_qp && same_port(qp->port, request->to)) {
            return qp;
        }
    }
    return NULL;
}

static void *bytes_of(struct ibv_sge sge, bool is_inline)
{
    return is_inline ? (void *)(uintptr_t)sge.addr : region_backing(sge.lkey, sge.addr);
}

static void to_iovecs(struct iovec *iovecs, const struct ibv_sge *sges, unsigned count,
                      bool is_inline)
{
    for (unsigned i = 0; i < count; i++) {
        iovecs[i] = (struct iovec){bytes_of(sges[i], is_inline), sges[i].length};
    }
}

static enum outcome copy(const struct request *request, pid_t target, const struct ibv_sge *sges,
                         unsigned count)
{
    if (!request->length) {
        return DONE;
    }
    struct iovec here[MAX_SEND_SGES], there[MAX_RECEIVE_SGES];
    to_iovecs(here, request->sges, request->count, request->is_inline);
    to_iovecs(there, sges, count, false);
    ssize_t copied = (request->opcode == IBV_WC_RDMA_READ ? process_vm_readv : process_vm_writev)(
        target, here, request->count, there, count, 0);
    if (copied == request->length) {
        return DONE;
    }
    if (copied < 0 && errno == ESRCH) {
        return after_death();
    }
    if (copied < 0 && errno != EFAULT) {
        fatal("cannot reach the memory of process %d: %m", target);
    }
    misuse("has a %s with process %d in memory that is registered but unmapped", name_of(request),
           target);
    return DONE;
}

static struct completion arrival(const struct request *request, const struct shared_qp *target,
                                 enum ibv_wc_opcode opcode)
{
    const struct shared_qp *source = &fabric->qps[request->qp_slot];
    return (struct completion){
        .opcode = opcode,
        .length = request->length,
        .has_immediate = request->has_immediate,
        .immediate = request->immediate,
        .source = source->port,
        .source_qp = source->number,
        .source_handle = handle_for(target->pd, source->port),
    };
}

static bool has_receive(const struct shared_qp *qp)
{
    return qp->receive_head != qp->receive_tail;
}

static struct receive take_receive(struct shared_qp *qp)
{
    struct receive receive = fabric->receives[slot_of(qp)][qp->receive_tail % qp->receive_depth];
    qp->receive_tail++;
    return receive;
}

static enum outcome deliver_send(const struct request *request, struct shared_qp *target)
{
    if (!has_receive(target)) {
        return NOT_READY;
    }
    struct receive receive = take_receive(target);
    struct completion completion = arrival(request, target, IBV_WC_RECV);
    completion.wr_id = receive.wr_id;
    uint64_t room = 0;
    for (unsigned i = 0; i < receive.count; i++) {
        room += receive.sges[i].length;
    }

    enum outcome outcome;
    if (!all_allowed(target->pd, receive.sges, receive.count, IBV_ACCESS_LOCAL_WRITE)) {
        misuse("met a receive of process %d that lies outside its regions", target->owner);
        completion.outcome = BAD_LOCAL_KEY;
        outcome = RECEIVE_FAILED;
    } else if (room < request->length) {
        completion.outcome = TOO_LONG;
        outcome = RECEIVE_TOO_SHORT;
    } else {
        outcome = copy(request, target->owner, receive.sges, receive.count);
    }
    cq_push(target->receive_cq, slot_of(target), completion);
    return outcome;
}

static enum outcome deliver_rdma(const struct request *request, struct shared_qp *target)
{
    const struct shared_qp *source = &fabric->qps[request->qp_slot];
    bool is_read = request->opcode == IBV_WC_RDMA_READ;
    struct ibv_sge range = {request->remote_address, request->length, request->remote_key};
    if (handle_for(target->pd, source->port) == NO_HANDLE) {
        return UNKNOWN_PEER;
    }
    if (!all_allowed(target->pd, &range, 1,
                     is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE)) {
        return BAD_REMOTE_KEY;
    }
    if (!request->has_immediate) {
        return copy(request, target->owner, &range, 1);
    }

    if (source->unsolicited != target->unsolicited) {
        return FEATURE_MISMATCH;
    }
    if (target->unsolicited ? cq_is_full(target->receive_cq) : !has_receive(target)) {
        return NOT_READY;
    }
    enum outcome outcome = copy(request, target->owner, &range, 1);
    struct completion completion = arrival(request, target, IBV_WC_RECV_RDMA_WITH_IMM);
    completion.unsolicited = target->unsolicited;
    if (!target->unsolicited) {
        completion.wr_id = take_receive(target).wr_id;
    }
    cq_push(target->receive_cq, slot_of(target), completion);
    return outcome;
}

static enum outcome deliver_to_target(const struct request *request)
{
    struct shared_qp *target = find_target(request);
    if (target && !is_alive(target->owner)) {
        return after_death();
    }
    if (!target || !target->receiving || target->qkey != request->to_qkey) {
        return NO_SUCH_QP;
    }
    return (request->opcode == IBV_WC_SEND ? deliver_send : deliver_rdma)(request, target);
}

// The first byte of a send, which is the packet's type in libfabric's own protocol, or -1.
static int first_byte(const struct request *request)
{
    if (request->opcode != IBV_WC_SEND || !request->count || !request->sges[0].length) {
        return -1;
    }
    return *(const uint8_t *)bytes_of(request->sges[0], request->is_inline);
}

enum outcome wire_deliver(const struct request *request)
{
    enum outcome outcome = check_source(request);
    int first = outcome == DONE && settings()->trace_path ? first_byte(request) : -1;
    if (outcome == DONE) {
        outcome = deliver_to_target(request);
    }
    const struct shared_qp *source = &fabric->qps[request->qp_slot];
    trace("%s bytes=%u first=%d outcome=%d inline=%d parts=%u qp=%u.%u to=%u.%u.%u",
          name_of(request), request->length, first, outcome, request->is_inline, request->count,
          source->port.device, source->number, request->to.host, request->to.device,
          request->to_qp);
    return outcome;
}

void wire_complete(const struct request *request)
{
    struct completion completion = {
        .wr_id = request->wr_id,
        .opcode = request->opcode,
        .outcome = request->outcome,
        .length = request->length,
    };
    cq_push(fabric->qps[request->qp_slot].send_cq, request->qp_slot, completion);
}
