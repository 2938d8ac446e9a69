//! Any NCCL net plugin, fabwire's own included, called as NCCL calls it.

use std::ffi::c_int;
use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};

use super::Control;
use super::driver::Link;
use super::memory::Memory;
use crate::bench::workload::WINDOW;
use crate::plugin::{Comm, Handle, Net, Plugin, Registration, Request, Span};

pub struct PluginLink<'a> {
    sends: Direction,
    receives: Direction,
    _idle: Vec<[Comm; 2]>,
    memory: &'a Memory,
    description: String,
}

struct Direction {
    requests: [Option<Request>; WINDOW],
    comm: Comm,
    registration: Registration,
}

impl Direction {
    /// # Safety
    /// The mapping outlives the result.
    unsafe fn new(comm: Comm, memory: &Memory) -> Result<Self> {
        Ok(Self {
            requests: [const { None }; WINDOW],
            // SAFETY: dropping the comm deregisters the range.
            registration: unsafe { comm.register(memory.base(), memory.len()) }?,
            comm,
        })
    }

    #[inline]
    fn span(&self, memory: &Memory, range: Range<usize>) -> Span {
        Span {
            data: memory.base().wrapping_add(range.start),
            len: range.len(),
            tag: 0,
            registration: self.registration,
        }
    }

    /// The size that the plugin reports, once the request is done.
    #[inline]
    fn test(&mut self, slot: usize) -> Result<Option<c_int>> {
        let request = self.requests[slot].as_mut().context("no request is open")?;
        Ok(request.test()?.then(|| request.size(0)))
    }
}

impl<'a> PluginLink<'a> {
    pub fn open(
        control: &mut Control,
        memory: &'a Memory,
        plugin: &Plugin,
        wanted_device: &str,
        idle_channels: usize,
    ) -> Result<Self> {
        let net = plugin.init()?;
        let (device, device_name) = choose_device(&net, wanted_device)?;
        let [sender, receiver] = connect(control, &net, device)?;
        let idle = (0..idle_channels).map(|_| connect(control, &net, device));
        let (name, version) = (plugin.name(), plugin.version());
        Ok(Self {
            _idle: idle.collect::<Result<_>>()?,
            // SAFETY: the link borrows the mapping.
            sends: unsafe { Direction::new(sender, memory) }?,
            // SAFETY: as above.
            receives: unsafe { Direction::new(receiver, memory) }?,
            memory,
            description: format!("NCCL plugin {name:?} v{version} on {device_name}"),
        })
    }
}

/// The device on which the other contenders run, if the plugin knows it by that name, or else
/// its first.
fn choose_device(net: &Net, wanted: &str) -> Result<(c_int, String)> {
    let name = |device| Ok(net.properties(device)?.name.unwrap_or_default());
    let mut names: Vec<String> = (0..net.devices()?).map(name).collect::<Result<_>>()?;
    ensure!(!names.is_empty(), "the plugin offers no device");
    let device = names.iter().position(|name| name == wanted).unwrap_or(0);
    Ok((device as c_int, names.swap_remove(device)))
}

/// A sending and a receiving comm to the other end.
fn connect(control: &mut Control, net: &Net, device: c_int) -> Result<[Comm; 2]> {
    let mut listener = net.listen(device)?;
    let handle = Handle::try_from(control.exchange(&listener.handle)?);
    let mut handle = handle.map_err(|_| anyhow!("the peer's handle has the wrong length"))?;
    let (mut sender, mut receiver) = (None, None);
    loop {
        (sender, receiver) = match (sender, receiver) {
            (Some(sender), Some(receiver)) => return Ok([sender, receiver]),
            (None, None) => (net.connect(device, &mut handle)?, listener.accept()?),
            (None, receiver) => (net.connect(device, &mut handle)?, receiver),
            (sender, None) => (sender, listener.accept()?),
        };
        std::thread::yield_now();
    }
}

impl Link for PluginLink<'_> {
    fn description(&self) -> String {
        self.description.clone()
    }

    #[inline]
    fn post_send(&mut self, slot: usize, payload: Range<usize>) -> Result<bool> {
        let span = self.sends.span(self.memory, payload);
        // SAFETY: the driver's ranges lie in the registered mapping, and it leaves them alone
        // while they are posted. Requests and comm have one owner.
        self.sends.requests[slot] = unsafe { self.sends.comm.isend(span) }?;
        Ok(self.sends.requests[slot].is_some())
    }

    #[inline]
    fn post_receive(&mut self, slot: usize, buffer: Range<usize>) -> Result<bool> {
        let span = self.receives.span(self.memory, buffer);
        // SAFETY: as in `post_send`.
        self.receives.requests[slot] = unsafe { self.receives.comm.irecv(&[span]) }?;
        Ok(self.receives.requests[slot].is_some())
    }

    #[inline]
    fn test_send(&mut self, slot: usize) -> Result<bool> {
        Ok(self.sends.test(slot)?.is_some())
    }

    #[inline]
    fn test_receive(&mut self, slot: usize) -> Result<Option<usize>> {
        let len = self.receives.test(slot)?.map(usize::try_from);
        len.transpose().context("a receive ended without a size")
    }
}
