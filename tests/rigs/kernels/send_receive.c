// Sends and receives. Those of one work run at the same time.
#include "kernels.h"
#include "softcuda/internal.h"

struct job {
    struct block block;
    struct transfer transfer;
};

static void *run_transfer(void *item)
{
    const struct job *job = item;
    struct transfer transfer = job->transfer;
    bool sends = transfer.direction == SEND;
    int peer = transfer.peer;
    if (peer == job->block.communicator->rank) {
        fatal("a send to the same rank has no stand-in");
    }
    struct relay relay = {job->block, transfer.protocol, 1, .slices = 1, .steps_in_slice = 1};
    connect_relay(&relay, POINT_TO_POINT, (struct ranks){&peer, !sends},
                  (struct ranks){&peer, sends});

    ssize_t bytes = (ssize_t)transfer.bytes_high << 32 | transfer.bytes_low;
    uintptr_t address = (uintptr_t)transfer.address_high << 32 | transfer.address_low;
    char *data = reach((void *)address, bytes);
    // With LL, half of a chunk is flags.
    ssize_t chunk = transfer.chunk_bytes / (transfer.protocol == LL ? 2 : 1);
    // An empty transfer is one empty message.
    for (ssize_t done = 0; done == 0 || done < bytes; done += chunk) {
        relay_chunk(&relay, (struct chunk){.receives = !sends,
                                           .sends = sends,
                                           .input = sends ? data + done : NULL,
                                           .output = sends ? NULL : data + done,
                                           .elements = least(chunk, bytes - done)});
    }
    return NULL;
}

void send_and_receive(struct block block, const struct transfer *transfers)
{
    struct job jobs[MAX_TRANSFERS];
    int count = 0;
    for (int i = 0; i < transfers[0].transfers; i++) {
        if (transfers[i].direction != NO_TRANSFER && transfers[i].peer != NO_RANK) {
            jobs[count++] = (struct job){block, transfers[i]};
        }
    }
    run_together(run_transfer, jobs, sizeof *jobs, count);
}
