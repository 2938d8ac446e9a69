//! The one error type of the crate.

use std::io;
use std::sync::Arc;

/// The result of a fabwire call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure: a [kind](Error::kind) to act on, and a message that names the cause.
///
/// Cloning is cheap, so a failed channel gives the same error to every request.
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

/// Behind one pointer, so that the results of the data calls fit in registers.
struct Details {
    kind: ErrorKind,
    message: String,
}

/// What sort of failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting has a value that is not allowed.
    Config,
    /// No usable device matches the settings.
    NoDevice,
    /// A call broke the API's rules, such as a buffer of another engine.
    InvalidInput,
    /// A handle is zeroed, damaged, or from another wire version or provider.
    InvalidHandle,
    /// The channel has its maximum of open requests. Finish one and try again.
    Busy,
    /// A wait ran out of time. What it waited for is still pending.
    TimedOut,
    /// A message was longer than the buffer posted for it.
    TooLong,
    /// The peer declined the connection: the handle is stale, or its backlog is full.
    Refused,
    /// The peer closed the channel.
    PeerClosed,
    /// The peer died, was cut off, or broke the protocol.
    PeerLost,
    /// This side closed the channel or the engine.
    Closed,
    /// A limit of the system or the provider was reached.
    Exhausted,
    /// libfabric or the operating system reported a failure.
    System,
    /// The members of a bootstrap job disagree, or the service refused one.
    Bootstrap,
    /// The job's members changed after this worker joined. Join again.
    MembershipChanged,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Arc::new(Details { kind, message }))
    }

    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }
}

/// The nearest [`io::ErrorKind`], with the error itself as the [inner one](io::Error::get_ref).
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::Config | ErrorKind::InvalidInput | ErrorKind::InvalidHandle => {
                io::ErrorKind::InvalidInput
            }
            ErrorKind::NoDevice => io::ErrorKind::NotFound,
            ErrorKind::Busy => io::ErrorKind::WouldBlock,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::TooLong => io::ErrorKind::InvalidData,
            ErrorKind::Refused => io::ErrorKind::ConnectionRefused,
            ErrorKind::PeerClosed => io::ErrorKind::BrokenPipe,
            ErrorKind::PeerLost => io::ErrorKind::ConnectionReset,
            ErrorKind::Closed => io::ErrorKind::NotConnected,
            ErrorKind::Exhausted
            | ErrorKind::System
            | ErrorKind::Bootstrap
            | ErrorKind::MembershipChanged => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

// `main` and `unwrap` print this form, so it reads like the message.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({:?})", self.0.message, self.0.kind)
    }
}
