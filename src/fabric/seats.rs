//! Counts the peers of an shm endpoint, in a place that all of those peers can see.
//!
//! The provider enters whoever sends to an endpoint in that endpoint's table, and when the table is
//! full it overwrites a healthy peer's entry. So a sender must first take a *seat*, and must not
//! send if none is free. The seats are kept in the endpoint's file, after the part that the
//! provider maps.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// The size of the provider's table of peers, which is fixed when libfabric is built.
pub(super) const MAX_PEERS: usize = 256;

/// Each seat is 0, or the number that ends a peer's name.
type Table = [AtomicU64; MAX_PEERS];

const TABLE_LEN: u64 = size_of::<Table>() as u64;

/// A multiple of every page size.
const ALIGNMENT: u64 = 64 << 10;

/// A mapping of one endpoint's table.
pub(super) struct Seats(NonNull<Table>);

// SAFETY: the mapping holds only atomics, and is not tied to a thread.
unsafe impl Send for Seats {}

impl Seats {
    /// Appends a table to the file of an endpoint that has just opened.
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let offset = file.metadata()?.len().next_multiple_of(ALIGNMENT);
        // SAFETY: the call takes no memory.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), offset as _, TABLE_LEN as _) } {
            0 => Self::open(path),
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let len = file.metadata()?.len();
        if len % ALIGNMENT != TABLE_LEN {
            return Err(io::ErrorKind::NotFound.into());
        }
        let (access, offset) = (libc::PROT_READ | libc::PROT_WRITE, (len - TABLE_LEN) as _);
        let (anywhere, len, fd) = (ptr::null_mut(), size_of::<Table>(), file.as_raw_fd());
        // SAFETY: a new mapping, of bytes that the file has.
        let table = unsafe { libc::mmap(anywhere, len, access, libc::MAP_SHARED, fd, offset) };
        let table = NonNull::new(table.cast()).filter(|_| table != libc::MAP_FAILED);
        table.map(Self).ok_or_else(io::Error::last_os_error)
    }

    fn table(&self) -> &Table {
        // SAFETY: the table is mapped until the drop, and any bytes are valid.
        unsafe { self.0.as_ref() }
    }

    pub fn holds(&self, peer: u64) -> bool {
        self.table().iter().any(|seat| seat.load(SeqCst) == peer)
    }

    /// Gives `peer` a seat if there is room, and tells whether it has a seat now.
    pub fn take(&self, peer: u64) -> bool {
        let claim = |seat: &AtomicU64| {
            let outcome = seat.compare_exchange(0, peer, SeqCst, SeqCst);
            outcome.is_ok() || outcome == Err(peer)
        };
        self.holds(peer) || self.table().iter().any(claim)
    }

    pub fn release(&self, peer: u64) {
        for seat in self.table().iter().filter(|seat| seat.load(SeqCst) == peer) {
            seat.store(0, SeqCst);
        }
    }

    pub fn is_full(&self) -> bool {
        !self.holds(0)
    }
}

impl Drop for Seats {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no reference to it is left.
        unsafe { libc::munmap(self.0.as_ptr().cast(), size_of::<Table>()) };
    }
}
