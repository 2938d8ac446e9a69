//! Plain `fi_send` and `fi_recv` with no protocol on top: the benchmark's baseline.

use std::ptr::NonNull;
use std::slice;

use super::device::Device;
use super::endpoint::Endpoint;
use super::interface::{
    Access, Completion, Context, Descriptor, Fabric, Local, MemoryKind, Operation, PeerAddress,
    Posted,
};
use crate::error::{Error, ErrorKind, Result};

/// An endpoint with one peer, and registered slots to send from and receive into.
///
/// A slot is busy from a post that returns `true` until [`poll`](Self::poll) finds its
/// completion. Methods panic on a slot that does not exist.
pub struct Bare {
    endpoint: Endpoint,
    peer: Option<PeerAddress>,
    /// Raw, because the provider writes to both while we hold `&mut self`.
    memory: NonNull<[u8]>,
    contexts: NonNull<[Context]>,
    descriptor: Descriptor,
    slot_len: usize,
    /// The length of what each slot last received, or `None` while it is busy.
    slots: Vec<Option<usize>>,
    completions: Vec<Completion>,
}

// SAFETY: the pointers are to allocations that it owns.
unsafe impl Send for Bare {}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

impl Bare {
    /// Opens an endpoint with `slots` zeroed slots of `slot_len` bytes each.
    pub fn open(device: &Device, slots: usize, slot_len: usize) -> Result<Self> {
        let mut memory = Vec::new();
        let total = slots.saturating_mul(slot_len).max(1);
        memory.try_reserve_exact(total).map_err(|_| {
            let message = format!("cannot allocate {slots} buffers of {slot_len} bytes");
            Error::new(ErrorKind::Exhausted, message)
        })?;
        memory.resize(total, 0_u8);
        let contexts: Vec<_> = (0..slots).map(|_| Context::default()).collect();
        let mut this = Self {
            endpoint: Endpoint::open(device)?,
            peer: None,
            memory: Box::leak(memory.into_boxed_slice()).into(),
            contexts: Box::leak(contexts.into_boxed_slice()).into(),
            descriptor: Descriptor(0),
            slot_len,
            slots: vec![Some(0); slots],
            completions: Vec::with_capacity(64),
        };
        let (start, access) = (this.start_of(0) as usize, Access::SendAndReceive);
        // SAFETY: the memory is freed only after the endpoint has closed.
        let registration = unsafe {
            this.endpoint
                .register(start, total, MemoryKind::Host, access)
        };
        this.descriptor = registration?.descriptor;
        Ok(this)
    }

    /// What the peer passes to [`connect`](Self::connect).
    pub fn address(&self) -> &[u8] {
        self.endpoint.address()
    }

    /// Names the peer of every later send.
    pub fn connect(&mut self, address: &[u8]) -> Result<()> {
        self.peer = Some(self.endpoint.insert(address)?);
        Ok(())
    }

    /// Sends the start of a slot. `false` means: poll, then try again.
    ///
    /// What fits is injected, as `fi_pingpong` does, and leaves the slot idle.
    #[inline]
    pub fn post_send(&mut self, slot: usize, len: usize) -> Result<bool> {
        let to = self.peer.ok_or_else(|| invalid("no peer is connected"))?;
        let (packet, context) = self.claim(slot, len)?;
        if len > self.endpoint.capabilities().inject_size {
            return self.post(
                slot,
                Operation::Send {
                    to,
                    packet,
                    context,
                },
            );
        }
        // SAFETY: the slot is idle and holds `len` bytes, which are copied during the call.
        let posted = unsafe {
            let packet = slice::from_raw_parts(self.start_of(slot), len);
            self.endpoint.post(Operation::Inject { to, packet })?
        };
        Ok(posted == Posted::Yes)
    }

    /// Offers the start of a slot for the next message. `false` means: poll, then try again.
    #[inline]
    pub fn post_recv(&mut self, slot: usize, capacity: usize) -> Result<bool> {
        let (buffer, context) = self.claim(slot, capacity)?;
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

    /// The bytes of a slot, unless it is busy.
    pub fn slot(&mut self, slot: usize) -> Option<&mut [u8]> {
        self.slots[slot]?;
        // SAFETY: the slot exists, and the provider is done with it.
        Some(unsafe { slice::from_raw_parts_mut(self.start_of(slot), self.slot_len) })
    }

    #[inline]
    fn start_of(&self, slot: usize) -> *mut u8 {
        self.memory
            .as_ptr()
            .cast::<u8>()
            .wrapping_add(slot * self.slot_len)
    }

    #[inline]
    fn claim(&self, slot: usize, len: usize) -> Result<(Local, NonNull<Context>)> {
        if self.slots[slot].is_none() || len > self.slot_len {
            return Err(invalid(format!(
                "slot {slot} is busy, or shorter than {len} bytes"
            )));
        }
        let local = Local {
            address: self.start_of(slot) as usize,
            len,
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
            // SAFETY: both came from boxes, and the closed endpoint touches them no more.
            Ok(()) => unsafe {
                drop(Box::from_raw(self.memory.as_ptr()));
                drop(Box::from_raw(self.contexts.as_ptr()));
            },
            Err(error) => log::warn!("{error}"),
        }
    }
}
