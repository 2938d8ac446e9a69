//! Closing a channel, a region or the engine: what starts it, and how long it is worth waiting for.
//! docs/architecture.md has the state diagram.

use super::common::Common;
use super::frame::Reason;
use super::ids::{AnyChannel, PeerId, ReceiverId, SenderId};
use super::peer::Peer;
use super::peers::Peers;
use super::regions::{RegionId, RegionIndex};
use crate::error::{Error, ErrorKind};

/// Whether a close should go on waiting for a peer, and how patiently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    Over,
    /// A peer that still shows signs of life has yet to answer.
    Brief,
    /// Completed sends are not known to have arrived, and nothing has gone wrong. Their peer may
    /// only be paused.
    Patient,
}

fn closed_here() -> Error {
    Error::new(ErrorKind::Closed, "the channel was closed on this side")
}

fn wait_for<R>(peer: &Peer<R>, is_patient: bool, common: &Common) -> Wait {
    match peer.is_talking() {
        true if is_patient => Wait::Patient,
        true if !peer.liveness.is_unresponsive(common.now) => Wait::Brief,
        _ => Wait::Over,
    }
}

/// Starts to close a sender. Returns whether the close is an abort: a request was open, or a
/// channel of the engine has failed or been aborted lately.
pub(crate) fn close_sender<R>(peer: &mut Peer<R>, id: SenderId, common: &mut Common) -> bool {
    (peer.channels).change_sender(
        id.entry,
        &mut peer.outbox,
        common,
        |sender, outbox, common| {
            let is_abort = sender.is_disturbed();
            sender.close(&closed_here(), outbox, common);
            is_abort || common.is_aborting()
        },
    )
}

/// Whether the close of a sender with no open request is the first step of an abort: the caller is
/// closing every channel, and another one has a request open. The walk over the senders is made
/// only where the close would wait patiently, which in a series of closes is rare.
pub(crate) fn begins_abort<R>(peers: &Peers<R>, id: SenderId, common: &Common) -> bool {
    let mut senders = (peers.table.values()).flat_map(|peer| peer.channels.senders.values());
    common.local.caller.closes_all()
        && sender_wait(&peers.table[id.peer], id, false, common) == Wait::Patient
        && (common.posted_buffers > 0 || senders.any(|sender| sender.has_open_request()))
}

pub(crate) fn close_receiver<R>(peer: &mut Peer<R>, id: ReceiverId, common: &mut Common) {
    (peer.channels).change_receiver(
        id.entry,
        &mut peer.outbox,
        common,
        |receiver, outbox, common| {
            receiver.revoke(
                Reason::plain(Reason::CLOSED),
                &closed_here(),
                outbox,
                common,
            );
        },
    );
}

/// Lets a closed sender be freed, with its requests, once it has settled.
pub(crate) fn forget_sender<R>(peer: &mut Peer<R>, id: SenderId, common: &mut Common) {
    (peer.channels).change_sender(id.entry, &mut peer.outbox, common, |sender, _, _| {
        sender.life.is_forgotten = true;
    });
}

pub(crate) fn forget_receiver<R>(peer: &mut Peer<R>, id: ReceiverId, common: &mut Common) {
    (peer.channels).change_receiver(id.entry, &mut peer.outbox, common, |receiver, _, _| {
        receiver.life.is_forgotten = true;
    });
}

/// Whether a closed sender's completed sends could still be lost.
pub(crate) fn is_unconfirmed<R>(peer: &Peer<R>, id: SenderId) -> bool {
    let sender = peer.channels.senders.get(id.entry);
    sender.is_some_and(|sender| sender.awaits_confirmation(&peer.outbox))
}

pub(crate) fn sender_wait<R>(
    peer: &Peer<R>,
    id: SenderId,
    is_abort: bool,
    common: &Common,
) -> Wait {
    match is_unconfirmed(peer, id) {
        true => wait_for(peer, !is_abort && !peer.channels.was_warned_of, common),
        false => Wait::Over,
    }
}

/// Asks one more peer to confirm what it was sent, and returns that peer. A program that closes one
/// sender is likely to close the rest. If all peers are asked at once, those closes need not wait
/// for their peers one after another.
pub(crate) fn ask_next_to_confirm<R>(peers: &mut Peers<R>, common: &mut Common) -> Option<PeerId> {
    let id = common.unconfirmed.pop()?;
    if let Some(peer) = peers.table.get_mut(id) {
        peer.outbox.unlist_unconfirmed();
        if peer.is_open() {
            peer.outbox.request_confirmation();
        }
    }
    Some(id)
}

/// The channels with a request on one region.
#[derive(Default)]
pub(crate) struct Users {
    senders: Vec<SenderId>,
    /// Each receiver, with the number of its buffers in the region.
    receivers: Vec<(ReceiverId, usize)>,
}

impl Users {
    pub fn of<R>(region: RegionId, peers: &mut Peers<R>, common: &Common) -> Self {
        let candidates = common.regions.users(region).map_or_else(
            || Vec::from_iter(peers.table.values().flat_map(all_channels)),
            |listed| listed.to_vec(),
        );
        let (mut users, region) = (Self::default(), RegionIndex::of(region));
        for channel in candidates {
            let Some(peer) = peers.table.at(channel.peer_index()) else {
                continue;
            };
            if channel.receives() {
                let receiver = peer.channels.receivers.at(channel.entry_index());
                let counted = receiver.map(|it| (it.id(), it.buffers_in(region)));
                users
                    .receivers
                    .extend(counted.filter(|&(_, buffers)| buffers > 0));
            } else {
                let sender = peer.channels.senders.at(channel.entry_index());
                (users.senders).extend(sender.filter(|it| it.uses(region)).map(|it| it.id()));
            }
        }
        users
    }

