//! Keeps the wakers of callers that sleep, and does the work that a change of a channel brings.

use std::sync::Arc;
use std::task::Waker;

use super::core::Core;
use super::route::Peers;
use super::watchers::{Subject, Until, Watcher};
use crate::fabric::Fabric;
use crate::protocol::{Life, Notice, Place, Request};

/// The [`Life`] of the channel at `place`. `None` if that channel has been freed, or if the place
/// is not a channel.
fn life(peers: &mut Peers, place: Place) -> Option<&mut Life> {
    Some(match place {
        Place::Sender(id) => {
            let senders = &mut peers.table.get_mut(id.peer)?.channels.senders;
            &mut senders.get_mut(id.entry)?.life
        }
        Place::Receiver(id) => {
            let receivers = &mut peers.table.get_mut(id.peer)?.channels.receivers;
            &mut receivers.get_mut(id.entry)?.life
        }
        Place::Listener(_) | Place::Engine => return None,
    })
}

impl<F: Fabric> Core<F> {
    /// Keeps `waker` until the wait is over, or gives it back if the wait is over already.
    pub(super) fn watch(
        &mut self,
        (place, until): Subject,
        ticket: u64,
        waker: Waker,
    ) -> Option<Waker> {
        if let (Place::Receiver(id), Until::Ready) = (place, until) {
            // The first probe makes the sender announce its messages.
            drop(self.probe(id));
        }
        let request = match until {
            Until::Ended(address) | Until::Settled(address) => self.share_request(place, address),
            Until::Ready | Until::Changed => None,
        };
        let watcher = Watcher {
            ticket,
            waker,
            until,
            request,
        };
        let is_over = match until {
            Until::Changed => self.network.rails.are_closed(),
            _ => watcher.is_over(self.is_ready(place), self.is_peer_lost(place)),
        };
        if is_over {
            return Some(watcher.waker);
        }
        if let Some(life) = life(&mut self.peers, place) {
            life.followers += 1;
        }
        if let (Place::Sender(id), Until::Changed) = (place, until) {
            self.watchers.until_tick.push(id);
        }
        self.watchers
            .by_place
            .entry(place)
            .or_default()
            .push(watcher);
        None
    }

    /// Gives back the waker of a ticket, unless the waker has been woken.
    pub(super) fn unwatch(&mut self, place: Place, ticket: u64) -> Option<Waker> {
        let mut wakers = Vec::new();
        self.take_watchers(place, |it| it.ticket == ticket, &mut wakers);
        wakers.pop()
    }

    fn take_watchers(
        &mut self,
        place: Place,
        picks: impl Fn(&Watcher) -> bool,
        wakers: &mut Vec<Waker>,
    ) {
        let Some(watchers) = self.watchers.by_place.get_mut(&place) else {
            return;
        };
        let before = watchers.len();
        wakers.extend(watchers.extract_if(.., |it| picks(it)).map(|it| it.waker));
        if let Some(life) = life(&mut self.peers, place) {
            life.followers -= before - watchers.len();
        }
        if watchers.is_empty() {
            self.watchers.by_place.remove(&place);
        }
    }

    fn share_request(&self, place: Place, address: usize) -> Option<Arc<Request>> {
        let requests = match place {
            Place::Sender(id) => &self.peers.table[id.peer].channels.senders[id.entry].requests,
            Place::Receiver(id) => &self.peers.table[id.peer].channels.receivers[id.entry].requests,
            Place::Listener(_) | Place::Engine => &self.flushes,
        };
        requests.find(address).map(|(_, request)| request.clone())
    }

    /// Whether [`Until::Ready`] holds.
    fn is_ready(&self, place: Place) -> bool {
        let channels = |peer| self.peers.table.get(peer).map(|it| &it.channels);
        match place {
            Place::Sender(id) => (channels(id.peer).and_then(|it| it.senders.get(id.entry)))
                .is_none_or(|sender| !matches!(sender.is_connected(), Ok(false))),
            Place::Receiver(id) => (channels(id.peer).and_then(|it| it.receivers.get(id.entry)))
                .is_none_or(|receiver| !matches!(receiver.probe(), Ok(None))),
            Place::Listener(id) => {
                !self.common.listeners.is_idle(id) || self.common.check_open().is_err()
            }
            Place::Engine => true,
        }
    }

    /// Whether the peer of a channel is lost or has said goodbye, so that it will never confirm
    /// that it has stopped writing.
    pub(super) fn is_peer_lost(&self, place: Place) -> bool {
        let peer = match place {
            Place::Sender(id) => id.peer,
            Place::Receiver(id) => id.peer,
            Place::Listener(_) | Place::Engine => return false,
        };
        self.peers.table.get(peer).is_none_or(|it| it.is_over())
    }

    /// Notes a change at each sender that is watched [`Until::Changed`], since a tick may end that
    /// wait.
    pub(super) fn note_tick(&mut self) {
        for id in self.watchers.until_tick.drain(..) {
            self.common.note_change(Place::Sender(id));
        }
    }

    /// Notes that a flush may have ended.
    pub(super) fn note_flush(&mut self) {
        if self.watchers.by_place.contains_key(&Place::Engine) {
            self.common.note_change(Place::Engine);
        }
    }

    /// Takes each [`Notice::Changed`] out of the notices. Returns the wakers whose wait is over.
    pub(super) fn follow_changes(&mut self) -> Vec<Waker> {
        let mut wakers = Vec::new();
        let mut position = 0;
        // Following one change may add others.
        while let Some(notice) = self.common.notices.get(position) {
            position += 1;
            let &Notice::Changed(place) = notice else {
                continue;
            };
            if let Place::Receiver(id) = place {
                self.return_abandoned(id);
            }
            self.wake_at(place, &mut wakers);
            if place == Place::Engine && self.common.check_open().is_err() {
                let places = Vec::from_iter(self.watchers.by_place.keys().copied());
                places
                    .into_iter()
                    .for_each(|it| self.wake_at(it, &mut wakers));
            }
        }
        self.common
            .notices
            .retain(|it| !matches!(it, Notice::Changed(_)));
        wakers
    }

    fn wake_at(&mut self, place: Place, wakers: &mut Vec<Waker>) {
        let (is_ready, is_peer_lost) = (self.is_ready(place), self.is_peer_lost(place));
        self.take_watchers(place, |it| it.is_over(is_ready, is_peer_lost), wakers);
    }
}
