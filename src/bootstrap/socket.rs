//! Sockets that never block, and waits that end at a deadline however many signals arrive.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use super::liveness::{CHECK_INTERVAL, Liveness};
use super::wire::MAX_WORKERS;

/// `None` is never.
pub type Deadline = Option<Instant>;

pub fn after(timeout: Duration) -> Deadline {
    Instant::now().checked_add(timeout)
}

pub fn has_passed(deadline: Deadline) -> bool {
    deadline.is_some_and(|deadline| deadline <= Instant::now())
}

pub fn earliest(deadlines: impl IntoIterator<Item = Deadline>) -> Deadline {
    deadlines.into_iter().flatten().min()
}

pub fn interest(socket: &impl AsRawFd, events: libc::c_short) -> libc::pollfd {
    libc::pollfd {
        fd: socket.as_raw_fd(),
        events,
        revents: 0,
    }
}

/// Sleeps until a socket is ready or `deadline` has passed.
///
/// Socket timeouts and `nanosleep` would not do: after each signal a socket timeout starts again,
/// and `nanosleep` adds the timer's slack.
pub fn poll(sockets: &mut [libc::pollfd], deadline: Deadline) {
    loop {
        let millis = deadline.map_or(-1, |deadline| {
            let left = deadline.saturating_duration_since(Instant::now());
            i32::try_from(left.as_millis() + 1).unwrap_or(i32::MAX)
        });
        let count = sockets.len() as libc::nfds_t;
        // SAFETY: the pointer and the count describe one slice, which is borrowed for the call.
        let is_interrupted = unsafe { libc::poll(sockets.as_mut_ptr(), count, millis) } < 0
            && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted;
        if !is_interrupted || has_passed(deadline) {
            return;
        }
    }
}

/// Listens on `address`. `[::]` is every address of both families, or of IPv4 on a kernel
/// without IPv6.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let is_everywhere = address.is_ipv6() && address.ip().is_unspecified();
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM, None) {
        Err(cause) if is_everywhere && cause.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
            return listen((Ipv4Addr::UNSPECIFIED, address.port()).into());
        }
        socket => socket?,
    };
    if is_everywhere {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    // All workers connect at once, and those beyond the backlog wait a second or more.
    socket.listen(MAX_WORKERS as i32)?;
    Ok(socket.into())
}

/// Connects to whichever of `candidates` answers first, so that one which swallows packets costs
/// no time. If all fail, the error is the last to come.
pub fn connect(candidates: &[SocketAddr], deadline: Deadline) -> io::Result<TcpStream> {
    let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
    let mut attempts = Vec::new();
    for &candidate in candidates {
        match start_connecting(candidate) {
            Ok(socket) => attempts.push(socket),
            Err(cause) => failure = cause,
        }
    }
    while !attempts.is_empty() {
        let writable = |socket| interest(socket, libc::POLLOUT);
        let mut sockets: Vec<_> = attempts.iter().map(writable).collect();
        poll(&mut sockets, deadline);
        match sockets.iter().position(|socket| socket.revents != 0) {
            Some(ready) => match finish_connecting(attempts.remove(ready)) {
                Ok(stream) => return Ok(stream),
                Err(cause) => failure = cause,
            },
            None if has_passed(deadline) => return Err(io::ErrorKind::WouldBlock.into()),
            None => {}
        }
    }
    Err(failure)
}

fn start_connecting(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    match socket.connect(&address.into()) {
        Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => Err(cause),
        _ => Ok(socket),
    }
}

fn finish_connecting(socket: Socket) -> io::Result<TcpStream> {
    if let Some(cause) = socket.take_error()? {
        return Err(cause);
    }
    // Connecting to an unused port of the ephemeral range now and then connects a socket to itself.
    if socket.local_addr()? == socket.peer_addr()? {
        socket.set_linger(Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(socket.into())
}

/// Makes a new connection non-blocking, sets `TCP_NODELAY`, and starts watching the other host.
pub fn prepare(stream: &TcpStream, peer_timeout: Option<Duration>) -> io::Result<Liveness> {
    stream.set_nonblocking(true)?;
    stream.set_nodelay(true)?;
    Liveness::start(stream, peer_timeout)
}

/// A client's connection. Reads and writes wait until `deadline`, and then fail with `WouldBlock`.
pub struct TimedStream {
    stream: TcpStream,
    liveness: Liveness,
    pub deadline: Deadline,
}

impl TimedStream {
    pub fn new(stream: TcpStream, peer_timeout: Option<Duration>) -> io::Result<Self> {
        Ok(Self {
            liveness: prepare(&stream, peer_timeout)?,
            stream,
            deadline: None,
        })
    }

    pub fn stop_writing(&self) -> io::Result<()> {
        self.stream.shutdown(Shutdown::Write)
    }

    /// Repeats `call` until the socket is ready. The call is always tried once more after the
    /// deadline, so what arrived while this process was paused does not count as late.
    fn when_ready(
        &mut self,
        events: libc::c_short,
        mut call: impl FnMut(&TcpStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            let is_last_try = has_passed(self.deadline);
            match call(&self.stream) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock && !is_last_try => {}
                outcome => return outcome,
            }
            self.liveness.check(&self.stream, Instant::now())?;
            let wake = earliest([self.deadline, after(CHECK_INTERVAL)]);
            poll(&mut [interest(&self.stream, events)], wake);
        }
    }
}

impl Read for TimedStream {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.when_ready(libc::POLLIN, |mut stream| stream.read(bytes))
    }
}

impl Write for TimedStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(libc::POLLOUT, |mut stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
