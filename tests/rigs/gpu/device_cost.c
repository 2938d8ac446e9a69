// Measures what a plugin spends with the stand-in's device memory, from two processes.
//
//   device_cost PLUGIN cost SOURCE TARGET ORDER BYTES DEPTH   one message of a ping-pong
//   device_cost PLUGIN idle                                   one `test` that finds nothing
//   device_cost PLUGIN footprint                              each further communicator
//
// SOURCE and TARGET are host, cuda or dmabuf. ORDER is send-first or receive-first. DEPTH is the
// number of messages in flight. `cost` and `idle` do their steady state REPETITIONS times in
// functions named counted_*, for callgrind, and print that number and the device operations of one.
#include <stdio.h>
#include <string.h>

#include "transfer.h"

enum { REPETITIONS = 1600 };

// What follows the measurement's name on the command line.
static char **options;
static int option_count;

struct ping_pong {
    struct link links[2];
    struct buffer buffers[2];
    enum order order;
    size_t length;
    int depth;
};

// Moves `depth` messages. The ranks take turns, so that neither spins. In a turn a rank posts what
// it can, and tests until a request is not done.
static void move_in_turns(const struct ping_pong *game, struct buffer buffer)
{
    void *requests[MAX_DEPTH];
    int started = 0, ended = 0, other_ended = 0;
    bool is_our_turn = current.sends == (game->order == SEND_FIRST);
    for (; ended < game->depth || other_ended < game->depth; is_our_turn = !is_our_turn) {
        if (!is_our_turn) {
            hear(other_rank(), &other_ended, sizeof other_ended);
            continue;
        }
        for (; started < game->depth; started++) {
            struct place at = place_in(buffer, (size_t)started * SLOT);
            requests[started] = post_end(at, current.sends ? game->length : SLOT);
            if (!requests[started]) {
                break;
            }
        }
        int sizes[MAX_GROUP];
        while (ended < started && is_done(requests[ended], sizes)) {
            ended++;
        }
        tell(other_rank(), &ended, sizeof ended);
    }
}

static void play(const struct ping_pong *game, int messages)
{
    for (int round = 0; round < messages / game->depth; round++) {
        current = game->links[round % 2];
        move_in_turns(game, game->buffers[round % 2]);
    }
}

__attribute__((noinline)) static void counted_messages(const struct ping_pong *game)
{
    play(game, REPETITIONS);
}

// Prints the number of repetitions, and the device operations of one at both ends together.
static void report(struct usage before)
{
    struct usage after = device_usage();
    uint64_t ours[] = {after.sends - before.sends, after.writes - before.writes,
                       after.reads - before.reads};
    uint64_t theirs[COUNT(ours)];
    tell(other_rank(), ours, sizeof ours);
    hear(other_rank(), theirs, sizeof theirs);
    if (rank == 0) {
        printf("%d %.2f %.2f %.2f\n", REPETITIONS, (double)(ours[0] + theirs[0]) / REPETITIONS,
               (double)(ours[1] + theirs[1]) / REPETITIONS,
               (double)(ours[2] + theirs[2]) / REPETITIONS);
    }
}

static enum kind kind_named(const char *name)
{
    for (enum kind kind = HOST; kind <= DMA_BUF; kind *= 2) {
        if (strcmp(name, name_of(kind)) == 0) {
            return kind;
        }
    }
    fail("memory is host, cuda or dmabuf, not \"%s\"", name);
}

static enum order order_named(const char *name)
{
    if (strcmp(name, "send-first") == 0) {
        return SEND_FIRST;
    }
    NEED(strcmp(name, "receive-first") == 0, "ORDER is send-first or receive-first");
    return RECEIVE_FIRST;
}

static void cost(void)
{
    NEED(option_count == 5, "cost takes SOURCE TARGET ORDER BYTES DEPTH");
    unsigned long length = parse_number(options[3]), depth = parse_number(options[4]);
    NEED(length <= SLOT - PAGE, "BYTES is at most %d", SLOT - PAGE);
    NEED(depth > 0 && MAX_DEPTH % depth == 0, "DEPTH is 1, 2, 4 or 8");
    struct ping_pong game = {
        .order = order_named(options[2]), .length = length, .depth = (int)depth};
    for (int way = 0; way < 2; way++) {
        if (way == 1) {
            current.sends = !current.sends;
            open_link();
        }
        game.links[way] = current;
        game.buffers[way] = new_buffer(kind_named(options[current.sends ? 0 : 1]), depth * SLOT);
        warm_up(game.buffers[way], length);
    }

    play(&game, REPETITIONS / 2);
    struct usage before = device_usage();
    counted_messages(&game);
    report(before);

    // The counted messages are not checked, so one that is follows them.
    for (int way = 1; way >= 0; way--) {
        current = game.links[way];
        move(game.buffers[way], length, RECEIVE_FIRST);
        drop_buffer(game.buffers[way]);
        if (way == 1) {
            close_link();
        }
    }
}

__attribute__((noinline)) static void counted_tests(void *request)
{
    for (int i = 0; i < REPETITIONS; i++) {
        NEED(!is_done(request, NULL), "a receive ended before its send");
    }
}

static void idle(void)
{
    struct buffer buffer = new_buffer(CUDA, SLOT);
    warm_up(buffer, 8);
    void *request = current.sends ? NULL : start_receive(buffer.start, SLOT);
    dwell(request);
    struct usage before = device_usage();
    if (request) {
        counted_tests(request);
    }
    report(before);
    finish(request ?: start_send(buffer.start, 8, 0));
    drop_buffer(buffer);
}

static void weigh_communicator(void)
{
    enum { LINKS = 8 };
    struct usage before = device_usage();
    for (int links = 1; links <= LINKS; links++) {
        open_link();
        warm_up(new_buffer(CUDA, SLOT), 1000);
        struct usage after = device_usage();
        if (!current.sends && (links == 1 || links == LINKS)) {
            printf("a further communicator with %d comms: %ju queue pairs, %.2f MiB of host memory "
                   "registered\n",
                   links, (uintmax_t)(after.queue_pairs - before.queue_pairs),
                   (double)(after.host_bytes_registered - before.host_bytes_registered) /
                       (1 << 20));
        }
    }
}

static void footprint(void)
{
    in_new_communicator(weigh_communicator);
    // Its comms stay open.
    end_ranks();
}

static const struct test_case measurements[] = {
    {"cost", cost},
    {"idle", idle},
    {"footprint", footprint},
};

int main(int count, char **arguments)
{
    NEED(count >= 3, "usage: device_cost PLUGIN cost|idle|footprint [OPTION...]");
    const struct test_case *chosen = find_case(measurements, COUNT(measurements), arguments[2]);
    options = arguments + 3;
    option_count = count - 3;
    start_pair(arguments[1]);
    chosen->run();
    end_pair();
}
