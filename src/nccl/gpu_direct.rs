//! Whether NCCL may be offered GPUDirect, and why not.
//!
//! With the LL and LL128 protocols the GPU does not wait for a completion: it polls flags inside
//! the buffer while the NIC writes it. That is only safe if no flag lands before its data.

use std::ffi::c_int;
use std::{env, fmt};

use super::abi::{PTR_CUDA, PTR_DMABUF, PTR_HOST};
use crate::config::Values;
use crate::{Device, MemoryKind};

/// What the user's variables say about the order of writes.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    /// `FABWIRE_ORDERED_WRITES`.
    ordered_writes: Option<bool>,
    /// Whether `NCCL_PROTO` forbids both LL and LL128 for every operation.
    rules_out_polling: bool,
    /// Whether `NCCL_PROTO` allows LL128, which NCCL then uses with or without GPUDirect.
    forces_ll128: bool,
}

/// Why a device is not offered for GPU memory.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Obstacle {
    /// The NIC cannot reach GPU memory, for this reason.
    Unreachable(String),
    /// The NIC reaches GPU memory, but its writes are not in order, for this reason.
    Unordered(String),
}

/// Whether the plugin offers GPUDirect on a host's devices. It prints as `on`, or says why not.
#[derive(Clone, Debug)]
pub struct GpuDirect {
    is_on: bool,
    /// The obstacle of the first device that is not offered, with the names of all devices that
    /// have the same obstacle.
    obstacle: Option<(Obstacle, Vec<String>)>,
}

impl Rules {
    /// The rules of a user who has set nothing.
    pub const DEFAULT: Self = Self {
        ordered_writes: None,
        rules_out_polling: false,
        forces_ll128: false,
    };

    pub fn new(values: &Values) -> Self {
        let nccl_proto = env::var("NCCL_PROTO").unwrap_or_default();
        Self::parse(values.ordered_writes, &nccl_proto)
    }

    /// `NCCL_PROTO` is a list, or `^` and a list to exclude. `;function:list` overrides it for
    /// one function. What we do not understand counts as leaving the choice to NCCL.
    fn parse(ordered_writes: Option<bool>, nccl_proto: &str) -> Self {
        let nccl_proto = nccl_proto.to_ascii_lowercase();
        let entries: Vec<_> = nccl_proto.split_terminator(';').collect();
        let lists = entries.iter().filter_map(|entry| entry.rsplit(':').next());
        let names = |list: &str, protocol| list.split(',').any(|name| name == protocol);
        let forbids_both = |list: &str| match list.strip_prefix('^') {
            Some(excluded) => names(excluded, "ll") && names(excluded, "ll128"),
            None => list.split(',').all(|name| name == "simple"),
        };
        let allows_ll128 = |list: &str| match list.strip_prefix('^') {
            Some(excluded) => !names(excluded, "ll128"),
            None => names(list, "ll128"),
        };
        let covers_all_functions = entries.first().is_some_and(|first| !first.contains(':'));
        Self {
            ordered_writes,
            rules_out_polling: covers_all_functions && lists.clone().all(forbids_both),
            forces_ll128: lists.clone().any(allows_ll128),
        }
    }

    /// Why a device's writes count as out of order, if they do. `reported` is the device's own
    /// reason, which `FABWIRE_ORDERED_WRITES` overrides.
    fn disorder(self, reported: Option<String>) -> Option<String> {
        match self.ordered_writes {
            Some(true) => None,
            Some(false) => Some("FABWIRE_ORDERED_WRITES is off".into()),
            None => reported,
        }
    }

    fn obstacle(self, unreachable: Option<String>, disorder: Option<String>) -> Option<Obstacle> {
        let disorder = self.disorder(disorder).filter(|_| !self.rules_out_polling);
        (unreachable.map(Obstacle::Unreachable)).or(disorder.map(Obstacle::Unordered))
    }

    fn obstacle_of(self, device: &Device) -> Option<Obstacle> {
        self.obstacle(device.why_no_gpu_memory(), device.why_no_write_order())
    }

    /// The kinds of memory that NCCL may use on an engine with these rails.
    pub fn ptr_support(self, rails: &[Device]) -> c_int {
        let dma_buf = MemoryKind::DmaBuf { fd: -1, offset: 0 };
        if rails.iter().any(|rail| self.obstacle_of(rail).is_some()) {
            PTR_HOST
        } else if rails.iter().all(|rail| rail.supports(dma_buf)) {
            PTR_HOST | PTR_CUDA | PTR_DMABUF
        } else {
            PTR_HOST | PTR_CUDA
        }
    }

