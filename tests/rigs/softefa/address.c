// Address handles. Those of one protection domain that name one port share a number.
#include "softefa.h"

unsigned handle_for(unsigned pd, struct port port)
{
    const struct shared_pd *shared = &fabric->pds[pd];
    for (unsigned i = 0; i < shared->handles_used; i++) {
        if (shared->handles[i].users && same_port(shared->handles[i].to, port)) {
            return i;
        }
    }
    return NO_HANDLE;
}

static unsigned claim_handle(unsigned pd, struct port port)
{
    struct shared_pd *shared = &fabric->pds[pd];
    unsigned number = handle_for(pd, port);
    if (number == NO_HANDLE) {
        for (number = 0; number < MAX_HANDLES_PER_PD && shared->handles[number].users;) {
            number++;
        }
        if (number == MAX_HANDLES_PER_PD) {
            return NO_HANDLE;
        }
        if (number == shared->handles_used) {
            shared->handles_used++;
        }
        shared->handles[number].to = port;
    }
    shared->handles[number].users++;
    return number;
}

EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attributes)
{
    struct port port;
    if (!port_from_gid(&attributes->grh.dgid, &port)) {
        return refuse(EINVAL);
    }
    struct ibv_ah *ah = malloc(sizeof *ah);
    if (!ah) {
        return NULL;
    }
    fabric_lock();
    unsigned number = claim_handle(pd->handle, port);
    fabric_unlock();
    if (number == NO_HANDLE) {
        free(ah);
        return refuse(ENOMEM);
    }
    *ah = (struct ibv_ah){.context = pd->context, .pd = pd, .handle = number};
    trace("create_ah to=%u.%u", port.host, port.device);
    return ah;
}

EXPORT int ibv_destroy_ah(struct ibv_ah *ah)
{
    struct shared_pd *shared = &fabric->pds[ah->pd->handle];
    fabric_lock();
    struct port port = shared->handles[ah->handle].to;
    if (shared->owner == self) {
        shared->handles[ah->handle].users--;
    }
    fabric_unlock();
    trace("destroy_ah to=%u.%u", port.host, port.device);
    free(ah);
    return 0;
}

EXPORT int efadv_query_ah(struct ibv_ah *ah, struct efadv_ah_attr *answer, uint32_t size)
{
    memset(answer, 0, size);
    answer->ahn = ah->handle;
    return 0;
}
