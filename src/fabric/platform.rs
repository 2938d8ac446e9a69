//! The one table of known platforms, and the variables that NCCL and the providers want.
//!
//! A platform is recognised by the product name in DMI, which sysfs shows. No metadata service is
//! asked. The figures are those that the vendors publish; none was measured with fabwire.

use std::sync::LazyLock;

use super::policy::is_off;
use super::provider::{Family, Provider};
use super::sysfs::Sysfs;
use super::universe::universe_size;
use crate::config;

/// A kind of host that needs more than its devices report.
#[derive(Debug, PartialEq)]
pub struct Platform {
    /// The name that messages use.
    pub name: &'static str,
    /// How the platform's DMI product names start.
    products: &'static [&'static str],
    /// The network's latency in microseconds, by which NCCL chooses its algorithms.
    pub latency_us: f32,
    /// Whether EFA's writes suit LL and LL128 here although the NIC does not report 128-byte order.
    /// The NIC withholds that report only because it may deliver a payload twice.
    has_unreported_write_order: bool,
    /// Whether the hypervisor hides the PCIe switches, so that NCCL declines GPUDirect unless a
    /// topology file describes them.
    pub hides_switches: bool,
    variables: &'static [&'static [Variable]],
}

/// An environment variable that should be set before a job starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variable {
    /// The variable's name.
    pub name: &'static str,
    /// The value to give it, unless the user has chosen one.
    pub value: &'static str,
    /// What happens without the variable, as a clause.
    pub without: &'static str,
}

const fn variable(name: &'static str, value: &'static str, without: &'static str) -> Variable {
    Variable {
        name,
        value,
        without,
    }
}

const SLOWER: &str = "NCCL is slower on this platform";

const LARGE_CHUNKS: &[Variable] = &[
    variable("NCCL_BUFFSIZE", "8388608", SLOWER),
    variable("NCCL_P2P_NET_CHUNKSIZE", "524288", SLOWER),
];

/// For Hopper and later GPUs, which have NVLink SHARP and need no flush.
const HOPPER: &[Variable] = &[
    variable("NCCL_NVLSTREE_MAX_CHUNKSIZE", "524288", SLOWER),
    variable("NCCL_NVLS_CHUNKSIZE", "524288", SLOWER),
    variable("NCCL_NET_FORCE_FLUSH", "0", SLOWER),
];

/// Where two GPUs share a PCIe switch, each should keep to one of its two groups of NICs.
const ONE_DEVICE_FOR_A_GPU: &[Variable] = &[variable("NCCL_NETDEVS_POLICY", "max:1", SLOWER)];

pub(crate) const EFA_FORK_SAFE: Variable = variable(
    "FI_EFA_FORK_SAFE",
    "1",
    "a fork aborts the process on kernels before 5.13",
);

/// The provider fills 1,024 buffers of this size for each endpoint. They hold only tagged messages
/// that come early, and fabwire sends none.
pub(crate) const TCP_SMALL_BUFFERS: Variable = variable(
    "FI_TCP_MAX_RX_SIZE",
    "256",
    "each rail of a communicator takes 16 MiB more memory",
);

const CXI: &[Variable] = &[
    variable("FI_CXI_DISABLE_HOST_REGISTER", "1", CXI_HANGS),
    variable("FI_MR_CACHE_MONITOR", "userfaultfd", CXI_HANGS),
    variable(
        "FI_CXI_DEFAULT_CQ_SIZE",
        "131072",
        "a completion queue can overflow",
    ),
];
const CXI_HANGS: &str = "cxi can deadlock with NCCL";

/// What most rows have in common.
const PLAIN: Platform = Platform {
    name: "",
    products: &[],
    latency_us: 75.0,
    has_unreported_write_order: false,
    hides_switches: false,
    variables: &[],
};

/// The first row that matches counts.
const PLATFORMS: &[Platform] = &[
    Platform {
        name: "AWS p3dn",
        products: &["p3dn."],
        latency_us: 150.0,
        ..PLAIN
    },
    Platform {
        name: "AWS p4d",
        products: &["p4d.", "p4de."],
        hides_switches: true,
        variables: &[LARGE_CHUNKS],
        ..PLAIN
    },
    Platform {
        name: "AWS p5 with one GPU",
        products: &["p5.4xlarge"],
        ..PLAIN
    },
    Platform {
        name: "AWS p5",
        products: &["p5.", "p5e."],
        variables: &[LARGE_CHUNKS, HOPPER],
        ..PLAIN
    },
    Platform {
        name: "AWS p5en",
        products: &["p5en."],
        latency_us: 35.0,
        has_unreported_write_order: true,
        variables: &[LARGE_CHUNKS, HOPPER, ONE_DEVICE_FOR_A_GPU],
        ..PLAIN
    },
    Platform {
        name: "AWS p6-b200",
        products: &["p6-b200."],
        latency_us: 35.0,
        variables: &[LARGE_CHUNKS, HOPPER, ONE_DEVICE_FOR_A_GPU],
        ..PLAIN
    },
    Platform {
        name: "AWS p6",
        products: &["p6-", "p6e-"],
        latency_us: 35.0,
        variables: &[LARGE_CHUNKS, HOPPER],
        ..PLAIN
    },
];

