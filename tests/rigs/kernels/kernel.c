// Launches a kernel: a thread for each channel goes through that channel's list of work.
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels.h"
#include "softcuda/internal.h"

void run_together(void *(*function)(void *), void *items, size_t item_bytes, int count)
{
    pthread_t threads[MAX_CHANNELS];
    for (int i = 0; i < count; i++) {
        if (pthread_create(&threads[i], NULL, function, (char *)items + i * item_bytes)) {
            fatal("cannot start a thread");
        }
    }
    for (int i = 0; i < count; i++) {
        pthread_join(threads[i], NULL);
    }
}

static void end_if_aborted(struct block block)
{
    if (*block.communicator->is_aborted) {
        pthread_exit(NULL);
    }
}

void pause_or_abort(struct block block)
{
    end_if_aborted(block);
    // NCCL's proxy threads spin, and need the cores more.
    usleep(50);
}

static void run_collectives(struct block block, const struct work *work)
{
    int variant = work->function - FIRST_INT32_SUM;
    enum algorithm algorithm = variant / PROTOCOLS;
    enum protocol protocol = variant % PROTOCOLS;
    if (variant < 0 || algorithm > RING || protocol == LL128) {
        fatal("NCCL's device function %d has no stand-in", work->function);
    }
    for (int i = 0; i < MAX_COLLECTIVES && work->collectives[i].is_used; i++) {
        all_reduce(block, algorithm, protocol, &work->collectives[i]);
        end_if_aborted(block);
    }
}

struct work_list {
    struct block block;
    const struct work *works;
    int first;
};

static void *run_list(void *item)
{
    const struct work_list *list = item;
    // A copy, because the host may reuse the original once it is marked as taken.
    for (struct work work = list->works[list->first];; work = list->works[work.next]) {
        if (work.is_last && work.is_queued) {
            *list->block.channel->work_taken = work.taken_mark;
        }
        if (work.function == SEND_AND_RECEIVE) {
            send_and_receive(list->block, work.transfers);
        } else {
            run_collectives(list->block, &work);
        }
        end_if_aborted(list->block);
        if (work.is_last) {
            return NULL;
        }
    }
}

// The arguments that each of NCCL's kernels has.
struct launch {
    const struct communicator *communicator;
    uint64_t channel_mask;
    const struct work *works;
};

static void run_kernel(void *item)
{
    const struct launch *launch = item;
    const struct communicator *communicator = reach(launch->communicator, 1);
    const struct channel *channels = reach(communicator->channels, 1);
    struct work_list lists[MAX_CHANNELS];
    int count = 0;
    for (int id = 0; id < MAX_CHANNELS; id++) {
        if (launch->channel_mask >> id & 1) {
            struct block block = {communicator, &channels[id]};
            lists[count] = (struct work_list){block, reach(launch->works, 1), count};
            count++;
        }
    }
    run_together(run_list, lists, sizeof *lists, count);
}

// The work names its own function, so it does not matter which kernel NCCL asks for.
cudaError_t cudaLaunchKernel(const void *kernel, dim3 blocks, dim3 threads, void **arguments,
                             size_t shared_bytes, cudaStream_t stream)
{
    struct launch *launch = new_task(stream, run_kernel, sizeof *launch);
    *launch =
        (struct launch){*(void **)arguments[0], *(uint64_t *)arguments[1], *(void **)arguments[2]};
    return submit_task(launch);
}

// NCCL asks how much stack and shared memory its kernels need.
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel)
{
    attributes->localSizeBytes = 0;
    attributes->sharedSizeBytes = 0;
    return cudaSuccess;
}
