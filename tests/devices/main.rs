//! Which devices are chosen on hosts as people set them up. Needs root: `scripts/dev test-netns`.

#[path = "../support/netns.rs"]
mod netns;
#[path = "../support/processes.rs"]
mod processes;
#[path = "../support/ranks.rs"]
mod ranks;
#[path = "../support/traffic.rs"]
mod traffic;
#[path = "../../src/fabric/sysfs/tree.rs"]
mod tree;

mod groups;
mod interfaces;
mod launch;
mod shortages;