impl Platform {
    /// The platform of this host, if it is a known one.
    pub fn of_this_host() -> Option<&'static Self> {
        static FOUND: LazyLock<Option<&Platform>> =
            LazyLock::new(|| Platform::find(&Sysfs::at("/sys")));
        *FOUND
    }

    /// Whether the writes of `provider` suit LL and LL128 here, whatever the NIC reports.
    pub(super) fn orders(&self, provider: &Provider) -> bool {
        self.has_unreported_write_order && provider.family == Family::Efa
    }

    fn find(sysfs: &Sysfs) -> Option<&'static Self> {
        let product = sysfs.product_name();
        let is_ours = |start: &&str| product.starts_with(start);
        PLATFORMS
            .iter()
            .find(|row| row.products.iter().any(is_ours))
    }
}

/// The variables that NCCL wants on this host's platform, and then those that `provider` and the
/// host's devices want.
pub fn wanted_variables(provider: Option<&str>) -> Vec<Variable> {
    let mut variables = variables_for(Platform::of_this_host(), provider);
    variables.retain(|variable| *variable != EFA_FORK_SAFE || !has_chosen_fork_support());
    // Whatever `provider` is: where this variable is needed and unset, verbs is passed over, which
    // may be why another provider was chosen.
    variables.extend(universe_size());
    variables
}

/// `FI_EFA_FORK_SAFE`, if on this kernel EFA would abort a process that forks without it.
pub fn fork_safety() -> Option<Variable> {
    // From Linux 5.13 libibverbs knows that a fork leaves registered memory intact.
    let is_settled = super::kernel_version() >= (5, 13) || has_chosen_fork_support();
    (!is_settled).then_some(EFA_FORK_SAFE)
}

/// Whether the user has turned on fork support, or huge pages, with which EFA refuses fork support.
fn has_chosen_fork_support() -> bool {
    let names = ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE", "RDMAV_HUGEPAGES_SAFE"];
    let huge_pages = config::variable("FI_EFA_USE_HUGE_PAGE");
    names
        .into_iter()
        .any(|name| config::variable(name).is_some())
        || huge_pages.is_some_and(|value| !is_off(&value.to_string_lossy()))
}

fn variables_for(platform: Option<&Platform>, provider: Option<&str>) -> Vec<Variable> {
    let of_provider = match provider.map(|name| Provider::new(name).family) {
        Some(Family::Efa) => &[EFA_FORK_SAFE],
        Some(Family::Cxi) => CXI,
        Some(Family::Tcp) => &[TCP_SMALL_BUFFERS],
        _ => &[],
    };
    let of_platform = platform.map_or(&[][..], |platform| platform.variables);
    [&of_platform.concat(), of_provider].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::sysfs::tree::Tree;

    fn platform(product: &str) -> Option<&'static Platform> {
        let tree = Tree::new();
        tree.write("devices/virtual/dmi/id", &[("product_name", product)]);
        Platform::find(&tree.sysfs())
    }

    #[test]
    fn the_product_name_gives_the_latency_the_order_and_the_variables() {
        for (product, latency_us, is_exception, variables) in [
            ("p4de.24xlarge", 75.0, false, 2),
            ("p5.4xlarge", 75.0, false, 0),
            ("p5.48xlarge", 75.0, false, 5),
            ("p5e.48xlarge", 75.0, false, 5),
            ("p5en.48xlarge", 35.0, true, 6),
            ("p6-b200.48xlarge", 35.0, false, 6),
            ("p6-b300.48xlarge", 35.0, false, 5),
        ] {
            let found = platform(product).expect(product);
            assert_eq!(found.latency_us, latency_us, "{product}");
            let orders = |provider| found.orders(&Provider::new(provider));
            assert_eq!(orders("efa-direct"), is_exception, "{product}");
            assert!(!orders("tcp"), "{product}");
            assert_eq!(variables_for(Some(found), None).len(), variables);
        }
        for product in ["DGXH100", "p50", ""] {
            assert_eq!(platform(product), None, "{product}");
        }
    }

    #[test]
    fn a_provider_has_its_variables_on_any_platform() {
        let names = |platform, provider| {
            let variables = variables_for(platform, Some(provider)).into_iter();
            variables.map(|each| each.name).collect::<Vec<_>>()
        };
        assert_eq!(names(None, "efa-direct"), ["FI_EFA_FORK_SAFE"]);
        assert!(names(None, "cxi").contains(&"FI_CXI_DISABLE_HOST_REGISTER"));
        assert_eq!(names(None, "tcp"), ["FI_TCP_MAX_RX_SIZE"]);
        assert!(names(None, "shm").is_empty());
        assert_eq!(
            names(platform("p4d.24xlarge"), "efa"),
            [
                "NCCL_BUFFSIZE",
                "NCCL_P2P_NET_CHUNKSIZE",
                "FI_EFA_FORK_SAFE"
            ]
        );
    }
}
