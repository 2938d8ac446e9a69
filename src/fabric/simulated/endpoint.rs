//! The [`Fabric`] that the engine sees. It checks every argument, then queues the work.

use std::ptr::NonNull;

use parking_lot::MutexGuard;

use super::port::{Port, Receive, Region, simulated_error};
use super::profile::{DeadPeer, Fault};
use super::transfer::{Fate, Kind, Piece, Transfer};
use super::{Network, State};
use crate::error::Result;
use crate::fabric::{
    Capabilities, Completion, Context, Descriptor, Fabric, Found, Local, MemoryKind, Operation,
    PeerAddress, Posted, Registration, Remote, Rights, Signal, Suspect,
};

/// Fills an address after the number of its port.
const ADDRESS_FILLER: u8 = 0xad;

pub(crate) struct Simulated {
    network: Network,
    port: usize,
    capabilities: Capabilities,
    address: Vec<u8>,
    closed: bool,
    /// What the last read of the completion queue gave.
    batch: Vec<Option<Completion>>,
}

fn address_of(port: usize, len: usize) -> Vec<u8> {
    let mut address = (port as u32).to_le_bytes().to_vec();
    address.resize(len, ADDRESS_FILLER);
    address
}

impl Simulated {
    /// Opens an endpoint on a host. Hosts are numbered as the test likes.
    pub fn open(network: &Network, host: usize) -> Self {
        let mut state = network.state();
        let (index, mut port) = (state.ports.len(), Port::default());
        port.host = host;
        state.ports.push(port);
        Self {
            network: network.clone(),
            port: index,
            capabilities: state.profile.capabilities.clone(),
            address: address_of(index, state.profile.address_len),
            closed: false,
            batch: Vec::new(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        let state = self.network.state();
        assert!(!state.ports[self.port].closed, "a call after the close");
        state
    }

    fn port_at(&self, address: &[u8]) -> Option<usize> {
        let port = u32::from_le_bytes(*address.first_chunk()?) as usize;
        let exists = port < self.network.state().ports.len();
        (exists && address == address_of(port, self.address.len())).then_some(port)
    }
}

impl Fabric for Simulated {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn address(&self) -> &[u8] {
        &self.address
    }

    fn describe(&self, address: &[u8]) -> String {
        (self.port_at(address)).map_or("nowhere".into(), |port| format!("sim://{port}"))
    }

    fn insert(&mut self, address: &[u8]) -> Result<PeerAddress> {
        let peer = self.port_at(address);
        let peer = peer.ok_or_else(|| simulated_error("an unknown address"))?;
        Ok(self.state().ports[self.port].insert(peer))
    }

    fn remove(&mut self, peer: PeerAddress) -> Result<()> {
        self.state().ports[self.port].remove(peer);
        Ok(())
    }

    fn is_gone(&mut self, suspect: Suspect) -> bool {
        let mut state = self.state();
        let peer = state.ports[self.port].resolve(suspect.address);
        let host = state.ports[peer].host;
        if state.firewalls.contains(&(self.port, peer)) {
            return self.capabilities.probe_can_lie && suspect.refusing_for.is_some();
        }
        let gone = state.profile.detects_death
            && (suspect.refusing_for.is_some() || suspect.local_pid.is_some())
            && state.ports[peer].closed
            && !(state.transfers.iter()).any(|t| t.from == peer)
            && state.rng.bool();
        // What was posted to such a peer touches no memory again, though it may never complete.
        if gone {
            state.write_off(self.port, host);
        }
        gone
    }

    unsafe fn register(
        &mut self,
        address: usize,
        len: usize,
        kind: MemoryKind,
        rights: Rights,
    ) -> Result<Registration> {
        assert!(len > 0 && address != 0, "an empty range was registered");
        let mut state = self.state();
        let aperture = state.apertures.iter().find(|a| a.view.contains(&address));
        let backing = aperture.map(|a| {
            assert!(address + len <= a.view.end, "registered past the end");
            a.backing + (address - a.view.start)
        });
        let fits = match kind {
            MemoryKind::Host => backing.is_none(),
            MemoryKind::Cuda => backing.is_some() && self.capabilities.cuda,
            MemoryKind::DmaBuf { .. } => backing.is_some() && self.capabilities.dmabuf,
        };
        assert!(fits, "registered as {kind:?}, which it is not or cannot be");
        if state.strikes(self.port, Fault::FailedRegistration) {
            return Err(simulated_error("a registration"));
        }
        state.last_descriptor += 1;
        let registration = Registration {
            handle: state.last_descriptor,
            descriptor: Descriptor(state.last_descriptor),
            key: state.rng.u64(..),
            remote_base: if state.profile.offsets {
                0
            } else {
                address as u64
            },
        };
        let region = Region {
            range: address..address + len,
            backing: backing.unwrap_or(address),
            remote_base: registration.remote_base,
            key: registration.key,
            rights,
        };
        let port = &mut state.ports[self.port];
        port.regions.insert(registration.handle, region);
        port.usage.registrations_made += 1;
        Ok(registration)
    }

    fn deregister(&mut self, registration: Registration) -> Result<()> {
        let mut state = self.state();
        let range = state.ports[self.port].deregister(registration.handle);
        let is_fenced = |it: &&mut Transfer| {
            let is_write_to_here = matches!(it.kind, Kind::Write(_)) && it.to == self.port;
            self.capabilities.deregistration_fences && is_write_to_here && it.touches(&range)
        };
        state
            .transfers
            .iter_mut()
            .filter(is_fenced)
            .for_each(Transfer::refuse);
        Ok(())
    }

    unsafe fn post(&mut self, operation: Operation<'_>) -> Result<Posted> {
        let mut state = self.state();
        let (from, limits) = (self.port, &self.capabilities);
        let mut order = Order::default();
        let (peer, kind) = match operation {
            Operation::Receive { buffer, context } => {
                // SAFETY: the caller's contract.
                return Ok(unsafe { state.post_receive(from, buffer, context) });
            }
            Operation::Send {
                to,
                packet,
                payload,
                context,
            } => {
                let len = packet.len + payload.map_or(0, |it| it.len);
                assert!(len <= limits.packet_size, "a send is too long");
                let is_on_device = |it: Local| state.ports[from].locate(it, false) != it.address;
                let is_allowed = payload.is_none_or(|payload| match is_on_device(payload) {
                    true => limits.sends_device_payloads,
                    false => limits.sends_host_payloads,
                });
                assert!(
                    is_allowed && !is_on_device(packet),
                    "a send has parts that it must not"
                );
                order.context = Some(context);
                order.parts = [packet]
                    .into_iter()
                    .chain(payload)
                    .map(|it| (it, None))
                    .collect();
                (to, Kind::Packet)
            }
            Operation::Inject { to, packet } => {
                order.injected = Some((packet, None));
                (to, Kind::Packet)
            }
            Operation::Write {
                to,
                parts,
                signal,
                context,
            } => {
                let len: usize = parts.iter().map(|(local, _)| local.len).sum();
                assert!(len <= limits.max_write_size, "a write is too long");
                let gathers = (1..=limits.write_parts).contains(&parts.len());
                assert!(gathers, "a write has {} parts", parts.len());
                order.context = Some(context);
                order.parts = parts.iter().map(|&(l, r)| (l, Some(r))).collect();
                (to, Kind::Write(signal))
            }
            Operation::InjectWrite {
                to,
                bytes,
                target,
                data,
            } => {
                order.injected = Some((bytes, Some(target)));
                (to, Kind::Write(Signal::Data(data)))
            }
            Operation::Read {
                from,
                source,
                into,
                context,
            } => {
                (order.context, order.parts) = (Some(context), vec![(into, Some(source))]);
                (from, Kind::Read)
            }
        };
        let signals = matches!(kind, Kind::Write(Signal::Data(_)));
        assert!(limits.write_data || !signals, "there is no remote CQ data");
        let injected = order.injected.map(|(bytes, _)| bytes.len());
        let fits = injected.is_none_or(|len| (1..=limits.inject_size).contains(&len));
        assert!(fits, "an injection is empty or too long");
        // SAFETY: the caller's contract.
        unsafe { state.post_transfer(from, peer, kind, &order) }
    }

    fn completion(&mut self, index: usize) -> Option<Completion> {
        Some(self.batch[index].take().expect("each is taken once"))
    }

    fn read_queue(&mut self) -> Found {
        assert!(
            self.batch.iter().all(Option::is_none),
            "a completion was never taken"
        );
        let (mut state, mut completions) = (self.state(), Vec::new());
        while state.strikes(self.port, Fault::StrayError) {
            state.ports[self.port].fail(None, "no operation at all");
        }
        while !state.ports[self.port].receives.is_empty()
            && state.strikes(self.port, Fault::FailedReceive)
        {
            let port = &mut state.ports[self.port];
            let context = port.receives.pop_front().map(|receive| receive.context);
            port.fail(context, "a receive");
        }
        state.advance(self.port);
        for _ in 0..state.rng.usize(1..=16) {
            let Some(completion) = state.ports[self.port].next_completion() else {
                break;
            };
            state.changes += 1;
            completions.push(Some(completion));
        }
        drop(state);
        self.batch = completions;
        match self.batch.len() {
            0 => Found::NOTHING,
            count => Found(count as isize),
        }
    }

    fn count_entries(&mut self, _: Found) -> usize {
        self.batch.len()
    }

    fn close(&mut self) -> Result<()> {
        assert!(!self.closed, "closed twice");
        self.closed = true;
        let mut state = self.network.state();
        match std::thread::panicking() {
            // A second panic, from the checks of an orderly close, would end the process.
            true => state.ports[self.port].receives.clear(),
            false => state.close(self.port),
        }
        Ok(())
    }
}

impl Drop for Simulated {
    fn drop(&mut self) {
        if !self.closed {
            let _ = self.close();
        }
    }
}

/// What sends, writes and reads have in common. Packets have no remote places.
#[derive(Default)]
struct Order<'a> {
    context: Option<NonNull<Context>>,
    parts: Vec<(Local, Option<Remote>)>,
    injected: Option<(&'a [u8], Option<Remote>)>,
}

impl State {
    fn puts_off(&mut self) -> bool {
        let later = self.rng.u8(..100) < self.weather.later_percent;
        self.changes += u64::from(later);
        later
    }

    /// # Safety
    /// As for [`Fabric::post`].
    unsafe fn post_receive(
        &mut self,
        at: usize,
        buffer: Local,
        context: NonNull<Context>,
    ) -> Posted {
        let address = self.ports[at].locate(buffer, true);
        assert_eq!(address, buffer.address, "a packet buffer on the device");
        let full = self.ports[at].receives.len() >= self.profile.capabilities.receive_depth;
        assert!(!full, "more receives than the provider takes");
        if self.puts_off() {
            return Posted::Later;
        }
        let port = &mut self.ports[at];
        // SAFETY: the caller's contract.
        let context = unsafe { port.claim(context, None, &[buffer]) };
        port.usage.longest_receive = port.usage.longest_receive.max(buffer.len);
        port.receives.push_back(Receive {
            context,
            address,
            len: buffer.len,
        });
        self.changes += 1;
        Posted::Yes
    }

    /// # Safety
    /// As for [`Fabric::post`].
    unsafe fn post_transfer(
        &mut self,
        from: usize,
        peer: PeerAddress,
        kind: Kind,
        order: &Order<'_>,
    ) -> Result<Posted> {
        let to = self.ports[from].resolve(peer);
        let queued = self
            .transfers
            .iter()
            .filter(|t| t.from == from && t.to == to);
        if queued.count() >= self.weather.transfer_capacity
            || self.ports[from].transmitting() >= self.profile.capabilities.transmit_depth
            || self.ports[from].muted
            || self.firewalls.contains(&(from, to))
            || (self.ports[to].closed && self.profile.dead_peer == DeadPeer::Refuses)
            || self.puts_off()
        {
            return Ok(Posted::Later);
        }
        if self.strikes(from, Fault::FailedPost) {
            return Err(simulated_error("a post"));
        }
        let mut transfer = Transfer {
            from,
            to,
            kind,
            fate: self.choose_fate(from, to, kind, order),
            len: 0,
            context: None,
            unread: Vec::new(),
            loaded: Vec::new(),
            due: self.next_due(),
        };
        for &(local, remote) in &order.parts {
            let here = self.ports[from].locate(local, kind == Kind::Read);
            let there = self.reach(&mut transfer, remote, local.len);
            let (source, target) = match (kind, there) {
                (Kind::Read, Some(there)) => (there, Some(here)),
                _ => (here, there),
            };
            let cut = if kind == Kind::Packet {
                0
            } else {
                self.rng.usize(..local.len)
            };
            for range in [0..cut, cut..local.len]
                .into_iter()
                .filter(|r| !r.is_empty())
            {
                transfer.unread.push(Piece {
                    source: source + range.start,
                    target: target.map(|target| target + range.start),
                    len: range.len(),
                });
            }
        }
        if let Some((bytes, remote)) = order.injected {
            let target = self.reach(&mut transfer, remote, bytes.len());
            self.put_on_wire(&mut transfer, target, bytes.to_vec());
        }
        if kind != Kind::Packet && transfer.fate == Fate::Broken {
            // The target has refused the transfer, so none of its bytes may move.
            transfer.refuse();
        }

        let port = &mut self.ports[from];
        let buffers: Vec<_> = order.parts.iter().map(|&(local, _)| local).collect();
        // SAFETY: the caller's contract.
        transfer.context = (order.context).map(|c| unsafe { port.claim(c, Some(peer), &buffers) });
        match kind {
            Kind::Packet => port.usage.packets += 1,
            Kind::Read => port.usage.reads += 1,
            Kind::Write(_) => {
                port.usage.writes += 1;
                port.usage.written_bytes += transfer.len;
                port.usage.loopback_writes += usize::from(from == to);
            }
        }
        self.changes += 1;
        if transfer.context.is_some() || !transfer.loaded.is_empty() {
            self.transfers.push(transfer);
        }
        Ok(Posted::Yes)
    }

    fn choose_fate(&mut self, from: usize, to: usize, kind: Kind, order: &Order<'_>) -> Fate {
        let stranger = self.ports[to].entry_for(from).is_none();
        match kind {
            Kind::Write(_) | Kind::Read if stranger && self.profile.writer_must_be_known => {
                Fate::Broken
            }
            Kind::Packet if self.strikes(from, Fault::LostPacket) => Fate::Lost,
            Kind::Write(Signal::Data(_)) if self.strikes(from, Fault::LostWrite) => Fate::Lost,
            _ if order.context.is_some() && self.strikes(from, Fault::FailedTransfer) => {
                Fate::Fails
            }
            _ => Fate::Arrives,
        }
    }

    /// Adds `len` bytes to a transfer, and finds their remote place if they have one.
    fn reach(&self, transfer: &mut Transfer, remote: Option<Remote>, len: usize) -> Option<usize> {
        transfer.len += len;
        let (remote, port) = (remote?, &self.ports[transfer.to]);
        let place = port.locate_remote(remote, len, transfer.kind != Kind::Read);
        if place.is_none() && !port.closed {
            // Under verbs' registration cache, such a write lands in memory.
            let is_excused = self.forged || self.profile.capabilities.deregistration_fences;
            assert!(is_excused, "{remote:?} + {len} is in no live registration");
            transfer.fate = Fate::Broken;
        }
        place
    }
}
