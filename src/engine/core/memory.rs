//! Registered memory: who may use it, and when it may go.

use std::collections::HashMap;

use arrayvec::ArrayVec;

use super::Core;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Access, Fabric, MemoryKind, Registration, Rights};
use crate::protocol::{Id, MAX_RAILS, Span, Table};

pub(crate) type MemoryId = Id<Memory>;

/// A registration on each rail.
pub(super) type Registrations = ArrayVec<Registration, MAX_RAILS>;

/// A part of some memory, as a caller names it. An empty one needs no memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Range {
    pub memory: Option<MemoryId>,
    pub address: usize,
    pub len: usize,
}

/// Only equal ranges share a registration. One that merely covers a range may be stale there:
/// its other users can keep it alive while that part is unmapped and mapped again.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    address: usize,
    len: usize,
    kind: MemoryKind,
    access: Access,
}

/// One caller's hold on a registration.
pub(crate) struct Memory {
    key: Key,
    registrations: Registrations,
    /// Requests that the network may still touch it for.
    uses: usize,
    /// Whether the caller has let go, so that it goes with its last use.
    retired: bool,
    /// The allocation, unless the memory is foreign.
    storage: Vec<u8>,
}

impl Memory {
    pub(super) fn is_host(&self) -> bool {
        self.key.kind == MemoryKind::Host
    }

    pub(super) fn registration(&self, rail: usize) -> &Registration {
        &self.registrations[rail]
    }

    /// What a peer calls `address` on a rail.
    pub(super) fn remote_address(&self, address: usize, rail: usize) -> u64 {
        let offset = (address - self.key.address) as u64;
        self.registrations[rail].remote_base.wrapping_add(offset)
    }
}

#[derive(Default)]
pub(super) struct Registry {
    memories: Table<Memory>,
    /// Each registration, with the number of its users.
    shared: HashMap<Key, (Registrations, usize)>,
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// Registers on every rail or on none.
///
/// # Safety
/// As for [`Fabric::register`].
pub(super) unsafe fn register_on_all(
    rails: &mut [impl Fabric],
    (address, len): (usize, usize),
    kind: MemoryKind,
    rights: Rights,
) -> Result<Registrations> {
    let mut registrations = Registrations::new();
    for rail in 0..rails.len() {
        // SAFETY: the caller's promise.
        match unsafe { rails[rail].register(address, len, kind, rights) } {
            Ok(registration) => registrations.push(registration),
            Err(error) => {
                deregister_from_all(rails, registrations);
                return Err(error);
            }
        }
    }
    Ok(registrations)
}

/// Closed endpoints have left `rails`, and took their registrations with them.
fn deregister_from_all(rails: &mut [impl Fabric], registrations: Registrations) {
    for (rail, registration) in rails.iter_mut().zip(registrations) {
        if let Err(error) = rail.deregister(registration) {
            log::warn!("{error}");
        }
    }
}

impl Registry {
    pub fn registrations(&self) -> usize {
        self.shared.len()
    }

    /// The memory of a span that is not empty, and is held or was just checked.
    #[inline(always)]
    pub fn of(&self, span: Span) -> &Memory {
        &self.memories[Id::from_bits(span.memory)]
    }

    /// The bytes of a send's span, unless they are device memory.
    #[inline(always)]
    pub fn read(&self, span: Span) -> Option<&[u8]> {
        if span.len == 0 {
            return Some(&[]);
        }
        let start = std::ptr::with_exposed_provenance(span.address);
        // SAFETY: `check` found the span inside this host memory, which is still registered,
        // and nothing writes to the source of a send that has not completed.
        let bytes = || unsafe { std::slice::from_raw_parts(start, span.len) };
        self.of(span).is_host().then(bytes)
    }

    /// Every address that the protocol sees has passed through here.
    #[inline(always)]
    pub fn check(&self, range: Range, wanted: Access) -> Result<Span> {
        let Range { address, len, .. } = range;
        if len == 0 {
            return Ok(Span::EMPTY);
        }
        let found = range
            .memory
            .and_then(|id| Some((id, self.memories.get(id)?)));
        let Some((id, Memory { key, .. })) = found.filter(|(_, memory)| !memory.retired) else {
            return Err(invalid("the buffer's memory is not registered any more"));
        };
        if len > key.len || address.wrapping_sub(key.address) > key.len - len {
            return Err(invalid("the buffer reaches outside its registration"));
        }
        if wanted == Access::SendAndReceive && key.access == Access::Send {
            return Err(invalid(
                "the buffer's memory is registered for sending only",
            ));
        }
        let memory = id.to_bits();
        Ok(Span {
            memory,
            address,
            len,
        })
    }

