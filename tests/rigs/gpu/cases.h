// The cases of device_memory. Both ranks run a case, with a link open.
#pragma once

// data.c: every byte lands where it should, and nowhere else.
void cpu_faults(void);
void offers_hold(void);
void by_address(void);
void by_dma_buf(void);
void host_to_device(void);
void device_to_host(void);
void inside_allocation(void);
void grouped(void);
void pipelined(void);
void too_long(void);
void empty_outside_registration(void);

// paths.c: which operations move it.
void eager_from_host(void);
void eager_from_device(void);
void device_send_leaves_early(void);
void posted_is_one_operation(void);
void flush_reads(void);
void polled_memory_is_written_by_nic(void);
void transfers_call_no_cuda(void);

// lifetime.c: connecting, giving up and closing.
void connecting_calls_no_cuda(void);
void abort_in_flight(void);
void communicators_leak_no_files(void);
