// Drives an NCCL net plugin with the stand-in's device memory, from two processes.
//
//   device_memory               lists the cases
//   device_memory PLUGIN CASE   exits with 0 where the case holds
#include "cases.h"
#include "link.h"

static const struct test_case cases[] = {
    {"cpu-faults", cpu_faults},
    {"offers-hold", offers_hold},
    {"by-address", by_address},
    {"by-dma-buf", by_dma_buf},
    {"host-to-device", host_to_device},
    {"device-to-host", device_to_host},
    {"inside-allocation", inside_allocation},
    {"grouped", grouped},
    {"pipelined", pipelined},
    {"too-long", too_long},
    {"empty-outside-registration", empty_outside_registration},
    {"eager-from-host", eager_from_host},
    {"eager-from-device", eager_from_device},
    {"device-send-leaves-early", device_send_leaves_early},
    {"posted-is-one-operation", posted_is_one_operation},
    {"flush-reads", flush_reads},
    {"polled-memory-is-written-by-nic", polled_memory_is_written_by_nic},
    {"transfers-call-no-cuda", transfers_call_no_cuda},
    {"connecting-calls-no-cuda", connecting_calls_no_cuda},
    {"abort-in-flight", abort_in_flight},
    {"communicators-leak-no-files", communicators_leak_no_files},
};

int main(int count, char **arguments)
{
    NEED(count == 1 || count == 3, "usage: device_memory [PLUGIN CASE]");
    const struct test_case *chosen =
        find_case(cases, COUNT(cases), count > 1 ? arguments[2] : NULL);
    start_pair(arguments[1]);
    chosen->run();
    end_pair();
}
