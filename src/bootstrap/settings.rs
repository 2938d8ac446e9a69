//! The bootstrap's settings, and the rule for when it needs a token.

use std::net::SocketAddr;
use std::time::Duration;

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

    /// Fails if `server` is not on loopback and there is no token. Clients check this too, because
    /// the server that they would wait for cannot exist.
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
