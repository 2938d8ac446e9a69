// The calls of NVML that libfabric and NCCL make. Every handle is that of the first GPU.
#include "internal.h"

enum { NVML_SUCCESS };

int nvmlDeviceGetCount_v2(unsigned *count)
{
    *count = device_count();
    return NVML_SUCCESS;
}

int nvmlDeviceGetHandleByIndex(unsigned index, const void **handle)
{
    *handle = PCI_ADDRESS;
    return NVML_SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId(const char *address, const void **handle)
{
    return nvmlDeviceGetHandleByIndex(0, handle);
}

int nvmlDeviceGetIndex(const void *handle, unsigned *index)
{
    *index = 0;
    return NVML_SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(const void *handle, int *major, int *minor)
{
    *major = COMPUTE_CAPABILITY;
    *minor = 0;
    return NVML_SUCCESS;
}

// 0 means that the two can reach each other.
int nvmlDeviceGetP2PStatus(const void *handle, const void *peer, int access, int *status)
{
    *status = 0;
    return NVML_SUCCESS;
}

const char *nvmlErrorString(int result)
{
    return ERROR_TEXT;
}
