//! What becomes of the variables with which a launch script steers NCCL's own transports or
//! aws-ofi-nccl: each is obeyed, or has a reason why not.

use std::env;

use crate::config::unwrapped;
use crate::fabric::{NcclVariable, device_variables};
use crate::{Config, Result};

/// The variables that fabwire cannot obey, by how their names start, and why. The first row that
/// matches counts.
const IGNORED: &[(&[&str], &str)] = &[
    (
        &["NCCL_IB_DISABLE"],
        "FABWIRE_PROVIDER chooses the provider",
    ),
    (
        &[
            "NCCL_IB_GID_INDEX",
            "NCCL_IB_ROCE_VERSION_NUM",
            "NCCL_IB_ADDR_RANGE",
        ],
        "on verbs the NIC's IP address decides the GID",
    ),
    (
        &["NCCL_IB_TC", "NCCL_IB_SL"],
        "libfabric's verbs provider has no traffic classes, so the class is the default of the \
         RDMA connection manager: on RoCE, default_roce_tos in configfs",
    ),
    (
        &["NCCL_IB_TIMEOUT", "NCCL_IB_RETRY_CNT"],
        "FABWIRE_PEER_TIMEOUT says how long a peer may be silent",
    ),
    (
        &[
            "NCCL_IB_QPS_PER_CONNECTION",
            "NCCL_IB_MERGE_NICS",
            "NCCL_SOCKET_NTHREADS",
            "NCCL_NSOCKS_PERTHREAD",
            "OFI_NCCL_FORCE_NUM_RAILS",
            "OFI_NCCL_NIC_DUP_CONNS",
        ],
        "FABWIRE_RAILS says how many endpoints share the traffic",
    ),
    (
        &["OFI_NCCL_USE_IPV6_TCP"],
        "NCCL_SOCKET_FAMILY chooses the address family",
    ),
    (&["NCCL_IB_"], "only NCCL's own transport reads it"),
    (&["OFI_NCCL_"], "only aws-ofi-nccl reads it"),
];

/// Unless they are 0, these variables keep a job off a network, or off a lossy traffic class. So
/// ignoring one on verbs deserves a warning.
const MISSED_ON_VERBS: [&str; 3] = ["NCCL_IB_DISABLE", "NCCL_IB_SL", "NCCL_IB_TC"];

/// This is one of fabwire's settings under another name, and is shown with the settings.
const EAGER_MAX_SIZE: &str = "OFI_NCCL_EAGER_MAX_SIZE";

/// The network variables of NCCL and aws-ofi-nccl that are set, sorted by name, and what fabwire
/// makes of each when it uses `provider`.
///
/// # Errors
/// `config` has a bad setting.
pub fn nccl_variables(config: &Config, provider: &str) -> Result<Vec<NcclVariable>> {
    let mut variables = device_variables(config.values()?, provider);
    for (name, value) in env::vars_os() {
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
        let is_known = name == EAGER_MAX_SIZE || variables.iter().any(|it| it.name == name);
        if let Some(why) = why_ignored(&name).filter(|_| !is_known && !unwrapped(&value).is_empty())
        {
            variables.push(NcclVariable {
                name: name.into(),
                value: value.into(),
                ignored: Some(why.into()),
            });
        }
    }
    variables.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(variables)
}

impl NcclVariable {
    /// Whether ignoring the variable on `provider` deserves a warning. Most variables only tune
    /// another transport.
    pub fn is_missed_on(&self, provider: &str) -> bool {
        provider.starts_with("verbs")
            && MISSED_ON_VERBS.contains(&self.name.as_str())
            && unwrapped(&self.value) != "0"
    }
}

fn why_ignored(name: &str) -> Option<&'static str> {
    let mut rows = IGNORED.iter();
    let (_, why) = rows.find(|(starts, _)| starts.iter().any(|start| name.starts_with(start)))?;
    Some(why)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_variable_that_would_have_moved_the_traffic_is_missed() {
        for (name, value, provider, expected) in [
            ("NCCL_IB_TC", "106", "verbs;ofi_rxm", true),
            ("NCCL_IB_DISABLE", "1", "verbs;ofi_rxm", true),
            ("NCCL_IB_DISABLE", "0", "verbs;ofi_rxm", false),
            ("NCCL_IB_DISABLE", "1", "efa", false),
            ("NCCL_IB_TIMEOUT", "22", "verbs;ofi_rxm", false),
        ] {
            let variable = NcclVariable {
                name: name.into(),
                value: value.into(),
                ignored: why_ignored(name).map(String::from),
            };
            assert_eq!(variable.is_missed_on(provider), expected, "{variable:?}");
        }
    }
}