    #[inline(always)]
    pub fn hold(&mut self, span: Span) {
        if span.len > 0 {
            self.memories[Id::from_bits(span.memory)].uses += 1;
        }
    }

    #[inline(always)]
    pub fn release(&mut self, rails: &mut [impl Fabric], span: Span) {
        if span.len > 0 {
            let id = Id::from_bits(span.memory);
            let memory = &mut self.memories[id];
            memory.uses -= 1;
            if memory.retired && memory.uses == 0 {
                self.remove(rails, id);
            }
        }
    }

    fn remove(&mut self, rails: &mut [impl Fabric], id: MemoryId) {
        let Some(memory) = self.memories.remove(id) else {
            return;
        };
        if let Some((_, users)) = self.shared.get_mut(&memory.key) {
            *users -= 1;
            if *users == 0 {
                self.shared.remove(&memory.key);
                deregister_from_all(rails, memory.registrations);
            }
        }
    }

    /// Gives up the allocations, because an endpoint that failed to close may write to them.
    pub fn leak(&mut self) {
        for memory in self.memories.values_mut() {
            std::mem::forget(std::mem::take(&mut memory.storage));
        }
    }
}

impl<F: Fabric> Core<F> {
    /// Registers memory. An empty range needs no registration and gets none.
    ///
    /// # Safety
    /// The range must be memory of this kind, and stay so while [`Core::is_registered`].
    pub unsafe fn register(
        &mut self,
        address: usize,
        len: usize,
        kind: MemoryKind,
        access: Access,
    ) -> Result<Option<MemoryId>> {
        self.protocol.check_open()?;
        let capabilities = &self.resources.capabilities;
        let (supported, shared_kind) = match kind {
            MemoryKind::Host => (true, kind),
            MemoryKind::Cuda => (capabilities.cuda, kind),
            // Each export of the same memory has a descriptor of its own.
            MemoryKind::DmaBuf { offset, .. } => {
                (capabilities.dmabuf, MemoryKind::DmaBuf { fd: -1, offset })
            }
        };
        if len == 0 {
            return Ok(None);
        } else if address == 0 || address.checked_add(len).is_none() {
            return Err(invalid(format!(
                "{len} bytes at {address:#x} are not memory"
            )));
        } else if !supported {
            return Err(invalid(format!(
                "provider `{}` cannot register {kind:?} memory here: use host memory",
                capabilities.provider
            )));
        }
        let key = Key {
            address,
            len,
            kind: shared_kind,
            access,
        };
        let (rails, registry) = (&mut self.resources.rails, &mut self.resources.memory);
        let registrations = match registry.shared.get(&key) {
            Some((registrations, _)) => registrations.clone(),
            // SAFETY: each user of the registration keeps the range valid while it uses it.
            None => unsafe { register_on_all(rails, (address, len), kind, access.into()) }?,
        };
        let shared = registry.shared.entry(key);
        shared.or_insert_with(|| (registrations.clone(), 0)).1 += 1;
        Ok(Some(registry.memories.insert(Memory {
            key,
            registrations,
            uses: 0,
            retired: false,
            storage: Vec::new(),
        })))
    }

    /// Registers a vector's bytes and keeps them alive for as long as the registration.
    /// On failure, `bytes` is left as it was.
    pub fn adopt(&mut self, bytes: &mut Vec<u8>) -> Result<Range> {
        let (address, len) = (bytes.as_mut_ptr().expose_provenance(), bytes.len());
        // SAFETY: the registry takes the allocation just below.
        let memory =
            unsafe { self.register(address, len, MemoryKind::Host, Access::SendAndReceive) }?;
        match memory {
            Some(id) => self.resources.memory.memories[id].storage = std::mem::take(bytes),
            None => bytes.clear(),
        }
        Ok(Range {
            memory,
            address,
            len,
        })
    }

    /// Allows no new request on the memory, and deregisters it when the last has ended.
    pub fn retire(&mut self, id: MemoryId) {
        let registry = &mut self.resources.memory;
        let memory = &mut registry.memories[id];
        memory.retired = true;
        if memory.uses == 0 {
            registry.remove(&mut self.resources.rails, id);
        }
    }

    /// False once retired memory is out of the network's reach.
    pub fn is_registered(&self, id: MemoryId) -> bool {
        self.resources.memory.memories.get(id).is_some()
    }
}
