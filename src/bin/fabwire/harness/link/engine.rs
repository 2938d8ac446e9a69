//! fabwire through its Rust API.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use fabwire::{
    Access, Engine, ErrorKind, Handle, MemoryKind, Message, Receiver, Refused, Region, RegionSlice,
    Request, Sender,
};

use super::{Counters, Exchange, Link};
use crate::harness::memory::Memory;
use crate::harness::workload::WINDOW;

/// Dropping one closes its engine, and so the engine's other links.
pub struct EngineLink {
    sends: [Option<Request<RegionSlice>>; WINDOW],
    receives: [Option<Request<Message<RegionSlice>>>; WINDOW],
    sender: Sender,
    receiver: Receiver,
    region: Region,
    engine: Engine,
}

impl EngineLink {
    pub fn open(
        engine: &Engine,
        Memory { area, .. }: Memory,
        exchange: Exchange,
        timeout: Duration,
    ) -> Result<Self> {
        let (kind, access) = (MemoryKind::Host, Access::SendAndReceive);
        // SAFETY: an area stays mapped for good, and the traffic leaves a range alone while a
        // request is open on it.
        let region = unsafe { engine.register_foreign(area.data, area.len, kind, access) }?;
        let listener = engine.listen()?;
        let handle = Handle::from_bytes(&exchange(&listener.handle().to_bytes())?)?;
        Ok(Self {
            sends: [const { None }; WINDOW],
            receives: [const { None }; WINDOW],
            sender: engine.connect(&handle)?.wait(timeout)?,
            receiver: listener.wait(timeout)?,
            region,
            engine: engine.clone(),
        })
    }
}

impl Drop for EngineLink {
    fn drop(&mut self) {
        // One handshake for all channels, where each by itself would wait for the peer.
        self.engine.close();
    }
}

#[inline]
fn keep<T>(slot: &mut Option<T>, posted: Result<T, Refused<RegionSlice>>) -> Result<bool> {
    match posted {
        Ok(request) => *slot = Some(request),
        Err(refused) if refused.error.kind() == ErrorKind::Busy => return Ok(false),
        Err(refused) => return Err(refused.error.into()),
    }
    Ok(true)
}

impl Link for EngineLink {
    fn description(&self) -> String {
        let devices: Vec<&str> = self.engine.devices().iter().map(|d| d.name()).collect();
        format!("the Rust API on {}", devices.join("+"))
    }

    #[inline]
    fn post_send(&mut self, slot: usize, payload: Range<usize>) -> Result<bool> {
        let len = payload.len();
        let posted = self.sender.send(self.region.slice(payload)?, len, 0);
        keep(&mut self.sends[slot], posted)
    }

    #[inline]
    fn post_receive(&mut self, slot: usize, buffer: Range<usize>) -> Result<bool> {
        let posted = self.receiver.recv(self.region.slice(buffer)?, 0);
        keep(&mut self.receives[slot], posted)
    }

    #[inline]
    fn test_send(&mut self, slot: usize) -> Result<bool> {
        let request = self.sends[slot].as_mut().context("no send is open")?;
        Ok(request.test()?.is_some())
    }

    #[inline]
    fn test_receive(&mut self, slot: usize) -> Result<Option<usize>> {
        let request = self.receives[slot].as_mut().context("no receive is open")?;
        Ok(request.test()?.map(|message| message.len))
    }

    fn allow_eager(&mut self, is_allowed: bool) -> Result<()> {
        let limit = match is_allowed {
            true => self.sender.negotiated_eager_max_size(),
            false => 0,
        };
        Ok(self.sender.set_eager_max_size(limit)?)
    }

    fn counters(&self) -> Option<Counters> {
        let stats = self.engine.stats();
        Some(Counters {
            eager: stats.sent.eager_messages,
            rendezvous: stats.sent.rendezvous_messages,
            empty: stats.sent.empty_messages,
            packets: stats.packets_sent,
            writes: stats.writes_posted,
        })
    }
}
