// An ordinary NCCL program, whose results are checked exactly.
#pragma once

#include <cuda_runtime_api.h>
#include <math.h>
#include <nccl.h>

#include "ranks/ranks.h"

// communicator.c

extern ncclComm_t communicator;
extern cudaStream_t stream;
// The size of the communicator.
extern int ranks;

// Makes a communicator of the first `count` ranks, which must be all that are alive.
void open_communicator(int count);
void close_communicator(void);
// Waits, as PyTorch's watchdog does, for an event or for an asynchronous error, which it returns.
// It gives up after `timeout` seconds, with no error.
ncclResult_t watch(cudaEvent_t event, double timeout);
// An event that follows all that is in the stream now.
cudaEvent_t mark_stream(void);
// Watches all that is in the stream, and fails on an asynchronous error.
void watch_stream(double timeout);
// The same, with no timeout.
void finish_stream(void);

// operations.c

// Each is one checked operation of all ranks.
void all_reduce(size_t elements);
void all_to_all(size_t bytes);
// Each pair has its own length, up to `most`. One in five is empty.
void uneven_all_to_all(size_t most);
// Rank 0 queues this many sends before rank 1 posts a receive.
void send_ahead(int messages, size_t bytes);
// A short and a long one of each of the first two.
void a_little_of_each(void);

enum pattern { ALL_REDUCE, ALL_TO_ALL };

// Queues operations that cannot all end, because the last rank leaves one out. Returns when all
// ranks have done so, and the first operation has ended.
void start_endless_traffic(enum pattern pattern);
