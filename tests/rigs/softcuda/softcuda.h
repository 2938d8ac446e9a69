// A stand-in for CUDA's driver, its runtime and NVML, with device memory that the CPU cannot touch.
// These are its own additions to those interfaces.
#pragma once

#include <stddef.h>
#include <stdint.h>

// The calls so far that on a GPU can wait for running kernels.
unsigned long softcuda_blocking_calls(void);

// Stands in for the kernel's peer-memory interface, by which a NIC's driver pins device memory.
// Gives a new descriptor whose position is that of `address`, or -1 if this is not device memory.
int softcuda_open_range(uintptr_t address, size_t length);
