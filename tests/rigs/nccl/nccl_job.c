// Runs real NCCL on the stand-in for CUDA, each rank as a process on a host of its own.
//
//   nccl_job CASE RANKS      exits with 0 where the case holds
//
// NCCL's variables choose the network.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "job.h"

// Only a wait for fabwire's default peer timeout, 30 s, takes this long.
enum { TOO_LONG_SECONDS = 20 };
enum { WATCHDOG_SECONDS = 1 };

static void all_reduces(void)
{
    // Around the default eager limit, which an LL message reaches with 1,024 elements.
    static const size_t counts[] = {1, 2, 7, 1023, 1024, 1025, 2048, 2049, 4097, 100003, 2500001};
    for (size_t i = 0; i < COUNT(counts); i++) {
        all_reduce(counts[i]);
    }
}

static void sends_and_receives(void)
{
    static const size_t lengths[] = {0, 1, 8191, 8192, 8193, 0, 0, 65536, 131073, 5000001, 0};
    for (size_t i = 0; i < COUNT(lengths); i++) {
        all_to_all(lengths[i]);
    }
    for (int i = 0; i < 20; i++) {
        uneven_all_to_all(300000);
    }
    send_ahead(40, 0);
    send_ahead(40, 1000);
    send_ahead(40, 20000);
}

static void abort_communicator(void)
{
    set_step("aborting");
    double began = now();
    OK(ncclCommAbort(communicator));
    NEED(now() - began < TOO_LONG_SECONDS, "it took %.1f s", now() - began);
    OK(cudaStreamSynchronize(stream));
}

static void expect_remote_error(void)
{
    set_step("waiting for an asynchronous error");
    double began = now();
    ncclResult_t error = watch(mark_stream(), INFINITY);
    NEED(now() - began < TOO_LONG_SECONDS, "it took %.1f s", now() - began);
    NEED(error == ncclRemoteError, "got \"%s\": %s", ncclGetErrorString(error),
         ncclGetLastError(NULL));
}

// Goes on with a new communicator, as an elastic job does.
static void regroup(int count)
{
    meet_all();
    if (count == 1) {
        end_ranks();
    }
    open_communicator(count);
    a_little_of_each();
}

// The last rank is killed. A rank that was not talking to it learns of it when another aborts.
static void lose_rank(enum pattern pattern)
{
    int victim = ranks - 1;
    pid_t pid = pid_of(victim);
    a_little_of_each();
    start_endless_traffic(pattern);
    if (rank == victim) {
        await_kill();
    }
    if (rank == 0) {
        kill_rank(victim);
    }
    expect_remote_error();
    if (ranks == 2 && strcmp(getenv("NCCL_NET") ?: "", "fabwire") == 0) {
        char name[32];
        snprintf(name, sizeof name, "pid %d", pid);
        NEED(strstr(ncclGetLastError(NULL), name), "\"%s\" does not name %s",
             ncclGetLastError(NULL), name);
    }
    abort_communicator();
    regroup(ranks - 1);
}

static void killed_in_all_reduce(void)
{
    lose_rank(ALL_REDUCE);
}

static void killed_in_all_to_all(void)
{
    lose_rank(ALL_TO_ALL);
}

// The last rank stops, and the watchdogs of the others abort.
static void frozen(void)
{
    int victim = ranks - 1;
    a_little_of_each();
    start_endless_traffic(ALL_TO_ALL);
    if (rank == victim) {
        await_kill();
    }
    if (rank == 0) {
        freeze_rank(victim);
        for (int peer = 1; peer < victim; peer++) {
            meet(peer);
        }
    } else {
        meet(0);
    }
    // By the timeout the traffic has stalled on a request. An abort between two requests would look
    // to a plugin like ncclCommDestroy, which must wait for a paused peer.
    set_step("waiting for the watchdog's timeout");
    watch_stream(WATCHDOG_SECONDS);
    abort_communicator();
    if (rank == 0) {
        kill_rank(victim);
    }
    regroup(ranks - 1);
}

// In turn, all ranks abort at once, or the last one does and the others learn of it.
static void aborts(void)
{
    a_little_of_each();
    for (int round = 0; round < 4; round++) {
        start_endless_traffic(round % 2 ? ALL_TO_ALL : ALL_REDUCE);
        if (round >= 2 && rank != ranks - 1) {
            expect_remote_error();
        }
        abort_communicator();
        regroup(ranks);
    }
}

static const struct test_case cases[] = {
    {"all-reduce", all_reduces},
    {"send-receive", sends_and_receives},
    {"killed-in-all-reduce", killed_in_all_reduce},
    {"killed-in-all-to-all", killed_in_all_to_all},
    {"frozen", frozen},
    {"aborts", aborts},
};

int main(int count, char **arguments)
{
    NEED(count == 3, "usage: nccl_job CASE RANKS");
    const struct test_case *chosen = find_case(cases, COUNT(cases), arguments[1]);
    int version, rank_count = (int)parse_number(arguments[2]);
    OK(ncclGetVersion(&version));
    NEED(version == NCCL_VERSION(2, 14, 3), "the kernels are those of 2.14.3, not of %d", version);

    start_ranks(rank_count);
    // NCCL uses the network only between hosts.
    char host[16];
    snprintf(host, sizeof host, "host%d", rank);
    OK(setenv("NCCL_HOSTID", host, 1));
    open_communicator(rank_count);
    chosen->run();
    close_communicator();
    end_ranks();
}
