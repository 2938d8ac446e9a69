//! Socket addresses, and the probe that tells whether a tcp peer still listens.

use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, SocketAddrV6};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

const SCOPE_OFFSET: usize = std::mem::offset_of!(libc::sockaddr_in6, sin6_scope_id);

/// Reads a `sockaddr_in` or `sockaddr_in6`. The bytes may be garbage.
pub(super) fn decode(bytes: &[u8]) -> Option<SocketAddr> {
    fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
        bytes.get(offset..)?.first_chunk().copied()
    }
    let port = u16::from_be_bytes(field(bytes, 2)?);
    match i32::from(u16::from_ne_bytes(field(bytes, 0)?)) {
        libc::AF_INET => Some((field::<4>(bytes, 4)?, port).into()),
        libc::AF_INET6 => {
            let scope = u32::from_ne_bytes(field(bytes, SCOPE_OFFSET)?);
            Some(SocketAddrV6::new(field::<16>(bytes, 8)?.into(), port, 0, scope).into())
        }
        _ => None,
    }
}

/// Fails if this host may not use `address` as its own. Other failures are left to the provider.
pub(super) fn try_bind(address: SocketAddr) -> Result<(), String> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None);
    match socket.and_then(|socket| socket.bind(&address.into())) {
        Err(error)
            if matches!(
                error.raw_os_error(),
                Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT)
            ) =>
        {
            Err(format!("{} cannot be bound: {error}", address.ip()))
        }
        _ => Ok(()),
    }
}

/// `address` as this host must write it. The scope of a link-local IPv6 address is the number of
/// an interface, and a peer's number means nothing here.
pub(super) fn with_scope(address: &[u8], scope: u32) -> Vec<u8> {
    let mut bytes = address.to_vec();
    if matches!(decode(address), Some(SocketAddr::V6(at)) if at.ip().is_unicast_link_local()) {
        bytes[SCOPE_OFFSET..][..4].copy_from_slice(&scope.to_ne_bytes());
    }
    bytes
}

/// The scope of the link-local addresses that an endpoint at `own`, on `device`, can reach.
pub(super) fn scope_of(own: &[u8], device: &str) -> u32 {
    match (decode(own), CString::new(device)) {
        (Some(SocketAddr::V6(own)), _) if own.scope_id() != 0 => own.scope_id(),
        // SAFETY: the name is a C string.
        (Some(SocketAddr::V6(_)), Ok(name)) => unsafe { libc::if_nametoindex(name.as_ptr()) },
        _ => 0,
    }
}

/// Connection attempts, each of which may outlive the call that started it.
///
/// An attempt that succeeds stays in the accept queue of a paused peer, even after our reset, and a
/// full queue locks out real connections. So the next attempt waits until the provider's refusals
/// have lasted twice as long.
#[derive(Default)]
pub(super) struct Probe {
    attempt: Option<Socket>,
    /// The value of `refusing_for` at which the peer last listened.
    listened_at: Duration,
}

impl Probe {
    /// Whether the peer's host has said that nobody listens at `address`. It never blocks.
    /// `refusing_for` is how long the provider has taken nothing for that peer.
    pub fn is_refused(&mut self, address: SocketAddr, refusing_for: Duration) -> bool {
        // A shorter time than before means that the peer had recovered in between.
        if (self.listened_at..2 * self.listened_at).contains(&refusing_for) {
            return false;
        }
        let has_connected = self.advance(address);
        self.listened_at = match has_connected {
            Ok(true) => refusing_for,
            _ => Duration::ZERO,
        };
        has_connected.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    }

    fn advance(&mut self, address: SocketAddr) -> io::Result<bool> {
        let socket = match self.attempt.take() {
            Some(socket) => socket,
            None => start(address)?,
        };
        if let Some(error) = socket.take_error()? {
            return Err(error);
        }
        let has_connected = socket.peer_addr().is_ok();
        self.attempt = (!has_connected).then_some(socket);
        Ok(has_connected)
    }
}

fn start(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    // End with a reset. The tcp provider takes an orderly end before the first byte for whatever
    // `errno` last held, and after a stale EAGAIN it would poll the dead socket for ever.
    socket.set_linger(Some(Duration::ZERO))?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpListener};

    use socket2::SockRef;

    use super::*;

    #[test]
    fn probes_of_a_peer_that_listens_back_off_until_it_has_recovered() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (address, mut probe) = (listener.local_addr().unwrap(), Probe::default());
        for millis in (100..30_000).step_by(10) {
            assert!(!probe.is_refused(address, Duration::from_millis(millis)));
        }
        let connections = listener.incoming().take_while(Result::is_ok).count();
        assert!((1..=9).contains(&connections), "{connections}");

        // Unlike a close, this also ends the copies that another test's child may hold.
        SockRef::from(&listener).shutdown(Shutdown::Both).unwrap();
        let mut new_trouble = (100..).map(Duration::from_millis).take(10_000);
        assert!(new_trouble.any(|time| probe.is_refused(address, time)));
    }
}
