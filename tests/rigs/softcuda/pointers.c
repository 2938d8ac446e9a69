// Answers questions about pointers, and about the one context that owns all device memory.
#include "internal.h"

static struct CUctx_st {
    char unused;
} the_context;

CUresult cuCtxGetCurrent(CUcontext *context)
{
    *context = &the_context;
    return CUDA_SUCCESS;
}

// Host memory, for which `holder` is null, has zero for every attribute.
static CUresult describe(void *value, CUpointer_attribute attribute,
                         const struct allocation *holder)
{
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        *(CUcontext *)value = holder ? &the_context : NULL;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)value = holder ? CU_MEMORYTYPE_DEVICE : 0;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        *(unsigned long long *)value = holder ? holder->serial : 0;
        return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        *(int *)value = 0;
        return CUDA_SUCCESS;
    default:
        return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    struct allocation holder;
    if (!find_allocation(address, 1, &holder)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    return describe(value, attribute, &holder);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address)
{
    struct allocation holder;
    bool is_device = find_allocation(address, 1, &holder);
    CUresult result = CUDA_SUCCESS;
    for (unsigned i = 0; i < count && result == CUDA_SUCCESS; i++) {
        result = describe(values[i], attributes[i], is_device ? &holder : NULL);
    }
    return result;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute,
                               CUdeviceptr address)
{
    return find_allocation(address, 1, NULL) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *length, CUdeviceptr address)
{
    struct allocation holder;
    if (!find_allocation(address, 1, &holder)) {
        return CUDA_ERROR_NOT_FOUND;
    }
    if (start) {
        *start = holder.start;
    }
    if (length) {
        *length = holder.length;
    }
    return CUDA_SUCCESS;
}
