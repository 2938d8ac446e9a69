//! What we know of each provider beyond what it reports.

use std::fmt;
use std::time::Duration;

use super::interface::{Capabilities, MAX_WRITE_PARTS};

/// rxm over verbs crashes when a connection ends, from either side, while a packet from it has not
/// been polled. Nothing acknowledges the last packet, so only time can keep the two apart. This is
/// longer than the scheduler usually keeps a peer waiting between two of rxm's reads.
const VERBS_QUIET_TIME: Duration = Duration::from_millis(100);

/// The transport at the bottom of a provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    /// `tcp`, and `net` as its successor was called in 1.17.
    Tcp,
    Shm,
    Efa,
    Verbs,
    Cxi,
    /// One that we know nothing of. Only plain sends and delivery-complete writes are trusted.
    Other,
}

/// A provider's full name, such as `verbs;ofi_rxm`.
#[derive(Clone, Debug)]
pub(super) struct Provider {
    pub name: String,
    pub family: Family,
}

/// What an endpoint says about itself, and the library that it runs on.
#[derive(Clone, Copy)]
pub(super) struct Reported {
    pub version: (u32, u32),
    pub inject_size: usize,
    pub max_send_size: usize,
    pub max_write_size: usize,
    pub write_parts: usize,
    pub send_parts: usize,
    pub receive_depth: usize,
    pub transmit_depth: usize,
    pub cq_data_size: usize,
    /// Whether cxi's conditions for remote CQ data hold: the user has opted in, and the provider
    /// chooses the keys.
    pub cxi_write_data: bool,
    /// Whether the user has told rxm to share one receive queue among its connections.
    pub shares_receive_queue: bool,
    /// Whether `efa` emulates RDMA writes with sends and reads, because the NIC has no RDMA write.
    pub emulates_writes: bool,
    /// Whether the NIC reaches GPU memory.
    pub cuda: bool,
}

/// libfabric lists EFA's second mode under the provider `efa`, with this as the fabric's name.
pub(super) const EFA_DIRECT: &str = "efa-direct";

/// Keeps every length within the `int` that some providers and system calls count in.
const LONGEST_WRITE: usize = 1 << 30;

impl Provider {
    pub fn new(name: &str) -> Self {
        let name = name.to_ascii_lowercase();
        let family = match name.split(';').next() {
            Some("tcp" | "net") => Family::Tcp,
            Some("shm") => Family::Shm,
            Some("efa" | EFA_DIRECT) => Family::Efa,
            Some("verbs") => Family::Verbs,
            Some("cxi") => Family::Cxi,
            _ => Family::Other,
        };
        Self { name, family }
    }

    /// The name by which `fi_getinfo` knows the provider.
    pub fn libfabric_name(&self) -> &str {
        match self.name.as_str() {
            EFA_DIRECT => "efa",
            name => name,
        }
    }

    pub fn is_rdma(&self) -> bool {
        matches!(self.family, Family::Efa | Family::Verbs | Family::Cxi)
    }

    /// Whether the provider's devices are the kernel's network interfaces.
    pub fn uses_interfaces(&self) -> bool {
        let core = self.name.split(';').next();
        self.family == Family::Tcp || matches!(core, Some("udp" | "sockets"))
    }

    /// Whether the provider is `efa` with its protocol in software, and not `efa-direct`.
    pub fn is_efa_protocol(&self) -> bool {
        self.family == Family::Efa && self.name != EFA_DIRECT
    }

    /// Whether a thread may register memory while another uses the endpoint. libfabric promises
    /// that everywhere, but under `FI_THREAD_DOMAIN` tcp takes no lock on its table of keys, and
    /// cxi none on the endpoint's queue through which it enables a region.
    pub fn registers_concurrently(&self) -> bool {
        matches!(self.family, Family::Efa | Family::Verbs)
    }

    fn is_rxm(&self) -> bool {
        self.name.ends_with(";ofi_rxm")
    }

    /// Whether a write could reach device memory. rxm offers `FI_HMEM` over tcp as well, but
    /// hands writes to a layer that copies with the CPU.
    pub fn may_reach_device_memory(&self) -> bool {
        !(self.family == Family::Tcp && self.is_rxm())
    }

