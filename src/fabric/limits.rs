//! Finds the resource that has run out, and says how to get more. Providers report most of
//! these as some other error, or not at all.

use std::fs::{self, File};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::{env, mem};

use socket2::{Domain, Socket, Type};

use crate::error::{Error, ErrorKind, Result};

/// Opening an endpoint takes about this many descriptors at once. A failed attempt gives them
/// back, and often reports some other error than `EMFILE`.
pub(super) const DESCRIPTORS_FOR_AN_ENDPOINT: usize = 16;

/// The longest file of an shm endpoint. It is sparse, and touching it when `/dev/shm` is full
/// ends the process with SIGBUS.
const SHM_FILE_MIB: u64 = 16;

/// A resource that has run out.
#[derive(Clone, Copy, Debug)]
pub(super) enum Shortage {
    /// The process's file descriptors, with the value of `RLIMIT_NOFILE`.
    Descriptors(u64),
    /// The host's table of open files.
    Files,
    /// The memory that the process may lock, with the value of `RLIMIT_MEMLOCK`.
    LockedBytes(u64),
    /// The first and last port that the user gave the tcp provider.
    ProviderPorts(u16, u16),
    /// The ports that the kernel picks from.
    LocalPorts,
    /// Room in `/dev/shm`, in MiB.
    SharedMemory { free: u64, needed: u64 },
}

impl Shortage {
    /// `Some` if fewer than `count` descriptors can be opened.
    pub fn of_descriptors(count: usize) -> Option<Self> {
        // The last file is not collected, so the engine's regular check for one descriptor
        // allocates nothing.
        let open = || File::open("/dev/null");
        let others: Result<Vec<_>, _> = (1..count).map(|_| open()).collect();
        match others.and_then(|_held| open()).err()?.raw_os_error()? {
            libc::EMFILE => soft_limit(libc::RLIMIT_NOFILE as _).map(Self::Descriptors),
            libc::ENFILE => Some(Self::Files),
            _ => None,
        }
    }

    /// `Some` if the memory that may be locked is limited at all. Nothing tells how much is left.
    pub fn of_locked_bytes() -> Option<Self> {
        soft_limit(libc::RLIMIT_MEMLOCK as _).map(Self::LockedBytes)
    }

    /// `Some` if the tcp provider can get no port.
    pub fn of_ports() -> Option<Self> {
        let bound = |name| env::var(name).ok()?.trim().parse::<u32>().ok();
        let port = |name| bound(name).unwrap_or(0).min(u16::MAX.into()) as u16;
        let [low, high] = ["FI_TCP_PORT_LOW_RANGE", "FI_TCP_PORT_HIGH_RANGE"].map(port);
        if high > 0 && low <= high && (low..=high).all(is_taken) {
            return Some(Self::ProviderPorts(low, high));
        }
        is_taken(0).then_some(Self::LocalPorts)
    }

    /// `Some` if `/dev/shm` lacks room for the files of this many shm endpoints.
    pub fn of_shared_memory(endpoints: usize) -> Option<Self> {
        // SAFETY: zeroes are valid, and the call fills them in for a C string.
        let (result, status) = unsafe {
            let mut status: libc::statvfs = mem::zeroed();
            (libc::statvfs(c"/dev/shm".as_ptr(), &mut status), status)
        };
        let free = (status.f_bavail * status.f_frsize) >> 20;
        let needed = endpoints as u64 * SHM_FILE_MIB;
        // A tmpfs without a limit has no blocks.
        let is_short = result == 0 && status.f_blocks > 0 && free < needed;
        is_short.then_some(Self::SharedMemory { free, needed })
    }

    /// The error of `what`, a sentence that this shortage explains.
    pub fn error(self, what: &str) -> Error {
        Error::new(ErrorKind::Exhausted, format!("{what}. {}", self.advice()))
    }

    pub fn advice(self) -> String {
        match self {
            Self::Descriptors(limit) => format!(
                "The process is at its limit of {limit} open file descriptors (RLIMIT_NOFILE). \
                 Raise that with `ulimit -n`"
            ),
            Self::Files => "The host is at its limit of open file descriptors. Raise that with \
                            `sysctl fs.file-max`"
                .into(),
            Self::LockedBytes(limit) => format!(
                "RDMA pins memory, and this process may lock only {limit} bytes \
                 (RLIMIT_MEMLOCK). Raise that with `ulimit -l unlimited`, or for a container with \
                 `--ulimit memlock=-1`"
            ),
            Self::ProviderPorts(low, high) => format!(
                "Every port from {low} to {high} is in use on this host, and each rail of each \
                 engine or communicator needs one. Widen FI_TCP_PORT_LOW_RANGE and \
                 FI_TCP_PORT_HIGH_RANGE"
            ),
            Self::LocalPorts => {
                let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range");
                let range = range.unwrap_or_default();
                format!(
                    "Every local port of this host ({}) is in use. Widen that range with `sysctl \
                     net.ipv4.ip_local_port_range`",
                    Vec::from_iter(range.split_whitespace()).join(" to ")
                )
            }
            Self::SharedMemory { free, needed } => format!(
                "/dev/shm has {free} MiB free, and shm needs {needed}. Delete the files that \
                 killed processes left there, or enlarge it, for a container with `--shm-size`"
            ),
        }
    }
}

/// Fails unless `count` more descriptors can be opened for `purpose`.
pub(super) fn require_descriptors(count: usize, purpose: &str) -> Result<()> {
    let shortage = Shortage::of_descriptors(count);
    shortage.map_or(Ok(()), |it| Err(it.error(&format!("cannot {purpose}"))))
}

/// Whether `port`, or with 0 every port that the kernel picks from, is in use.
fn is_taken(port: u16) -> bool {
    let anywhere: [SocketAddr; 2] = [
        (Ipv4Addr::UNSPECIFIED, port).into(),
        (Ipv6Addr::UNSPECIFIED, port).into(),
    ];
    anywhere.into_iter().any(|address| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None);
        let bound = socket.and_then(|socket| socket.bind(&address.into()));
        bound.is_err_and(|error| error.raw_os_error() == Some(libc::EADDRINUSE))
    })
}

fn soft_limit(resource: u32) -> Option<u64> {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` is a valid place for the answer.
    let known = unsafe { libc::getrlimit(resource as _, &mut limit) } == 0;
    (known && limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}
