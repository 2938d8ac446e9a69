#include "link.h"

#include <dlfcn.h>
#include <pthread.h>

#include "softefa/counters.h"

struct link current;
ncclNetProperties_v11_t properties;

int other_rank(void)
{
    return 1 - rank;
}

void start_pair(const char *plugin_path)
{
    start_ranks(2);
    load_plugin(plugin_path);
    OK(net->getProperties(0, &properties));
    current.sends = rank == 0;
    open_link();
}

void end_pair(void)
{
    set_step("closing");
    meet(other_rank());
    close_link();
    OK(net->finalize(context));
    end_ranks();
}

void open_link(void)
{
    char handle[NCCL_NET_HANDLE_MAXSIZE] = {0};
    void *offload = NULL;
    current = (struct link){.sends = current.sends};
    if (current.sends) {
        hear(other_rank(), handle, sizeof handle);
    } else {
        OK(net->listen(context, 0, handle, &current.listener));
        tell(other_rank(), handle, sizeof handle);
    }
    while (!current.comm) {
        OK(current.sends ? net->connect(context, 0, handle, &current.comm, &offload)
                         : net->accept(current.listener, &current.comm, &offload));
    }
    meet(other_rank());
}

void close_link(void)
{
    if (current.sends) {
        OK(net->closeSend(current.comm));
    } else {
        OK(net->closeRecv(current.comm));
        OK(net->closeListen(current.listener));
    }
}

static void *call(void *function)
{
    ((void (*)(void))function)();
    return NULL;
}

void in_new_communicator(void (*body)(void))
{
    void *first_context = context;
    struct link first_link = current;
    pthread_t thread;
    open_context();
    OK(pthread_create(&thread, NULL, call, body));
    OK(pthread_join(thread, NULL));
    context = first_context;
    current = first_link;
}

struct usage device_usage(void)
{
    const struct counters *live = dlsym(RTLD_DEFAULT, "softefa_counters");
    NEED(live, "this needs the software EFA device: start it with softefa-run");
    return (struct usage){
        live->sends,      live->writes, live->reads, live->bytes_sent, live->host_bytes_registered,
        live->queue_pairs};
}
