#include "ranks.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

// Only a hang takes this long.
enum { DEADLINE_SECONDS = 120 };

int rank;
// By the other rank's number. A pid is 0 for a rank that was never started, or was killed.
static int sockets[MAX_RANKS];
static volatile pid_t pids[MAX_RANKS];
static char step[128];

const struct test_case *find_case(const struct test_case *cases, size_t count, const char *name)
{
    for (size_t i = 0; i < count; i++) {
        if (!name) {
            puts(cases[i].name);
        } else if (strcmp(cases[i].name, name) == 0) {
            return &cases[i];
        }
    }
    NEED(!name, "there is no case \"%s\"", name);
    exit(0);
}

static void on_signal(int signal, siginfo_t *child, void *unused)
{
    NEED(signal != SIGALRM, "no end after %d s", DEADLINE_SECONDS);
    for (int peer = 1; peer < MAX_RANKS; peer++) {
        NEED(child->si_pid != pids[peer] || !child->si_status, "rank %d ended with %s %d", peer,
             child->si_code == CLD_EXITED ? "status" : "signal", child->si_status);
    }
}

static void start_peer(int peer)
{
    int pair[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    pid_t child = fork();
    NEED(child >= 0, "cannot fork: %m");
    if (child) {
        pids[peer] = child;
        sockets[peer] = pair[0];
        close(pair[1]);
    } else {
        rank = peer;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        sockets[0] = pair[1];
        close(pair[0]);
    }
}

void start_ranks(int count)
{
    NEED(count >= 2 && count <= MAX_RANKS, "there can be 2 to %d ranks", MAX_RANKS);
    setvbuf(stdout, NULL, _IOLBF, 0);
    struct sigaction action = {.sa_sigaction = on_signal,
                               .sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP};
    sigaction(SIGCHLD, &action, NULL);
    sigaction(SIGALRM, &action, NULL);
    for (int peer = 1; peer < count && rank == 0; peer++) {
        start_peer(peer);
    }
    alarm(DEADLINE_SECONDS);
}

void end_ranks(void)
{
    set_step("the end");
    meet_all();
    for (int peer = 1; peer < MAX_RANKS && rank == 0; peer++) {
        int status = 0;
        if (pids[peer]) {
            waitpid(pids[peer], &status, 0);
        }
        NEED(!status, "rank %d ended with wait status %#x", peer, status);
    }
    exit(0);
}

void tell(int peer, const void *bytes, size_t length)
{
    ssize_t sent = send(sockets[peer], bytes, length, MSG_NOSIGNAL);
    NEED(sent == (ssize_t)length, "rank %d is gone", peer);
}

void hear(int peer, void *bytes, size_t length)
{
    ssize_t received = recv(sockets[peer], bytes, length, MSG_WAITALL);
    NEED(received == (ssize_t)length, "rank %d is gone", peer);
}

void meet(int peer)
{
    char byte = 0;
    tell(peer, &byte, 1);
    hear(peer, &byte, 1);
}

void meet_all(void)
{
    // The first round tells rank 0 that all have come, and the second tells the others.
    for (int round = 0; round < 2; round++) {
        if (rank != 0) {
            meet(0);
        }
        for (int peer = 1; peer < MAX_RANKS && rank == 0; peer++) {
            if (pids[peer]) {
                meet(peer);
            }
        }
    }
}

void freeze_rank(int peer)
{
    OK(kill(pids[peer], SIGSTOP));
    waitpid(pids[peer], NULL, WUNTRACED);
}

void thaw_rank(int peer)
{
    OK(kill(pids[peer], SIGCONT));
}

void kill_rank(int peer)
{
    pid_t pid = pids[peer];
    NEED(pid > 0, "rank %d is not running", peer);
    pids[peer] = 0;
    OK(kill(pid, SIGKILL));
    waitpid(pid, NULL, 0);
}

void release_to_die(int peer)
{
    pid_t pid = pids[peer];
    pids[peer] = 0;
    tell(peer, "", 1);
    int status = 0;
    waitpid(pid, &status, 0);
    NEED(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL, "rank %d ended otherwise", peer);
}

pid_t pid_of(int peer)
{
    return pids[peer];
}

void await_kill(void)
{
    for (;;) {
        pause();
    }
}

void set_step(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    vsnprintf(step, sizeof step, format, values);
    va_end(values);
}

void fail(const char *format, ...)
{
    char text[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    // Not through a stream, whose lock an interrupted thread may hold.
    dprintf(STDERR_FILENO, "rank %d FAILED%s%s: %s\n", rank, *step ? " at " : "", step, text);
    _exit(1);
}

void need_zero(long result, const char *call)
{
    NEED(result == 0, "%s returned %ld", call, result);
}

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

void idle_for(double seconds)
{
    for (double end = now() + seconds; now() < end;) {
        usleep(200);
    }
}

unsigned long parse_number(const char *text)
{
    char *end;
    unsigned long number = strtoul(text, &end, 10);
    NEED(end != text && !*end, "\"%s\" is not a number", text);
    return number;
}

uint64_t mix(uint64_t value)
{
    for (int round = 0; round < 3; round++) {
        value = ((value ^ value >> 29) + 1) * 0x9e3779b97f4a7c15;
    }
    return value >> 16;
}
