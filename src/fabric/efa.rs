//! Workarounds for the `efa` provider. It runs a protocol of its own in software, which was not
//! written for peers that fail. `efa-direct` has no such protocol, and needs few of them.

use std::collections::HashMap;
use std::ffi::c_int;
use std::net::Ipv6Addr;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::mpsc;
use std::time::Duration;

use super::interface::{Completion, Context, PeerAddress};
use super::sys;
use crate::error::{Error, ErrorKind, Result};

/// The NIC's status for "the destination queue pair does not exist".
pub(super) const NO_SUCH_QUEUE_PAIR: c_int = 9;

/// The length to which the provider's two queues are cut. It registers a packet of 9 KiB for each
/// entry, which at its default lengths comes to 107 MiB.
pub(super) const QUEUE_SIZE: usize = 768;

/// How long a close polls for our last operations to end.
pub(super) const FLUSH_TIME: Duration = Duration::from_millis(250);

/// How long a close waits for `fi_close` of the endpoint.
const CLOSE_TIME: Duration = Duration::from_secs(3);

/// How many more operations may be posted to a peer after one has failed. The provider numbers its
/// messages, and a failed one leaves a gap at which the peer waits for ever. Once 16,384 more are
/// queued behind the gap, the peer's process is aborted.
const POSTS_AFTER_A_GAP: u32 = 4096;

/// An address as the NIC's own id and the queue pair's number. The bytes may be garbage.
pub(super) fn describe(address: &[u8]) -> Option<String> {
    let (nic, rest) = address.split_first_chunk::<16>()?;
    let queue_pair = u16::from_ne_bytes(*rest.first_chunk()?);
    Some(format!("efa://[{}]:{queue_pair}", Ipv6Addr::from(*nic)))
}

/// Our sends, writes and reads that are in the provider's hands.
///
/// The provider gets a ticket in place of each context. Before libfabric 2.4 it reports an error
/// for each failed packet of an operation, and the second error would otherwise end whichever
/// operation has the context by then.
#[derive(Default)]
pub(super) struct Tickets {
    slots: Vec<Slot>,
    free: Vec<usize>,
    losses: HashMap<PeerAddress, Loss>,
}

#[derive(Default)]
struct Slot {
    generation: u32,
    holder: Option<(NonNull<Context>, PeerAddress)>,
}

// SAFETY: the contexts are only handed back, never dereferenced.
unsafe impl Send for Tickets {}

/// A peer to which an operation has failed.
#[derive(Default)]
struct Loss {
    is_gone: bool,
    posts_since: u32,
}

/// Contexts are aligned, so this bit tells a ticket from the context of a receive.
const TICKET_MARK: NonZeroUsize = NonZeroUsize::MIN;

impl Tickets {
    /// Gives what the provider should get as the context of an operation on `peer`.
    pub fn issue(
        &mut self,
        context: NonNull<Context>,
        peer: PeerAddress,
    ) -> Result<NonNull<Context>> {
        if let Some(loss) = self.losses.get_mut(&peer).filter(|loss| !loss.is_gone) {
            if loss.posts_since == POSTS_AFTER_A_GAP {
                let message = "an earlier transfer to this endpoint failed, after which efa \
                               delivers no message to it. Open a new engine or communicator";
                return Err(Error::new(ErrorKind::PeerLost, message));
            }
            loss.posts_since += 1;
        }
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() - 1
        });
        let slot = &mut self.slots[index];
        slot.holder = Some((context, peer));
        let ticket = TICKET_MARK | index << 1 | (slot.generation as usize) << 32;
        Ok(NonNull::dangling().with_addr(ticket))
    }

    /// Ends a ticket, and gives its context and its peer. `None` if the ticket had ended before.
    pub fn redeem(&mut self, ticket: NonNull<Context>) -> Option<(NonNull<Context>, PeerAddress)> {
        let ticket = ticket.addr().get();
        let (index, generation) = (ticket as u32 as usize >> 1, (ticket >> 32) as u32);
        let slot = self.slots.get_mut(index)?;
        let holder = slot.holder.take_if(|_| slot.generation == generation)?;
        slot.generation = generation.wrapping_add(1);
        self.free.push(index);
        Some(holder)
    }

    /// Replaces the ticket in a completion by its context. Returns false for a repeated completion,
    /// which must be ignored.
    #[inline]
    pub fn translate(&mut self, completion: &mut Completion) -> bool {
        let (context, peer_gone) = match completion {
            Completion::Done { context, .. } => (context, None),
            Completion::Failed {
                context: Some(context),
                peer_gone,
                ..
            } => (context, Some(*peer_gone)),
            _ => return true,
        };
        if context.addr().get() & TICKET_MARK.get() != 0 {
            let Some((original, peer)) = self.redeem(*context) else {
                return false;
            };
            *context = original;
            if let Some(is_gone) = peer_gone {
                self.losses.entry(peer).or_default().is_gone |= is_gone;
            }
        }
        true
    }

    /// Whether the provider may still be sending something of ours. What it holds for a peer
    /// that is gone either fails at once, or was never started.
    pub fn any_under_way(&self) -> bool {
        let mut peers = self.slots.iter().filter_map(|slot| Some(slot.holder?.1));
        peers.any(|peer| !self.losses.get(&peer).is_some_and(|loss| loss.is_gone))
    }
}

