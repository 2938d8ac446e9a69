//! All peers of an engine: the handshake with a new peer, and finding the peer of each packet and
//! write.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};

use zerocopy::FromBytes;

use super::common::Common;
use super::frame::{self, Connect};
use super::handle::Handle;
use super::ids::{PeerId, PeerKey, SenderId};
use super::inspection::Departed;
use super::limits::MAX_PEERS;
use super::loss::Loss;
use super::peer::Peer;
use super::table::{Id, Table};
use super::wire::{Address, Header, Hello, Identity, WIRE_VERSION, WriteData, kind};
use crate::error::{Error, ErrorKind, Result};

/// How many freed peers the stats file still lists.
const MOST_DEPARTED: usize = 1024;

pub(crate) struct Peers<R> {
    pub table: Table<Peer<R>, PeerKey>,
    /// The peers that were freed last, if there is a profile.
    pub departed: VecDeque<Departed>,
    /// The newest peer for each engine id. Only handshakes look here.
    of_engine: HashMap<u64, PeerId>,
    last_nonce: u64,
}

impl<R: Default> Peers<R> {
    pub fn new(common: &Common) -> Self {
        Self {
            table: Table::default(),
            departed: VecDeque::new(),
            of_engine: HashMap::new(),
            // Halved so that nonces never wrap, nor reach 0.
            last_nonce: common.local.seed / 2,
        }
    }

    fn usable(&self, engine: u64) -> Option<&Peer<R>> {
        let peer = self.table.get(*self.of_engine.get(&engine)?)?;
        peer.is_usable().then_some(peer)
    }

    fn add(
        &mut self,
        peer: (u64, Identity, Address),
        reply_to: u64,
        common: &mut Common,
    ) -> Result<PeerId> {
        if self.table.len() >= MAX_PEERS {
            let message = format!("an engine can have at most {MAX_PEERS} peers: use several");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        self.last_nonce += 1;
        let id = (self.table).insert_with(|id| Peer::new((id, self.last_nonce), peer, common));
        self.of_engine.insert(peer.0, id);
        self.table[id].queue_hello(reply_to);
        common.peers = self.table.len();
        Ok(id)
    }

    /// Frees a peer that [is finished](Peer::is_finished).
    pub fn remove(&mut self, id: PeerId, common: &mut Common) {
        if let Some(peer) = self.table.get(id).filter(|_| common.profile.is_some()) {
            self.departed.truncate(MOST_DEPARTED - 1);
            self.departed.push_front(Departed {
                identity: *peer.identity(),
                sent: peer.channels.ended.0,
                received: peer.channels.ended.1,
            });
        }
        if let Some(peer) = self.table.remove(id)
            && self.of_engine.get(&peer.engine()) == Some(&id)
        {
            self.of_engine.remove(&peer.engine());
        }
        common.peers = self.table.len();
        if common.unconfirmed.len() > 2 * common.peers {
            (common.unconfirmed).retain(|&id| self.table.get(id).is_some());
        }
    }

    pub fn connect(&mut self, handle: &Handle, common: &mut Common) -> Result<SenderId> {
        common.check_open()?;
        handle.check_provider(&common.local.provider)?;
        let Handle(fields) = handle;
        let engine = fields.engine.get();
        let peer = match self.usable(engine) {
            Some(peer) => peer.id(),
            None => self.add((engine, fields.identity, fields.address), 0, common)?,
        };
        let (peer, limit) = (&mut self.table[peer], common.local.eager_max_size);
        let id = peer.channels.add_sender(peer.id(), limit);
        let connect = Connect {
            nonce: fields.nonce,
            sender: id.entry.to_bits().into(),
            limit: (limit as u32).into(),
        };
        (peer.outbox).push(frame::kind::CONNECT, fields.listener.get(), &connect);
        Ok(id)
    }

    /// Accepts a packet of frames that is the next in its peer's sequence. Returns the peer, and
    /// the frames for the caller to handle.
    #[inline(always)]
    pub fn handle_packet_in_order<'a>(
        &mut self,
        packet: &'a [u8],
        rail: usize,
        common: &Common,
    ) -> Option<(&mut Peer<R>, &'a [u8])> {
        let (header, frames) = Header::ref_from_prefix(packet).ok()?;
        let peer = self.table.at(header.peer.get())?;
        (peer.accept_in_order(header, rail, common)).then_some((peer, frames))
    }

