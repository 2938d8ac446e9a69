// The cases about which operations move a message. The eager ones need a limit of SHORT or more.
#include <stdlib.h>

#include "cases.h"
#include "softcuda/softcuda.h"
#include "transfer.h"

enum { SHORT = 1000 };

// Only a send that waits for its receive takes this long.
static const double PATIENCE_SECONDS = 5;

static bool has_left(uint64_t bytes_sent_before)
{
    return device_usage().bytes_sent - bytes_sent_before >= SHORT;
}

// Sends while no receive is posted, until the send is done or, if that is enough, has left.
static void send_unasked(struct place from, bool must_end)
{
    fill(from, SHORT, 0);
    uint64_t before = device_usage().bytes_sent;
    void *request = NULL;
    bool done = false;
    for (double until = now() + PATIENCE_SECONDS; !done && (must_end || !has_left(before));) {
        NEED(now() < until, "the send %s", request ? "waited for its receive" : "was not taken");
        request = request ?: post_end(from, SHORT);
        done = request && is_done(request, NULL);
    }
    // A send that was copied can be done before the device has it.
    for (double until = now() + PATIENCE_SECONDS; !has_left(before); idle_for(0.001)) {
        NEED(now() < until, "the payload waited for its receive");
    }
    meet(other_rank());
    if (!done) {
        finish(request ?: start_send(from, SHORT, 0));
    }
}

static void expect_eager(enum kind source, bool must_end)
{
    struct buffer buffer = new_buffer(current.sends ? source : CUDA, SLOT);
    warm_up(buffer, SHORT);
    set_step("%d bytes from %s memory", SHORT, name_of(source));
    if (current.sends) {
        send_unasked(slot(buffer, 0), must_end);
    } else {
        receive_one(buffer, slot(buffer, 0), SHORT, SEND_FIRST, 0);
    }
    drop_buffer(buffer);
}

void eager_from_host(void)
{
    expect_eager(HOST, true);
}

void eager_from_device(void)
{
    expect_eager(CUDA, true);
}

// Asks less than the case before: the payload is on its way, though the send may end later.
void device_send_leaves_early(void)
{
    expect_eager(CUDA, false);
}

static uint64_t operations(void)
{
    struct usage usage = device_usage();
    return usage.sends + usage.writes + usage.reads;
}

// The device operations, at both ends, of a message whose receive was posted long before.
static uint64_t operations_when_posted(struct buffer buffer, uint64_t seed)
{
    // A longer message goes ahead. It gives the sender a request to poll, and so sight of both
    // receives.
    struct place at = slot(buffer, 0), ahead = place_in(buffer, SLOT / 4);
    void *first = NULL, *request = NULL;
    if (current.sends) {
        fill(at, SHORT, seed);
    } else {
        clear(at, SHORT);
        first = start_receive(ahead, SLOT / 2);
        request = start_receive(at, SHORT);
    }
    dwell(request);
    meet(other_rank());
    finish(first ?: start_send(ahead, SLOT / 2, 0));
    dwell(request);

    uint64_t before = operations();
    meet(other_rank());
    finish(request ?: start_send(at, SHORT, 0));
    uint64_t ours = operations() - before, theirs;
    if (!current.sends) {
        expect_message(at, SHORT, seed);
    }
    tell(other_rank(), &ours, sizeof ours);
    hear(other_rank(), &theirs, sizeof theirs);
    return ours + theirs;
}

// The least count of several is taken, because a plugin may have other things to say now and then.
void posted_is_one_operation(void)
{
    struct buffer buffer = new_buffer(current.sends ? HOST : CUDA, SLOT);
    warm_up(buffer, SHORT);
    uint64_t least = UINT64_MAX;
    for (uint64_t seed = 0; seed < 20; seed++) {
        uint64_t count = operations_when_posted(buffer, seed);
        least = count < least ? count : least;
    }
    NEED(least == 1, "the message took %ju device operations", (uintmax_t)least);
    drop_buffer(buffer);
}

// A flush means nothing unless it is a read by the NIC.
void flush_reads(void)
{
    struct buffer buffer = new_buffer(CUDA, SLOT);
    warm_up(buffer, SHORT);
    if (!current.sends) {
        uint64_t before = device_usage().reads;
        flush_message(buffer, buffer.start, SHORT);
        NEED(device_usage().reads > before, "the flush made the device read nothing");
    }
    drop_buffer(buffer);
}

// LL128 polls device memory, which is safe only where the NIC writes it, and in order.
// So device memory may be offered with emulated writes only if NCCL_PROTO rules LL128 out.
void polled_memory_is_written_by_nic(void)
{
    if (!(properties.ptrSupport & CUDA) || getenv("NCCL_PROTO")) {
        return;
    }
    struct buffer buffer = new_buffer(CUDA, SLOT);
    warm_up(buffer, SLOT / 2);
    uint64_t before = device_usage().writes;
    move(buffer, SLOT / 2, RECEIVE_FIRST);
    NEED(!current.sends || device_usage().writes > before,
         "device memory is offered, but writes are emulated");
    drop_buffer(buffer);
}

// NCCL's kernels wait for the plugin, so a call that waits for kernels is a deadlock.
void transfers_call_no_cuda(void)
{
    struct mixed mixed = open_mixed(1);
    unsigned long before = softcuda_blocking_calls();
    for (uint64_t seed = 0; seed < 300; seed++) {
        struct buffer buffer = pick(&mixed, seed);
        int length = finish(start_end(buffer.start, some_length(seed)));
        if (!current.sends) {
            flush_message(buffer, buffer.start, length);
        }
    }
    unsigned long calls = softcuda_blocking_calls() - before;
    NEED(!calls, "%lu blocking calls; SOFTCUDA_TRACE=1 names them", calls);
    close_mixed(&mixed);
}
