//! Whether NCCL may be offered GPUDirect.
//!
//! With the LL and LL128 protocols the GPU does not wait for a completion: it polls flags inside
//! the buffer while the NIC writes it. That is only safe if no flag lands before its data.

use std::ffi::c_int;

use super::abi::{PTR_CUDA, PTR_DMABUF, PTR_HOST};

/// What every rail of a device can do.
#[derive(Clone, Copy)]
pub(super) struct Abilities {
    pub cuda: bool,
    pub dma_buf: bool,
    /// Whether each aligned 128 bytes of a write land in order.
    pub writes_in_order: bool,
}

/// What NCCL is told about a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Offer {
    pub ptr_support: c_int,
    /// The device could reach GPU memory, and only `NCCL_PROTO` is in the way.
    pub withheld: bool,
}

pub(super) fn offer(device: Abilities, nccl_proto: Option<&str>) -> Offer {
    let flag = |present, flag| if present { flag } else { 0 };
    let gpu = flag(device.cuda, PTR_CUDA) | flag(device.dma_buf, PTR_DMABUF);
    let safe = device.writes_in_order || nccl_proto.is_some_and(rules_out_polling);
    Offer {
        ptr_support: PTR_HOST | flag(safe, gpu),
        withheld: gpu != 0 && !safe,
    }
}

/// Whether this value of `NCCL_PROTO` forbids both LL and LL128 for every operation.
///
/// It is a list, or `^` and a list to exclude. `;function:list` overrides it for one function.
/// What we do not understand counts as allowing them.
fn rules_out_polling(nccl_proto: &str) -> bool {
    let covers_all_functions = !nccl_proto.split(';').next().unwrap_or("").contains(':');
    let mut entries = nccl_proto.trim_end_matches(';').split(';');
    covers_all_functions
        && entries.all(|entry| {
            let list = entry.rsplit(':').next().unwrap_or("").to_ascii_lowercase();
            match list.strip_prefix('^') {
                Some(excluded) => ["ll", "ll128"]
                    .iter()
                    .all(|name| excluded.split(',').any(|each| each == *name)),
                None => list.split(',').all(|each| each == "simple"),
            }
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_value_that_forbids_both_protocols_everywhere_counts() {
        for value in ["Simple", "SIMPLE", "^LL,LL128", "^ll128,ll", "Simple;"] {
            assert!(rules_out_polling(value), "{value}");
        }
        assert!(rules_out_polling("Simple;allreduce:^LL,LL128"));
        for value in [
            "",
            "LL",
            "Simple,LL128",
            "^LL",
            "^LL128",
            "^Simple",
            "Simpel",
        ] {
            assert!(!rules_out_polling(value), "{value}");
        }
        for value in ["allreduce:Simple", "Simple;allreduce:LL", "Simple;x:^LL"] {
            assert!(!rules_out_polling(value), "{value}");
        }
    }

    #[test]
    fn gpu_memory_needs_ordered_writes_or_the_simple_protocol() {
        let all = PTR_HOST | PTR_CUDA | PTR_DMABUF;
        for ((cuda, dma_buf, writes_in_order), nccl_proto, ptr_support, withheld) in [
            ((true, true, true), None, all, false),
            ((true, false, true), Some("LL"), PTR_HOST | PTR_CUDA, false),
            ((true, true, false), Some("Simple"), all, false),
            ((true, true, false), None, PTR_HOST, true),
            ((false, true, false), Some("^LL128"), PTR_HOST, true),
            ((false, false, false), None, PTR_HOST, false),
            ((false, false, true), Some("Simple"), PTR_HOST, false),
        ] {
            let device = Abilities {
                cuda,
                dma_buf,
                writes_in_order,
            };
            let offered = offer(device, nccl_proto);
            assert_eq!(
                (offered.ptr_support, offered.withheld),
                (ptr_support, withheld)
            );
        }
    }
}
