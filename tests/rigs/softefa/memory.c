// Protection domains and memory regions.
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "softefa.h"

// The header wraps this name in a macro.
#undef ibv_reg_mr

// A key is a slot and a count of the slot's uses, so a stale key finds nothing.
static unsigned slot_of(uint32_t key)
{
    return key % MR_SLOTS;
}

EXPORT struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct ibv_pd *pd = calloc(1, sizeof *pd);
    if (!pd) {
        return NULL;
    }
    fabric_lock();
    unsigned slot = 0;
    while (slot < PD_SLOTS && !is_vacant(fabric->pds[slot].owner)) {
        slot++;
    }
    if (slot < PD_SLOTS) {
        fabric->pds[slot] = (struct shared_pd){.owner = self, .port = port_of(context)};
    }
    fabric_unlock();
    if (slot == PD_SLOTS) {
        free(pd);
        return refuse(ENOMEM);
    }
    *pd = (struct ibv_pd){.context = context, .handle = slot};
    trace("alloc_pd pd=%u", slot);
    return pd;
}

static bool is_in_use(unsigned pd)
{
    for (unsigned i = 0; i < fabric->qp_slots_used; i++) {
        if (fabric->qps[i].owner == self && fabric->qps[i].pd == pd) {
            return true;
        }
    }
    for (unsigned i = 0; i < MR_SLOTS && i < fabric->next_mr; i++) {
        if (fabric->mrs[i].owner == self && fabric->mrs[i].pd == pd) {
            return true;
        }
    }
    return false;
}

EXPORT int ibv_dealloc_pd(struct ibv_pd *pd)
{
    struct shared_pd *shared = &fabric->pds[pd->handle];
    fabric_lock();
    bool busy = is_in_use(pd->handle);
    if (!busy && shared->owner == self) {
        shared->owner = 0;
    }
    fabric_unlock();
    trace("dealloc_pd pd=%u busy=%d", pd->handle, busy);
    if (busy) {
        return EBUSY;
    }
    free(pd);
    return 0;
}

// Faults the pages in, as pinning would, and so finds those that are unmapped or read-only.
static bool populate(void *start, size_t length, unsigned access)
{
    size_t lead = (uintptr_t)start % sysconf(_SC_PAGESIZE);
    int advice = access & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    return !madvise((char *)start - lead, lead + length, advice);
}

static unsigned supported_access(void)
{
    return IBV_ACCESS_LOCAL_WRITE | (settings()->rdma_read ? IBV_ACCESS_REMOTE_READ : 0) |
           (settings()->rdma_write ? IBV_ACCESS_REMOTE_WRITE : 0);
}

static uint32_t claim_region(struct shared_mr region)
{
    for (unsigned tries = 0; tries < MR_SLOTS; tries++) {
        unsigned slot = fabric->next_mr++ % MR_SLOTS;
        if (!is_vacant(fabric->mrs[slot].owner)) {
            continue;
        }
        region.key = (fabric->mrs[slot].key / MR_SLOTS % 255 + 1) * MR_SLOTS + slot;
        fabric->mrs[slot] = region;
        return region.key;
    }
    return 0;
}

struct region {
    struct ibv_mr verbs;
    // The device's own mapping of device memory, which keeps it alive as pinning would.
    void *window;
    size_t window_bytes;
};

static int check_access(unsigned access, size_t length)
{
    if (access & ~supported_access()) {
        return EOPNOTSUPP;
    }
    if (access & IBV_ACCESS_REMOTE_WRITE && !(access & IBV_ACCESS_LOCAL_WRITE)) {
        return EINVAL;
    }
    return length ? 0 : EINVAL;
}

static void drop_region(struct region *region)
{
    if (region->window) {
        munmap(region->window, region->window_bytes);
    } else {
        softefa_counters.host_bytes_registered -= region->verbs.length;
    }
    free(region);
}

