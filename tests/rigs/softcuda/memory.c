// Device memory, which faults when the CPU touches it.
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "internal.h"

enum { MAX_ALLOCATIONS = 1024 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct allocation allocations[MAX_ALLOCATIONS];
static unsigned used;
static unsigned long long serials;

static size_t page_bytes(void)
{
    return sysconf(_SC_PAGESIZE);
}

bool find_allocation(uintptr_t address, size_t length, struct allocation *found)
{
    bool is_found = false;
    pthread_mutex_lock(&lock);
    for (unsigned i = 0; i < used && !is_found; i++) {
        size_t offset = address - allocations[i].start;
        is_found = offset < allocations[i].length && length <= allocations[i].length - offset;
        if (is_found && found) {
            *found = allocations[i];
        }
    }
    pthread_mutex_unlock(&lock);
    return is_found;
}

static bool add_allocation(struct allocation allocation)
{
    pthread_mutex_lock(&lock);
    bool has_room = used < MAX_ALLOCATIONS;
    if (has_room) {
        allocation.serial = ++serials;
        allocations[used++] = allocation;
    }
    pthread_mutex_unlock(&lock);
    return has_room;
}

static void unmap(struct allocation allocation)
{
    if ((void *)allocation.start != MAP_FAILED) {
        munmap((void *)allocation.start, allocation.length);
    }
    if (allocation.alias != MAP_FAILED) {
        munmap(allocation.alias, allocation.length);
    }
    close(allocation.file);
}

cudaError_t cudaMalloc(void **pointer, size_t wanted)
{
    note_blocking(__func__);
    *pointer = NULL;
    if (!wanted) {
        return cudaSuccess;
    }
    struct allocation made = {
        .length = (wanted + page_bytes() - 1) / page_bytes() * page_bytes(),
        .file = memfd_create("softcuda", MFD_CLOEXEC),
    };
    if (made.file < 0) {
        return cudaErrorMemoryAllocation;
    }
    made.start = (uintptr_t)mmap(NULL, made.length, PROT_NONE, MAP_SHARED, made.file, 0);
    made.alias = mmap(NULL, made.length, PROT_READ | PROT_WRITE, MAP_SHARED, made.file, 0);
    if ((void *)made.start == MAP_FAILED || made.alias == MAP_FAILED ||
        ftruncate(made.file, (off_t)made.length) || !add_allocation(made)) {
        unmap(made);
        return cudaErrorMemoryAllocation;
    }
    *pointer = (void *)made.start;
    return cudaSuccess;
}

cudaError_t cudaFree(void *pointer)
{
    note_blocking(__func__);
    cudaError_t result = pointer ? cudaErrorInvalidValue : cudaSuccess;
    pthread_mutex_lock(&lock);
    for (unsigned i = 0; i < used && result != cudaSuccess; i++) {
        if (allocations[i].start == (uintptr_t)pointer) {
            unmap(allocations[i]);
            allocations[i] = allocations[--used];
            result = cudaSuccess;
        }
    }
    pthread_mutex_unlock(&lock);
    return result;
}

void *reach(const void *pointer, size_t length)
{
    struct allocation holder;
    if (!find_allocation((uintptr_t)pointer, length, &holder)) {
        return (void *)pointer;
    }
    return holder.alias + ((uintptr_t)pointer - holder.start);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t length, enum cudaMemcpyKind kind)
{
    if (length) {
        memmove(reach(to, length), reach(from, length), length);
    }
    return note_blocking(__func__);
}

cudaError_t cudaMemset(void *to, int byte, size_t length)
{
    if (length) {
        memset(reach(to, length), byte, length);
    }
    return note_blocking(__func__);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t length)
{
    return (CUresult)cudaMalloc((void **)address, length);
}

CUresult cuMemFree(CUdeviceptr address)
{
    return (CUresult)cudaFree((void *)address);
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char byte, size_t length)
{
    return (CUresult)cudaMemset((void *)to, byte, length);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t length, CUstream stream)
{
    return (CUresult)cudaMemcpy((void *)to, from, length, cudaMemcpyDefault);
}

int softcuda_open_range(uintptr_t address, size_t length)
{
    struct allocation holder;
    if (!find_allocation(address, length, &holder)) {
        return -1;
    }
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", holder.file);
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file >= 0) {
        lseek(file, (off_t)(address - holder.start), SEEK_SET);
    }
    return file;
}

// Such a descriptor also stands in for a dma-buf.
CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr address, size_t length,
                                       CUmemRangeHandleType type, unsigned long long flags)
{
    if (!setting("SOFTCUDA_DMABUF", 1)) {
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    if (type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || (address | length) % page_bytes()) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    *(int *)handle = softcuda_open_range(address, length);
    return *(int *)handle < 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
