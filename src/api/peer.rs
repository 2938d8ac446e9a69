//! Who is at the other end of a channel.

use std::fmt;

use super::channel::{Receiver, Sender};
use crate::engine::raw;
use crate::protocol::PeerId;

/// The process at the other end of a channel, by its own account. This is for logs and for telling
/// clients apart: fabwire authenticates nobody.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Peer {
    /// The first 28 characters of its host's name.
    pub host: String,
    /// Its process id, on that host.
    pub pid: u32,
    /// The address of its engine's first rail. No two open engines on a network share one.
    pub address: String,
}

impl Peer {
    fn of(engine: &raw::Engine, id: PeerId) -> Self {
        let (identity, address) = engine.describe_peer(id);
        Self {
            host: identity.host(),
            pid: identity.pid.get(),
            address,
        }
    }
}

/// Writes the peer as error messages name it.
impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (pid {}, {})", self.host, self.pid, self.address)
    }
}

impl Sender {
    /// The process that receives. This stays known after the peer is lost.
    pub fn peer(&self) -> Peer {
        Peer::of(&self.0.lease.engine, self.0.id.peer)
    }
}

impl Receiver {
    /// The process that sends. This stays known after the peer is lost.
    pub fn peer(&self) -> Peer {
        Peer::of(&self.0.lease.engine, self.0.id.peer)
    }
}
