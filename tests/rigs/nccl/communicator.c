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

ncclResult_t watch(cudaEvent_t event)
{
    ncclResult_t error = ncclSuccess;
    for (bool has_happened = false; !has_happened && error == ncclSuccess; idle_for(100e-6)) {
        has_happened = cudaEventQuery(event) == cudaSuccess;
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

void finish_stream(void)
{
    ncclResult_t error = watch(mark_stream());
    NEED(error == ncclSuccess, "%s: %s", ncclGetErrorString(error), ncclGetLastError(NULL));
}
