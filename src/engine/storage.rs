//! Large allocations, whose failure is an error and not an abort.

use std::ops::Range;

use zerocopy::FromZeros;

use crate::error::{Error, ErrorKind, Result};

/// `len` zeroes. The system gives their pages only when they are touched.
pub(crate) fn zeroed(len: usize) -> Result<Vec<u8>> {
    u8::new_vec_zeroed(len).map_err(|_| no_memory(len))
}

/// A zeroed vector, and the range in it of `len` bytes that start on a page.
pub(super) fn zeroed_pages(len: usize) -> Result<(Vec<u8>, Range<usize>)> {
    // SAFETY: the call only reads a constant of the system.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let bytes = u8::new_vec_zeroed(len.saturating_add(page - 1)).map_err(|_| no_memory(len))?;
    let start = bytes.as_ptr().addr().wrapping_neg() % page;
    Ok((bytes, start..start + len))
}

fn no_memory(len: usize) -> Error {
    let message = format!("there is no memory for a buffer of {len} bytes; see `ulimit -v`");
    Error::new(ErrorKind::Exhausted, message)
}
