//! What both ends do with addresses and sockets.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

use super::refusal;
use super::wire::MAX_NAME;
use crate::{Config, Result};

/// The settings that the bootstrap reads.
#[derive(Clone)]
pub struct Settings {
    pub address: Option<String>,
    /// Empty if there is none.
    pub token: String,
    pub peer_timeout: Option<Duration>,
}

impl Settings {
    pub fn new(config: &Config) -> Result<Self> {
        let values = config.values()?;
        let token = values.bootstrap_token.clone().unwrap_or_default();
        if token.len() > MAX_NAME {
            let message = format!("FABWIRE_BOOTSTRAP_TOKEN is longer than {MAX_NAME} bytes");
            return Err(refusal(message));
        }
        Ok(Self {
            address: values.bootstrap.clone(),
            token,
            peer_timeout: values.peer_timeout,
        })
    }

    /// Clients check this too: the server that they would wait for cannot exist.
    pub fn require_token_for(&self, server: SocketAddr) -> Result<()> {
        if self.token.is_empty() && !server.ip().to_canonical().is_loopback() {
            return Err(refusal(format!(
                "a bootstrap server at {server} is open to other hosts, so it needs a token: set \
                 FABWIRE_BOOTSTRAP_TOKEN to the same secret for the server and every worker"
            )));
        }
        Ok(())
    }
}

/// Every address that `HOST:PORT` stands for, IPv4 first. Never empty.
pub fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let unusable = |cause: &dyn std::fmt::Display| {
        refusal(format!(
            "{address:?} is not a usable HOST:PORT for the bootstrap server: {cause}"
        ))
    };
    let found = address.to_socket_addrs();
    let mut addresses: Vec<_> = found.map_err(|cause| unusable(&cause))?.collect();
    if addresses.is_empty() {
        return Err(unusable(&"the host has no address"));
    }
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}

/// Makes `stream` prompt, and has it fail once the other host has been silent for
/// `peer_timeout`.
///
/// The kernel answers the probes, so a process that computes or is paused stays alive.
pub fn prepare(stream: &TcpStream, peer_timeout: Option<Duration>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let Some(timeout) = peer_timeout else {
        return Ok(());
    };
    // Linux counts probes in whole seconds, and takes neither value beyond these bounds.
    let timeout = timeout.clamp(Duration::from_secs(2), Duration::from_secs(86_400));
    let interval = Duration::from_secs((timeout.as_secs() / 6).max(1));
    let probes = TcpKeepalive::new()
        .with_time(interval)
        .with_interval(interval);
    let socket = SockRef::from(stream);
    socket.set_tcp_keepalive(&probes)?;
    socket.set_tcp_user_timeout(Some(timeout))
}
