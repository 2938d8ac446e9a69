// Streams and events. A stream is a queue of tasks, and has a thread while any are left.
// None waits for another unless it is told to, as if all were made with cudaStreamNonBlocking.
#include <pthread.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

struct task {
    struct CUstream_st *stream;
    struct task *next;
    void (*run)(void *data);
    alignas(max_align_t) char data[];
};

struct CUstream_st {
    struct task *first, *last;
    uint64_t submitted, done;
};

// Has happened once its stream has done this many tasks.
struct CUevent_st {
    struct CUstream_st *stream;
    uint64_t tasks;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t task_done = PTHREAD_COND_INITIALIZER;
static struct CUstream_st default_stream;

static void *zeroed(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory) {
        fatal("out of memory");
    }
    return memory;
}

static void *serve(void *item)
{
    struct CUstream_st *stream = item;
    pthread_mutex_lock(&lock);
    for (struct task *task; (task = stream->first); free(task)) {
        pthread_mutex_unlock(&lock);
        task->run(task->data);
        pthread_mutex_lock(&lock);
        stream->first = task->next;
        stream->done++;
        pthread_cond_broadcast(&task_done);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

void *new_task(cudaStream_t stream, void (*run)(void *data), size_t data_bytes)
{
    struct task *task = zeroed(sizeof *task + data_bytes);
    task->stream = stream ?: &default_stream;
    task->run = run;
    return task->data;
}

cudaError_t submit_task(void *data)
{
    struct task *task = (struct task *)((char *)data - offsetof(struct task, data));
    struct CUstream_st *stream = task->stream;
    pthread_mutex_lock(&lock);
    if (stream->first) {
        stream->last->next = task;
    } else {
        stream->first = task;
        pthread_t thread;
        if (pthread_create(&thread, NULL, serve, stream) || pthread_detach(thread)) {
            fatal("cannot start a thread");
        }
    }
    stream->last = task;
    stream->submitted++;
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

// A stream is never freed, because events may still refer to it.
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags)
{
    *stream = zeroed(sizeof **stream);
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *event)
{
    *event = zeroed(sizeof **event);
    (*event)->stream = &default_stream;
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags)
{
    return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event)
{
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
{
    pthread_mutex_lock(&lock);
    event->stream = stream ?: &default_stream;
    event->tasks = event->stream->submitted;
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event)
{
    pthread_mutex_lock(&lock);
    bool has_happened = event->stream->done >= event->tasks;
    pthread_mutex_unlock(&lock);
    return has_happened ? cudaSuccess : cudaErrorNotReady;
}

static void await_event(void *data)
{
    const struct CUevent_st *event = data;
    pthread_mutex_lock(&lock);
    while (event->stream->done < event->tasks) {
        pthread_cond_wait(&task_done, &lock);
    }
    pthread_mutex_unlock(&lock);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    struct CUevent_st end;
    cudaEventRecord(&end, stream);
    await_event(&end);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags)
{
    // A copy, because the event may be recorded again.
    struct CUevent_st *awaited = new_task(stream, await_event, sizeof *awaited);
    *awaited = *event;
    return submit_task(awaited);
}

struct call {
    cudaHostFn_t function;
    void *argument;
};

static void run_call(void *data)
{
    const struct call *call = data;
    call->function(call->argument);
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument)
{
    struct call *call = new_task(stream, run_call, sizeof *call);
    *call = (struct call){function, argument};
    return submit_task(call);
}

struct store {
    void *to;
    size_t length;
    char bytes[];
};

static void run_store(void *data)
{
    const struct store *store = data;
    memcpy(reach(store->to, store->length), store->bytes, store->length);
}

static struct store *new_store(cudaStream_t stream, void *to, size_t length)
{
    struct store *store = new_task(stream, run_store, sizeof *store + length);
    store->to = to;
    store->length = length;
    return store;
}

// NCCL copies only from pageable host memory, which CUDA reads before it returns.
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t length, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    struct store *store = new_store(stream, to, length);
    memcpy(store->bytes, from, length);
    return submit_task(store);
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t length, cudaStream_t stream)
{
    struct store *store = new_store(stream, to, length);
    memset(store->bytes, byte, length);
    return submit_task(store);
}
