// Maps the sparse file that joins the processes of one run, and knows which of them live.
//
// A process locks the byte of that file whose offset is its id. The kernel drops the lock when
// the process dies, which is when it would destroy a real device's queues.
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include "softefa.h"

enum { LOCK_PATIENCE_NS = 20000000 };

struct fabric *fabric;
pid_t self;
static int file;

static struct flock byte_of(pid_t process)
{
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = process, .l_len = 1};
}

static void announce(void)
{
    self = getpid();
    // Yama otherwise keeps other ranks from this memory. Without Yama the call fails, unneeded.
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    struct flock byte = byte_of(self);
    if (fcntl(file, F_SETLK, &byte)) {
        fatal("cannot lock the fabric's file: %m");
    }
}

static void initialise(void)
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&fabric->lock, &attributes);
    fabric->ready = true;
}

static void attach(void)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/fabric", settings()->directory);
    file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || flock(file, LOCK_EX) || ftruncate(file, sizeof *fabric)) {
        fatal("cannot prepare %s: %m", path);
    }
    fabric = mmap(NULL, sizeof *fabric, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (fabric == MAP_FAILED) {
        fatal("cannot map %s: %m", path);
    }
    madvise(fabric, sizeof *fabric, MADV_DONTDUMP);
    if (!fabric->ready) {
        initialise();
    }
    flock(file, LOCK_UN);
    announce();
    pthread_atfork(NULL, NULL, announce);
}

void fabric_attach(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, attach);
}

static bool is_stopped(pid_t process)
{
    char path[32], text[512] = {0};
    snprintf(path, sizeof path, "/proc/%d/stat", process);
    int status = open(path, O_RDONLY | O_CLOEXEC);
    if (status < 0) {
        return false;
    }
    const char *name_end = read(status, text, sizeof text - 1) > 0 ? strrchr(text, ')') : NULL;
    close(status);
    return name_end && name_end[2] == 'T';
}

// Hardware goes on while a process is stopped. So one that was stopped with the lock is let run
// until it unlocks, and there stops itself again.
static void thaw_holder(void)
{
    pid_t holder = fabric->holder;
    if (!holder || !is_stopped(holder)) {
        return;
    }
    trace("thaw process=%d", holder);
    fabric->thawed = holder;
    kill(holder, SIGCONT);
}

void fabric_lock(void)
{
    int result = pthread_mutex_trylock(&fabric->lock);
    while (result == EBUSY || result == ETIMEDOUT) {
        if (result == ETIMEDOUT) {
            thaw_holder();
        }
        struct timespec deadline;
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_nsec += LOCK_PATIENCE_NS;
        deadline.tv_sec += deadline.tv_nsec / 1000000000;
        deadline.tv_nsec %= 1000000000;
        result = pthread_mutex_timedlock(&fabric->lock, &deadline);
    }
    // A holder that was killed leaves at worst a receive that is used up and never completes.
    if (result == EOWNERDEAD) {
        pthread_mutex_consistent(&fabric->lock);
    }
    fabric->holder = self;
}

void fabric_unlock(void)
{
    bool was_thawed = fabric->thawed == self;
    fabric->holder = fabric->thawed = 0;
    pthread_mutex_unlock(&fabric->lock);
    if (was_thawed) {
        raise(SIGSTOP);
    }
}

bool is_alive(pid_t process)
{
    if (process == self) {
        return true;
    }
    struct flock byte = byte_of(process);
    if (fcntl(file, F_GETLK, &byte)) {
        fatal("cannot test the fabric's file: %m");
    }
    return byte.l_type != F_UNLCK;
}

bool is_vacant(pid_t owner)
{
    return !owner || !is_alive(owner);
}
