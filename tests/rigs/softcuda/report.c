// Reads the SOFTCUDA_* variables, and counts the calls that can block.
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "internal.h"

static atomic_ulong blocking_calls;

void fatal(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    fputs("softcuda: ", stderr);
    vfprintf(stderr, format, values);
    fputs("\n", stderr);
    va_end(values);
    _exit(1);
}

int setting(const char *name, int otherwise)
{
    const char *text = getenv(name);
    if (!text) {
        return otherwise;
    }
    char *end;
    long value = strtol(text, &end, 10);
    if (end == text || *end) {
        fatal("%s=%s is not a number", name, text);
    }
    return (int)value;
}

cudaError_t note_blocking(const char *call)
{
    blocking_calls++;
    if (setting("SOFTCUDA_TRACE", 0)) {
        fprintf(stderr, "softcuda: %d %s\n", getpid(), call);
    }
    return cudaSuccess;
}

unsigned long softcuda_blocking_calls(void)
{
    return blocking_calls;
}
