//! The public API: engines, channels, buffers and requests.

mod buffer;
mod channel;
mod connection;
mod core;
mod driver;
mod identity;
mod region;
mod request;
mod shared;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

pub use buffer::{Buffer, Frozen, RecvBuffer, SendBuffer};
pub use channel::{Message, Receiver, Sender};
pub use connection::{Connecting, Listener};
pub use region::{Region, RegionSlice};
pub use request::{Refused, Request};
use shared::Shared;

use self::core::{Core, Settings, closed};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Device, Endpoint};
use crate::protocol::MAX_RAILS;
use crate::stats::EngineStats;

/// One libfabric endpoint for each rail, shared by any number of channels and peers.
///
/// Calls drive the traffic, and a background thread steps in while there are none. Any thread
/// may call; calls on one engine take turns. Clones are the same engine. It closes when the
/// last of them, and of its channels, buffers and requests, is dropped.
///
/// A forked child must not use what it inherits of an engine, but may drop it.
#[derive(Clone)]
pub struct Engine(Arc<Owner>);

/// Who uses an engine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Program,
    /// It tests every request soon after making it, and may want a profile.
    Nccl,
}

/// Closes the engine. The background thread holds the [`Shared`] too, so that cannot.
struct Owner(Arc<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        match self.0.is_inherited() {
            true => std::mem::forget(self.0.clone()),
            false => self.0.close(&closed()),
        }
    }
}

impl Engine {
    /// Opens an engine on the best device that `config` allows. With several rails it takes
    /// its nearest neighbours in the PCI tree too, and repeats them if there are too few.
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
        let settings = Settings {
            eager_max_size: values.eager_max_size,
            peer_timeout: values.peer_timeout,
            force_write_done: values.force_write_done,
            profile: caller == Caller::Nccl && values.stats_file.is_some(),
            identity: identity::of_this_process(),
            random: [identity::random()?, identity::random()?],
        };
        let endpoints = devices.iter().map(Endpoint::open).collect::<Result<_>>()?;
        let mut core = Core::new(endpoints, &settings)?;
        if caller == Caller::Nccl {
            core.protocol.expect_polling();
        }
        let shared = Arc::new(Shared::new(core, devices));
        driver::add(shared.clone())?;
        Ok(Self(Arc::new(Owner(shared))))
    }

    #[inline(always)]
    fn shared(&self) -> &Shared {
        &self.0.0
    }

    /// The device of each rail.
    pub fn devices(&self) -> &[Device] {
        &self.shared().devices
    }

    /// The eager limit that this engine offers. A channel uses the smaller of its two sides'.
    pub fn eager_max_size(&self) -> usize {
        self.shared().lock().protocol.local().eager_max_size
    }

    /// The engine's counters. They stay readable after it has closed.
    pub fn stats(&self) -> EngineStats {
        self.shared().lock().stats()
    }

    /// Whether its counters can be read. At exit, the exiting thread itself may hold its lock.
    #[cfg(feature = "nccl")]
    pub(crate) fn is_reachable(&self) -> bool {
        self.shared().is_reachable()
    }

    #[cfg(feature = "nccl")]
    pub(crate) fn profile(&self) -> Option<crate::stats::Profile> {
        self.shared().lock().protocol.profile().cloned()
    }

    /// Closes every channel and then the endpoints. Open requests and later calls fail with
    /// [`ErrorKind::Closed`], and the network touches no memory afterwards.
    ///
    /// It waits for peers to confirm that completed sends have arrived: 5 s at most, and not
    /// for a peer that has been silent for 1.5 s. Engines still open at `exit` close then.
    pub fn close(&self) {
        if !self.shared().is_inherited() {
            self.shared().close(&closed());
        }
    }

    /// Whether it was closed, by [`Engine::close`] or as the last resort of a [`Region`].
    pub fn is_closed(&self) -> bool {
        self.shared().lock().protocol.check_open().is_err()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Vec::from_iter(self.devices().iter().map(Device::name));
        (f.debug_struct("Engine").field("devices", &names)).finish_non_exhaustive()
    }
}
