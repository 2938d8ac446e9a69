// The trace and the complaints. Each line is one write, so that processes can share a file.
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>

#include "softefa.h"

struct counters softefa_counters;
static int trace_file = -1;

static void write_line(int file, const char *label, const char *format, va_list arguments)
{
    char text[256], line[320];
    vsnprintf(text, sizeof text, format, arguments);
    int length = snprintf(line, sizeof line, "%s%d %s\n", label, getpid(), text);
    if (write(file, line, length) < 0) {
        return;
    }
}

static int open_to_append(const char *path)
{
    int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (file < 0) {
        fatal("cannot open %s: %m", path);
    }
    return file;
}

static void open_trace(void)
{
    if (settings()->trace_path) {
        trace_file = open_to_append(settings()->trace_path);
    }
}

void trace(const char *format, ...)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_trace);
    if (trace_file < 0) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    write_line(trace_file, "", format, arguments);
    va_end(arguments);
}

// These go to a file that the script `run` prints, since a test may hide its standard error.
void misuse(const char *format, ...)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/misuse", settings()->directory);
    int file = open_to_append(path);
    va_list arguments;
    va_start(arguments, format);
    write_line(file, "softefa: misuse in process ", format, arguments);
    close(file);
    va_end(arguments);
}

void fatal(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_line(STDERR_FILENO, "softefa: fatal in process ", format, arguments);
    va_end(arguments);
    abort();
}
