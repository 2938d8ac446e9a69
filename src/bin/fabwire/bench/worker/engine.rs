//! fabwire through its Rust API.

use std::marker::PhantomData;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use fabwire::{
    Access, Config, Engine, ErrorKind, Handle, MemoryKind, Message, Receiver, Refused, Region,
    RegionSlice, Request, Sender,
};

use super::driver::Link;
use super::memory::Memory;
use super::{Control, Counters};
use crate::bench::workload::WINDOW;

/// The rank keeps the real deadline.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct EngineLink<'a> {
    sends: [Option<Request<RegionSlice>>; WINDOW],
    receives: [Option<Request<Message<RegionSlice>>>; WINDOW],
    sender: Sender,
    receiver: Receiver,
    region: Region,
    engine: Engine,
    _idle: Vec<(Sender, Receiver)>,
    _memory: PhantomData<&'a Memory>,
}

impl<'a> EngineLink<'a> {
    pub fn open(control: &mut Control, memory: &'a Memory, idle_channels: usize) -> Result<Self> {
        let engine = Engine::open(&Config::from_env()?)?;
        let mut pair = || -> Result<(Sender, Receiver)> {
            let listener = engine.listen()?;
            let handle = Handle::from_bytes(&control.exchange(&listener.handle().to_bytes())?)?;
            let mut connecting = engine.connect(&handle)?;
            let receiver = listener.wait(CONNECT_TIMEOUT)?;
            Ok((connecting.wait(CONNECT_TIMEOUT)?, receiver))
        };
        let (sender, receiver) = pair()?;
        let idle = (0..idle_channels).map(|_| pair()).collect::<Result<_>>()?;
        let (kind, access) = (MemoryKind::Host, Access::SendAndReceive);
        // SAFETY: the link borrows the mapping for longer than the region lives, and the driver
        // leaves a range alone while a request is open on it.
        let region = unsafe { engine.register_foreign(memory.base(), memory.len(), kind, access) }?;
        Ok(Self {
            sends: [const { None }; WINDOW],
            receives: [const { None }; WINDOW],
            sender,
            receiver,
            region,
            engine,
            _idle: idle,
            _memory: PhantomData,
        })
    }
}

impl Drop for EngineLink<'_> {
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

impl Link for EngineLink<'_> {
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

    fn counters(&self) -> Option<Counters> {
        let stats = self.engine.stats();
        Some(Counters {
            eager: stats.sent.eager_messages,
            rendezvous: stats.sent.rendezvous_messages,
            packets: stats.packets_sent,
            writes: stats.writes_posted,
        })
    }
}
