// What the parts of the stand-in share.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>

#include "softcuda.h"

#pragma GCC visibility push(hidden)

#define ERROR_TEXT "an error of the stand-in for CUDA"
// In a PCI domain that hosts do not have, so that NCCL finds no real device there.
#define PCI_ADDRESS "0FAB:10:00.0"

// That of an A100, for which NCCL flushes what it receives by GPUDirect.
enum { COMPUTE_CAPABILITY = 8 };

// memory.c

// One file, mapped twice: at `start` with no access, and at `alias` for the stand-in's own use.
struct allocation {
    uintptr_t start;
    size_t length;
    char *alias;
    int file;
    unsigned long long serial;
};

// Finds the allocation that holds the whole range. `found` may be null.
bool find_allocation(uintptr_t address, size_t length, struct allocation *found);
// Where the CPU can reach a range. Host memory stays as it is. So does a range that overruns its
// allocation, which then faults.
void *reach(const void *pointer, size_t length);

// stream.c

// Makes a task, and returns the room for what `run` gets. Fill that, then pass it to `submit_task`.
void *new_task(cudaStream_t stream, void (*run)(void *data), size_t data_bytes);
cudaError_t submit_task(void *data);

// device.c

int device_count(void);

// report.c

_Noreturn void fatal(const char *format, ...) __attribute__((format(printf, 1, 2)));
int setting(const char *name, int otherwise);
// Counts a call that on a GPU can wait for running kernels, and returns its success.
cudaError_t note_blocking(const char *call);

#pragma GCC visibility pop
