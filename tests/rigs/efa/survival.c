// What a healthy rank 0 must survive when a peer dies, freezes or comes back.
//
//   survival PLUGIN CASE      exits with 0 where the case holds
//
// The cases with a frozen peer need FABWIRE_PEER_TIMEOUT, at FROZEN_SECONDS / 2 or less.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ranks/plugin.h"

enum { LARGE = 1 << 20, FROZEN_SECONDS = 4 };

static const char *plugin_path;

// A comm in each direction between rank 0 and a peer.
struct link {
    struct place out, in;
};

static void start(int ranks)
{
    start_ranks(ranks);
    load_plugin(plugin_path);
}

static struct place add_buffer(void *comm)
{
    struct place place = {.comm = comm, .at = calloc(1, LARGE)};
    OK(net->regMr(comm, place.at, LARGE, NCCL_PTR_HOST, &place.registration));
    return place;
}

// Listens, and swaps handles with the peer.
static void *listen_for(int peer, char *theirs)
{
    char ours[NCCL_NET_HANDLE_MAXSIZE] = {0};
    void *listener;
    OK(net->listen(context, 0, ours, &listener));
    tell(peer, ours, sizeof ours);
    hear(peer, theirs, sizeof ours);
    return listener;
}

// The listener stays open, and with it the endpoint, as other comms of a communicator keep it.
static struct link open_link(int peer)
{
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *listener = listen_for(peer, handle), *out = NULL, *in = NULL;
    while (!out || !in) {
        if (!out) {
            OK(net->connect(context, 0, handle, &out, NULL));
        }
        if (!in) {
            OK(net->accept(listener, &in, NULL));
        }
    }
    return (struct link){add_buffer(out), add_buffer(in)};
}

static void close_link(struct link link)
{
    OK(net->deregMr(link.out.comm, link.out.registration));
    OK(net->deregMr(link.in.comm, link.in.registration));
    free(link.out.at);
    free(link.in.at);
    OK(net->closeSend(link.out.comm));
    OK(net->closeRecv(link.in.comm));
}

// Both ends send a short and a long message, and check what they get.
static void exchange(struct link link, int peer)
{
    static const size_t lengths[] = {100, LARGE};
    for (size_t i = 0; i < COUNT(lengths); i++) {
        memset(link.out.at, 0x42, lengths[i]);
        memset(link.in.at, 0, lengths[i]);
        void *receiving = start_receive(link.in, LARGE);
        finish(start_send(link.out, lengths[i], 0));
        NEED((size_t)finish(receiving) == lengths[i], "%zu bytes had another size", lengths[i]);
        NEED(memcmp(link.in.at, link.out.at, lengths[i]) == 0, "%zu bytes came wrong", lengths[i]);
    }
    meet(peer);
}

static struct link open_used_link(int peer)
{
    struct link link = open_link(peer);
    exchange(link, peer);
    return link;
}

// Starts two ranks with a link that has carried data. Only rank 0 returns.
static struct link start_with_victim(void)
{
    start(2);
    struct link link = open_used_link(!rank);
    if (rank == 1) {
        await_kill();
    }
    return link;
}

static void expect_lost(ncclResult_t result, pid_t peer)
{
    char name[32];
    snprintf(name, sizeof name, "pid %d", peer);
    NEED(result == ncclRemoteError, "the result was %d, not ncclRemoteError", result);
    NEED(has_warned(name), "no warning names %s", name);
}

// Where efa emulates writes, only proof of a peer's death frees a buffer that the peer was told of.
// A crashed host gives none, so deregistering that buffer closes the engine.
static bool outlives_deregistration(void)
{
    const char *generation = getenv("SOFTEFA_GENERATION");
    bool emulates_writes = generation && strcmp(generation, "p4d") == 0;
    return !(emulates_writes && getenv("SOFTEFA_SILENCE_MS"));
}

// Rank 2 is killed while a receive waits for it. Rank 0's link to rank 1 must go on.
static void bystander(void)
{
    start(3);
    if (rank != 0) {
        struct link link = open_used_link(0);
        if (rank == 2) {
            await_kill();
        }
        for (int round = 0; round <= outlives_deregistration(); round++) {
            meet(0);
            exchange(link, 0);
        }
        return;
    }
    struct link healthy = open_used_link(1), doomed = open_used_link(2);
    void *receiving = start_receive(doomed.in, LARGE);
    pid_t victim = pid_of(2);
    kill_rank(2);
    expect_lost(outcome(receiving), victim);
    meet(1);
    exchange(healthy, 1);
    close_link(doomed);
    if (outlives_deregistration()) {
        meet(1);
        exchange(healthy, 1);
    }
}

// Rank 1 is frozen for longer than the peer timeout, as by a debugger or a checkpoint. Both ranks
// then close their comms and connect again, some time after the thaw.
static void reconnect_after(double seconds)
{
    start(2);
    struct link link = open_used_link(!rank);
    if (rank == 0) {
        freeze_rank(1);
        idle_for(FROZEN_SECONDS);
        close_link(link);
        thaw_rank(1);
        meet(1);
        idle_for(seconds);
    } else {
        meet(0);
        idle_for(seconds);
        close_link(link);
    }
    open_used_link(!rank);
}

