//! The names by which the parts of an engine refer to peers and channels, and their lifetime.

use super::table::Id;

pub(crate) enum PeerKey {}
pub(crate) enum SenderKey {}
pub(crate) enum ReceiverKey {}
pub(crate) enum ListenerKey {}

pub(crate) type PeerId = Id<PeerKey>;

/// One end of a channel: its peer, and its entry among that peer's channels.
pub(crate) struct ChannelId<K> {
    pub peer: PeerId,
    pub entry: Id<K>,
}

pub(crate) type SenderId = ChannelId<SenderKey>;
pub(crate) type ReceiverId = ChannelId<ReceiverKey>;

impl<K> Clone for ChannelId<K> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K> Copy for ChannelId<K> {}

impl<K> PartialEq for ChannelId<K> {
    fn eq(&self, other: &Self) -> bool {
        (self.peer, self.entry) == (other.peer, other.entry)
    }
}

impl<K> Eq for ChannelId<K> {}

impl<K> std::hash::Hash for ChannelId<K> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        (self.peer, self.entry).hash(state);
    }
}

impl<K> std::fmt::Debug for ChannelId<K> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "channel {:?} of peer {:?}", self.entry, self.peer)
    }
}

/// Either end of a channel, by indices alone, so that comparing two takes one instruction. There is
/// no generation, so the indices may name a later channel by now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct AnyChannel(u64);

impl AnyChannel {
    pub const NONE: Self = Self(u64::MAX);
    const RECEIVES: u64 = 1 << 63;

    pub fn sender(id: SenderId) -> Self {
        Self(u64::from(id.peer.index()) << 32 | u64::from(id.entry.index()))
    }

    pub fn receiver(id: ReceiverId) -> Self {
        Self(Self::RECEIVES | u64::from(id.peer.index()) << 32 | u64::from(id.entry.index()))
    }

    pub fn receives(self) -> bool {
        self.0 & Self::RECEIVES != 0
    }

    pub fn peer_index(self) -> u32 {
        ((self.0 & !Self::RECEIVES) >> 32) as u32
    }

    pub fn entry_index(self) -> u32 {
        self.0 as u32
    }
}

/// Where a caller can wait for a change.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Sender(SenderId),
    Receiver(ReceiverId),
    Listener(Id<ListenerKey>),
    /// The engine itself, which owns the flushes.
    Engine,
}

/// Who still has an interest in a channel, and how near the channel is to being freed.
#[derive(Default)]
pub(crate) struct Life {
    /// How many sleeping callers and abandoned buffers follow the channel. While there are any,
    /// each change of the channel is reported in a [`Notice`](super::Notice).
    pub followers: usize,
    /// Whether the channel has been counted as settled.
    pub(super) has_settled: bool,
    /// Whether the caller has let go of the channel, and of its requests.
    pub(super) is_forgotten: bool,
}
