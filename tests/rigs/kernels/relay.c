// The kernels' side of a connection: how data enters and leaves its buffer.
//
// With Simple, a step holds plain data, and is ready once the tail has passed it. With LL, each 8
// bytes hold 4 of data and then a flag, and the reader polls the flags while the network writes
// them. An LL message is a whole number of 16-byte lines.
#include <string.h>

#include "kernels.h"
#include "softcuda/internal.h"

enum { WORD = sizeof(uint32_t), LL_LINE_DATA = 2 * WORD, PIECE_WORDS = 1024 };

static int add_connections(struct connection **connections, const struct relay *relay,
                           enum traffic traffic, struct ranks ranks, bool sends)
{
    struct peer *peers = reach(relay->block.channel->peers, 1);
    int count = 0;
    for (int i = 0; i < ranks.count; i++) {
        if (ranks.list[i] != NO_RANK) {
            struct peer *peer = &peers[ranks.list[i]];
            struct connection *connection = sends ? &peer->to[traffic] : &peer->from[traffic];
            // An operation starts on a whole chunk, and the reader frees the steps that it skips.
            ssize_t steps_in_chunk = (ssize_t)relay->slices * relay->steps_in_slice;
            connection->step = round_up((ssize_t)connection->step, steps_in_chunk);
            if (!sends && relay->protocol == SIMPLE) {
                *connection->head = connection->step;
            }
            connections[count++] = connection;
        }
    }
    return count;
}

void connect_relay(struct relay *relay, enum traffic traffic, struct ranks from, struct ranks to)
{
    relay->source_count = add_connections(relay->sources, relay, traffic, from, false);
    relay->target_count = add_connections(relay->targets, relay, traffic, to, true);
}

static ssize_t bytes_in_step(const struct relay *relay)
{
    return relay->block.communicator->buffer_bytes[relay->protocol] / STEPS;
}

ssize_t elements_in_step(const struct relay *relay)
{
    return bytes_in_step(relay) / (relay->protocol == LL ? 2 : 1) / (ssize_t)relay->element_bytes;
}

// A connection's current step, ready for use.
struct step {
    char *data;
    uint32_t ll_flag;
};

static struct step current_step(const struct relay *relay, const struct connection *connection)
{
    ssize_t index = (ssize_t)(connection->step % STEPS);
    bool is_shared = relay->protocol == SIMPLE && connection->offsets;
    ssize_t offset = is_shared ? connection->offsets[index] : index * bytes_in_step(relay);
    char *buffer = reach(connection->buffers[relay->protocol], 1);
    return (struct step){buffer + offset, connection->step + 1};
}

static struct step await_data(const struct relay *relay, const struct connection *source)
{
    while (relay->protocol == SIMPLE && *source->tail < source->step + relay->steps_in_slice) {
        pause_or_abort(relay->block);
    }
    return current_step(relay, source);
}

static struct step await_room(const struct relay *relay, const struct connection *target,
                              ssize_t bytes)
{
    while (*target->head + STEPS < target->step + relay->steps_in_slice) {
        pause_or_abort(relay->block);
    }
    ssize_t message_bytes = relay->protocol == LL ? 2 * round_up(bytes, LL_LINE_DATA) : bytes;
    target->sizes[target->step % STEPS] = (int)message_bytes;
    return current_step(relay, target);
}

// A part of a slice's data, in whole LL lines.
struct piece {
    ssize_t offset, bytes;
    uint32_t words[PIECE_WORDS];
};

static ssize_t words_in(const struct piece *piece)
{
    return round_up(piece->bytes, LL_LINE_DATA) / WORD;
}

static _Atomic uint64_t *ll_words(struct step step, const struct piece *piece)
{
    return (_Atomic uint64_t *)step.data + piece->offset / WORD;
}

static void add_to_piece(const struct relay *relay, struct step source, struct piece *piece)
{
    uint32_t words[PIECE_WORDS] = {0};
    if (relay->protocol == SIMPLE) {
        memcpy(words, source.data + piece->offset, piece->bytes);
    }
    for (ssize_t i = 0; i < words_in(piece); i++) {
        if (relay->protocol == LL) {
            uint64_t flagged;
            while ((flagged = ll_words(source, piece)[i]) >> 32 != source.ll_flag) {
                pause_or_abort(relay->block);
            }
            words[i] = flagged;
        }
        piece->words[i] += words[i];
    }
}

static void write_piece(const struct relay *relay, struct step target, const struct piece *piece)
{
    if (relay->protocol == SIMPLE) {
        memcpy(target.data + piece->offset, piece->words, piece->bytes);
        return;
    }
    for (ssize_t i = 0; i < words_in(piece); i++) {
        ll_words(target, piece)[i] = (uint64_t)target.ll_flag << 32 | piece->words[i];
    }
}

// Handles `bytes` of a chunk from `start` on, as one message on each connection.
static void relay_slice(const struct relay *relay, struct chunk chunk, ssize_t start, ssize_t bytes)
{
    int source_count = chunk.receives ? relay->source_count : 0;
    int target_count = chunk.sends ? relay->target_count : 0;
    struct step sources[MAX_CHILDREN], targets[MAX_CHILDREN];
    for (int i = 0; i < target_count; i++) {
        targets[i] = await_room(relay, relay->targets[i], bytes);
    }
    for (int i = 0; i < source_count; i++) {
        sources[i] = await_data(relay, relay->sources[i]);
    }

    for (ssize_t offset = 0; offset < bytes; offset += (ssize_t)PIECE_WORDS * WORD) {
        struct piece piece = {.offset = offset, .bytes = least(sizeof piece.words, bytes - offset)};
        if (chunk.input) {
            memcpy(piece.words, chunk.input + start + offset, piece.bytes);
        }
        for (int i = 0; i < source_count; i++) {
            add_to_piece(relay, sources[i], &piece);
        }
        if (chunk.output) {
            memcpy(chunk.output + start + offset, piece.words, piece.bytes);
        }
        for (int i = 0; i < target_count; i++) {
            write_piece(relay, targets[i], &piece);
        }
    }

    for (int i = 0; i < target_count; i++) {
        relay->targets[i]->step += relay->steps_in_slice;
        // With LL the proxy, too, polls the flags.
        if (relay->protocol == SIMPLE) {
            *relay->targets[i]->tail = relay->targets[i]->step;
        }
    }
    for (int i = 0; i < source_count; i++) {
        relay->sources[i]->step += relay->steps_in_slice;
        *relay->sources[i]->head = relay->sources[i]->step;
    }
}

void relay_chunk(const struct relay *relay, struct chunk chunk)
{
    // The slices are even shares in multiples of 16 elements, but no less than a 32nd of their
    // room. So a small chunk ends with an empty message.
    ssize_t elements = chunk.elements > 0 ? chunk.elements : 0;
    ssize_t share = round_up(divide_up(elements, relay->slices), 16);
    ssize_t smallest = elements_in_step(relay) * relay->steps_in_slice / 32;
    ssize_t size = (ssize_t)relay->element_bytes, done = 0;
    for (int slice = 0; slice < relay->slices; slice++) {
        ssize_t count = least(share > smallest ? share : smallest, elements - done);
        relay_slice(relay, chunk, done * size, count * size);
        done += count;
    }
}
