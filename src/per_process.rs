//! Global state that a forked child does not inherit.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{process, ptr};

/// A value of which each process has its own, starting as `T::default()`.
///
/// A forked child never touches its parent's value: a thread that the child does not have may
/// have been holding its lock. Values are never freed.
pub(crate) struct PerProcess<T> {
    current: AtomicPtr<Owned<T>>,
    /// Makes this `Sync` only if `T` is.
    _shares: PhantomData<T>,
}

struct Owned<T> {
    pid: u32,
    value: T,
}

impl<T: Default> PerProcess<T> {
    pub const fn new() -> Self {
        Self {
            current: AtomicPtr::new(ptr::null_mut()),
            _shares: PhantomData,
        }
    }

    /// This process's value. It costs a system call.
    pub fn get(&self) -> &T {
        let pid = process::id();
        loop {
            let current = self.current.load(Ordering::Acquire);
            // SAFETY: the pointer is null, or came from a box that is never freed.
            if let Some(owned) = unsafe { current.as_ref() }.filter(|owned| owned.pid == pid) {
                return &owned.value;
            }
            let value = T::default();
            let fresh = Box::into_raw(Box::new(Owned { pid, value }));
            let swap = (self.current).compare_exchange(
                current,
                fresh,
                Ordering::AcqRel,
                Ordering::Acquire,
            );
            if swap.is_err() {
                // SAFETY: another thread came first, so nobody else has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
