// Answers questions about the GPUs.
#include <dlfcn.h>
#include <stdio.h>

#include "internal.h"

int device_count(void)
{
    return setting("SOFTCUDA_DEVICES", 1);
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = device_count();
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaRuntimeGetVersion(int *version)
{
    *version = CUDART_VERSION;
    return cudaSuccess;
}

CUresult cuDriverGetVersion(int *version)
{
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

cudaError_t cudaGetDevice(int *device)
{
    *device = 0;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    return device ? cudaErrorInvalidDevice : cudaSuccess;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    *device = 0;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer)
{
    *can = 1;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        *value = COMPUTE_CAPABILITY;
        break;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
        *value = setting("SOFTCUDA_DMABUF", 1);
        break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
        *value = 1;
        break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
        *value = (int)CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
        break;
    default:
        *value = 0;
    }
    return CUDA_SUCCESS;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device)
{
    // The runtime numbers its attributes as the driver does.
    return (cudaError_t)cuDeviceGetAttribute(value, (CUdevice_attribute)attribute, device);
}

cudaError_t cudaDeviceGetPCIBusId(char *address, int room, int device)
{
    snprintf(address, room, PCI_ADDRESS);
    return cudaSuccess;
}

// The driver's streams are for libfabric, whose copies are done when their call returns.
CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    *stream = NULL;
    return CUDA_SUCCESS;
}

cudaError_t cudaDeviceSynchronize(void)
{
    return note_blocking(__func__);
}

const char *cudaGetErrorName(cudaError_t error)
{
    return ERROR_TEXT;
}

const char *cudaGetErrorString(cudaError_t error)
{
    return ERROR_TEXT;
}

CUresult cuGetErrorName(CUresult error, const char **text)
{
    *text = ERROR_TEXT;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text)
{
    return cuGetErrorName(error, text);
}

static CUresult unsupported(void)
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status)
{
    char newer[128];
    snprintf(newer, sizeof newer, "%s_v2", name);
    *function = dlsym(RTLD_DEFAULT, newer) ?: dlsym(RTLD_DEFAULT, name) ?: (void *)unsupported;
    if (status) {
        *status = cudaDriverEntryPointSuccess;
    }
    return cudaSuccess;
}