    /// What the engine may rely on.
    pub fn capabilities(&self, reported: Reported) -> Capabilities {
        let is_native_tcp = self.family == Family::Tcp && !self.is_rxm();
        let packet_size = match self.family {
            // A longer send on shm waits for the receiver to fetch it.
            Family::Shm => reported.inject_size,
            // Room for a message of 64 KiB with its headers.
            _ if is_native_tcp => (64 << 10) + 128,
            // rxm's bounce buffer. A longer send is cut up, or takes a rendezvous of rxm's own.
            _ => 16 << 10,
        };
        let packet_size = packet_size.min(reported.max_send_size);
        Capabilities {
            provider: self.name.clone(),
            inject_size: match self.family {
                // An injection's failure has no context, so it would not say which peer is gone.
                Family::Efa | Family::Other => 0,
                _ => reported.inject_size.min(packet_size),
            },
            packet_size,
            max_write_size: reported.max_write_size.min(LONGEST_WRITE),
            // Only on tcp does gathering save a system call.
            write_parts: match is_native_tcp {
                true => reported.write_parts.clamp(1, MAX_WRITE_PARTS),
                false => 1,
            },
            receive_depth: reported.receive_depth,
            // Native tcp allocates entries as it needs them.
            transmit_depth: if is_native_tcp {
                usize::MAX
            } else {
                reported.transmit_depth
            },
            gathers: !self.is_rdma(),
            // On shm the second part would be copied all the same.
            sends_host_payloads: reported.send_parts > 1
                && !matches!(self.family, Family::Shm | Family::Other),
            // Other providers take the memory kind of all parts from the first, or copy with CUDA.
            sends_device_payloads: reported.send_parts > 1 && self.name == EFA_DIRECT,
            probe_can_lie: self.family == Family::Tcp,
            write_data: reported.cq_data_size >= 4 && self.has_sound_write_data(reported),
            target_fetches: matches!(self.family, Family::Shm | Family::Other),
            // libfabric 2.6 is the first whose shm we have seen get past a write to a dead peer.
            writes_share_a_queue: self.family == Family::Shm && reported.version < (2, 6),
            // EFA's NIC checks the key of each packet, and we use no registration cache there.
            deregistration_fences: self.family == Family::Efa && !reported.emulates_writes,
            quiet_before_close: match self.family {
                Family::Verbs => VERBS_QUIET_TIME,
                _ => Duration::ZERO,
            },
            cuda: reported.cuda,
            // A dma-buf that the NIC cannot take is registered by its address.
            dmabuf: reported.cuda,
        }
    }

    /// Whether a completion queue can have `FI_WAIT_FD`. efa and shm refuse it.
    pub fn has_wait_descriptor(&self) -> bool {
        matches!(self.family, Family::Tcp | Family::Verbs)
    }

    fn has_sound_write_data(&self, reported: Reported) -> bool {
        match self.family {
            // rxm crashes the target when the connection is reset during such a write.
            Family::Tcp if self.is_rxm() => false,
            // verbs reports such a write as a message if it used up a shared receive, and rxm then
            // takes the stale bytes of its buffer for a packet.
            Family::Verbs if reported.shares_receive_queue => false,
            // In libfabric 1.17 these providers report a write's length as 0. 1.22 is the first
            // that we have seen get it right.
            family if family == Family::Tcp || self.is_rxm() => reported.version >= (1, 22),
            Family::Cxi => reported.version >= (2, 5) && reported.cxi_write_data,
            Family::Other => false,
            _ => true,
        }
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GENEROUS: Reported = Reported {
        version: (2, 6),
        inject_size: 4096,
        max_send_size: usize::MAX,
        max_write_size: usize::MAX,
        write_parts: 8,
        send_parts: 4,
        receive_depth: 256,
        transmit_depth: 256,
        cq_data_size: 8,
        cxi_write_data: false,
        shares_receive_queue: false,
        emulates_writes: false,
        cuda: true,
    };

    #[test]
    fn remote_cq_data_is_used_only_where_it_is_sound() {
        for (name, version, cxi_write_data, expected) in [
            ("tcp", (1, 22), false, true),
            ("net", (1, 17), false, false),
            ("tcp;ofi_rxm", (2, 6), false, false),
            ("net;ofi_rxm", (1, 17), false, false),
            ("verbs;ofi_rxm", (1, 17), false, false),
            ("verbs;ofi_rxm", (1, 22), false, true),
            ("sockets", (2, 6), false, false),
            ("cxi", (2, 4), true, false),
            ("cxi", (2, 5), false, false),
            ("cxi", (2, 5), true, true),
        ] {
            let reported = Reported {
                version,
                cxi_write_data,
                ..GENEROUS
            };
            let capabilities = Provider::new(name).capabilities(reported);
            assert_eq!(capabilities.write_data, expected, "{name} {version:?}");
        }
    }

    #[test]
    fn only_verbs_needs_a_quiet_time_before_it_closes() {
        for name in ["verbs;ofi_rxm", "tcp", "tcp;ofi_rxm", "efa", EFA_DIRECT] {
            let time = (Provider::new(name).capabilities(GENEROUS)).quiet_before_close;
            assert_eq!(!time.is_zero(), name == "verbs;ofi_rxm", "{name}");
        }
    }

    #[test]
    fn a_packet_never_outgrows_the_longest_send() {
        let reported = Reported {
            max_send_size: 8928,
            ..GENEROUS
        };
        let capabilities = Provider::new(EFA_DIRECT).capabilities(reported);
        assert_eq!(capabilities.packet_size, 8928);
        assert_eq!(capabilities.max_write_size, LONGEST_WRITE);
    }
}
