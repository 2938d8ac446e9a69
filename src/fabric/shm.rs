//! What the shm provider needs around it: its peers' files and processes, and the endpoints that
//! share this process.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use parking_lot::Mutex;

use super::objects::Objects;
use crate::error::Result;

/// The size of the provider's table of peers, which is fixed when libfabric is built.
pub(super) const MAX_PEERS: usize = 256;

/// The file in `/dev/shm` through which an endpoint receives.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Mailbox {
    path: PathBuf,
    /// Names are made from process ids, so they come back.
    inode: u64,
}

/// `PID:UID:INDEX`, if the bytes are an address of this provider.
pub(super) fn name(address: &[u8]) -> Option<&str> {
    let name = address.strip_prefix(b"fi_shm://")?.strip_suffix(b"\0")?;
    let is_plain = !name.is_empty() && name.iter().all(|&c| c.is_ascii_digit() || c == b':');
    str::from_utf8(name).ok().filter(|_| is_plain)
}

impl Mailbox {
    pub fn find(address: &[u8]) -> Option<Self> {
        let path = PathBuf::from("/dev/shm").join(name(address)?);
        let inode = fs::metadata(&path).ok()?.ino();
        Some(Self { path, inode })
    }

    /// Whether its endpoint is closed. `pid` is the owner, if we can see that process.
    pub fn is_closed(&self, pid: Option<u32>) -> bool {
        if let Some(member) = MEMBERS.lock().iter().find(|m| m.mailbox == *self) {
            return member.parked.is_some();
        }
        let is_unlinked = match fs::metadata(&self.path) {
            Ok(metadata) => metadata.ino() != self.inode,
            Err(error) => error.kind() == ErrorKind::NotFound,
        };
        // The provider also unlinks its files on SIGINT and SIGTERM, which a process may survive.
        pid.is_some_and(is_dead) || is_unlinked && !pid.is_some_and(|pid| self.is_mapped_by(pid))
    }

    /// Watches the process that owns it, if we can see that process.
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
        return std::io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH);
    }
    // A main thread that ended before the others is shown as a zombie too.
    fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n"))
}

/// The endpoints of this process.
///
/// Between those, the provider shares one mapping of each mailbox, and unmaps it when its owner
/// closes: the next send to it would crash. So a closed endpoint is parked here until no other
/// may refer to it. Nobody polls it meanwhile, so it touches no memory.
static MEMBERS: Mutex<Vec<Member>> = Mutex::new(Vec::new());

struct Member {
    mailbox: Mailbox,
    /// The members that this one may refer to.
    neighbours: Vec<Mailbox>,
    parked: Option<Objects>,
}

/// An endpoint's place among those of this process.
pub(super) struct Membership(Mailbox);

impl Membership {
    pub fn join(address: &[u8]) -> Option<Self> {
        let mailbox = Mailbox::find(address)?;
        MEMBERS.lock().push(Member {
            mailbox: mailbox.clone(),
            neighbours: Vec::new(),
            parked: None,
        });
        Some(Self(mailbox))
    }

    /// Finds the mailbox of an open endpoint, and keeps it mapped if it is in this process.
    pub fn meet(&self, address: &[u8]) -> Option<Mailbox> {
        // Under the lock, no member closes between the look-up and the note.
        let mut members = MEMBERS.lock();
        let peer = Mailbox::find(address)?;
        match members.iter().find(|member| member.mailbox == peer) {
            Some(member) if member.parked.is_some() => return None,
            // Our first send enters us in the peer's table, without its owner's doing.
            Some(_) if peer != self.0 => {
                for member in members.iter_mut() {
                    if member.mailbox == self.0 {
                        member.neighbours.push(peer.clone());
                    } else if member.mailbox == peer {
                        member.neighbours.push(self.0.clone());
                    }
                }
            }
            _ => {}
        }
        Some(peer)
    }

    /// Notes that `peer` has left our address vector.
    pub fn forget(&self, peer: &Mailbox) -> Result<()> {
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
        if let Some(member) = members.iter_mut().find(|member| member.mailbox == self.0) {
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
