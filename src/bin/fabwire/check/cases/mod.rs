//! The list of cases. Each is one function that all its ranks run.

mod abort;
mod connection;
mod data;
mod failure;
mod lifetime;

use anyhow::Result;

use super::flow::{Plan, singles};
use super::rank::Rank;
use abort::{Fate, abort};

pub struct Case {
    pub name: &'static str,
    pub about: &'static str,
    /// How many processes it takes: 1 or 2.
    pub ranks: usize,
    /// Variables that its ranks get, unless the user set them.
    pub settings: &'static [(&'static str, &'static str)],
    pub run: fn(&Rank) -> Result<()>,
}

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// What NCCL posts for a point-to-point message of any size.
const CHUNK: usize = 128 * KIB;

/// A little of every kind of traffic, to show that a connection works.
fn sample() -> Plan {
    singles([8, 0, CHUNK, 1000].map(|len| (len, CHUNK)))
}

macro_rules! cases {
    ($($name:literal, $ranks:literal, $run:expr, $about:literal $(, $setting:expr)?;)*) => {
        /// The first only loads and describes the plugin.
        pub static CASES: &[Case] = &[$(Case {
            name: $name,
            about: $about,
            ranks: $ranks,
            settings: &[$($setting)?],
            run: $run,
        },)*];
    };
}

const SHORT_TIMEOUT: (&str, &str) = ("FABWIRE_PEER_TIMEOUT", "2s");

cases! {
    "init", 1, lifetime::init, "The plugin loads, initialises and finds a device";
    "properties", 1, connection::properties, "Each device's properties are fit for NCCL";
    "connect-order", 2, connection::order,
        "Either side starts; many connections are made at once; unused listeners close";
    "self-connect", 1, connection::to_self, "One thread connects a device to itself";
    "fused-device", 1, connection::fused, "A device from makeVDevice is counted and carries data";
    "abandoned-connect", 1, connection::abandoned,
        "A new handle is used at the address of an abandoned one";
    "stale-handle", 2, connection::stale, "Connecting to a closed listener is an error";
    "damaged-handle", 1, connection::damaged, "A zeroed or altered handle is an error";
    "sizes", 2, data::sizes,
        "Short sends into NCCL's receive sizes, with the sender first and the receiver first";
    "empty", 2, data::empty, "Empty sends and receives, with null pointers too";
    "groups", 2, data::groups, "Grouped receives, with tags sent in any order";
    "exchange", 2, data::exchange, "Both sides send, then receive, then poll";
    "stream", 2, data::stream, "Thousands of small and large messages stay in order";
    "registrations", 2, data::registrations,
        "Repeated and overlapping registrations, and an address that is mapped again";
    "threads", 2, data::threads,
        "Service and progress threads call at once, on one comm and in two communicators";
    "oversize", 2, failure::oversize,
        "A send longer than its receive is an error, and writes nothing past the buffer";
    "repeated-failure", 2, failure::repeated,
        "A failure polled 1,000 times stays the same, and is logged once";
    "killed-sender", 2, |rank| failure::killed_peer(rank, false),
        "A receive from a killed peer fails with ncclRemoteError", SHORT_TIMEOUT;
    "killed-receiver", 2, |rank| failure::killed_peer(rank, true),
        "A send to a killed peer fails with ncclRemoteError", SHORT_TIMEOUT;
    "killed-listener", 2, failure::killed_listener,
        "Connecting to a killed peer fails with ncclRemoteError", SHORT_TIMEOUT;
    "stopped-sender", 2, failure::stopped_peer,
        "A receive from a peer that has fallen silent for good fails, and the comm closes",
        SHORT_TIMEOUT;
    "abort-receive", 2, |rank| abort(rank, false, Fate::Lives),
        "Memory is freed under a large receive; other communicators and new connections go on";
    "abort-receive-stopped", 2, |rank| abort(rank, false, Fate::Stops),
        "The same while the sender is stopped, which then resumes";
    "abort-receive-killed", 2, |rank| abort(rank, false, Fate::Dies),
        "The same after the sender was killed";
    "abort-send", 2, |rank| abort(rank, true, Fate::Lives),
        "Memory is freed under a large send, and the receiver gets no wrong data";
    "abort-send-stopped", 2, |rank| abort(rank, true, Fate::Stops),
        "The same while the receiver is stopped, which then resumes";
    "abort-send-killed", 2, |rank| abort(rank, true, Fate::Dies),
        "The same after the receiver was killed";
    "finalize", 1, lifetime::finalize,
        "finalize reclaims abandoned listeners, half-made connections and comms";
    "reload", 1, lifetime::reload, "Loading and unloading many times leaves nothing behind";
    "exit-after-send", 2, |rank| lifetime::exit_after_send(rank, 64),
        "Small sends are delivered although their sender exits as soon as they are done";
    "exit-after-large-send", 2, |rank| lifetime::exit_after_send(rank, 4 * MIB),
        "The same for large sends";
    "exit-unfinalized", 2, lifetime::exit_unfinalized, "A process exits with requests open";
    "fork", 2, lifetime::fork, "A forked child exits during traffic";
}
