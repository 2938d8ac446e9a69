//! The sleep of the progress thread, which another thread or a provider's descriptor can end.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::time::Duration;

/// An eventfd.
pub(super) struct Bell(File);

impl Bell {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, and has no other owner.
            descriptor => Ok(Self(unsafe { File::from_raw_fd(descriptor) })),
        }
    }

    /// Ends the present sleep, or else the next.
    pub fn ring(&self) {
        // The write fails only if the counter is full, and then the bell is ringing already.
        let _ = (&self.0).write(&1_u64.to_ne_bytes());
    }

    /// Sleeps until the bell rings, one of `others` is readable, or `timeout` has passed. One of
    /// `others` that has been closed meanwhile can only end the sleep early. `scratch` saves an
    /// allocation.
    pub fn sleep(&self, others: &[RawFd], timeout: Duration, scratch: &mut Vec<libc::pollfd>) {
        let readable = |fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        };
        scratch.clear();
        scratch.push(readable(self.0.as_raw_fd()));
        scratch.extend(others.iter().copied().map(readable));
        let timeout = libc::timespec {
            tv_sec: timeout.as_secs() as _,
            tv_nsec: timeout.subsec_nanos().into(),
        };
        let (entries, count) = (scratch.as_mut_ptr(), scratch.len() as libc::nfds_t);
        // SAFETY: there are `count` entries, and a null mask leaves the signals as they are.
        unsafe { libc::ppoll(entries, count, &raw const timeout, std::ptr::null()) };
        if scratch[0].revents != 0 {
            let _ = (&self.0).read(&mut [0; 8]);
        }
    }
}
