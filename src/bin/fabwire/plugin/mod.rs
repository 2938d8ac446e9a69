//! Drives any NCCL net plugin as NCCL does, behind one interface for all versions of the ABI.
//!
//! [`Plugin::load`] or [`Plugin::own`] opens a library, and [`Plugin::init`] gives a [`Net`], which
//! makes comms. Each object keeps its parent alive and closes itself when dropped. No data call
//! allocates. A plugin is code that the user chose to run, so it is trusted to keep the ABI.

mod comm;
mod library;
mod logger;
mod net;
pub mod search;

use std::fmt;

use fabwire::internal::abi::Code;

pub use comm::{Comm, Registration, Request, Span};
pub use library::Plugin;
pub use logger::warnings;
pub use net::{Handle, Net};

/// A call that did not return `ncclSuccess`.
#[derive(Clone, Debug)]
pub struct CallError {
    pub call: &'static str,
    pub code: Code,
    /// The plugin's latest warning, which NCCL would show as `ncclGetLastError`.
    pub warning: String,
}

impl std::error::Error for CallError {}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.code.0 {
            1 => "ncclUnhandledCudaError",
            2 => "ncclSystemError",
            3 => "ncclInternalError",
            4 => "ncclInvalidArgument",
            5 => "ncclInvalidUsage",
            6 => "ncclRemoteError",
            7 => "ncclInProgress",
            8 => "ncclTimeout",
            other => &format!("the unknown code {other}"),
        };
        write!(f, "{} returned {name}", self.call)?;
        match self.warning.as_str() {
            "" => Ok(()),
            warning => write!(f, ": {warning}"),
        }
    }
}

#[inline]
fn checked(call: &'static str, code: Code) -> Result<(), CallError> {
    match code {
        Code::SUCCESS => Ok(()),
        _ => Err(CallError {
            call,
            code,
            warning: warnings().latest,
        }),
    }
}