    /// Handles any other packet, whatever its bytes. Returns the peer that sent it, unless the
    /// packet is dropped.
    pub fn handle_other_packet(
        &mut self,
        packet: &[u8],
        rail: usize,
        common: &mut Common,
    ) -> Option<&mut Peer<R>> {
        let parsed = Header::ref_from_prefix(packet).ok();
        let id = (parsed.filter(|(header, _)| header.version == WIRE_VERSION)).and_then(|packet| {
            if packet.0.kind == kind::HELLO {
                return self.handle_hello(packet, common);
            }
            let peer = self.table.at(packet.0.peer.get())?;
            (peer.handle_other_packet(packet, rail, common)).then(|| peer.id())
        });
        if id.is_none() {
            common.count_dropped();
        }
        self.table.get_mut(id?)
    }

    /// When two engines send hellos at once, each takes the other's hello as the answer to its own.
    fn handle_hello(
        &mut self,
        (header, body): (&Header, &[u8]),
        common: &mut Common,
    ) -> Option<PeerId> {
        let hello = Hello::ref_from_bytes(body).ok()?;
        if header.nonce != common.local.engine || !hello.is_valid() {
            return None;
        }
        let (engine, nonce, reply_to) =
            (hello.engine.get(), hello.nonce.get(), hello.reply_to.get());
        let known = (self.usable(engine)).map(|peer| (peer.id(), peer.is_opening(), peer.nonces()));
        let id = match known {
            Some((id, true, (ours, _))) => (reply_to == 0 || reply_to == ours).then_some(id)?,
            // A repeated hello. If it is not itself an answer, our answer may have been lost.
            Some((id, _, (_, theirs))) if nonce == theirs => {
                if reply_to == 0 {
                    self.table[id].queue_hello(nonce);
                }
                return Some(id);
            }
            _ if reply_to != 0 || common.closed.is_some() => return None,
            // Nonces count up, so this is a late hello of an attempt that was given up.
            Some((_, _, (_, theirs))) if nonce < theirs => return None,
            _ => {
                if let Some((old, ..)) = known {
                    self.table[old].lose(Loss::Reconnected, common);
                }
                let peer = (engine, hello.identity, hello.addresses[0]);
                self.add(peer, nonce, common).ok()?
            }
        };
        self.table[id].handle_hello(hello, common);
        Some(id)
    }

    /// Handles a write with CQ data that has landed. Returns the peer to which the write's buffer
    /// was advertised.
    #[inline(always)]
    pub fn handle_write(
        &mut self,
        (data, len): (u32, usize),
        rail: usize,
        common: &mut Common,
    ) -> Option<&mut Peer<R>> {
        let data = WriteData(data);
        let Some(buffer) = common.tokens.find(data.token()) else {
            common.count_dropped();
            return None;
        };
        let peer = &mut self.table[buffer.receiver.peer];
        peer.handle_write(buffer, (data, len), rail, common);
        Some(peer)
    }

    /// A peer whose timers are due. The caller must call its [`Peer::handle_timer`].
    pub fn poll_timer(&mut self, common: &mut Common) -> Option<PeerId> {
        while common.has_due_timer() {
            let Reverse((time, bits)) = common.timers.pop()?;
            let id = Id::from_bits(bits);
            if self
                .table
                .get_mut(id)
                .is_some_and(|peer| peer.take_timer(time))
            {
                return Some(id);
            }
        }
        None
    }
}
