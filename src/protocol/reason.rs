//! The errors with which channels end.

use super::common::Common;
use super::frame::Reason;
use super::limits::{MAX_BACKLOG, MAX_OPEN};
use crate::error::{Error, ErrorKind};

#[derive(Clone, Copy)]
pub(super) enum Side {
    Sender,
    Receiver,
}

/// What `reason` means to our `side` of a channel with `peer`.
pub(super) fn to_error(reason: Reason, side: Side, peer: &str) -> Error {
    let (kind, message) = match reason.code {
        Reason::TOO_LONG => {
            let Reason { len, capacity, .. } = reason;
            let way = match side {
                Side::Sender => "to",
                Side::Receiver => "from",
            };
            let message = format!(
                "a message of {len} bytes {way} peer {peer} is longer than its receive of \
                 {capacity} bytes: the two sides disagree on sizes or order"
            );
            (ErrorKind::TooLong, message)
        }
        Reason::NO_LISTENER => (
            ErrorKind::Refused,
            format!("peer {peer} has no such listener: the handle is stale; get a new one"),
        ),
        Reason::BACKLOG_FULL => (
            ErrorKind::Refused,
            format!("peer {peer} has {MAX_BACKLOG} connections waiting: it must accept some"),
        ),
        _ => (
            ErrorKind::PeerClosed,
            format!("peer {peer} closed the channel"),
        ),
    };
    Error::new(kind, message)
}

/// Logs a channel's first failure, and notes the time if that failure is an abort. An ordinary
/// close is not logged, nor a lost peer, which is logged once for all its channels.
pub(super) fn note_failure(common: &mut Common, error: &Error, has_requests: bool) {
    use ErrorKind::*;
    if matches!(error.kind(), TooLong | Refused) {
        common.warn(error);
    }
    if has_requests || !matches!(error.kind(), Closed | PeerClosed) {
        common.last_abort = Some(common.now);
    }
}

#[cold]
pub(super) fn busy() -> Error {
    // Callers retry in a loop on this error, so it is built only once.
    static BUSY: std::sync::LazyLock<Error> = std::sync::LazyLock::new(|| {
        let message = format!("the channel has {MAX_OPEN} open requests: finish one, then retry");
        Error::new(ErrorKind::Busy, message)
    });
    BUSY.clone()
}
