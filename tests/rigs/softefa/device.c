// Lists the devices, opens them, and answers questions about them.
#include <endian.h>

#include "softefa.h"

// The header wraps this name in a macro.
#undef ibv_query_port

static struct ibv_device devices[MAX_DEVICES];
static const uint8_t LINK_LOCAL[8] = {0xfe, 0x80};

struct port port_of(struct ibv_context *context)
{
    return (struct port){settings()->host, context->device - devices};
}

union ibv_gid gid_of(struct port port)
{
    union ibv_gid gid;
    memcpy(gid.raw, LINK_LOCAL, sizeof LINK_LOCAL);
    gid.global.interface_id = htobe64((uint64_t)port.host << 32 | (port.device + 1));
    return gid;
}

bool port_from_gid(const union ibv_gid *gid, struct port *port)
{
    uint64_t id = be64toh(gid->global.interface_id);
    *port = (struct port){id >> 32, (uint32_t)id - 1};
    return !memcmp(gid->raw, LINK_LOCAL, sizeof LINK_LOCAL) && port->device < MAX_DEVICES;
}

// The names and paths match the tree that the script `run` lays out.
static void name_devices(void)
{
    for (unsigned i = 0; i < settings()->devices; i++) {
        struct ibv_device *device = &devices[i];
        device->node_type = IBV_NODE_UNSPECIFIED;
        device->transport_type = IBV_TRANSPORT_UNSPECIFIED;
        snprintf(device->name, sizeof device->name, "rdmap%us0", 16 + i);
        snprintf(device->dev_name, sizeof device->dev_name, "uverbs%u", i);
        snprintf(device->ibdev_path, sizeof device->ibdev_path, "%s/sys/class/infiniband/rdmap%us0",
                 settings()->directory, 16 + i);
    }
}

EXPORT struct ibv_device **ibv_get_device_list(int *count)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, name_devices);
    struct ibv_device **list = calloc(settings()->devices + 1, sizeof(void *));
    if (!list) {
        return NULL;
    }
    for (unsigned i = 0; i < settings()->devices; i++) {
        list[i] = &devices[i];
    }
    if (count) {
        *count = (int)settings()->devices;
    }
    return list;
}

EXPORT void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}
EXPORT const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}
EXPORT int ibv_get_device_index(struct ibv_device *device)
{
    return (int)(device - devices);
}
EXPORT __be64 ibv_get_device_guid(struct ibv_device *device)
{
    return 0;
}
EXPORT int ibv_fork_init(void)
{
    return 0;
}
EXPORT enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *answer,
                      size_t size)
{
    enum { FOUR_LANES = 2, GBITS_25_A_LANE = 32, LINK_UP = 5 };
    if (port != 1) {
        return EINVAL;
    }
    struct ibv_port_attr attributes = {
        .state = IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = 1,
        .max_msg_sz = MAX_SEND_BYTES,
        .pkey_tbl_len = 1,
        .active_width = FOUR_LANES,
        .active_speed = GBITS_25_A_LANE,
        .phys_state = LINK_UP,
    };
    memcpy(answer, &attributes, size < sizeof attributes ? size : sizeof attributes);
    return 0;
}

EXPORT int ibv_query_port(struct ibv_context *context, uint8_t port,
                          struct _compat_ibv_port_attr *answer)
{
    size_t old_size = offsetof(struct ibv_port_attr, flags);
    return query_port(context, port, (struct ibv_port_attr *)answer, old_size);
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    fabric_attach();
    struct verbs_context *extended = calloc(1, sizeof *extended);
    if (!extended) {
        return NULL;
    }
    extended->sz = sizeof *extended;
    extended->query_port = query_port;
    extended->create_cq_ex = cq_create;
    extended->context = (struct ibv_context){
        .device = device,
        .ops.post_recv = post_receives,
        .cmd_fd = -1,
        .async_fd = -1,
        .num_comp_vectors = 1,
        .abi_compat = __VERBS_ABI_IS_EXTENDED,
    };
    return &extended->context;
}

EXPORT int ibv_close_device(struct ibv_context *context)
{
    free(verbs_get_ctx(context));
    return 0;
}

EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *answer)
{
    *answer = (struct ibv_device_attr){
        .fw_ver = "0.0.0.0",
        .max_mr_size = 96ull << 30,
        .page_size_cap = 0xfffff000,
        .vendor_id = 0x1d0f,
        .vendor_part_id = settings()->part_id,
        .max_qp = MAX_QPS_PER_DEVICE,
        .max_qp_wr = MAX_SEND_DEPTH,
        .max_sge = MAX_SEND_SGES,
        .max_sge_rd = 1,
        .max_cq = CQ_SLOTS,
        .max_cqe = MAX_CQ_DEPTH,
        .max_mr = MR_SLOTS,
        .max_pd = PD_SLOTS,
        .max_ah = MAX_HANDLES_PER_PD,
        .max_pkeys = 1,
        .phys_port_cnt = 1,
    };
    return 0;
}

EXPORT int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    if (port != 1 || index != 0) {
        return -1;
    }
    *gid = gid_of(port_of(context));
    return 0;
}

EXPORT int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key)
{
    *key = 0xffff;
    return 0;
}

EXPORT int efadv_query_device(struct ibv_context *context, struct efadv_device_attr *answer,
                              uint32_t size)
{
    const struct settings *device = settings();
    struct efadv_device_attr attributes = {
        .max_sq_wr = MAX_SEND_DEPTH,
        .max_rq_wr = MAX_RECEIVE_DEPTH,
        .max_sq_sge = MAX_SEND_SGES,
        .max_rq_sge = MAX_RECEIVE_SGES,
        .inline_buf_size = MAX_INLINE_BYTES,
        .inline_buf_size_ex = MAX_INLINE_BYTES,
        .device_caps = EFADV_DEVICE_ATTR_CAPS_RNR_RETRY | EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID,
        .max_rdma_size = device->rdma_read ? MAX_RDMA_BYTES : 0,
    };
    if (device->rdma_read) {
        attributes.device_caps |= EFADV_DEVICE_ATTR_CAPS_RDMA_READ;
    }
    if (device->rdma_write) {
        attributes.device_caps |= EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE;
    }
    if (device->unsolicited) {
        attributes.device_caps |= EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV;
    }
    memset(answer, 0, size);
    memcpy(answer, &attributes, size < sizeof attributes ? size : sizeof attributes);
    return 0;
}
