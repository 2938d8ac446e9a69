//! Turns libfabric's error numbers into errors that name the cause and the cure.

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;

use super::provider::{Family, Provider};
use super::{sys, universe};
use crate::error::{Error, ErrorKind, Result};

/// Opening an endpoint takes about this many descriptors at once. A failed attempt gives them
/// back, and often reports some other error than `EMFILE`.
pub(super) const DESCRIPTORS_FOR_AN_ENDPOINT: usize = 16;

/// The limits of the process that may lie behind a failure.
#[derive(Clone, Copy, Default)]
struct Limits {
    /// `RLIMIT_NOFILE`, if it is as good as reached.
    descriptors: Option<u64>,
    /// `RLIMIT_MEMLOCK`, unless it is unlimited.
    locked_bytes: Option<u64>,
}

/// Passes a result that is not negative, and explains any other.
#[inline]
pub(super) fn check(provider: &Provider, call: &str, result: c_int) -> Result<()> {
    match result {
        0.. => Ok(()),
        _ => Err(failed(provider, call, result)),
    }
}

/// The error of `call`. Providers disagree on the sign of `code`.
#[cold]
pub(super) fn failed(provider: &Provider, call: &str, code: c_int) -> Error {
    let code = code.saturating_abs();
    let limits = match is_about_the_peer(code) {
        true => Limits::default(),
        false => Limits {
            descriptors: descriptor_limit_within(DESCRIPTORS_FOR_AN_ENDPOINT),
            locked_bytes: soft_limit(Resource::LockedBytes),
        },
    };
    explain(provider, call, code, limits)
}

#[cold]
pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint is closed")
}

fn is_about_the_peer(code: c_int) -> bool {
    use libc::*;
    let closed = [
        ECANCELED,
        ECONNABORTED,
        ECONNRESET,
        ENOTCONN,
        EPIPE,
        ESHUTDOWN,
    ];
    let unreachable = [
        ECONNREFUSED,
        EHOSTDOWN,
        EHOSTUNREACH,
        ENETUNREACH,
        ETIMEDOUT,
    ];
    closed.contains(&code) || unreachable.contains(&code)
}

fn explain(provider: &Provider, call: &str, code: c_int, limits: Limits) -> Error {
    // SAFETY: fi_strerror takes any number, and gives a string that outlives this copy.
    let cause = unsafe { text(sys::fi_strerror(code)) };
    let what = format!("{call} failed on {provider}: {cause}");
    if let Some(limit) = limits.descriptors {
        return out_of_descriptors(&what, limit);
    }
    let may_be_pinning = provider.is_rdma() && [libc::ENOMEM, libc::EPERM].contains(&code);
    if let (true, Some(limit)) = (may_be_pinning, limits.locked_bytes) {
        let message = format!(
            "{what}. RDMA pins memory, and this process may lock only {limit} bytes \
             (RLIMIT_MEMLOCK). Raise that with `ulimit -l unlimited`, or for a container with \
             `--ulimit memlock=-1`"
        );
        return Error::new(ErrorKind::Exhausted, message);
    }
    if (provider.family, call, code) == (Family::Verbs, "fi_enable", libc::EINVAL) {
        let message = format!("{what}. {}", universe::advice());
        return Error::new(ErrorKind::System, message);
    }
    let kind = match code {
        libc::ENOMEM | libc::ENOSPC | libc::EMFILE | libc::ENFILE => ErrorKind::Exhausted,
        _ if is_about_the_peer(code) => ErrorKind::PeerLost,
        _ => ErrorKind::System,
    };
    Error::new(kind, what)
}

/// Fails unless `count` more descriptors can be opened for `purpose`.
pub(super) fn require_descriptors(count: usize, purpose: &str) -> Result<()> {
    match descriptor_limit_within(count) {
        Some(limit) => Err(out_of_descriptors(&format!("cannot {purpose}"), limit)),
        None => Ok(()),
    }
}

fn out_of_descriptors(what: &str, limit: u64) -> Error {
    let message = format!(
        "{what}. The process is at its limit of {limit} open file descriptors (RLIMIT_NOFILE). \
         Raise that with `ulimit -n`"
    );
    Error::new(ErrorKind::Exhausted, message)
}

/// The limit on descriptors, if fewer than `count` are left.
fn descriptor_limit_within(count: usize) -> Option<u64> {
    let opened: std::io::Result<Vec<_>> = (0..count).map(|_| File::open("/dev/null")).collect();
    let reached = opened.err()?.raw_os_error() == Some(libc::EMFILE);
    soft_limit(Resource::Descriptors).filter(|_| reached)
}

enum Resource {
    Descriptors,
    LockedBytes,
}

fn soft_limit(resource: Resource) -> Option<u64> {
    let resource = match resource {
        Resource::Descriptors => libc::RLIMIT_NOFILE,
        Resource::LockedBytes => libc::RLIMIT_MEMLOCK,
    };
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` is a valid place for the answer.
    let known = unsafe { libc::getrlimit(resource, &mut limit) } == 0;
    (known && limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

/// A copy of a C string. Null is empty.
///
/// # Safety
/// `pointer` must be null or point to a terminated string.
pub(super) unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(pointer) };
    text.to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_name_the_limit_behind_them() {
        let (verbs, tcp) = (Provider::new("verbs;ofi_rxm"), Provider::new("tcp"));
        let locked = Limits {
            descriptors: None,
            locked_bytes: Some(65536),
        };
        let full = Limits {
            descriptors: Some(64),
            ..locked
        };
        use ErrorKind::*;
        for (provider, call, code, limits, kind, hint) in [
            (
                &verbs,
                "fi_mr_regattr",
                libc::ENOMEM,
                locked,
                Exhausted,
                "65536 bytes",
            ),
            (
                &verbs,
                "fi_enable",
                libc::EPERM,
                locked,
                Exhausted,
                "ulimit -l",
            ),
            (
                &verbs,
                "fi_enable",
                libc::EINVAL,
                locked,
                System,
                "FI_UNIVERSE_SIZE",
            ),
            (&tcp, "fi_domain", libc::EIO, full, Exhausted, "ulimit -n"),
            (
                &tcp,
                "fi_send",
                libc::ECONNRESET,
                locked,
                PeerLost,
                "fi_send failed on tcp",
            ),
        ] {
            let error = explain(provider, call, code, limits);
            assert_eq!(error.kind(), kind, "{error}");
            assert!(error.to_string().contains(hint), "{error}");
        }
        let unpinned = explain(&tcp, "fi_mr_regattr", libc::ENOMEM, locked);
        assert!(!unpinned.to_string().contains("ulimit"), "{unpinned}");
    }
}
