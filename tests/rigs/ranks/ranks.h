// Runs a test as several processes. Rank 0 forks the others, and has a socket to each.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define NEED(condition, ...) ((condition) ? (void)0 : fail(__VA_ARGS__))
// For the calls of NCCL, its plugins, CUDA and libfabric, which all return 0 for success.
#define OK(call) need_zero((call), #call)
#define PRINTF_LIKE __attribute__((format(printf, 1, 2)))

enum { MAX_RANKS = 4 };

extern int rank;

struct test_case {
    const char *name;
    void (*run)(void);
};

// The case with this name. If `name` is null, prints all the names and exits.
const struct test_case *find_case(const struct test_case *cases, size_t count, const char *name);

// Forks. From here on the test fails when any rank fails, crashes or hangs.
void start_ranks(int count);
// Ends this rank as passed, once all that were not killed have got here.
_Noreturn void end_ranks(void);

// One of the two ranks in each of these must be rank 0.
void tell(int peer, const void *bytes, size_t length);
void hear(int peer, void *bytes, size_t length);
void meet(int peer);
// Returns once every rank that was not killed has called it.
void meet_all(void);

// These are for rank 0. Each returns once the peer is in that state.
void freeze_rank(int peer);
void thaw_rank(int peer);
void kill_rank(int peer);
// Sends one byte to a peer that will then kill itself.
void release_to_die(int peer);
pid_t pid_of(int peer);
// What a peer calls where it is to be killed.
_Noreturn void await_kill(void);

// Says what is under way, for the report of a failure.
void set_step(const char *format, ...) PRINTF_LIKE;
_Noreturn void fail(const char *format, ...) PRINTF_LIKE;
void need_zero(long result, const char *call);

// In seconds.
double now(void);
void idle_for(double seconds);
// A number from the command line or the environment.
unsigned long parse_number(const char *text);
// A repeatable random number for each value.
uint64_t mix(uint64_t value);
