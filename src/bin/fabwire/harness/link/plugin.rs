//! Any NCCL net plugin, fabwire's own included, called as NCCL calls it.

use std::ffi::c_int;
use std::ops::Range;

use anyhow::{Context, Result, anyhow, ensure};

use super::{Exchange, Link};
use crate::harness::memory::{Area, Memory};
use crate::harness::workload::WINDOW;
use crate::plugin::{Comm, Handle, Net, Registration, Request, Span};

pub struct PluginLink {
    sends: Direction,
    receives: Direction,
    description: String,
}

struct Direction {
    requests: [Option<Request>; WINDOW],
    comm: Comm,
    area: Area,
    registration: Registration,
}

impl Direction {
    fn new(comm: Comm, area: Area) -> Result<Self> {
        Ok(Self {
            requests: [const { None }; WINDOW],
            // SAFETY: an area stays mapped for good.
            registration: unsafe { comm.register(area.data, area.len) }?,
            comm,
            area,
        })
    }

    #[inline]
    fn span(&self, range: Range<usize>) -> Span {
        Span {
            data: self.area.data.wrapping_add(range.start),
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

impl PluginLink {
    pub fn open(net: &Net, device: &str, memory: Memory, exchange: Exchange) -> Result<Self> {
        let (device, device_name) = choose_device(net, device)?;
        let mut listener = net.listen(device)?;
        let handle = Handle::try_from(exchange(&listener.handle)?);
        let mut handle = handle.map_err(|_| anyhow!("the peer's handle has the wrong length"))?;
        let [sender, receiver] = listener.accept_and_connect(device, &mut handle)?;
        let (name, version) = (net.plugin().name(), net.plugin().version());
        Ok(Self {
            sends: Direction::new(sender, memory.area)?,
            receives: Direction::new(receiver, memory.area)?,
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

impl Link for PluginLink {
    fn description(&self) -> String {
        self.description.clone()
    }

    #[inline]
    fn post_send(&mut self, slot: usize, payload: Range<usize>) -> Result<bool> {
        let span = self.sends.span(payload);
        // SAFETY: the traffic's ranges lie in the registered mapping, and it leaves them alone
        // while they are posted. Requests and comm have one owner.
        self.sends.requests[slot] = unsafe { self.sends.comm.isend(span) }?;
        Ok(self.sends.requests[slot].is_some())
    }

    #[inline]
    fn post_receive(&mut self, slot: usize, buffer: Range<usize>) -> Result<bool> {
        let span = self.receives.span(buffer);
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
