//! Decides whether an endpoint's NIC can reach GPU memory. Providers offer `FI_HMEM` in many
//! places where the first registration fails, or the first byte aborts the process.

use std::ffi::c_int;
use std::path::Path;
use std::sync::LazyLock;

use super::gpu::Driver;
use super::provider::{Family, Provider};

/// The first kernel in which RDMA drivers take a dma-buf.
const FIRST_KERNEL_WITH_DMA_BUFS: (u32, u32) = (5, 12);

/// What shows that NVIDIA's module for peer memory is loaded, in each of its generations.
const PEER_MEMORY_MODULES: [&str; 3] = [
    "/sys/module/nvidia_peermem",
    "/sys/kernel/mm/memory_peers/nv_mem",
    "/sys/kernel/mm/memory_peers/nv_mem_nc",
];

/// How GPU memory is registered on an endpoint that reaches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Reach {
    /// Whether libfabric may be handed a dma-buf. A kernel that refuses it does no harm.
    pub takes_dma_bufs: bool,
    /// Whether the kernel and the GPU are known to have dma-bufs too.
    pub offers_dma_bufs: bool,
}

/// What the decision rests on.
#[derive(Clone, Copy)]
pub(super) struct Facts {
    pub host: Host,
    /// What `fi_setopt` returned when the provider was told not to copy through the GPU's driver.
    pub without_copies: c_int,
    /// Whether `efa` emulates RDMA reads with sends, because the NIC has no RDMA read or may not
    /// use it.
    pub emulates_reads: bool,
}

/// The facts that all endpoints share.
#[derive(Clone, Copy)]
pub(super) struct Host {
    pub is_cuda: bool,
    libfabric: (u32, u32),
    kernel: (u32, u32),
    gpu_exports_dma_bufs: bool,
    has_peer_memory: bool,
    /// Whether cxi is kept from registering its own buffers with the GPU's driver.
    cxi_spares_the_driver: bool,
}

impl Host {
    /// Fails with the reason why no endpoint of this process reaches GPU memory.
    pub fn get() -> Result<Self, &'static str> {
        static FOUND: LazyLock<Result<Host, &str>> = LazyLock::new(|| {
            let driver = Driver::get()?;
            let is_cuda = matches!(driver, Driver::Cuda(_));
            Ok(Host {
                is_cuda,
                libfabric: super::libfabric_version(),
                kernel: super::kernel_version(),
                gpu_exports_dma_bufs: driver.exports_dma_bufs(),
                cxi_spares_the_driver: super::is_switched_on("FI_CXI_DISABLE_HOST_REGISTER"),
                // AMD's peer memory support is part of its driver.
                has_peer_memory: !is_cuda
                    || PEER_MEMORY_MODULES.iter().any(|it| Path::new(it).exists()),
            })
        });
        *FOUND
    }

    /// Why the kernel or the GPU gives the NIC no dma-buf, whatever libfabric can do.
    fn lacks_dma_bufs(self) -> Option<&'static str> {
        if self.kernel < FIRST_KERNEL_WITH_DMA_BUFS {
            return Some("dma-bufs need Linux 5.12");
        }
        (!self.gpu_exports_dma_bufs)
            .then_some("the GPU exports no dma-bufs, which takes NVIDIA's open kernel modules")
    }
}

/// Why an endpoint that was opened without `FI_HMEM` reaches no GPU memory, as a clause.
pub(super) fn not_offered(provider: &Provider) -> String {
    match (Driver::get(), provider.family) {
        (_, Family::Tcp) => format!("{provider} copies with the CPU"),
        (Err(reason), _) => reason.into(),
        (Ok(_), Family::Verbs) => format!(
            "{provider} does not offer FI_HMEM: the kernel has neither peer memory nor dma-bufs, \
             or FI_HMEM_DISABLE_P2P is set"
        ),
        (Ok(_), _) => format!(
            "{provider} does not offer FI_HMEM: libfabric found no GPU, cannot load its runtime \
             (libcudart.so), or could not register its memory with the NIC"
        ),
    }
}

