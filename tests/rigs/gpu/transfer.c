#include "transfer.h"

void *post_end(struct place at, size_t length)
{
    void *request;
    OK(current.sends ? post_send(at, length, 0, &request) : post_receive(at, length, &request));
    return request;
}

void *start_end(struct place at, size_t length)
{
    return current.sends ? start_send(at, length, 0) : start_receive(at, length);
}

void flush(int count, void **at, int *lengths, void **registrations)
{
    void *request = NULL;
    OK(net->iflush(current.comm, count, at, lengths, registrations, &request));
    while (request && !is_done(request, NULL)) {
    }
}

void flush_message(struct buffer buffer, struct place at, int length)
{
    if (buffer.kind != HOST) {
        flush(1, (void **)&at.at, &length, &at.registration);
    }
}

static void send_one(struct place at, size_t length, enum order order, uint64_t seed)
{
    fill(at, length, seed);
    void *request = order == SEND_FIRST ? post_end(at, length) : NULL;
    meet(other_rank());
    finish(request ?: start_send(at, length, 0));
}

void receive_one(struct buffer into, struct place at, size_t length, enum order order,
                 uint64_t seed)
{
    clear(at, length);
    size_t room = length + mix(seed) % 2 * GUARD;
    void *request = order == RECEIVE_FIRST ? start_receive(at, room) : NULL;
    meet(other_rank());
    int got = finish(request ?: start_receive(at, room));
    NEED((size_t)got == length, "%d bytes were reported", got);
    flush_message(into, at, got);
    expect_message(at, length, seed);
}

void move(struct buffer buffer, size_t length, enum order order)
{
    static uint64_t seed;
    seed++;
    struct place at = place_in(buffer, GUARD + mix(seed * 2 + rank) % 4 * 43);
    if (current.sends) {
        send_one(at, length, order, seed);
    } else {
        receive_one(buffer, at, length, order, seed);
    }
}

void warm_up(struct buffer buffer, size_t length)
{
    for (int i = 0; i < 10; i++) {
        move(buffer, length, RECEIVE_FIRST);
        move(buffer, length, SEND_FIRST);
    }
    meet(other_rank());
}

void sweep(enum kind source, enum kind target, size_t lead)
{
    // Around the device's inline size and MTU, LL128's line, and the default eager limit.
    static const size_t lengths[] = {0,      1,       7,           8,      31,    32,    33,
                                     127,    128,     129,         1000,   4096,  8191,  8192,
                                     8193,   8928,    8929,        16384,  16385, 65536, 131073,
                                     524288, 1 << 20, LONGEST - 1, LONGEST};
    set_step("registering for %s to %s", name_of(source), name_of(target));
    struct buffer buffer = new_buffer_after(lead, current.sends ? source : target, LONGEST + PAGE);
    for (size_t i = 0; i < COUNT(lengths); i++) {
        for (enum order order = RECEIVE_FIRST; order <= SEND_FIRST; order++) {
            set_step("%zu bytes, %s to %s, %s first", lengths[i], name_of(source), name_of(target),
                     order == SEND_FIRST ? "send" : "receive");
            move(buffer, lengths[i], order);
        }
    }
    drop_buffer(buffer);
}

void dwell(void *request)
{
    for (double until = now() + 0.003; now() < until;) {
        NEED(!request || !is_done(request, NULL), "a receive ended before its send");
    }
}

size_t some_length(uint64_t seed)
{
    static const size_t bounds[] = {1, 64, 2000, 8193, 9000, 100000};
    return mix(seed) % bounds[mix(~seed) % COUNT(bounds)];
}

struct mixed open_mixed(size_t slots)
{
    struct mixed mixed;
    for (size_t i = 0; i < COUNT(mixed.buffers); i++) {
        mixed.buffers[i] = new_buffer((enum kind[]){CUDA, HOST, DMA_BUF}[i], slots * SLOT);
    }
    return mixed;
}

void close_mixed(const struct mixed *mixed)
{
    for (size_t i = 0; i < COUNT(mixed->buffers); i++) {
        drop_buffer(mixed->buffers[i]);
    }
}

struct buffer pick(const struct mixed *mixed, uint64_t seed)
{
    return mixed->buffers[mix(seed * 2 + rank) % COUNT(mixed->buffers)];
}
