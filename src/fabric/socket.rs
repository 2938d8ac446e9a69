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

/// A connection attempt that outlives the call which started it.
#[derive(Default)]
pub(super) struct Probe(Option<Socket>);

impl Probe {
    /// Whether the peer's host has said that nobody listens at `address`. It never blocks.
    pub fn is_refused(&mut self, address: SocketAddr) -> bool {
        let outcome = self.advance(address);
        outcome.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    }

    fn advance(&mut self, address: SocketAddr) -> io::Result<()> {
        let socket = match self.0.take() {
            Some(socket) => socket,
            None => start(address)?,
        };
        if let Some(error) = socket.take_error()? {
            return Err(error);
        }
        // Once connected, the probe has its answer: the next call starts another.
        if socket.peer_addr().is_err() {
            self.0 = Some(socket);
        }
        Ok(())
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