    /// What a user must know before NCCL runs on `devices`.
    pub fn warnings(self, devices: &[Device]) -> impl Iterator<Item = String> {
        let verdict = GpuDirect::under(self, devices);
        let is_withheld = matches!(verdict.obstacle, Some((Obstacle::Unordered(_), _)));
        let withheld = is_withheld.then(|| format!("GPUDirect is {verdict}"));
        let mut disorders = devices.iter().map(Device::why_no_write_order);
        let disorder = disorders.find_map(|reported| self.disorder(reported));
        let forced = disorder.filter(|_| self.forces_ll128).map(|reason| {
            format!(
                "NCCL_PROTO allows LL128, which can give wrong results here, also without \
                 GPUDirect: {reason}. Unset NCCL_PROTO, or set it to Simple"
            )
        });
        withheld.into_iter().chain(forced)
    }
}

impl GpuDirect {
    /// What the plugin decides for `devices`, under `config` and this process's `NCCL_PROTO`.
    ///
    /// # Errors
    /// A bad setting.
    #[cfg(feature = "cli")]
    pub fn of(devices: &[Device], config: &crate::Config) -> crate::Result<Self> {
        Ok(Self::under(Rules::new(config.values()?), devices))
    }

    pub(super) fn under(rules: Rules, devices: &[Device]) -> Self {
        let judge = |device| (Device::name(device), rules.obstacle_of(device));
        Self::sum_up(&Vec::from_iter(devices.iter().map(judge)))
    }

    fn sum_up(devices: &[(&str, Option<Obstacle>)]) -> Self {
        let first = devices.iter().find_map(|(_, obstacle)| obstacle.as_ref());
        let sharers = devices.iter().filter(|(_, other)| other.as_ref() == first);
        let names = sharers.map(|(name, _)| name.to_string()).collect();
        Self {
            is_on: devices.iter().any(|(_, obstacle)| obstacle.is_none()),
            obstacle: first.map(|obstacle| (obstacle.clone(), names)),
        }
    }

    /// Whether GPUDirect is offered on any device.
    pub fn is_on(&self) -> bool {
        self.is_on
    }

    /// Why GPUDirect is not offered on every device.
    pub fn reason(&self) -> Option<String> {
        let (obstacle, names) = self.obstacle.as_ref()?;
        let reason = match obstacle {
            Obstacle::Unreachable(reason) => reason.clone(),
            Obstacle::Unordered(reason) => format!(
                "{reason}, and NCCL's LL and LL128 protocols need writes in order. Set \
                 NCCL_PROTO=Simple on all ranks to turn it on"
            ),
        };
        Some(match self.is_on {
            true => format!("not on {}: {reason}", names.join(", ")),
            false => reason,
        })
    }
}

impl fmt::Display for GpuDirect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_on() { "on" } else { "off" })?;
        self.reason().map_or(Ok(()), |why| write!(f, " ({why})"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_value_that_forbids_both_protocols_everywhere_counts() {
        let rules_out_polling = |value| Rules::parse(None, value).rules_out_polling;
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
    fn a_list_forces_ll128_by_naming_it_or_by_not_excluding_it() {
        for value in ["LL128", "simple,ll128", "^LL", "Simple;allreduce:LL128"] {
            assert!(Rules::parse(None, value).forces_ll128, "{value}");
        }
        for value in ["", "LL", "Simple", "^LL128", "allreduce:LL,Simple"] {
            assert!(!Rules::parse(None, value).forces_ll128, "{value}");
        }
    }

    #[test]
    fn gpu_memory_needs_ordered_writes_the_simple_protocol_or_the_setting() {
        for (is_reachable, is_ordered, setting, nccl_proto, expected) in [
            (true, true, None, "", "on"),
            (true, true, None, "LL", "on"),
            (true, false, None, "Simple", "on"),
            (true, false, Some(true), "", "on"),
            (true, true, Some(false), "Simple", "on"),
            (true, false, None, "^LL128", "off (no order, and NCCL's LL"),
            (true, true, Some(false), "", "off (FABWIRE_ORDERED_WRITES"),
            (false, false, None, "", "off (no driver)"),
            (false, true, Some(true), "Simple", "off (no driver)"),
        ] {
            let obstacle = Rules::parse(setting, nccl_proto).obstacle(
                (!is_reachable).then(|| "no driver".into()),
                (!is_ordered).then(|| "no order".into()),
            );
            let verdict = GpuDirect::sum_up(&[("efa_0", obstacle)]).to_string();
            assert!(verdict.starts_with(expected), "{verdict}, not {expected}");
        }
    }

    #[test]
    fn the_devices_that_are_left_out_are_named() {
        let old = Some(Obstacle::Unreachable("too old".into()));
        let verdict = GpuDirect::sum_up(&[("a", old.clone()), ("b", None), ("c", old)]);
        assert_eq!(verdict.to_string(), "on (not on a, c: too old)");
    }
}
