//! Starts the library's threads so that they take none of the program's signals.

use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};
use std::{io, ptr};

/// A thread raises these itself. If one is blocked, the kernel kills the process without running
/// the program's handler, and so without its stack trace.
const FAULTS: [libc::c_int; 7] = [
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGTRAP,
];

/// Starts a thread with every asynchronous signal blocked.
///
/// The kernel gives a process's signal to any thread that does not block it. A program that
/// blocks SIGUSR1 to wait for it would otherwise be killed through our thread.
pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let builder = Builder::new().name(name.into());
    let (mut blocked, mut callers_mask) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // The new thread inherits the mask, so there is no moment at which it could take a signal.
    // SAFETY: `sigfillset` initialises `blocked`, and `pthread_sigmask` initialises
    // `callers_mask`. Neither fails with these arguments.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        for signal in FAULTS {
            libc::sigdelset(blocked.as_mut_ptr(), signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), callers_mask.as_mut_ptr());
    }
    let thread = builder.spawn(body);
    // SAFETY: `callers_mask` was initialised above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, callers_mask.as_ptr(), ptr::null_mut()) };
    thread
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blocked_signals() -> u64 {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:"));
        u64::from_str_radix(mask.unwrap().trim(), 16).unwrap()
    }

    #[test]
    fn the_new_thread_blocks_all_but_faults_and_the_caller_keeps_its_mask() {
        let before = blocked_signals();
        let mask = spawn("test", blocked_signals).unwrap().join().unwrap();
        let is_blocked = |signal: libc::c_int| mask & 1 << (signal - 1) != 0;
        let asynchronous = [libc::SIGINT, libc::SIGUSR1, libc::SIGRTMAX()];
        assert!(asynchronous.into_iter().all(is_blocked), "{mask:x}");
        assert!(!FAULTS.into_iter().any(is_blocked), "{mask:x}");
        assert_eq!(blocked_signals(), before);
    }
}
