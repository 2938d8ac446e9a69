//! NCCL's traffic class, whose meaning each network defines, as one of libfabric's.

use std::ffi::c_int;

use super::provider::{Family, Provider};
use super::sys;

/// libfabric's classes, in the order of their numbers. NCCL's value is an index into this list.
const NAMES: [&str; 5] = [
    "best effort",
    "low latency",
    "dedicated access",
    "bulk data",
    "scavenger",
];

/// A class that a provider obeys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TrafficClass(usize);

impl TrafficClass {
    /// The error says why `provider` cannot obey `number`, as a clause.
    pub fn new(provider: &str, number: c_int) -> Result<Self, String> {
        Self::on(&Provider::new(provider), super::libfabric_version(), number)
    }

    fn on(provider: &Provider, libfabric: (u32, u32), number: c_int) -> Result<Self, String> {
        let count = match provider.family {
            Family::Cxi => NAMES.len(),
            Family::Efa if libfabric >= (2, 0) => 2,
            Family::Efa => {
                return Err(format!("{provider} has traffic classes from libfabric 2.0"));
            }
            _ => return Err(format!("libfabric's {provider} has no traffic classes")),
        };
        let place = usize::try_from(number).ok().filter(|&place| place < count);
        place.map(Self).ok_or_else(|| {
            let classes = (0..count).map(|place| format!("{place} ({})", NAMES[place]));
            format!("{provider} has only {}", Vec::from_iter(classes).join(", "))
        })
    }

    pub fn name(self) -> &'static str {
        NAMES[self.0]
    }

    /// As `fi_tx_attr` takes it.
    pub(super) fn label(self) -> u32 {
        sys::FI_TC_BEST_EFFORT + self.0 as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_is_passed_only_to_a_provider_that_obeys_it() {
        let class = |name, libfabric, number| {
            TrafficClass::on(&Provider::new(name), libfabric, number).map(TrafficClass::label)
        };
        assert_eq!(class("cxi", (1, 22), 4), Ok(sys::FI_TC_SCAVENGER));
        assert_eq!(class("efa-direct", (2, 6), 1), Ok(sys::FI_TC_LOW_LATENCY));
        for (name, libfabric, number, reason) in [
            ("efa", (2, 0), 2, "only 0 (best effort), 1 (low latency)"),
            ("cxi", (2, 6), -2, "4 (scavenger)"),
            ("efa", (1, 22), 1, "from libfabric 2.0"),
            ("verbs;ofi_rxm", (2, 6), 106, "no traffic classes"),
        ] {
            let refusal = class(name, libfabric, number).unwrap_err();
            assert!(refusal.contains(reason), "{refusal}");
        }
    }
}
