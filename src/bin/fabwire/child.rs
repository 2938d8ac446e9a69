//! Keeps child processes in this one's hands: their status is ours, and none outlives us.

use std::ffi::{c_int, c_ulong};
use std::io;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::{self, Command};

/// Undoes an ignored SIGCHLD, which some schedulers and daemons pass on to what they start. With
/// it the kernel would discard each child's exit status, and every wait would fail.
pub fn keep_exit_statuses() {
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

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
