//! The real engine on the simulated fabric. `cluster`, `requests` and `model` are the rig.

mod cancelling;
mod closing;
mod cluster;
mod connecting;
mod device_memory;
mod fairness;
mod inspection;
mod liveness;
mod matching;
mod model;
mod properties;
mod providers;
mod rails;
mod registration;
mod requests;
mod stray_packets;

use cluster::{Channel, Cluster, Options};

use crate::error::{Error, ErrorKind};
use crate::fabric::simulated::Profile;

const LIMIT: usize = 8192;

/// Over the limit, and over the longest write of the verbs profile.
const LARGE: usize = 100_000;

/// Runs a scenario on a fresh [`Cluster::pair`] for every provider and each of `limits`.
fn on_every_provider(limits: &[usize], scenario: impl Fn(&mut Cluster, Channel, usize)) {
    for profile in Profile::ALL.map(|profile| profile()) {
        for &limit in limits {
            println!("on {}, limit {limit}", profile.capabilities.provider);
            let (mut cluster, channel) = Cluster::pair(profile.clone(), Options::limit(limit));
            scenario(&mut cluster, channel, limit);
        }
    }
}

#[track_caller]
fn assert_error(error: Option<Error>, kind: ErrorKind, mentions: &[&str]) {
    let error = error.expect("it succeeded");
    let message = error.to_string();
    let is_named = mentions.iter().all(|word| message.contains(word));
    assert!(error.kind() == kind && is_named, "{error:?}");
}
