//! Plain `fi_send` and `fi_recv` with no protocol on top: the benchmark's baseline.

use std::ops::Range;
use std::ptr::NonNull;
use std::slice;

use super::device::Device;
use super::endpoint::Endpoint;
use super::interface::{
    Completion, Context, Descriptor, Fabric, Local, MemoryKind, Operation, PeerAddress, Posted,
    Rights,
};
use crate::error::{Error, ErrorKind, Result};

/// An endpoint with one peer, that sends from and receives into its caller's memory.
///
/// A slot is busy from a post that returns `true` until [`poll`](Self::poll) finds its
/// completion. Methods panic on a slot that does not exist.
pub struct Bare {
    endpoint: Endpoint,
    peer: Option<PeerAddress>,
    memory: *mut u8,
    len: usize,
    /// A raw pointer, because the provider writes to the contexts while we hold `&mut self`.
    contexts: NonNull<[Context]>,
    descriptor: Descriptor,
    /// The provider's own limits, which may be wider than those that the engine keeps to.
    inject_size: usize,
    longest_send: usize,
    /// The length of what each slot last received, or `None` while it is busy.
    slots: Vec<Option<usize>>,
    completions: Vec<Completion>,
}

// SAFETY: a `Bare` owns its contexts, and the memory is not tied to a thread.
unsafe impl Send for Bare {}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

impl Bare {
    /// Opens an endpoint with `slots` slots for operations, and registers `memory` on it.
    ///
    /// # Safety
    /// The `len` bytes at `memory`, at least one, stay mapped until the result is dropped.
    pub unsafe fn open(device: &Device, memory: *mut u8, len: usize, slots: usize) -> Result<Self> {
        let contexts: Vec<_> = (0..slots).map(|_| Context::default()).collect();
        let endpoint = Endpoint::open(device)?;
        let reported = endpoint.reported()?;
        let mut this = Self {
            endpoint,
            inject_size: reported.inject_size,
            longest_send: reported.max_send_size,
            peer: None,
            memory,
            len,
            contexts: Box::leak(contexts.into_boxed_slice()).into(),
            descriptor: Descriptor(0),
            slots: vec![Some(0); slots],
            completions: Vec::with_capacity(64),
        };
        let (start, rights) = (memory as usize, Rights::Local);
        // SAFETY: the caller keeps the memory until the endpoint has closed.
        let registration = unsafe { this.endpoint.register(start, len, MemoryKind::Host, rights) };
        this.descriptor = registration?.descriptor;
        Ok(this)
    }

    /// What the peer passes to [`connect`](Self::connect).
    pub fn address(&self) -> &[u8] {
        self.endpoint.address()
    }

    /// The longest message that the provider can send: about 8 KiB on `efa-direct`.
    pub fn longest_send(&self) -> usize {
        self.longest_send
    }

    /// Names the peer of every later send.
    pub fn connect(&mut self, address: &[u8]) -> Result<()> {
        self.peer = Some(self.endpoint.insert(address)?);
        Ok(())
    }

    /// Sends a range of the memory. `false` means: poll, then try again.
    ///
    /// What fits is injected, as `fi_pingpong` does, and leaves the slot idle.
    ///
    /// # Safety
    /// Nothing writes to the range while the slot is busy.
    #[inline]
    pub unsafe fn post_send(&mut self, slot: usize, range: Range<usize>) -> Result<bool> {
        let to = self.peer.ok_or_else(|| invalid("no peer is connected"))?;
        let (packet, context) = self.claim(slot, range)?;
        if packet.len > self.inject_size {
            if packet.len > self.longest_send {
                return Err(self.too_long(packet.len));
            }
            return self.post(
                slot,
                Operation::Send {
                    payload: None,
                    to,
                    packet,
                    context,
                },
            );
        }
        // SAFETY: the range lies in the memory, and is copied during the call.
        let posted = unsafe {
            let packet = slice::from_raw_parts(packet.address as *const u8, packet.len);
            self.endpoint.post(Operation::Inject { to, packet })?
        };
        Ok(posted == Posted::Yes)
    }

    /// Offers a range of the memory for the next message. `false` means: poll, then try again.
    ///
    /// # Safety
    /// Nothing else touches the range while the slot is busy.
    #[inline]
    pub unsafe fn post_recv(&mut self, slot: usize, range: Range<usize>) -> Result<bool> {
        let (buffer, context) = self.claim(slot, range)?;
        self.post(slot, Operation::Receive { buffer, context })
    }

    /// Drives the provider once.
    #[inline]
    pub fn poll(&mut self) -> Result<()> {
        self.endpoint.poll(&mut self.completions);
        let mut outcome = Ok(());
        for completion in self.completions.drain(..) {
            match completion {
                Completion::Done { context, len } => {
                    let offset = context.addr().get() - self.contexts.addr().get();
                    self.slots[offset / size_of::<Context>()] = Some(len);
                }
                Completion::Failed { error, .. } => outcome = Err(error),
                Completion::Written { .. } => {}
            }
        }
        outcome
    }

    /// `None` while the slot is busy. After a receive, the length of the message.
    #[inline]
    pub fn finished(&self, slot: usize) -> Option<usize> {
        self.slots[slot]
    }

    #[cold]
    fn too_long(&self, len: usize) -> Error {
        let (provider, longest) = (&self.endpoint.capabilities().provider, self.longest_send);
        invalid(format!(
            "{provider} sends at most {longest} bytes at once, not {len}"
        ))
    }

    #[inline]
    fn claim(&self, slot: usize, range: Range<usize>) -> Result<(Local, NonNull<Context>)> {
        if self.slots[slot].is_none() || range.start > range.end || range.end > self.len {
            let message = format!("slot {slot} is busy, or {range:?} is outside the memory");
            return Err(invalid(message));
        }
        let local = Local {
            address: self.memory as usize + range.start,
            len: range.len(),
            descriptor: self.descriptor,
        };
        // SAFETY: there is a context for each slot.
        Ok((local, unsafe { self.contexts.cast().add(slot) }))
    }

    #[inline]
    fn post(&mut self, slot: usize, operation: Operation<'_>) -> Result<bool> {
        // SAFETY: the operation uses what `claim` gave, and the slot stays busy until it ends.
        let posted = unsafe { self.endpoint.post(operation) }? == Posted::Yes;
        if posted {
            self.slots[slot] = None;
        }
        Ok(posted)
    }
}

impl Drop for Bare {
    fn drop(&mut self) {
        match self.endpoint.close() {
            // SAFETY: the contexts came from a box, and the closed endpoint touches them no more.
            Ok(()) => drop(unsafe { Box::from_raw(self.contexts.as_ptr()) }),
            Err(error) => log::warn!("{error}"),
        }
    }
}
