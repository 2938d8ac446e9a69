//! Socket addresses, and the probe that tells whether a tcp peer still listens.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, SocketAddrV6};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

/// Reads a `sockaddr_in` or `sockaddr_in6`. The bytes may be garbage.
pub(super) fn decode(bytes: &[u8]) -> Option<SocketAddr> {
    fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
        bytes.get(offset..)?.first_chunk().copied()
    }
    let port = u16::from_be_bytes(field(bytes, 2)?);
    match i32::from(u16::from_ne_bytes(field(bytes, 0)?)) {
        libc::AF_INET => Some((field::<4>(bytes, 4)?, port).into()),
        libc::AF_INET6 => {
            let scope = u32::from_ne_bytes(field(bytes, 24)?);
            Some(SocketAddrV6::new(field::<16>(bytes, 8)?.into(), port, 0, scope).into())
        }
        _ => None,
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
