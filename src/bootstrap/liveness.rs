//! Tells a silent host from a process that is merely paused.
//!
//! The kernel answers for a process that computes or is stopped, so only the host's silence ends a
//! connection. While a connection is idle, TCP keepalive sees to that. While it has data to
//! deliver, keepalive sends no probes, and [`Liveness`] takes over. `TCP_USER_TIMEOUT` cannot: it
//! also ends a connection whose peer answers every probe but keeps its window closed, as a paused
//! worker does.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use socket2::{SockRef, TcpKeepalive};

/// How often a waiting caller asks [`Liveness::check`].
pub const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Watches the host at the other end of one connection.
pub struct Liveness {
    /// The peer timeout. `None` is never.
    timeout: Option<Duration>,
    /// How many segments had arrived at the last check.
    segments: u32,
    /// The last check at which the host had been heard, or owed no answer.
    heard: Instant,
}

impl Liveness {
    /// Has `stream` fail once the other host has been silent for `peer_timeout`.
    pub fn start(stream: &TcpStream, peer_timeout: Option<Duration>) -> io::Result<Self> {
        // Linux counts probes in whole seconds, and one must fit after the idle time.
        let timeout = peer_timeout.map(|timeout| timeout.max(Duration::from_secs(2)));
        if let Some(timeout) = timeout {
            let interval = Duration::from_secs((timeout.as_secs() / 6).max(1));
            let intervals = timeout.div_duration_f64(interval).ceil() as u32;
            let probes = TcpKeepalive::new()
                .with_time(interval)
                .with_interval(interval)
                .with_retries(intervals - 1);
            SockRef::from(stream).set_tcp_keepalive(&probes)?;
        }
        Ok(Self {
            timeout,
            segments: 0,
            heard: Instant::now(),
        })
    }

    /// Fails if the other host has owed an answer for the whole timeout and has sent nothing.
    pub fn check(&mut self, stream: &TcpStream, now: Instant) -> io::Result<()> {
        let Some(timeout) = self.timeout else {
            return Ok(());
        };
        let info = tcp_info(stream);
        let owes_answer = info.tcpi_unacked > 0 || info.tcpi_probes > 0;
        if !owes_answer || info.tcpi_segs_in != self.segments {
            (self.segments, self.heard) = (info.tcpi_segs_in, now);
        }
        match now.saturating_duration_since(self.heard) < timeout {
            true => Ok(()),
            false => Err(io::Error::from_raw_os_error(libc::ETIMEDOUT)),
        }
    }
}

/// What the kernel does not report stays zero, which leaves the connection to TCP's own timeout.
fn tcp_info(stream: &TcpStream) -> libc::tcp_info {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the struct is all integers, and the kernel writes at most `len` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (socket, out) = (stream.as_raw_fd(), (&raw mut info).cast());
        libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, out, &mut len);
        info
    }
}
