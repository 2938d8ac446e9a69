//! Large allocations, whose failure is an error and not an abort.

use zerocopy::FromZeros;

use crate::error::{Error, ErrorKind, Result};

/// `len` zeroes. The system gives their pages only when they are touched.
pub(crate) fn zeroed(len: usize) -> Result<Vec<u8>> {
    u8::new_vec_zeroed(len).map_err(|_| {
        let message = format!("there is no memory for a buffer of {len} bytes; see `ulimit -v`");
        Error::new(ErrorKind::Exhausted, message)
    })
}
