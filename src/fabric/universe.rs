//! Works out the `FI_UNIVERSE_SIZE` that this host's verbs devices can bear.
//!
//! rxm sizes one completion queue for that many peers, 1024 by default, and no endpoint opens if
//! the device's queues are shorter. libfabric reads the variable once, when it starts, and shows
//! neither limit. So this asks libibverbs, and must work before libfabric's first call.

use std::env;
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::LazyLock;
use std::{mem, slice};

use libloading::{Library, Symbol};

use super::platform::Variable;
use super::sysfs::Sysfs;

const DEFAULT_PEERS: usize = 1024;
/// rxm's default length of a connection's send queue, and of its receive queue.
const DEFAULT_QUEUE_LEN: usize = 128;

/// `ibv_device_attr`, with room to spare at its end.
#[repr(C, align(8))]
struct DeviceAttributes {
    earlier_fields: [u8; 132],
    max_cqe: c_int,
    later_fields: [u8; 376],
}

/// `FI_UNIVERSE_SIZE`, if libfabric's default is too large for a device of this host.
pub fn universe_size() -> Option<Variable> {
    static VALUE: LazyLock<Option<String>> = LazyLock::new(|| {
        let queue_len = |name| env::var(name).ok()?.parse().ok().filter(|&len| len > 0);
        let names = ["FI_OFI_RXM_MSG_TX_SIZE", "FI_OFI_RXM_MSG_RX_SIZE"];
        let lens = names.map(|name| queue_len(name).unwrap_or(DEFAULT_QUEUE_LEN));
        let longest = (Sysfs::at("/sys").has_verbs_device()).then(shortest_queue_limit)??;
        peers(longest, lens[0].saturating_add(lens[1])).map(|peers| peers.to_string())
    });
    Some(Variable {
        name: "FI_UNIVERSE_SIZE",
        value: VALUE.as_deref()?,
        without: "verbs asks for a longer completion queue than a device of this host has",
    })
}

/// What to tell a user whose verbs endpoint is refused as invalid.
pub(super) fn advice() -> String {
    match universe_size() {
        Some(Variable { name, value, .. }) => format!(
            "A device of this host has short completion queues: set {name}={value}, as `fabwire \
             run` does"
        ),
        None => "The completion queue may be longer than the device allows: it grows with \
                 FI_UNIVERSE_SIZE (1024 by default), so set that to the number of peers"
            .into(),
    }
}

/// How many peers fit a completion queue, if that is fewer than libfabric assumes.
fn peers(longest_queue: usize, entries_for_a_peer: usize) -> Option<usize> {
    Some(longest_queue / entries_for_a_peer).filter(|peers| (1..DEFAULT_PEERS).contains(peers))
}

/// The smallest `max_cqe` of the devices that can be opened.
fn shortest_queue_limit() -> Option<usize> {
    type Object = *mut c_void;
    // SAFETY: libfabric's verbs provider loads the same library, whose initialisers are harmless.
    let library = unsafe { Library::new("libibverbs.so.1") }.ok()?;
    // libibverbs registers its drivers' callbacks on first use, so it must never be unloaded.
    let library = Box::leak(Box::new(library));
    // SAFETY: the types are those of <infiniband/verbs.h>. The list holds `count` devices and is
    // freed after their last use, and `attributes` is larger than what the query writes.
    unsafe {
        let list: Symbol<unsafe extern "C" fn(*mut c_int) -> *mut Object> =
            library.get(b"ibv_get_device_list").ok()?;
        let free: Symbol<unsafe extern "C" fn(*mut Object)> =
            library.get(b"ibv_free_device_list").ok()?;
        let open: Symbol<unsafe extern "C" fn(Object) -> Object> =
            library.get(b"ibv_open_device").ok()?;
        let query: Symbol<unsafe extern "C" fn(Object, *mut DeviceAttributes) -> c_int> =
            library.get(b"ibv_query_device").ok()?;
        let close: Symbol<unsafe extern "C" fn(Object) -> c_int> =
            library.get(b"ibv_close_device").ok()?;

        let mut count = 0;
        let first = NonNull::new(list(&mut count))?.as_ptr();
        let limits = slice::from_raw_parts(first, count as usize)
            .iter()
            .filter_map(|&device| {
                let context = NonNull::new(open(device))?.as_ptr();
                let mut attributes: DeviceAttributes = mem::zeroed();
                let is_known = query(context, &mut attributes) == 0;
                close(context);
                is_known.then_some(attributes.max_cqe as usize)
            });
        let shortest = limits.min();
        free(first);
        shortest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_short_completion_queue_needs_the_variable() {
        let (soft_roce, mlx5) = (32_767, 4_194_303);
        assert_eq!(peers(soft_roce, 2 * DEFAULT_QUEUE_LEN), Some(127));
        assert_eq!(peers(soft_roce, 16), None);
        assert_eq!(peers(mlx5, 2 * DEFAULT_QUEUE_LEN), None);
    }
}
