// Calls whose result never changes. CUDA's headers stay out, because these ignore their arguments.
enum { SUCCESS = 0, NOT_SUPPORTED = 801, NVML_NOT_SUPPORTED = 3 };

#define ALWAYS(result, name)                                                                       \
    int name(void)                                                                                 \
    {                                                                                              \
        return result;                                                                             \
    }

ALWAYS(SUCCESS, nvmlInit_v2)
ALWAYS(SUCCESS, nvmlShutdown)
ALWAYS(SUCCESS, cuInit)
ALWAYS(SUCCESS, cuCtxSetCurrent)
ALWAYS(SUCCESS, cuStreamSynchronize)
ALWAYS(SUCCESS, cuStreamDestroy_v2)
ALWAYS(SUCCESS, cuThreadExchangeStreamCaptureMode)
ALWAYS(SUCCESS, cudaDeviceSetLimit)
ALWAYS(SUCCESS, cudaFuncSetAttribute)
ALWAYS(SUCCESS, cudaGetLastError)
ALWAYS(SUCCESS, cudaStreamDestroy)
ALWAYS(SUCCESS, cudaThreadExchangeStreamCaptureMode)

// By these NCCL hands over its GPU code as it is loaded.
ALWAYS(SUCCESS, __cudaRegisterFatBinary)
ALWAYS(SUCCESS, __cudaRegisterFatBinaryEnd)
ALWAYS(SUCCESS, __cudaRegisterFunction)
ALWAYS(SUCCESS, __cudaRegisterVar)
ALWAYS(SUCCESS, __cudaUnregisterFatBinary)

// NCCL links these or looks them up. A rank that is alone on its host does without them.
ALWAYS(NOT_SUPPORTED, __cudaPopCallConfiguration)
ALWAYS(NOT_SUPPORTED, cuGetProcAddress)
ALWAYS(NOT_SUPPORTED, cudaDeviceCanAccessPeer)
ALWAYS(NOT_SUPPORTED, cudaDeviceEnablePeerAccess)
ALWAYS(NOT_SUPPORTED, cudaDeviceGetByPCIBusId)
ALWAYS(NOT_SUPPORTED, cudaGetDeviceProperties)
ALWAYS(NOT_SUPPORTED, cudaPointerGetAttributes)
ALWAYS(NVML_NOT_SUPPORTED, nvmlDeviceGetNvLinkCapability)

// libfabric looks these up when it starts. A transfer through a NIC does not need them.
ALWAYS(NOT_SUPPORTED, cudaIpcGetMemHandle)
ALWAYS(NOT_SUPPORTED, cudaIpcOpenMemHandle)
ALWAYS(NOT_SUPPORTED, cudaIpcCloseMemHandle)
ALWAYS(NOT_SUPPORTED, cuEventCreate)
ALWAYS(NOT_SUPPORTED, cuEventDestroy_v2)
ALWAYS(NOT_SUPPORTED, cuEventRecord)
ALWAYS(NOT_SUPPORTED, cuEventSynchronize)
ALWAYS(NOT_SUPPORTED, cuEventQuery)
ALWAYS(NOT_SUPPORTED, cuMemcpyDtoDAsync_v2)
