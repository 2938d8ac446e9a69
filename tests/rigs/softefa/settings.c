// Reads the SOFTEFA_* variables.
#include "softefa.h"

static const struct generation {
    const char *name;
    uint32_t part_id;
    bool rdma_read, rdma_write, unsolicited, in_order;
} generations[] = {
    {"c5n", 0xefa0, false, false, false, false}, {"p4d", 0xefa0, true, false, false, false},
    {"p5", 0xefa1, true, true, false, true},     {"p5en", 0xefa2, true, true, true, false},
    {"p6", 0xefa3, true, true, true, true},
};

static struct settings current;

static uint64_t number(const char *name, uint64_t otherwise)
{
    const char *text = getenv(name);
    if (!text) {
        return otherwise;
    }
    char *end;
    uint64_t value = strtoull(text, &end, 0);
    if (end == text || *end) {
        fatal("%s=%s is not a number", name, text);
    }
    return value;
}

static const struct generation *generation(void)
{
    const char *name = getenv("SOFTEFA_GENERATION") ?: "p5";
    for (size_t i = 0; i < sizeof generations / sizeof *generations; i++) {
        if (!strcmp(generations[i].name, name)) {
            return &generations[i];
        }
    }
    fatal("SOFTEFA_GENERATION=%s is none of c5n, p4d, p5, p5en and p6", name);
}

static void load(void)
{
    const struct generation *base = generation();
    current = (struct settings){
        .directory = getenv("SOFTEFA_DIR"),
        .trace_path = getenv("SOFTEFA_TRACE"),
        .devices = number("SOFTEFA_DEVICES", 1),
        .host = number("SOFTEFA_HOST", getpid()),
        .part_id = base->part_id,
        .rdma_read = base->rdma_read,
        .rdma_write = base->rdma_write,
        .unsolicited = number("SOFTEFA_UNSOLICITED", base->unsolicited),
        .in_order = number("SOFTEFA_IN_ORDER", base->in_order),
        .peer_memory = number("SOFTEFA_PEER_MEMORY", 1),
        .dma_buf = number("SOFTEFA_DMABUF", 1),
        .seed = number("SOFTEFA_SEED", 1),
        .jitter_ns = number("SOFTEFA_JITTER_US", 0) * 1000,
        .silence_ns = number("SOFTEFA_SILENCE_MS", 0) * 1000000,
    };
    if (!current.directory) {
        fatal("SOFTEFA_DIR is not set: start the program with softefa-run");
    }
    if (current.devices > MAX_DEVICES) {
        fatal("SOFTEFA_DEVICES is over %d", MAX_DEVICES);
    }
}

const struct settings *settings(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return &current;
}
