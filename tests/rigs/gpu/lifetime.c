// The cases about connecting, giving up and closing.
#include <fcntl.h>

#include "cases.h"
#include "softcuda/softcuda.h"
#include "transfer.h"

static void connect_quietly(void)
{
    unsigned long before = softcuda_blocking_calls();
    open_link();
    unsigned long calls = softcuda_blocking_calls() - before;
    NEED(!calls, "%lu blocking calls; SOFTCUDA_TRACE=1 names them", calls);
    close_link();
    OK(net->finalize(context));
}

// NCCL connects lazily, while the kernels of other communicators run.
void connecting_calls_no_cuda(void)
{
    in_new_communicator(connect_quietly);
}

// Posts a message for each slot, and polls for a time. The other rank may have gone already, so
// an error only ends this early.
static void start_traffic(struct buffer buffer, uint64_t round, double seconds)
{
    void *requests[MAX_DEPTH];
    int started = 0;
    for (; started < MAX_DEPTH; started++) {
        struct place at = slot(buffer, started);
        size_t length = some_length(round * MAX_DEPTH + started);
        if (current.sends) {
            fill(at, length, started);
        }
        void **request = &requests[started];
        ncclResult_t result =
            current.sends ? post_send(at, length, 0, request) : post_receive(at, length, request);
        if (result != ncclSuccess || !*request) {
            break;
        }
    }
    double until = now() + seconds;
    for (int ended = 0, done = 0; ended < started && now() < until; ended += done) {
        if (net->test(requests[ended], &done, NULL) != ncclSuccess) {
            break;
        }
    }
}

// One rank gives up with messages in flight. Once it has deregistered, nothing may be written.
void abort_in_flight(void)
{
    const size_t length = (size_t)MAX_DEPTH * SLOT;
    for (uint64_t round = 0; round < 24; round++) {
        set_step("round %ju", (uintmax_t)round);
        bool gives_up = rank == (int)(round % 2), is_from_host = round / 2 % 2;
        enum kind device = round / 4 % 2 ? CUDA : DMA_BUF;
        struct buffer buffer = new_buffer(current.sends && is_from_host ? HOST : device, length);
        // The first rounds give up during the first contact.
        if (round >= 8) {
            warm_up(buffer, 1000);
        }
        start_traffic(buffer, round, gives_up ? (double)(mix(round) % 4) * 100e-6 : 0.05);

        double began = now();
        deregister(buffer);
        make_untouched(buffer.start.at, length);
        close_link();
        NEED(now() - began < 6, "giving up took %.1f s", now() - began);
        meet(other_rank());
        // Time for a write that is still on its way.
        idle_for(0.02);
        expect_untouched(buffer.start.at, length);
        free_memory(buffer);
        open_link();
    }
    sweep(HOST, CUDA, 0);
}

static int open_files(void)
{
    int count = 0;
    for (int file = 0; file < 1024; file++) {
        count += fcntl(file, F_GETFD) >= 0;
    }
    return count;
}

static void live_briefly(void)
{
    open_link();
    struct buffer buffer = new_buffer(DMA_BUF, SLOT);
    warm_up(buffer, 1000);
    drop_buffer(buffer);
    close_link();
    OK(net->finalize(context));
}

// A dma-buf that is left open keeps its device memory.
void communicators_leak_no_files(void)
{
    enum { CYCLES = 10 };
    in_new_communicator(live_briefly);
    int before = open_files();
    for (int cycle = 0; cycle < CYCLES; cycle++) {
        in_new_communicator(live_briefly);
    }
    int leaked = open_files() - before;
    NEED(leaked <= 0, "%d communicators left %d files open", CYCLES, leaked);
}
