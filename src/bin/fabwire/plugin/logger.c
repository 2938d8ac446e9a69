/* NCCL's logger is variadic, and stable Rust cannot define such a function. */

#include <stdarg.h>
#include <stdio.h>

typedef void (*fabwire_log_sink)(int level, const char *text);

static fabwire_log_sink log_sink;

/* Must be called before fabwire_log is handed to a plugin. */
void fabwire_set_log_sink(fabwire_log_sink sink)
{
    log_sink = sink;
}

void fabwire_log(int level, unsigned long flags, const char *file, int line, const char *format, ...)
{
    char text[2048];
    va_list arguments;

    (void)flags;
    (void)file;
    (void)line;
    va_start(arguments, format);
    const int length = vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    log_sink(level, length < 0 ? format : text);
}
