//! The ways to lose a peer, each with an error that says what was seen and what to do.

use std::time::Duration;

use super::frame::Violation;
use super::liveness::Timeout;
use crate::error::{Error, ErrorKind};

pub(crate) enum Loss<'a> {
    /// The peer's endpoint is known to be closed.
    Gone,
    /// Connections are refused on every rail. That proves nothing: a firewall does the same.
    Refused,
    /// Connections are refused on this rail, while the peer is heard on another.
    RailRefused(usize),
    TimedOut(Timeout, Duration),
    Violation(Violation),
    /// An operation on this rail failed. What has arrived since is unknown.
    Transfer(usize, &'a Error),
    /// The provider would not take an operation, or the peer's address.
    Post(&'a Error),
    GaveUpOnUs,
    Reconnected,
    /// The peer did not answer in time while something here was being closed.
    Unanswered(&'a str),
}

/// What the error messages say of the peer, and of the network path to it.
pub(super) struct Circumstances<'a> {
    pub name: &'a str,
    pub has_answered: bool,
    /// Our device and the peer's address, on each rail.
    pub devices: &'a [String],
    pub addresses: &'a [String],
    /// A fault of this process that may be the real cause.
    pub local_fault: Option<&'a Error>,
}

impl Circumstances<'_> {
    fn rail(&self, rail: usize) -> String {
        let name = |names: &[String]| names.get(rail).cloned().unwrap_or_default();
        let (device, address) = (name(self.devices), name(self.addresses));
        format!("rail {rail}, from {device} to {address}")
    }

    fn has_loopback_address(&self) -> bool {
        let socket = |text: &String| text.parse::<std::net::SocketAddr>().ok();
        (self.addresses.first().and_then(socket)).is_some_and(|at| at.ip().is_loopback())
    }
}

const RAISE_TIMEOUT: &str = "check that process and the network, or raise FABWIRE_PEER_TIMEOUT";

impl Loss<'_> {
    pub(super) fn to_error(&self, peer: &Circumstances<'_>) -> Error {
        let name = peer.name;
        let cause = match *self {
            Self::Post(error)
                if matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::System) =>
            {
                return Error::new(error.kind(), format!("cannot send to peer {name}: {error}"));
            }
            Self::Gone if peer.has_answered => {
                "its process has ended or was killed; see that process's log".into()
            }
            Self::Gone => {
                "nothing listens there; the process has ended, so the handle is stale".into()
            }
            Self::Refused if peer.has_answered => "connections to it are refused: either its \
                process has ended or was killed (see its log), or a firewall rejects them"
                .into(),
            Self::Refused if peer.has_loopback_address() => "connections to it are refused. That \
                is a loopback address, which no other host or container can reach: if it runs in \
                one, choose a real interface there with FABWIRE_DEVICES. Otherwise the handle is \
                stale, or a firewall rejects them"
                .into(),
            Self::Refused => "connections to it are refused: either a firewall rejects them, or \
                nothing listens there any more and the handle is stale"
                .into(),
            Self::RailRefused(rail) => format!(
                "connections are refused on {}, while another rail works; check the firewall",
                peer.rail(rail)
            ),
            Self::TimedOut(Timeout::Silent, time) => {
                format!("nothing has arrived for {time:?}; {RAISE_TIMEOUT}")
            }
            Self::TimedOut(Timeout::RailSilent(rail), time) => format!(
                "nothing has arrived for {time:?} on {}, while another rail works; check that \
                 link and its route, or leave it out with FABWIRE_DEVICES",
                peer.rail(rail)
            ),
            Self::TimedOut(Timeout::Overdue, time) => {
                format!("its data is {time:?} overdue; {RAISE_TIMEOUT}")
            }
            Self::Violation(Violation(what)) => {
                format!(
                    "it sent {what}; check that every host runs the same fabwire, and the network"
                )
            }
            Self::Transfer(rail, error) if peer.addresses.len() > 1 => {
                format!(
                    "on {}: {error}; check that process and the network",
                    peer.rail(rail)
                )
            }
            Self::Transfer(_, error) | Self::Post(error) => {
                format!("{error}; check that process and the network")
            }
            Self::GaveUpOnUs => "it has given up on us; its own log says why".into(),
            Self::Reconnected => "it gave us up, and has connected anew".into(),
            Self::Unanswered(what) => format!("it did not answer while {what}"),
        };
        let verb = if peer.has_answered {
            "lost"
        } else {
            "cannot reach"
        };
        let fault = peer.local_fault.map(|fault| format!(". Note that {fault}"));
        let message = format!("{verb} peer {name}: {cause}{}", fault.unwrap_or_default());
        Error::new(ErrorKind::PeerLost, message)
    }
}
