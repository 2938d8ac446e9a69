//! Memory for tests to register: on the host, or on a "device" that faults when touched.

use std::ops::Range;
use std::ptr;

use super::Network;

/// Device memory: the addresses that programs see, and those that the NIC uses.
pub(super) struct Aperture {
    pub view: Range<usize>,
    pub backing: usize,
}

/// Zeroed memory. Dropping it while the network could reach it fails the test.
pub(crate) struct Memory {
    network: Network,
    /// For device memory, a mapping that allows no access.
    view: usize,
    backing: usize,
    len: usize,
}

impl Memory {
    pub fn new(network: &Network, len: usize, on_device: bool) -> Self {
        let backing = Box::into_raw(vec![0_u8; len].into_boxed_slice()).expose_provenance();
        let mut view = backing;
        if on_device {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: a new anonymous mapping at an address of the kernel's choice.
            let mapped = unsafe { libc::mmap(ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0) };
            assert_ne!(mapped, libc::MAP_FAILED);
            view = mapped.expose_provenance();
            let view = view..view + len;
            network.state().apertures.push(Aperture { view, backing });
        }
        Self {
            network: network.clone(),
            view,
            backing,
            len,
        }
    }

    pub fn address(&self) -> usize {
        self.view
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_on_device(&self) -> bool {
        self.view != self.backing
    }

    /// Copies bytes in, as a kernel on the device would.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        // SAFETY: the range is inside the allocation, to which no reference exists.
        unsafe { store(self.backing + offset, bytes) }
    }

    /// Copies bytes out.
    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        assert!(range.end <= self.len);
        // SAFETY: the range is inside the allocation.
        unsafe { load(self.backing + range.start, range.len()) }
    }

    /// Whether a transfer under way has yet to read or write any of `range`.
    pub fn is_in_use(&self, range: Range<usize>) -> bool {
        let range = self.backing + range.start..self.backing + range.end;
        let state = self.network.state();
        state.transfers.iter().any(|t| t.touches(&range))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // A failing test may leave transfers behind, so it leaks.
        if std::thread::panicking() {
            return;
        }
        assert!(!self.is_in_use(0..self.len), "freed under a transfer");
        let mut state = self.network.state();
        let view = self.view..self.view + self.len;
        let mut regions = state.ports.iter().flat_map(|port| port.regions.values());
        let registered = regions.any(|region| view.contains(&region.range.start));
        assert!(!registered, "freed while it is registered");
        if self.is_on_device() {
            state.apertures.retain(|aperture| aperture.view != view);
            // SAFETY: `new` mapped exactly this range, and nothing could ever access it.
            unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.view), self.len) };
        }
        let start = ptr::with_exposed_provenance_mut::<u8>(self.backing);
        // SAFETY: `new` made this box, and no transfer or registration refers to it.
        drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(start, self.len)) });
    }
}

/// # Safety
/// The range must be readable.
pub(super) unsafe fn load(address: usize, len: usize) -> Vec<u8> {
    // SAFETY: the caller's contract.
    unsafe { std::slice::from_raw_parts(ptr::with_exposed_provenance(address), len) }.to_vec()
}

/// # Safety
/// The range must be writable, and not that of `bytes`.
pub(super) unsafe fn store(address: usize, bytes: &[u8]) {
    let target = ptr::with_exposed_provenance_mut::<u8>(address);
    // SAFETY: the caller's contract.
    unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
}
