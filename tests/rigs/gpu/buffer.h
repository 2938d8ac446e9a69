// Registered memory of each kind, and the patterns that show what was written to it.
#pragma once

#include "link.h"

enum kind { HOST = NCCL_PTR_HOST, CUDA = NCCL_PTR_CUDA, DMA_BUF = NCCL_PTR_DMABUF };

enum {
    PAGE = 4096,
    LONGEST = 4 << 20,
    // This many bytes on each side of a message must be left alone.
    GUARD = 256,
    // The room for one of several messages in a buffer, with its guards.
    SLOT = 128 << 10,
    // NCCL has at most this many messages in flight on a connection.
    MAX_DEPTH = 8,
};

struct buffer {
    enum kind kind;
    char *allocation;
    // The start of the registered part.
    struct place start;
};

const char *name_of(enum kind kind);

// Allocates untouched memory, and registers it on the current link.
struct buffer new_buffer(enum kind kind, size_t length);
// The same, but the registration leaves out the first `lead` bytes of the allocation.
struct buffer new_buffer_after(size_t lead, enum kind kind, size_t length);
void deregister(struct buffer buffer);
void free_memory(struct buffer buffer);
// Both of those, once the other rank is here too.
void drop_buffer(struct buffer buffer);

struct place place_in(struct buffer buffer, size_t offset);
// Where the message of a slot starts.
struct place slot(struct buffer buffer, size_t index);

// Writes the message that `seed` stands for.
void fill(struct place at, size_t length, uint64_t seed);
void make_untouched(char *at, size_t length);
void expect_untouched(const char *at, size_t length);
// Makes room for a message, and its guards, untouched.
void clear(struct place at, size_t length);
// Checks a message and its guards.
void expect_message(struct place at, size_t length, uint64_t seed);
