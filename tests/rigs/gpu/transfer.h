// Moves checked messages over the current link. Both ranks make each call unless it says otherwise.
#pragma once

#include "buffer.h"

enum order { RECEIVE_FIRST, SEND_FIRST };

// Posts this rank's end of a message, a send or a receive. `post_end` makes one call, and gives
// null if the plugin wants another.
void *post_end(struct place at, size_t length);
void *start_end(struct place at, size_t length);

// For the receiver. As in NCCL, a flush that gives no request needed none.
void flush(int count, void **at, int *lengths, void **registrations);
// For the receiver: flushes a message if it is in device memory.
void flush_message(struct buffer buffer, struct place at, int length);
// For the receiver: one checked message. The sender calls `meet` where this posts or is about to.
void receive_one(struct buffer into, struct place at, size_t length, enum order order,
                 uint64_t seed);

// Moves one message, at varying alignments. The buffer needs a page more than the message.
void move(struct buffer buffer, size_t length, enum order order);
// Gets the first contact, and whatever else is done only once, out of the way.
void warm_up(struct buffer buffer, size_t length);
// Moves each length at which a path changes, in both orders. `lead` is as in `new_buffer_after`.
void sweep(enum kind source, enum kind target, size_t lead);

// For the receiver: polls for a moment a request that cannot end yet, so that the plugin takes in
// what has arrived. With null it only waits.
void dwell(void *request);

// A length that fits a slot, often a short one.
size_t some_length(uint64_t seed);

// A buffer of each kind. NCCL uses several kinds on one comm when it mixes protocols.
struct mixed {
    struct buffer buffers[3];
};
struct mixed open_mixed(size_t slots);
void close_mixed(const struct mixed *mixed);
// The ranks choose independently.
struct buffer pick(const struct mixed *mixed, uint64_t seed);
