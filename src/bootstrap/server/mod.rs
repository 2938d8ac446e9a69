//! The meeting point: its listening sockets, and one thread that serves them.

mod connection;
mod service;

use std::fmt;
use std::io;
use std::net::{Ipv6Addr, Shutdown, SocketAddr, TcpListener};
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;

pub(super) use service::Limits;
use service::Service;

use super::client::Fault;
use super::settings::Settings;
use super::{address, refusal, socket};
use crate::{Config, Error, ErrorKind, Result, thread};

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
    /// A name stands for all of its addresses that this host has, and `[::]` for every address of
    /// both families. An address other than loopback needs a [`Config::bootstrap_token`].
    pub fn start(config: &Config) -> Result<Self> {
        let settings = Settings::new(config)?;
        let address = settings.address.as_deref().unwrap_or(ANY_LOCAL_PORT);
        let listeners = listen(address, &settings).map_err(|fault| {
            let context = format!("the bootstrap server cannot listen on {address}");
            fault.into_error(ErrorKind::Bootstrap, &context)
        })?;
        let listeners = listeners.map_err(|cause| cannot_listen(address, &cause))?;
        Self::serve(listeners, &settings, None, Limits::default())
    }

    /// The first address that the server listens on, with the port that the system chose for port
    /// 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// With `only_job`, other jobs are refused, since the server will end with that job.
    pub(super) fn serve(
        listeners: Vec<TcpListener>,
        settings: &Settings,
        only_job: Option<&str>,
        limits: Limits,
    ) -> Result<Self> {
        let start = || -> io::Result<Self> {
            let address = listeners[0].local_addr()?;
            let (stop, stopped) = UnixStream::pair()?;
            let service = Service::new(listeners, settings, only_job, limits);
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

/// Listens on each of this host's addresses that `address` stands for, and on one at least.
///
/// The outer error is about the address itself; the inner one is the system's answer.
pub(super) fn listen(
    address: &str,
    settings: &Settings,
) -> Result<io::Result<Vec<TcpListener>>, Fault> {
    let mut candidates = address::resolve(address)?;
    settings.require_token_for(candidates[0])?;
    candidates.retain(|&candidate| settings.require_token_for(candidate).is_ok());
    // Debian resolves a host's own name to 127.0.1.1, where no other host would find us.
    let has_loopback = candidates.iter().any(|it| it.ip().is_loopback());
    if has_loopback && address::names_a_host(address) && !settings.token.is_empty() {
        candidates = vec![(Ipv6Addr::UNSPECIFIED, candidates[0].port()).into()];
    }
    Ok(listen_on_ours(candidates))
}

fn listen_on_ours(candidates: Vec<SocketAddr>) -> io::Result<Vec<TcpListener>> {
    let mut listeners: Vec<TcpListener> = Vec::new();
    for mut candidate in candidates {
        // Where the system chose the first listener's port, the others get the same port.
        if let Some(first) = listeners.first() {
            candidate.set_port(first.local_addr()?.port());
        }
        match socket::listen(candidate) {
            Ok(listener) => listeners.push(listener),
            Err(cause) => match cause.raw_os_error() {
                Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT) => {}
                // A second address is a bonus, which another program may have taken.
                Some(libc::EADDRINUSE) if !listeners.is_empty() => {}
                _ => return Err(cause),
            },
        }
    }
    match listeners.is_empty() {
        true => Err(io::Error::from_raw_os_error(libc::EADDRNOTAVAIL)),
        false => Ok(listeners),
    }
}

pub(super) fn cannot_listen(address: &str, cause: &io::Error) -> Error {
    refusal(format!(
        "the bootstrap server cannot listen on {address}: {cause}; name a free port on one of \
         this host's addresses with FABWIRE_BOOTSTRAP=HOST:PORT"
    ))
}
