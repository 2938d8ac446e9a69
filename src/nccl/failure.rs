//! How an error or a panic becomes one line in NCCL's log and a result code.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use parking_lot::Mutex;

use super::abi::Code;
use super::logger;
use crate::error::{Error, ErrorKind};

/// A failure that is in the log already.
pub(super) struct Logged(Code);

impl From<Error> for Logged {
    #[cold]
    fn from(error: Error) -> Self {
        logger::warn(&error);
        Self(code(error.kind()))
    }
}

/// Keeps the failure of one comm or listener from being logged at every poll.
#[derive(Default)]
pub(super) struct Reporter {
    latest: Mutex<String>,
}

impl Reporter {
    /// Logs `error` unless this reporter just did, or the engine did when the channel failed.
    #[cold]
    pub fn report(&self, error: Error) -> Logged {
        let text = error.to_string();
        let is_repeat = std::mem::replace(&mut *self.latest.lock(), text.clone()) == text;
        if !is_repeat && !logger::engine_logged(&text) {
            logger::warn(text);
        }
        Logged(code(error.kind()))
    }
}

/// The error for a call that breaks NCCL's side of the contract.
#[cold]
pub(super) fn misuse(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

fn code(kind: ErrorKind) -> Code {
    use ErrorKind::*;
    match kind {
        Config | NoDevice | InvalidHandle | TooLong => Code::INVALID_USAGE,
        Refused | PeerClosed | PeerLost | TimedOut => Code::REMOTE_ERROR,
        Closed | Exhausted | System => Code::SYSTEM_ERROR,
        InvalidInput | Busy | Bootstrap | MembershipChanged => Code::INTERNAL_ERROR,
    }
}

/// Runs the body of an entry point. A panic is caught, and becomes an error code.
#[inline(always)]
pub(super) fn guard(body: impl FnOnce() -> Result<(), Logged>) -> Code {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Code::SUCCESS,
        Ok(Err(Logged(code))) => code,
        Err(panic) => report_panic(&*panic),
    }
}

#[cold]
pub(super) fn report_panic(panic: &(dyn Any + Send)) -> Code {
    let text = (panic.downcast_ref::<&str>().copied())
        .or(panic.downcast_ref::<String>().map(String::as_str))
        .unwrap_or("no message");
    logger::warn(format_args!("a bug in fabwire stopped a call: {text}"));
    Code::INTERNAL_ERROR
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        assert_eq!(guard(|| panic!("on purpose")), Code::INTERNAL_ERROR);
    }
}