/// Decides for an endpoint that has `FI_HMEM`. The error is the reason why not, as a clause.
pub(super) fn judge(provider: &Provider, facts: Facts) -> Result<Reach, String> {
    let (host, family) = (facts.host, provider.family);
    let (major, minor) = host.libfabric;
    if facts.emulates_reads {
        return Err(format!(
            "{provider} has no RDMA here: the NIC lacks it, or FI_EFA_USE_DEVICE_RDMA is 0"
        ));
    }
    match -facts.without_copies {
        0 => {}
        libc::EOPNOTSUPP => {
            let cause = match family {
                Family::Cxi => ": libfabric lacks gdrcopy or libcudart.so",
                Family::Efa => ": the NIC could not register GPU memory",
                _ => "",
            };
            return Err(format!(
                "{provider} would copy through the GPU's driver, which can deadlock with \
                 NCCL{cause}"
            ));
        }
        // Any other error is conclusive only for CUDA, whose option is known to every provider that
        // reaches CUDA memory.
        _ if !host.is_cuda => {}
        libc::EINVAL => return Err("libfabric cannot load libcudart.so, or found no GPU".into()),
        _ => {
            return Err(format!(
                "{provider} of libfabric {major}.{minor} cannot be kept from calling CUDA, which \
                 can deadlock with NCCL"
            ));
        }
    }
    if family == Family::Other {
        return Err(format!(
            "{provider} is a provider that fabwire does not know"
        ));
    }
    if !host.is_cuda && !provider.is_rdma() {
        return Err(format!("{provider} copies through ROCm"));
    }
    if !host.is_cuda && family == Family::Efa && host.libfabric < (2, 5) {
        return Err(format!("{provider} reaches AMD's GPUs from libfabric 2.5"));
    }
    if family == Family::Cxi && !host.cxi_spares_the_driver {
        return Err(format!(
            "{provider} calls the GPU's driver while an endpoint opens, which can deadlock with \
             NCCL: set FI_CXI_DISABLE_HOST_REGISTER=1"
        ));
    }
    let takes_dma_bufs = match family {
        // Before 2.5, cxi reads the dma-buf's description as an iovec, registers nothing, and
        // reports success.
        Family::Cxi => host.libfabric >= (2, 5),
        _ => provider.is_rdma() && host.libfabric >= (1, 20),
    };
    let lack = match takes_dma_bufs {
        true => host.lacks_dma_bufs(),
        false => Some("dma-bufs need libfabric 1.20"),
    };
    // verbs only looks whether the kernel could have peer memory. EFA tries a registration.
    if let (Family::Verbs, false, Some(lack)) = (family, host.has_peer_memory, lack) {
        return Err(format!("nvidia_peermem is not loaded, and {lack}"));
    }
    Ok(Reach {
        takes_dma_bufs,
        offers_dma_bufs: lack.is_none(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What `provider` is offered on a host that has everything, except for `change`.
    fn verdict(provider: &str, change: fn(&mut Facts)) -> String {
        let host = Host {
            is_cuda: true,
            libfabric: (2, 6),
            kernel: (6, 8),
            gpu_exports_dma_bufs: true,
            has_peer_memory: true,
            cxi_spares_the_driver: true,
        };
        let mut facts = Facts {
            host,
            without_copies: 0,
            emulates_reads: false,
        };
        change(&mut facts);
        match judge(&Provider::new(provider), facts) {
            Ok(reach) if reach.offers_dma_bufs => "dma-bufs".into(),
            Ok(reach) if reach.takes_dma_bufs => "addresses first".into(),
            Ok(_) => "addresses only".into(),
            Err(reason) => reason,
        }
    }

    #[test]
    fn gpu_memory_is_offered_only_where_it_works() {
        const VERBS: &str = "verbs;ofi_rxm";
        type Row = (&'static str, fn(&mut Facts), &'static str);
        #[rustfmt::skip]
        let rows: [Row; 18] = [
            ("efa", |_| {}, "dma-bufs"),
            ("efa", |f| f.host.has_peer_memory = false, "dma-bufs"),
            ("efa", |f| f.host.kernel = (5, 10), "addresses first"),
            ("efa", |f| f.host.gpu_exports_dma_bufs = false, "addresses first"),
            ("efa", |f| f.host.libfabric = (1, 19), "addresses only"),
            ("efa", |f| f.emulates_reads = true, "FI_EFA_USE_DEVICE_RDMA"),
            (VERBS, |f| f.without_copies = -libc::EINVAL, "libcudart.so"),
            (VERBS, |f| f.host.has_peer_memory = false, "dma-bufs"),
            (VERBS, |f| (f.host.has_peer_memory, f.host.kernel) = (false, (5, 4)), "Linux 5.12"),
            (VERBS, |f| (f.host.has_peer_memory, f.host.gpu_exports_dma_bufs) = (false, false),
                "nvidia_peermem is not loaded, and the GPU"),
            ("cxi", |f| f.without_copies = -libc::ENOPROTOOPT, "cannot be kept from calling CUDA"),
            ("cxi", |f| f.without_copies = -libc::EOPNOTSUPP, "gdrcopy"),
            ("cxi", |f| f.host.libfabric = (2, 4), "addresses only"),
            ("cxi", |f| f.host.cxi_spares_the_driver = false, "FI_CXI_DISABLE_HOST_REGISTER"),
            ("psm3", |_| {}, "does not know"),
            (VERBS, |f| (f.host.is_cuda, f.without_copies) = (false, -libc::EINVAL), "dma-bufs"),
            ("efa", |f| (f.host.is_cuda, f.host.libfabric) = (false, (2, 4)), "libfabric 2.5"),
            ("shm", |f| f.host.is_cuda = false, "copies through ROCm"),
        ];
        for (row, (provider, change, expected)) in rows.into_iter().enumerate() {
            let verdict = verdict(provider, change);
            let is_right = match expected {
                "dma-bufs" => verdict == expected,
                _ => verdict.contains(expected),
            };
            assert!(is_right, "row {row}: {verdict}");
        }
    }
}
