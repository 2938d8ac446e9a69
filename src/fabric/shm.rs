//! Workarounds for the shm provider. They keep track of its peers' files and processes, and of the
//! endpoints that share this process.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::PathBuf;

use parking_lot::Mutex;

use super::objects::Objects;
use super::seats::Seats;
use crate::error::{Error, ErrorKind, Result};

const PREFIX: &str = "fi_shm://";

/// The file in `/dev/shm` through which an endpoint receives.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Mailbox {
    path: PathBuf,
    /// The number that ends the file's name. It is never 0.
    id: u64,
}

/// An address that no endpoint has had. The provider's own addresses are made from the process id,
/// and so collide with the files of a killed process, or of a process in another pid namespace.
pub(super) fn new_address() -> Result<Vec<u8>> {
    // SAFETY: the call has no precondition.
    let (pid, uid) = (std::process::id(), unsafe { libc::getuid() });
    Ok(format!("{PREFIX}{pid}:{uid}:{}\0", super::random()? | 1).into_bytes())
}

/// `PID:UID:NUMBER`, if the bytes are an address of this provider.
pub(super) fn name(address: &[u8]) -> Option<&str> {
    let name = address
        .strip_prefix(PREFIX.as_bytes())?
        .strip_suffix(b"\0")?;
    let is_plain = !name.is_empty() && name.iter().all(|&c| c.is_ascii_digit() || c == b':');
    str::from_utf8(name).ok().filter(|_| is_plain)
}

impl Mailbox {
    fn of(address: &[u8]) -> Option<Self> {
        let name = name(address)?;
        Some(Self {
            path: PathBuf::from("/dev/shm").join(name),
            id: name
                .rsplit(':')
                .next()?
                .parse()
                .ok()
                .filter(|&id| id != 0)?,
        })
    }

    /// Whether the mailbox's endpoint is closed. `pid` is the owner, if we can see that process.
    pub fn is_closed(&self, pid: Option<u32>) -> bool {
        if let Some(member) = MEMBERS.lock().iter().find(|m| m.mailbox == *self) {
            return member.parked.is_some();
        }
        let is_unlinked = matches!(fs::exists(&self.path), Ok(false));
        // The provider also unlinks its files on SIGINT and SIGTERM, which a process may survive.
        pid.is_some_and(is_dead) || is_unlinked && !pid.is_some_and(|pid| self.is_mapped_by(pid))
    }

    /// Watches the process that owns the mailbox, if we can see that process.
    pub fn watch_owner(&self) -> Option<Owner> {
        let name = self.path.file_name()?.to_str()?;
        let pid: libc::pid_t = name.split(':').next()?.parse().ok()?;
        // SAFETY: the call takes no memory.
        let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
        // SAFETY: the descriptor is new, and nobody else's.
        let owner = (fd >= 0).then(|| Owner(unsafe { OwnedFd::from_raw_fd(fd as _) }))?;
        // In another pid namespace the number is some other process's.
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).ok()?;
        maps.contains(self.path.to_str()?).then_some(owner)
    }

    fn is_mapped_by(&self, pid: u32) -> bool {
        let entry = format!("{} (deleted)", self.path.display());
        fs::read_to_string(format!("/proc/{pid}/maps")).is_ok_and(|maps| maps.contains(&entry))
    }
}

/// A peer's process.
pub(super) struct Owner(OwnedFd);

impl Owner {
    pub fn has_ended(&self) -> bool {
        let mut entry = libc::pollfd {
            fd: self.0.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: there is one entry.
        unsafe { libc::poll(&mut entry, 1, 0) > 0 }
    }
}

fn is_dead(pid: u32) -> bool {
    let Ok(pid @ 1..) = libc::pid_t::try_from(pid) else {
        return false;
    };
    // SAFETY: signal 0 is not sent; the call only checks that the process exists.
    if unsafe { libc::kill(pid, 0) } != 0 {
        return io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH);
    }
    // A main thread that ended before the others is shown as a zombie too.
    fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n"))
}

/// The endpoints of this process.
///
/// Among those endpoints the provider shares one mapping of each mailbox, and unmaps it when its
/// owner closes: the next send to that mailbox would crash. So a closed endpoint is parked here
/// until no other endpoint may refer to it. Nobody polls it meanwhile, so it touches no memory.
static MEMBERS: Mutex<Vec<Member>> = Mutex::new(Vec::new());

