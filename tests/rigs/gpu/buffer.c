#include "buffer.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <unistd.h>

enum { UNTOUCHED = 0xee };

// Only CUDA's calls can reach device memory, so every check goes through this copy.
static uint8_t copy[LONGEST];

const char *name_of(enum kind kind)
{
    return kind == HOST ? "host" : kind == CUDA ? "cuda" : "dmabuf";
}

struct buffer new_buffer_after(size_t lead, enum kind kind, size_t length)
{
    NEED(properties.ptrSupport & kind, "the plugin does not offer %s memory", name_of(kind));
    size_t whole = (lead + length + PAGE - 1) / PAGE * PAGE;
    char *allocation = NULL;
    OK(kind == HOST ? posix_memalign((void **)&allocation, PAGE, whole)
                    : (int)cudaMalloc((void **)&allocation, whole));
    make_untouched(allocation, whole);

    struct place start = {.comm = current.comm, .at = allocation + lead};
    if (kind == DMA_BUF) {
        int file;
        OK(cuMemGetHandleForAddressRange(&file, (uintptr_t)allocation, whole,
                                         CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
        OK(net->regMrDmaBuf(start.comm, start.at, whole - lead, CUDA, lead, file,
                            &start.registration));
        close(file);
    } else {
        OK(net->regMr(start.comm, start.at, whole - lead, (int)kind, &start.registration));
    }
    return (struct buffer){kind, allocation, start};
}

struct buffer new_buffer(enum kind kind, size_t length)
{
    return new_buffer_after(0, kind, length);
}

void deregister(struct buffer buffer)
{
    OK(net->deregMr(buffer.start.comm, buffer.start.registration));
}

void free_memory(struct buffer buffer)
{
    if (buffer.kind == HOST) {
        free(buffer.allocation);
    } else {
        OK(cudaFree(buffer.allocation));
    }
}

void drop_buffer(struct buffer buffer)
{
    meet(other_rank());
    deregister(buffer);
    free_memory(buffer);
}

struct place place_in(struct buffer buffer, size_t offset)
{
    buffer.start.at += offset;
    return buffer.start;
}

struct place slot(struct buffer buffer, size_t index)
{
    return place_in(buffer, index * SLOT + GUARD);
}

static uint8_t pattern(uint64_t seed, size_t index)
{
    return (uint32_t)((index + seed * 7919 + 1) * 2654435761) >> 24;
}

void fill(struct place at, size_t length, uint64_t seed)
{
    for (size_t i = 0; i < length; i++) {
        copy[i] = pattern(seed, i);
    }
    OK(cudaMemcpy(at.at, copy, length, cudaMemcpyDefault));
}

void make_untouched(char *at, size_t length)
{
    OK(cudaMemset(at, UNTOUCHED, length));
}

void expect_untouched(const char *at, size_t length)
{
    OK(cudaMemcpy(copy, at, length, cudaMemcpyDefault));
    for (size_t i = 0; i < length; i++) {
        NEED(copy[i] == UNTOUCHED, "a byte outside the message was written");
    }
}

void clear(struct place at, size_t length)
{
    make_untouched(at.at - GUARD, GUARD + length + GUARD);
}

void expect_message(struct place at, size_t length, uint64_t seed)
{
    expect_untouched(at.at - GUARD, GUARD);
    expect_untouched(at.at + length, GUARD);
    OK(cudaMemcpy(copy, at.at, length, cudaMemcpyDefault));
    for (size_t i = 0; i < length; i++) {
        NEED(copy[i] == pattern(seed, i), "byte %zu of %zu is wrong", i, length);
    }
}
