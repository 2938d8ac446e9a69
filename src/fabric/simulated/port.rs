//! The provider's side of one endpoint: its tables and queues, and the rules on their use.
//!
//! A broken rule is a panic. Real providers tolerate some of them, or crash only now and then.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::ptr::{self, NonNull};

use crate::error::{Error, ErrorKind};
use crate::fabric::{Completion, Context, Local, PeerAddress, Remote, Rights};

/// What the provider leaves in a context that it owns.
const SCRIBBLE: [usize; 8] = [0x5c21_bb1e; 8];

/// What an endpoint has been asked to do, and what it holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub packets: usize,
    pub writes: usize,
    pub written_bytes: usize,
    /// Writes to its own address.
    pub loopback_writes: usize,
    pub reads: usize,
    pub registrations_made: usize,
    pub registrations: usize,
    pub peers: usize,
    pub longest_receive: usize,
}

pub(super) struct Region {
    pub range: Range<usize>,
    /// Where the NIC finds the range's first byte.
    pub backing: usize,
    pub remote_base: u64,
    pub key: u64,
    pub rights: Rights,
}

/// An operation whose completion has not been polled.
struct Outstanding {
    peer: Option<PeerAddress>,
    regions: Vec<usize>,
}

pub(super) struct Receive {
    pub context: usize,
    pub address: usize,
    pub len: usize,
}

#[derive(Default)]
pub(super) struct Port {
    pub host: usize,
    pub closed: bool,
    /// Whether every send, write and read comes back with `Later`.
    pub muted: bool,
    /// By descriptor. Descriptors and keys are never reused, so a stale one is always caught.
    pub regions: BTreeMap<usize, Region>,
    /// The port that each entry names, and how often it was inserted. Entries are reused.
    peers: Vec<(usize, usize)>,
    /// By the address of the context.
    outstanding: BTreeMap<usize, Outstanding>,
    pub receives: VecDeque<Receive>,
    pub completions: VecDeque<Completion>,
    pub usage: Usage,
}

fn pointer(context: usize) -> NonNull<Context> {
    NonNull::new(ptr::with_exposed_provenance_mut(context)).expect("contexts are not null")
}

pub(super) fn simulated_error(what: &str) -> Error {
    Error::new(ErrorKind::System, format!("simulated failure of {what}"))
}

impl Port {
    pub fn insert(&mut self, port: usize) -> PeerAddress {
        let free = self.peers.iter().position(|&(_, count)| count == 0);
        let index = self.entry_for(port).or(free).unwrap_or_else(|| {
            self.peers.push((port, 0));
            self.peers.len() - 1
        });
        self.peers[index] = (port, self.peers[index].1 + 1);
        PeerAddress(index as u64)
    }

    pub fn entry_for(&self, port: usize) -> Option<usize> {
        (self.peers.iter()).position(|&(other, count)| other == port && count > 0)
    }

    pub fn remove(&mut self, peer: PeerAddress) {
        self.resolve(peer);
        let count = &mut self.peers[peer.0 as usize].1;
        *count -= 1;
        let used = self.outstanding.values().any(|o| o.peer == Some(peer));
        assert!(*count > 0 || !used, "{peer:?} removed under an operation");
    }

    pub fn resolve(&self, peer: PeerAddress) -> usize {
        match self.peers.get(peer.0 as usize) {
            Some(&(port, 1..)) => port,
            _ => panic!("{peer:?} is not in the address vector"),
        }
    }

    pub fn peer_count(&self) -> usize {
        self.peers.iter().filter(|&&(_, count)| count > 0).count()
    }

    /// Lets the operations to this port do without their registrations, because the port is gone.
    pub fn write_off(&mut self, port: usize) {
        let peer = self.entry_for(port).map(|index| PeerAddress(index as u64));
        let operations = self.outstanding.values_mut();
        (operations.filter(|o| peer.is_some() && o.peer == peer)).for_each(|o| o.regions.clear());
    }

    /// How many sends, writes and reads have not been polled.
    pub fn transmitting(&self) -> usize {
        self.outstanding
            .values()
            .filter(|it| it.peer.is_some())
            .count()
    }

