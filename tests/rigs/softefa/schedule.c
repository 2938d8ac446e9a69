// Decides when each request is delivered and when its sender hears of it.
//
// Without jitter both happen within the call that posts it. Whatever has to wait is kept in order
// of time, and is moved on by polls, or by a thread while nobody polls.
#include <signal.h>
#include <time.h>

#include "softefa.h"

enum {
    RETRY_FOR_EVER = 7,
    RETRY_PAUSE_NS = 100000,
    THREAD_PAUSE_NS = 1000000,
    // One delay in so many is that many times longer, like a packet that had to be sent again.
    STRAGGLER = 32,
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER;
static struct request *_Atomic waiting;
static bool has_thread;
static uint64_t draws;

static uint64_t now_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static uint64_t draw(void)
{
    uint64_t value = (settings()->seed << 32) + ++draws;
    for (int round = 0; round < 3; round++) {
        value = (value ^ value >> 29) * 0x9e3779b97f4a7c15;
    }
    return value >> 16;
}

static uint64_t jitter(void)
{
    uint64_t most = settings()->jitter_ns;
    if (!most) {
        return 0;
    }
    return draw() % (draw() % STRAGGLER ? most : most * STRAGGLER);
}

static void enqueue(struct request *request, uint64_t delay_ns)
{
    request->due_ns = now_ns() + delay_ns;
    struct request *before = NULL, *after = waiting;
    while (after && after->due_ns <= request->due_ns) {
        before = after;
        after = after->next;
    }
    request->next = after;
    if (before) {
        before->next = request;
    } else {
        waiting = request;
    }
}

// Takes a request as far as it can go now, and gives the time until its next step, or 0.
static uint64_t step(struct request *request)
{
    if (!request->delivered) {
        request->outcome = wire_deliver(request);
        if (request->outcome == NOT_READY && request->retries_left) {
            if (request->retries_left != RETRY_FOR_EVER) {
                request->retries_left--;
            }
            return RETRY_PAUSE_NS;
        }
        request->delivered = true;
        uint64_t delay = request->outcome == NO_ANSWER ? settings()->silence_ns : jitter();
        if (delay) {
            return delay;
        }
    }
    wire_complete(request);
    return 0;
}

static void advance(struct request *request)
{
    fabric_lock();
    uint64_t delay = step(request);
    fabric_unlock();
    if (delay) {
        enqueue(request, delay);
    } else {
        free(request);
    }
}

static void advance_due(void)
{
    for (uint64_t now = now_ns(); waiting && waiting->due_ns <= now;) {
        struct request *request = waiting;
        waiting = request->next;
        advance(request);
    }
}

static void *run_thread(void *unused)
{
    for (;;) {
        pthread_mutex_lock(&lock);
        while (!waiting) {
            pthread_cond_wait(&has_work, &lock);
        }
        advance_due();
        pthread_mutex_unlock(&lock);
        nanosleep(&(struct timespec){.tv_nsec = THREAD_PAUSE_NS}, NULL);
    }
    return NULL;
}

// A forked child must not carry out its parent's requests a second time.
static void forget_parent(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    has_work = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    waiting = NULL;
    has_thread = false;
}

static void start_thread(void)
{
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, run_thread, NULL)) {
        fatal("cannot start a thread");
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_setname_np(thread, "softefa");
    pthread_detach(thread);
    pthread_atfork(NULL, NULL, forget_parent);
    has_thread = true;
}

void schedule_submit(struct request *list)
{
    pthread_mutex_lock(&lock);
    for (struct request *request = list, *next; request; request = next) {
        next = request->next;
        uint64_t delay = jitter();
        if (delay) {
            enqueue(request, delay);
        } else {
            advance(request);
        }
    }
    if (waiting && !has_thread) {
        start_thread();
    }
    if (waiting) {
        pthread_cond_signal(&has_work);
    }
    pthread_mutex_unlock(&lock);
}

void schedule_progress(void)
{
    if (!waiting) {
        return;
    }
    pthread_mutex_lock(&lock);
    advance_due();
    pthread_mutex_unlock(&lock);
}

void schedule_cancel(unsigned qp_slot)
{
    pthread_mutex_lock(&lock);
    struct request *kept = NULL, **end = &kept;
    for (struct request *request = waiting, *next; request; request = next) {
        next = request->next;
        if (request->qp_slot == qp_slot) {
            free(request);
        } else {
            *end = request;
            end = &request->next;
        }
    }
    *end = NULL;
    waiting = kept;
    pthread_mutex_unlock(&lock);
}
