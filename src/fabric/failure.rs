//! Turns libfabric's error numbers into errors that name the cause and the cure.

use std::ffi::{CStr, c_char, c_int};

use super::limits::{DESCRIPTORS_FOR_AN_ENDPOINT, Shortage};
use super::provider::{Family, Provider};
use super::{sys, universe};
use crate::error::{Error, ErrorKind, Result};

/// `Ok` for a result that is not negative. Any other result becomes an error that explains it.
#[inline]
pub(super) fn check(provider: &Provider, call: &str, result: c_int) -> Result<()> {
    match result {
        0.. => Ok(()),
        _ => Err(failed(provider, call, result)),
    }
}

/// Runs a call that opens an object. A call that fails may leave a dangling pointer in its output,
/// so the output is a local that is returned only on success.
pub(super) fn make<T>(
    provider: &Provider,
    name: &str,
    call: impl FnOnce(*mut *mut T) -> c_int,
) -> Result<*mut T> {
    let mut object = std::ptr::null_mut();
    check(provider, name, call(&mut object)).map(|()| object)
}

/// The error of `call`. Providers disagree on the sign of `code`.
#[cold]
pub(super) fn failed(provider: &Provider, call: &str, code: c_int) -> Error {
    let code = code.saturating_abs();
    explain(provider, call, code, shortage_behind(provider, code))
}

fn shortage_behind(provider: &Provider, code: c_int) -> Option<Shortage> {
    if is_about_the_peer(code) {
        return None;
    }
    Shortage::of_descriptors(DESCRIPTORS_FOR_AN_ENDPOINT).or_else(|| match code {
        libc::ENOMEM | libc::EPERM if provider.is_rdma() => Shortage::of_locked_bytes(),
        libc::EADDRINUSE | libc::EADDRNOTAVAIL if provider.family == Family::Tcp => {
            Shortage::of_ports()
        }
        _ => None,
    })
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

fn explain(provider: &Provider, call: &str, code: c_int, shortage: Option<Shortage>) -> Error {
    // SAFETY: fi_strerror takes any number, and gives a string that outlives this copy.
    let cause = unsafe { text(sys::fi_strerror(code)) };
    let what = format!("{call} failed on {provider}: {cause}");
    if let Some(shortage) = shortage {
        return shortage.error(&what);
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
        let locked = Some(Shortage::LockedBytes(65536));
        let full = Some(Shortage::Descriptors(64));
        use ErrorKind::*;
        #[rustfmt::skip]
        let rows = [
            (&verbs, "fi_mr_regattr", libc::ENOMEM, locked, Exhausted, "65536 bytes"),
            (&verbs, "fi_enable", libc::EINVAL, None, System, "FI_UNIVERSE_SIZE"),
            (&tcp, "fi_domain", libc::EIO, full, Exhausted, "ulimit -n"),
            (&tcp, "fi_send", libc::ECONNRESET, None, PeerLost, "fi_send failed on tcp"),
        ];
        for (provider, call, code, shortage, kind, hint) in rows {
            let error = explain(provider, call, code, shortage);
            assert_eq!(error.kind(), kind, "{error}");
            assert!(error.to_string().contains(hint), "{error}");
        }
        assert!(shortage_behind(&tcp, libc::ENOMEM).is_none());
    }
}
