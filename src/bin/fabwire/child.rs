//! Keeps a child process from outliving this one.

use std::ffi::{c_int, c_ulong};
use std::io;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{self, Command};

/// Has the kernel send `signal` to the child when the thread that starts it ends, however that
/// happens. A child whose parent is gone already does not start.
pub fn die_with_us(command: &mut Command, signal: c_int) {
    let parent = process::id();
    let tie = move || {
        // SAFETY: this option takes a signal number and touches no memory.
        if unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, signal as c_ulong) } != 0 {
            return Err(io::Error::last_os_error());
        }
        match parent_id() == parent {
            true => Ok(()),
            false => Err(io::ErrorKind::NotFound.into()),
        }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(tie) };
}