static void reconnect_at_once(void)
{
    reconnect_after(0);
}

static void reconnect(void)
{
    reconnect_after(0.3);
}

// Rank 1 dies just after its first packet has left. Rank 0's answer to it fails with no request
// to report the failure to.
static void dies_connecting(void)
{
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *comm = NULL;
    start(2);
    void *listener = listen_for(!rank, handle);
    if (rank == 1) {
        hear(0, &(char){0}, 1);
        OK(net->connect(context, 0, handle, &comm, NULL));
        raise(SIGKILL);
    }
    // The provider posts its receives when it is first polled.
    OK(net->accept(listener, &comm, NULL));
    idle_for(0.5);
    release_to_die(1);
    // Whether accept yields a comm, an error or nothing, the process must live.
    for (double end = now() + 2; now() < end; idle_for(0.001)) {
        if (!comm) {
            net->accept(listener, &comm, NULL);
        }
    }
    OK(net->finalize(context));
}

// Rank 1 freezes with a receive of rank 0 open. Rank 0 must be able to abort.
static void abort_frozen(void)
{
    struct link link = start_with_victim();
    void *receiving = start_receive(link.in, LARGE);
    freeze_rank(1);
    expect_lost(outcome(receiving), pid_of(1));
    close_link(link);
    OK(net->finalize(context));
    kill_rank(1);
}

// Rank 1 posts a receive and is killed. Rank 0 then fills it, in the first write between the two.
static void first_write_to_dead(void)
{
    start(2);
    struct link link = open_link(!rank);
    if (rank == 1) {
        void *receiving = start_receive(link.in, LARGE);
        for (double end = now() + 0.3; now() < end;) {
            NEED(!is_done(receiving, NULL), "a receive ended before its send");
        }
        meet(0);
        await_kill();
    }
    meet(1);
    pid_t victim = pid_of(1);
    kill_rank(1);
    expect_lost(outcome_of_send(link.out, LARGE), victim);
    close_link(link);
}

// Rank 1 freezes just after it has listened. Rank 0 fails to connect, and must be able to finalize.
static void frozen_listener(void)
{
    char handle[NCCL_NET_HANDLE_MAXSIZE] = {0};
    void *listener, *comm = NULL;
    start(2);
    if (rank == 1) {
        OK(net->listen(context, 0, handle, &listener));
        tell(0, handle, sizeof handle);
        raise(SIGSTOP);
    }
    hear(1, handle, sizeof handle);
    freeze_rank(1);
    ncclResult_t result = ncclSuccess;
    while (result == ncclSuccess) {
        result = net->connect(context, 0, handle, &comm, NULL);
        NEED(!comm, "connected to a frozen peer");
    }
    expect_lost(result, pid_of(1));
    OK(net->finalize(context));
    kill_rank(1);
}

// Rank 1 dies. Rank 0 sees a send fail, closes its comms, and lives on. With SOFTEFA_SILENCE_MS the
// host has crashed too, and rank 0 is there when the device gives up on the last packet.
static void outlive_peer(void)
{
    struct link link = start_with_victim();
    pid_t victim = pid_of(1);
    kill_rank(1);
    expect_lost(outcome_of_send(link.out, LARGE), victim);
    close_link(link);
    idle_for(1 + (double)parse_number(getenv("SOFTEFA_SILENCE_MS") ?: "0") / 1000);
    OK(net->finalize(context));
}

// Rank 1 uses PEER_PROVIDER, whose packets rank 0 could not read. Both ranks must refuse to connect.
static void other_provider(void)
{
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *comm = NULL;
    start_ranks(2);
    if (rank == 1) {
        OK(setenv("FABWIRE_PROVIDER", getenv("PEER_PROVIDER") ?: "shm", true));
    }
    load_plugin(plugin_path);
    listen_for(!rank, handle);
    ncclResult_t result = net->connect(context, 0, handle, &comm, NULL);
    NEED(result == ncclInvalidUsage, "the result was %d, not ncclInvalidUsage", result);
    OK(net->finalize(context));
}

static const struct test_case cases[] = {
    {"bystander", bystander},
    {"reconnect-at-once", reconnect_at_once},
    {"reconnect", reconnect},
    {"dies-connecting", dies_connecting},
    {"abort-frozen", abort_frozen},
    {"first-write-to-dead", first_write_to_dead},
    {"frozen-listener", frozen_listener},
    {"outlive-peer", outlive_peer},
    {"other-provider", other_provider},
};

int main(int count, char **arguments)
{
    NEED(count == 3, "usage: survival PLUGIN CASE");
    plugin_path = arguments[1];
    find_case(cases, COUNT(cases), arguments[2])->run();
    end_ranks();
}
