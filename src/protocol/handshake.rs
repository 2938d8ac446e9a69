//! Opening links and channels: hellos, listeners, connect and accept.

use std::collections::VecDeque;

use zerocopy::FromBytes;

use super::Protocol;
use super::frame::{Accept, Connect, Frame, Reason, ToSender};
use super::handle::Handle;
use super::ledger::Host;
use super::limits::{CONTROL_PACKET_SIZE, MAX_BACKLOG, MAX_LINKS, credits_for};
use super::link::{Link, LinkId, State};
use super::receiver::{Receiver, ReceiverId};
use super::sender::{Sender, SenderId};
use super::table::Id;
use super::wire::{Address, Header, Hello, Identity};
use crate::error::{Error, ErrorKind, Result};

pub(crate) type ListenerId = Id<Listener>;

pub(crate) struct Listener {
    nonce: u64,
    /// Channels that are open already, so that neither side waits for the other's calls.
    backlog: VecDeque<ReceiverId>,
}

impl Protocol {
    fn next_nonce(&mut self) -> u64 {
        self.last_nonce += 1;
        self.last_nonce
    }

    /// `nonce` must be random: it keeps the holder of one handle from other listeners.
    pub fn listen(&mut self, nonce: u64) -> Result<(ListenerId, Handle)> {
        self.check_open()?;
        let backlog = VecDeque::new();
        let id = self.listeners.insert(Listener { nonce, backlog });
        Ok((id, Handle::new(&self.local, id.to_bits(), nonce)))
    }

    pub fn accept(&mut self, id: ListenerId) -> Result<Option<ReceiverId>> {
        self.check_open()?;
        Ok(self.listeners[id].backlog.pop_front())
    }

    pub fn close_listener(&mut self, host: &mut impl Host, id: ListenerId) {
        let backlog = self.listeners.remove(id).map(|listener| listener.backlog);
        for receiver in backlog.into_iter().flatten() {
            self.close_receiver(host, receiver);
        }
    }

    pub fn connect(&mut self, host: &impl Host, handle: &Handle) -> Result<SenderId> {
        self.check_open()?;
        handle.check_provider(&self.local.provider)?;
        let Handle(fields) = handle;
        let link = match self.link_to.get(&fields.engine.get()) {
            Some(&link) => link,
            None => {
                let peer = (fields.engine.get(), fields.identity, fields.address);
                self.add_link(host, peer, 0)?
            }
        };
        let limit = self.local.eager_max_size;
        let id = self.senders.insert_with(|id| Sender::new(id, link, limit));
        let connect = Connect {
            nonce: fields.nonce,
            sender: id.to_bits().into(),
            limit: (limit as u32).into(),
        };
        let link = &mut self.links[link];
        link.channels += 1;
        (link.outbox).push(Frame::Connect(fields.listener.get(), connect));
        link.enlist(&mut self.ready);
        Ok(id)
    }

    fn add_link(
        &mut self,
        host: &impl Host,
        peer: (u64, Identity, Address),
        reply_to: u64,
    ) -> Result<LinkId> {
        if self.links.len() >= MAX_LINKS {
            let message = format!("an engine can have at most {MAX_LINKS} peers: use several");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let (nonce, described) = (self.next_nonce(), host.describe(peer.2.bytes()));
        let id = (self.links).insert_with(|id| Link::new(id, nonce, &self.local, peer, &described));
        self.link_to.insert(peer.0, id);
        let link = &mut self.links[id];
        link.queue_hello(&self.local, reply_to);
        link.enlist(&mut self.ready);
        Ok(id)
    }

    /// Returns the link that the hello opened, if it was one to act on.
    ///
    /// When two engines greet each other at once, each takes the other's hello as its answer.
    pub(super) fn handle_hello(
        &mut self,
        host: &mut impl Host,
        header: &Header,
        body: &[u8],
    ) -> Option<LinkId> {
        let hello = Hello::ref_from_bytes(body).ok()?;
        let addresses = hello.addresses.get(..hello.rails.into())?;
        if header.nonce != self.local.engine
            || hello.nonce == 0
            || addresses.is_empty()
            || !addresses.iter().all(Address::is_valid)
            || (hello.packet_size.get() as usize) < CONTROL_PACKET_SIZE
        {
            return None;
        }
        let (engine, reply_to) = (hello.engine.get(), hello.reply_to.get());
        let known = self.link_to.get(&engine).map(|&id| &self.links[id]);
        let id = match known {
            Some(link) if matches!(link.state, State::Opening) => {
                (reply_to == 0 || reply_to == link.nonce).then_some(link.id)?
            }
            // A repeat. If it asks for an answer, ours may have been lost.
            Some(link) if hello.nonce == link.peer_nonce => {
                let id = link.id;
                if reply_to == 0 {
                    self.links[id].queue_hello(&self.local, hello.nonce.get());
                }
                return Some(id);
            }
            _ if reply_to != 0 || self.closed.is_some() => return None,
            // Nonces count up, so this is a late hello of an attempt that was given up.
            Some(link) if hello.nonce.get() < link.peer_nonce => return None,
            _ => {
                if let Some(old) = known {
                    let (id, error) = (old.id, old.lost("it gave us up, and has connected anew"));
                    self.fail_link(host, id, &error);
                }
                let peer = (engine, hello.identity, addresses[0]);
                self.add_link(host, peer, hello.nonce.get()).ok()?
            }
        };
        self.links[id].open(&self.local, hello);
        Some(id)
    }

    pub(super) fn handle_connect(&mut self, link: LinkId, listener: ListenerId, connect: Connect) {
        let sender = connect.sender.get();
        let listener = self.listeners.get_mut(listener);
        let answer = match listener.filter(|l| connect.nonce == l.nonce && self.closed.is_none()) {
            None => {
                self.stats.packets_dropped += 1;
                ToSender::Reject(Reason::plain(Reason::NO_LISTENER))
            }
            Some(listener) if listener.backlog.len() >= MAX_BACKLOG => {
                ToSender::Reject(Reason::plain(Reason::BACKLOG_FULL))
            }
            Some(listener) => {
                let limit = self.local.eager_max_size.min(connect.limit.get() as usize);
                let id = (self.receivers).insert_with(|id| Receiver::new(id, link, sender, limit));
                listener.backlog.push_back(id);
                self.links[link].channels += 1;
                ToSender::Accept(Accept {
                    receiver: id.to_bits().into(),
                    limit: (limit as u32).into(),
                    credits: credits_for(limit).into(),
                })
            }
        };
        self.links[link].outbox.push(Frame::Sender(sender, answer));
    }
}