    /// Ends a registration, and returns its range as the NIC knew it.
    pub fn deregister(&mut self, descriptor: usize) -> Range<usize> {
        let region = self.regions.remove(&descriptor);
        let region = region.expect("deregistered twice, or on another rail");
        let used = (self.outstanding.values()).any(|o| o.regions.contains(&descriptor));
        assert!(!used, "deregistered under a posted operation");
        region.backing..region.backing + region.range.len()
    }

    /// Where the NIC finds a local range that it is to read or to write.
    pub fn locate(&self, local: Local, written: bool) -> usize {
        assert!(local.len > 0, "an empty buffer was posted");
        let Some(region) = self.regions.get(&local.descriptor.0) else {
            panic!("{local:?} has no live descriptor of this endpoint");
        };
        let Range { start, end } = region.range;
        let covered = start <= local.address && local.address + local.len <= end;
        assert!(covered, "{local:?} is outside its registration");
        let allowed = !written || matches!(region.rights, Rights::Local | Rights::Target);
        assert!(allowed, "{local:?} is registered for sending only");
        region.backing + (local.address - start)
    }

    /// Where the NIC finds what a peer names, if the peer may reach it.
    pub fn locate_remote(&self, remote: Remote, len: usize, written: bool) -> Option<usize> {
        let region = self.regions.values().find(|r| r.key == remote.key)?;
        let offset = remote.address.checked_sub(region.remote_base)? as usize;
        let covered = offset.checked_add(len)? <= region.range.len();
        let allowed = region.rights == Rights::Target
            || (!written && region.rights == Rights::ReadableSource);
        (covered && allowed).then(|| region.backing + offset)
    }

    /// Takes a context over, and returns its address.
    ///
    /// # Safety
    /// The context must stay valid until its completion is polled or the port is closed.
    pub unsafe fn claim(
        &mut self,
        context: NonNull<Context>,
        peer: Option<PeerAddress>,
        buffers: &[Local],
    ) -> usize {
        let address = context.as_ptr().expose_provenance();
        let regions = buffers.iter().map(|local| local.descriptor.0).collect();
        let earlier = (self.outstanding).insert(address, Outstanding { peer, regions });
        assert!(earlier.is_none(), "a context was posted twice");
        // SAFETY: the caller's contract.
        unsafe { context.write(Context(SCRIBBLE)) };
        address
    }

    fn give_back(&mut self, context: usize) {
        assert!(self.outstanding.remove(&context).is_some());
        // SAFETY: the context was claimed, and this is its completion or the close.
        let Context(words) = unsafe { pointer(context).read() };
        assert!(words == SCRIBBLE, "a posted context was touched or freed");
    }

    pub fn complete(&mut self, context: usize, len: usize) {
        let context = pointer(context);
        (self.completions).push_back(Completion::Done { context, len });
    }

    pub fn fail(&mut self, context: Option<usize>, what: &str) {
        self.fail_for(context, what, false);
    }

    pub fn fail_for(&mut self, context: Option<usize>, what: &str, peer_gone: bool) {
        let (context, error) = (context.map(pointer), simulated_error(what));
        (self.completions).push_back(Completion::Failed {
            context,
            error,
            peer_gone,
        });
    }

    pub fn announce_write(&mut self, data: u32, len: usize, consumed: Option<Receive>) {
        self.completions.push_back(Completion::Written {
            data,
            len,
            consumed: consumed.map(|receive| pointer(receive.context)),
        });
    }

    pub fn next_completion(&mut self) -> Option<Completion> {
        let completion = self.completions.pop_front()?;
        let context = match completion {
            Completion::Done { context, .. } => Some(context),
            Completion::Written { consumed, .. } => consumed,
            Completion::Failed { context, .. } => context,
        };
        if let Some(context) = context {
            self.give_back(context.addr().get());
        }
        Some(completion)
    }

    pub fn close(&mut self) {
        while let Some((&context, _)) = self.outstanding.first_key_value() {
            self.give_back(context);
        }
        *self = Self {
            host: self.host,
            closed: true,
            usage: self.usage,
            ..Self::default()
        };
    }
}
