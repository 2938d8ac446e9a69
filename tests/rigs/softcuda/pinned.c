// Host memory that a GPU can reach. NCCL's buffers are there when GPUDirect is off.
#include <sys/mman.h>
#include <unistd.h>

#include "internal.h"

// A page before the memory holds the length of the whole mapping.
cudaError_t cudaHostAlloc(void **pointer, size_t length, unsigned flags)
{
    size_t page = sysconf(_SC_PAGESIZE);
    char *mapping =
        mmap(NULL, page + length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) {
        return cudaErrorMemoryAllocation;
    }
    *(size_t *)mapping = page + length;
    *pointer = mapping + page;
    return note_blocking(__func__);
}

// The addresses stay reserved, so that a late access by a transport faults.
cudaError_t cudaFreeHost(void *pointer)
{
    if (pointer) {
        char *mapping = (char *)pointer - sysconf(_SC_PAGESIZE);
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
        if (mmap(mapping, *(size_t *)mapping, PROT_NONE, flags, -1, 0) == MAP_FAILED) {
            return cudaErrorInvalidValue;
        }
    }
    return note_blocking(__func__);
}

cudaError_t cudaHostRegister(void *start, size_t length, unsigned flags)
{
    return note_blocking(__func__);
}

cudaError_t cudaHostUnregister(void *start)
{
    return note_blocking(__func__);
}

cudaError_t cudaHostGetDevicePointer(void **for_device, void *for_host, unsigned flags)
{
    *for_device = for_host;
    return cudaSuccess;
}
