//! The copy of an eager message into its host buffer.
//!
//! Under NCCL's LL and LL128 protocols a GPU polls flags inside the buffer while it is being
//! written: each 8 bytes must appear at once, and the last 8 of each 128 after the other 120.
//! `memcpy` promises neither: it may run backwards or store the tail first.

use std::sync::atomic::{Ordering, fence};

use crate::protocol::limits::LINE;

/// Calls `store` with the offset and length of each store that fills `len` bytes at `address`,
/// in ascending order, and `barrier` before each store that holds a line's flag.
#[inline(always)]
fn in_order<Unit>(
    address: usize,
    len: usize,
    mut store: impl FnMut(usize, usize),
    barrier: impl Fn(),
) {
    let unit = size_of::<Unit>();
    let mut at = 0;
    while at < len {
        let (position, left) = (address + at, len - at);
        if position.is_multiple_of(LINE) && left >= LINE {
            (0..LINE / unit - 1).for_each(|index| store(at + index * unit, unit));
            barrier();
            store(at + LINE - unit, unit);
            at += LINE;
            continue;
        }
        let step = if position.is_multiple_of(8) && left >= 8 {
            8
        } else {
            1
        };
        if (position + step).is_multiple_of(LINE) {
            barrier();
        }
        store(at, step);
        at += step;
    }
}

/// # Safety
/// `target` must be writable for `source.len()` bytes that do not overlap `source`.
#[inline(always)]
pub(super) unsafe fn copy_in_order(source: &[u8], target: *mut u8) {
    match source.try_into() {
        // A single aligned word is one store, so there is no order to keep.
        Ok(word) if target.cast::<u64>().is_aligned() => {
            // SAFETY: the caller's promise.
            unsafe {
                target
                    .cast::<u64>()
                    .write_volatile(u64::from_ne_bytes(word))
            }
        }
        // SAFETY: the caller's promise.
        _ => unsafe { copy_lines(source, target) },
    }
}

/// # Safety
/// As for [`copy_in_order`].
#[cold]
#[inline(never)]
unsafe fn copy_lines(source: &[u8], target: *mut u8) {
    #[cfg(target_arch = "x86_64")]
    if source.len() >= LINE && is_x86_feature_detected!("avx") {
        // SAFETY: the caller's promise, and the processor has the feature.
        return unsafe { copy_with_avx(source, target) };
    }
    // SAFETY: the caller's promise.
    unsafe { copy_in_units::<u64>(source, target) }
}

/// An aligned vector store becomes visible in whole 8-byte words, and after earlier stores.
///
/// # Safety
/// As for [`copy_in_order`], on a processor with AVX.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_with_avx(source: &[u8], target: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { copy_in_units::<std::arch::x86_64::__m256i>(source, target) }
}

/// # Safety
/// As for [`copy_in_order`]. Any bytes must be a valid `Unit`, whose size must be a multiple of 8
/// and divide a line.
#[inline(always)]
unsafe fn copy_in_units<Unit>(source: &[u8], target: *mut u8) {
    let store = |at: usize, len: usize| {
        // SAFETY: `in_order` stays within the length, and aligns each store to its own size.
        unsafe {
            let (from, to) = (source.as_ptr().add(at), target.add(at));
            match len {
                1 => to.write_volatile(from.read()),
                8 => (to.cast::<u64>()).write_volatile(from.cast::<u64>().read_unaligned()),
                _ => (to.cast::<Unit>()).write_volatile(from.cast::<Unit>().read_unaligned()),
            }
        }
    };
    in_order::<Unit>(target.addr(), source.len(), store, || {
        fence(Ordering::Release)
    });
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn every_length_and_alignment_is_copied_exactly() {
        let source: Vec<u8> = (0..400).map(|n| (n % 255 + 1) as u8).collect();
        for (offset, len) in (0..LINE).flat_map(|offset| (0..400).map(move |len| (offset, len))) {
            let mut target = [0; 600];
            // SAFETY: the target has room for the largest offset and length.
            unsafe { copy_in_order(&source[..len], target[offset..].as_mut_ptr()) };
            assert_eq!(target[offset..][..len], source[..len]);
            assert!(target[..offset] == [0; 600][..offset] && target[offset + len] == 0);
        }
    }

    #[test]
    fn no_flag_is_stored_before_its_data() {
        for address in (0..LINE).step_by(8) {
            let (mut next, fenced) = (0, Cell::new(false));
            let store = |at: usize, len: usize| {
                assert_eq!(at, next, "stores ascend and leave no gap");
                assert!(len.is_multiple_of(8) && (address + at).is_multiple_of(len));
                next += len;
                assert_eq!(fenced.take(), (address + next).is_multiple_of(LINE));
            };
            in_order::<[u64; 4]>(address, 1000, store, || fenced.set(true));
            assert_eq!(next, 1000);
        }
    }
}