struct Member {
    mailbox: Mailbox,
    /// The members that this one may refer to.
    neighbours: Vec<Mailbox>,
    parked: Option<Objects>,
}

/// An endpoint's place among those of this process.
pub(super) struct Membership {
    mailbox: Mailbox,
    seats: Seats,
}

/// Why a peer cannot be reached.
pub(super) enum Obstacle {
    NotOpen,
    WeAreFull,
    PeerIsFull,
}

impl Membership {
    pub fn join(address: &[u8]) -> Result<Self> {
        let joined = Mailbox::of(address).ok_or(io::ErrorKind::InvalidFilename.into());
        let joined = joined.and_then(|mailbox| Ok((Seats::create(&mailbox.path)?, mailbox)));
        let (seats, mailbox) = joined.map_err(|cause: io::Error| {
            let message = format!("cannot extend an shm endpoint's file in /dev/shm: {cause}");
            Error::new(ErrorKind::System, message)
        })?;
        MEMBERS.lock().push(Member {
            mailbox: mailbox.clone(),
            neighbours: Vec::new(),
            parked: None,
        });
        Ok(Self { mailbox, seats })
    }

    /// Takes a seat for the peer at `address` in our table, and one for us in the peer's. A peer in
    /// this process is also kept mapped. Gives the peer's mailbox, and its address as the provider
    /// should get it.
    pub fn meet(&self, address: &[u8]) -> Result<(Mailbox, Vec<u8>), Obstacle> {
        // Under the lock, no member can close between being looked up and being noted as a
        // neighbour.
        let mut members = MEMBERS.lock();
        let (own, peer) = (
            &self.mailbox,
            Mailbox::of(address).ok_or(Obstacle::NotOpen)?,
        );
        let neighbour = members.iter().find(|member| member.mailbox == peer);
        if neighbour.is_some_and(|member| member.parked.is_some()) {
            return Err(Obstacle::NotOpen);
        }
        let their_seats = Seats::open(&peer.path).map_err(|_| Obstacle::NotOpen)?;
        let was_seated = self.seats.holds(peer.id);
        if !self.seats.take(peer.id) {
            return Err(Obstacle::WeAreFull);
        }
        if !their_seats.take(own.id) {
            self.seats.release(peer.id);
            return Err(Obstacle::PeerIsFull);
        }
        let mut spelling = address.to_vec();
        if neighbour.is_some() && peer != *own {
            // In libfabric 2.6 the side that connects does not note where a neighbour is mapped,
            // and then crashes on its first long message. With a slash in the name, the provider
            // does not take the peer for a neighbour.
            if !was_seated && super::libfabric_version() >= (2, 5) {
                spelling.insert(PREFIX.len(), b'/');
            }
            // Our first send enters us in the peer's table without any call by the peer, so each
            // side may refer to the other.
            for member in members.iter_mut() {
                if member.mailbox == *own {
                    member.neighbours.push(peer.clone());
                } else if member.mailbox == peer {
                    member.neighbours.push(own.clone());
                }
            }
        }
        Ok((peer, spelling))
    }

    pub fn is_full(&self) -> bool {
        self.seats.is_full()
    }

    /// Notes that `peer` has left our address vector.
    pub fn forget(&self, peer: &Mailbox) -> Result<()> {
        self.seats.release(peer.id);
        self.update(|member| member.neighbours.retain(|neighbour| neighbour != peer))
    }

    /// Closes our endpoint, now or once its neighbours are done with it.
    pub fn leave(self, objects: Objects) -> Result<()> {
        self.update(|member| {
            member.neighbours.clear();
            member.parked = Some(objects);
        })
    }

    fn update(&self, change: impl FnOnce(&mut Member)) -> Result<()> {
        let mut members = MEMBERS.lock();
        if let Some(member) = members
            .iter_mut()
            .find(|member| member.mailbox == self.mailbox)
        {
            change(member);
        }
        let needed: Vec<_> = members.iter().flat_map(|m| m.neighbours.clone()).collect();
        let is_free = |m: &mut Member| m.parked.is_some() && !needed.contains(&m.mailbox);
        let freed = members.extract_if(.., is_free).filter_map(|m| m.parked);
        freed
            .map(|mut objects| objects.close())
            .fold(Ok(()), Result::and)
    }
}