    pub fn peers(&self) -> impl Iterator<Item = PeerId> {
        let senders = self.senders.iter().map(|id| id.peer);
        senders.chain(self.receivers.iter().map(|(id, _)| id.peer))
    }

    /// Whether the region's only uses are advertised buffers, which closing the region's key puts
    /// out of the peers' reach.
    pub fn only_advertise(&self, region: RegionId, common: &Common) -> bool {
        let buffers = self.receivers.iter().map(|&(_, buffers)| buffers);
        buffers.sum::<usize>() == common.regions.uses(region)
    }

    /// Fails the channels, because the memory is about to be freed.
    pub fn abort<R>(&self, peers: &mut Peers<R>, common: &mut Common) {
        let message = "memory was deregistered while a request of the channel used it";
        let error = Error::new(ErrorKind::Closed, message);
        for id in &self.senders {
            let peer = &mut peers.table[id.peer];
            (peer.channels).change_sender(
                id.entry,
                &mut peer.outbox,
                common,
                |it, outbox, common| {
                    it.abort(&error, outbox, common);
                },
            );
            peer.resume_aborts(common);
        }
        for (id, _) in &self.receivers {
            let peer = &mut peers.table[id.peer];
            (peer.channels).change_receiver(
                id.entry,
                &mut peer.outbox,
                common,
                |it, outbox, common| {
                    it.revoke(Reason::plain(Reason::CLOSED), &error, outbox, common);
                },
            );
            peer.resume_aborts(common);
        }
    }

    /// Lets go of the advertised buffers in `region`. Their peers must have been lost or have said
    /// goodbye, and be unable to reach the region.
    pub fn fence<R>(&self, region: RegionId, peers: &mut Peers<R>, common: &mut Common) {
        for (id, _) in &self.receivers {
            let peer = &mut peers.table[id.peer];
            let buffers = (&[id.entry][..], Some(RegionIndex::of(region)));
            peer.channels.fence(buffers, &mut peer.outbox, common);
        }
    }
}

fn all_channels<R>(peer: &Peer<R>) -> impl Iterator<Item = AnyChannel> {
    let senders = peer.channels.senders.values();
    let receivers = peer.channels.receivers.values();
    (senders.map(|it| AnyChannel::sender(it.id())))
        .chain(receivers.map(|it| AnyChannel::receiver(it.id())))
}

/// The closing of the whole engine.
pub(crate) struct Shutdown {
    /// The peers that may yet answer our goodbye. After its answer a peer sends nothing more,
    /// which closing on verbs needs, and nothing that we sent can be lost on tcp.
    awaited: Vec<PeerId>,
    is_abort: bool,
}

impl Shutdown {
    /// Refuses new work, fails every request with `error`, and starts to close every channel.
    pub fn begin<R>(error: &Error, peers: &mut Peers<R>, common: &mut Common) -> Self {
        let error = &common.close(error);
        for peer in peers.table.values_mut() {
            peer.channels.close_all(error, &mut peer.outbox, common);
        }
        let awaited = peers.table.ids();
        let is_abort = common.is_aborting();
        Self { awaited, is_abort }
    }

    /// Tells whether the shutdown should go on waiting. All peers were asked at once, so it is
    /// enough to wait for one of them at a time.
    pub fn wait<R>(&mut self, peers: &Peers<R>, common: &Common) -> Wait {
        while let Some(&id) = self.awaited.last() {
            let wait = peers.table.get(id).map(|peer| {
                let is_orderly = !self.is_abort && !peer.channels.was_warned_of;
                wait_for(peer, is_orderly && has_unconfirmed(peer), common)
            });
            match wait {
                None | Some(Wait::Over) => self.awaited.pop(),
                Some(wait) => return wait,
            };
        }
        Wait::Over
    }

    /// Says goodbye to the peers whose channels have not settled, and warns of what may be lost.
    pub fn give_up<R>(peers: &mut Peers<R>, common: &mut Common) {
        for peer in peers.table.values_mut().filter(|peer| peer.is_open()) {
            if has_unconfirmed(peer) {
                warn_unconfirmed(peer, common);
            }
            peer.channels.say_goodbye(&mut peer.outbox);
        }
    }
}

fn has_unconfirmed<R>(peer: &Peer<R>) -> bool {
    let mut senders = peer.channels.senders.values();
    !peer.outbox.checkpoints.are_all_confirmed()
        && senders.any(|sender| sender.awaits_confirmation(&peer.outbox))
}

/// Warns, once for each peer, that a close has ended without that peer's confirmation.
pub(crate) fn warn_unconfirmed<R>(peer: &mut Peer<R>, common: &mut Common) {
    if !std::mem::replace(&mut peer.channels.was_warned_of, true) {
        let name = &peer.outbox.terms.name;
        let message = format!(
            "completed sends may not have arrived: peer {name} had not confirmed them when this \
             side closed"
        );
        common.warn(&Error::new(ErrorKind::PeerLost, message));
    }
}
