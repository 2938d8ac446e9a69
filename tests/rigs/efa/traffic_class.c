// traffic_class PLUGIN [CLASS]: opens an endpoint for a communicator that asks for this class.
// The device's trace then shows the service level of its queue pair.
#include "ranks/plugin.h"

int main(int count, char **arguments)
{
    NEED(count == 2 || count == 3, "usage: traffic_class PLUGIN [CLASS]");
    if (count == 3) {
        traffic_class = (int)parse_number(arguments[2]);
    }
    load_plugin(arguments[1]);
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *listener = NULL;
    OK(net->listen(context, 0, handle, &listener));
    OK(net->finalize(context));
    return 0;
}