static struct ibv_mr *add_region(struct ibv_pd *pd, struct shared_mr shared, void *window,
                                 size_t window_bytes)
{
    struct region *region = malloc(sizeof *region);
    if (!region) {
        fatal("out of memory");
    }
    fabric_lock();
    uint32_t key = claim_region(shared);
    fabric_unlock();
    struct ibv_mr verbs = {pd->context, pd, (void *)shared.start, shared.length, slot_of(key),
                           key,         key};
    *region = (struct region){verbs, window, window_bytes};
    if (!window) {
        softefa_counters.host_bytes_registered += shared.length;
    }
    if (!key) {
        drop_region(region);
        return refuse(ENOMEM);
    }
    trace("reg_mr bytes=%zu key=%#x access=%#x device=%d", verbs.length, key, shared.access,
          !!window);
    return &region->verbs;
}

// Registers device memory that starts `offset` bytes after the position of `file`.
static struct ibv_mr *add_device_region(struct ibv_pd *pd, int file, uint64_t offset, size_t length,
                                        uint64_t iova, unsigned access)
{
    struct stat status;
    off_t position = lseek(file, 0, SEEK_CUR);
    if (position < 0 || fstat(file, &status)) {
        return refuse(EBADF);
    }
    uint64_t first = position + offset, size = status.st_size, page = sysconf(_SC_PAGESIZE);
    size_t lead = first % page;
    if (first > size || length > size - first || iova % page != lead) {
        return refuse(EINVAL);
    }
    char *window =
        mmap(NULL, lead + length, PROT_READ | PROT_WRITE, MAP_SHARED, file, (off_t)(first - lead));
    if (window == MAP_FAILED) {
        return NULL;
    }
    struct shared_mr shared = {self, 0, pd->handle, access, iova, length, (uintptr_t)window + lead};
    return add_region(pd, shared, window, lead + length);
}

// Asks the stand-in for CUDA, if it is loaded, for a descriptor of a range of device memory.
static int open_peer_memory(void *start, size_t length)
{
    void *driver = settings()->peer_memory ? dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!driver) {
        return -1;
    }
    int (*open_range)(uintptr_t, size_t) = dlsym(driver, "softcuda_open_range");
    int file = open_range ? open_range((uintptr_t)start, length) : -1;
    dlclose(driver);
    return file;
}

EXPORT struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, uint64_t iova,
                                       unsigned access)
{
    access &= ~IBV_ACCESS_OPTIONAL_RANGE;
    int error = iova == (uintptr_t)start ? check_access(access, length) : EOPNOTSUPP;
    if (error) {
        return refuse(error);
    }
    if (populate(start, length, access)) {
        return add_region(pd, (struct shared_mr){self, 0, pd->handle, access, iova, length, iova},
                          NULL, 0);
    }
    int file = open_peer_memory(start, length);
    if (file < 0) {
        return refuse(EFAULT);
    }
    struct ibv_mr *mr = add_device_region(pd, file, 0, length, iova, access);
    close(file);
    return mr;
}

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, start, length, (uintptr_t)start, access);
}

EXPORT struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                        uint64_t iova, int file, int access)
{
    access &= ~IBV_ACCESS_OPTIONAL_RANGE;
    int error = settings()->dma_buf ? check_access(access, length) : EOPNOTSUPP;
    return error ? refuse(error) : add_device_region(pd, file, offset, length, iova, access);
}

EXPORT int ibv_dereg_mr(struct ibv_mr *mr)
{
    struct shared_mr *shared = &fabric->mrs[mr->handle];
    fabric_lock();
    if (shared->owner == self) {
        shared->owner = 0;
    }
    fabric_unlock();
    trace("dereg_mr bytes=%zu key=%#x", mr->length, mr->lkey);
    drop_region(CONTAINER(mr, struct region, verbs));
    return 0;
}

EXPORT int efadv_query_mr(struct ibv_mr *mr, struct efadv_mr_attr *answer, uint32_t size)
{
    memset(answer, 0, size);
    return 0;
}

bool region_allows(unsigned pd, uint32_t key, uint64_t start, uint64_t length, unsigned access)
{
    const struct shared_mr *region = &fabric->mrs[slot_of(key)];
    return region->owner && region->key == key && region->pd == pd &&
           (region->access & access) == access && start >= region->start &&
           length <= region->length && start - region->start <= region->length - length;
}

void *region_backing(uint32_t key, uint64_t start)
{
    const struct shared_mr *region = &fabric->mrs[slot_of(key)];
    return (void *)(uintptr_t)(region->backing + (start - region->start));
}