/// `fi_close` of an endpoint, in bounded time. The call resends the provider's own packets, which
/// we cannot see, for as long as a frozen peer has no receive for them. The call is then left
/// running on a thread of its own, and the result is `-FI_ETIMEDOUT`.
///
/// # Safety
/// The endpoint is open, and no other call is made on its domain unless this one succeeds.
pub(super) unsafe fn close_endpoint(endpoint: *mut sys::fid) -> c_int {
    let address = endpoint.expose_provenance();
    // SAFETY: the caller's promise. The closure runs only once: on the new thread, or else here.
    let close = move || unsafe { sys::fi_close(std::ptr::with_exposed_provenance_mut(address)) };
    let (sender, receiver) = mpsc::channel();
    let Ok(thread) = crate::thread::spawn("fabwire-close", move || sender.send(close())) else {
        return close();
    };
    let Ok(result) = receiver.recv_timeout(CLOSE_TIME) else {
        return -libc::ETIMEDOUT;
    };
    thread.join().map_or(-libc::EIO, |_| result)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: PeerAddress = PeerAddress(3);

    fn failure(ticket: NonNull<Context>, peer_gone: bool) -> Completion {
        Completion::Failed {
            context: Some(ticket),
            error: Error::new(ErrorKind::PeerLost, "a transfer failed"),
            peer_gone,
        }
    }

    #[test]
    fn a_repeated_error_does_not_end_the_next_user_of_its_context() {
        let (mut tickets, mut storage) = (Tickets::default(), Context::default());
        let context = NonNull::from(&mut storage);
        let first = tickets.issue(context, PEER).unwrap();
        let mut reported = failure(first, true);
        assert!(tickets.translate(&mut reported));
        assert!(matches!(reported, Completion::Failed { context: Some(c), .. } if c == context));

        let second = tickets.issue(context, PeerAddress(4)).unwrap();
        assert!(!tickets.translate(&mut failure(first, true)));
        assert!(tickets.any_under_way());
        for posted in [second, context] {
            let mut done = Completion::Done {
                context: posted,
                len: 0,
            };
            assert!(tickets.translate(&mut done));
            assert!(matches!(done, Completion::Done { context: c, .. } if c == context));
        }
        assert!(!tickets.any_under_way());
    }

    #[test]
    fn a_close_waits_for_a_silent_peer_but_not_for_one_that_is_gone() {
        for peer_gone in [false, true] {
            let mut tickets = Tickets::default();
            let [failing, _] = [(); 2].map(|()| tickets.issue(NonNull::dangling(), PEER).unwrap());
            tickets.translate(&mut failure(failing, peer_gone));
            assert_eq!(tickets.any_under_way(), !peer_gone);
        }
    }

    #[test]
    fn a_peer_that_waits_at_a_gap_is_not_flooded() {
        let mut tickets = Tickets::default();
        let lost = tickets.issue(NonNull::dangling(), PEER).unwrap();
        tickets.translate(&mut failure(lost, false));
        let posts = std::iter::from_fn(|| tickets.issue(NonNull::dangling(), PEER).ok());
        assert_eq!(posts.take(16384).count(), POSTS_AFTER_A_GAP as usize);
        assert!(tickets.issue(NonNull::dangling(), PeerAddress(4)).is_ok());
    }
}
