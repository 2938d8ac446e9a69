// Makes, watches and ends the communicator.
#include "job.h"

ncclComm_t communicator;
cudaStream_t stream;
int ranks;

void open_communicator(int count)
{
    set_step("making a communicator of %d", count);
    ranks = count;
    ncclUniqueId id;
    if (rank == 0) {
        OK(ncclGetUniqueId(&id));
        for (int peer = 1; peer < ranks; peer++) {
            tell(peer, &id, sizeof id);
        }
    } else {
        hear(0, &id, sizeof id);
    }
    OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    OK(ncclCommInitRank(&communicator, ranks, id, rank));
}

void close_communicator(void)
{
    set_step("destroying the communicator");
    // Before NCCL 2.16, destroying drops the sends that the proxy has not finished.
    meet_all();
    OK(ncclCommDestroy(communicator));
}

ncclResult_t watch(cudaEvent_t event, double timeout)
{
    ncclResult_t error = ncclSuccess;
    double deadline = now() + timeout;
    for (bool is_over = false; !is_over && error == ncclSuccess; idle_for(100e-6)) {
        is_over = cudaEventQuery(event) == cudaSuccess || now() >= deadline;
        OK(ncclCommGetAsyncError(communicator, &error));
    }
    OK(cudaEventDestroy(event));
    return error;
}

cudaEvent_t mark_stream(void)
{
    cudaEvent_t event;
    OK(cudaEventCreate(&event));
    OK(cudaEventRecord(event, stream));
    return event;
}

void watch_stream(double timeout)
{
    ncclResult_t error = watch(mark_stream(), timeout);
    NEED(error == ncclSuccess, "%s: %s", ncclGetErrorString(error), ncclGetLastError(NULL));
}

void finish_stream(void)
{
    watch_stream(INFINITY);
}
