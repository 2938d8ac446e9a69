//! The meeting point: a listening socket, and one thread that serves it.

mod connection;
mod service;

use std::fmt;
use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;

pub(super) use service::Limits;
use service::Service;

use super::refusal;
use super::socket::{self, Settings};
use crate::{Config, Error, Result, thread};

/// The meeting point of any number of jobs, served by a thread of its own.
///
/// Dropping it delivers the replies that are under way, for a few seconds at most, and then
/// closes every connection.
pub struct Server {
    address: SocketAddr,
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Listens on the [`Config::bootstrap`] address, or without one on a free port of loopback.
    ///
    /// An address other than loopback needs a [`Config::bootstrap_token`].
    pub fn start(config: &Config) -> Result<Self> {
        let settings = Settings::new(config)?;
        let address = settings.address.as_deref().unwrap_or(ANY_LOCAL_PORT);
        let listener = listen(address, &settings)?;
        let listener = listener.map_err(|cause| cannot_listen(address, &cause))?;
        Self::serve(listener, &settings, None, Limits::default())
    }

    /// The address that it listens on, with the port that the system chose for port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// With `only_job`, other jobs are refused, since the server will end with that one.
    pub(super) fn serve(
        listener: TcpListener,
        settings: &Settings,
        only_job: Option<&str>,
        limits: Limits,
    ) -> Result<Self> {
        let start = || -> io::Result<Self> {
            let address = listener.local_addr()?;
            let (stop, stopped) = UnixStream::pair()?;
            let service = Service::new(listener, settings, only_job, limits)?;
            let thread = Some(thread::spawn("fabwire-boot", move || {
                service.run(&stopped)
            })?);
            Ok(Self {
                address,
                stop,
                thread,
            })
        };
        start().map_err(|cause| refusal(format!("the bootstrap server cannot start: {cause}")))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.stop.shutdown(Shutdown::Both).is_ok()
            && let Some(thread) = self.thread.take()
            && thread.join().is_err()
        {
            log::warn!("the bootstrap server at {} had panicked", self.address);
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.address).finish()
    }
}

pub(super) const ANY_LOCAL_PORT: &str = "127.0.0.1:0";

/// The outer error is a bad setting; the inner one is the system's answer.
pub(super) fn listen(address: &str, settings: &Settings) -> Result<io::Result<TcpListener>> {
    let mut resolved = socket::resolve(address)?[0];
    settings.require_token_for(resolved)?;
    // Debian resolves a host's own name to 127.0.1.1, where no other host would find us.
    let is_name = address.parse::<SocketAddr>().is_err() && !address.starts_with("localhost:");
    if resolved.ip().is_loopback() && is_name && !settings.token.is_empty() {
        resolved.set_ip([0, 0, 0, 0].into());
    }
    Ok(TcpListener::bind(resolved))
}

pub(super) fn cannot_listen(address: &str, cause: &io::Error) -> Error {
    refusal(format!(
        "the bootstrap server cannot listen on {address}: {cause}; name a free port on one of \
         this host's addresses with FABWIRE_BOOTSTRAP=HOST:PORT"
    ))
}
