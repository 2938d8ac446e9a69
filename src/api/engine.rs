//! Opening and closing an engine.

use std::fmt;
use std::sync::Arc;

use crate::config::Config;
use crate::engine::raw::{self, Caller};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{AnyFabric, Device, Endpoint};
use crate::protocol::limits::MAX_RAILS;
use crate::stats::EngineStats;

/// One libfabric endpoint for each rail, shared by any number of channels and peers.
///
/// Calls drive the traffic, and a background thread steps in while no calls come. Any thread may
/// call; calls on one engine take turns. Clones are the same engine. The engine closes once its
/// last clone, and all its channels, buffers and requests, are dropped.
///
/// Once a future or a [`WaitSet`](crate::WaitSet) has been made on an engine, no drop of a sender
/// or of the engine waits for a peer. Those closes go on in the background, and `exit` waits for them.
///
/// A forked child must not use what it inherits of an engine, but may drop it.
#[derive(Clone)]
pub struct Engine {
    pub(crate) raw: raw::Engine,
    pub(crate) devices: Arc<[Device]>,
}

impl Engine {
    /// Opens an engine on the best device that `config` allows. With several rails, the engine also
    /// takes that device's nearest neighbours in the PCI tree, and repeats devices if there are too
    /// few.
    ///
    /// # Errors
    /// A bad setting, no usable device, or a limit of the system. The message says which.
    pub fn open(config: &Config) -> Result<Self> {
        let devices = Device::discover(config)?;
        let rails = config.values()?.rails.unwrap_or(1);
        Self::open_on(&crate::fabric::best_rails(&devices, rails), config)
    }

    /// Opens an engine with a rail on each of 1 to 4 devices of one provider. If `config` sets
    /// a number of rails, the list is repeated or cut to that.
    pub fn open_on(devices: &[Device], config: &Config) -> Result<Self> {
        Self::open_for(Caller::Program, devices, config)
    }

    pub(crate) fn open_for(caller: Caller, devices: &[Device], config: &Config) -> Result<Self> {
        let values = config.values()?;
        let rails = values.rails.unwrap_or(devices.len());
        let devices: Vec<_> = devices.iter().cycle().take(rails).cloned().collect();
        if !(1..=MAX_RAILS).contains(&devices.len())
            || devices
                .iter()
                .any(|d| d.provider() != devices[0].provider())
        {
            let names = Vec::from_iter(devices.iter().map(|d| (d.provider(), d.name())));
            let message =
                format!("an engine needs 1 to {MAX_RAILS} devices of one provider, not {names:?}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let open = |device: &Device| {
            Ok((
                AnyFabric::from(Endpoint::open_with(device, caller == Caller::Program)?),
                device.name().into(),
            ))
        };
        let raw = raw::Engine::open(
            caller,
            devices.iter().map(open).collect::<Result<_>>()?,
            values,
        )?;
        let devices = devices.into();
        Ok(Self { raw, devices })
    }

    /// The device of each rail.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// The eager limit that this engine offers. A channel uses the smaller of its two engines'
    /// limits.
    pub fn eager_max_size(&self) -> usize {
        self.raw.eager_max_size()
    }

    /// Drives the engine once, for all its channels. After that, [`Request::is_pending`] tells of
    /// each request at no cost. A [`WaitSet`](crate::WaitSet) does both.
    ///
    /// [`Request::is_pending`]: crate::Request::is_pending
    pub fn progress(&self) {
        self.raw.poll();
    }

    /// The engine's counters. They stay readable after it has closed.
    pub fn stats(&self) -> EngineStats {
        self.raw.stats()
    }

    /// Closes every channel and then the endpoints. Open requests and later calls fail with
    /// [`ErrorKind::Closed`], and the network touches no memory afterwards.
    ///
    /// The call waits for peers to confirm that completed sends have arrived, up to the peer
    /// timeout in all, and warns if it gives up. With requests open, or after an error on any
    /// channel, the close is an abort, which waits 5 s at most, and not for a peer that has missed
    /// its heartbeats. Engines still open at `exit` close then.
    pub fn close(&self) {
        self.raw.close();
    }

    /// Whether the engine's endpoints have closed, by [`Engine::close`] or as the last resort of a
    /// [`Region`](crate::Region). From then on the network touches no memory.
    pub fn is_closed(&self) -> bool {
        self.raw.is_closed()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Vec::from_iter(self.devices().iter().map(Device::name));
        (f.debug_struct("Engine").field("devices", &names)).finish_non_exhaustive()
    }
}
