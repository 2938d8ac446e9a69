//! What all communicators of a process share: the list of devices, and the live contexts.
//!
//! The library is linked `-z nodelete`, so this outlives NCCL's unloading and reloading.

use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::Mutex;

use super::abi::{Opaque, PTR_HOST};
use super::context::{Context, Scope};
use super::failure::misuse;
use super::nic::Nic;
use super::{environment, launch_script, ledger, logger};
use crate::config::Values;
use crate::fabric::{NcclVariable, NicGroup, nic_groups};
use crate::{Config, Device, Error, ErrorKind, Result};

/// The most devices that NCCL takes, fused ones included.
const MAX_NICS: usize = 128;

pub(super) static PROCESS: Mutex<Process> = Mutex::new(Process {
    devices: Vec::new(),
    groups: Vec::new(),
    rail_count: None,
    ordered_writes: None,
    nics: Vec::new(),
    counted: 0,
    contexts: Vec::new(),
    shared_context: None,
    start_up_line: String::new(),
});

pub(super) struct Process {
    /// Found by the first `init` that succeeds, because NCCL keeps their numbers.
    devices: Vec<Device>,
    /// What NCCL takes for the physical devices.
    groups: Vec<NicGroup>,
    rail_count: Option<usize>,
    ordered_writes: Option<bool>,
    /// One for each group, then the fused ones. They are leaked: NCCL keeps their strings.
    nics: Vec<&'static Nic>,
    /// How many of them `devices` reports. When NCCL starts over it takes all of those for
    /// physical, so fused ones then stop being counted. They stay usable, for an NCCL that did
    /// not unload us and remembers them.
    counted: usize,
    /// Those of versions 11 and later, until they are finalised.
    contexts: Vec<Arc<Context>>,
    /// The one for all communicators of the versions without contexts.
    shared_context: Option<Arc<Context>>,
    start_up_line: String,
}

impl Process {
    /// Reads the settings and makes a context with them. Returns what names it to NCCL.
    pub fn init(&mut self, scope: Scope) -> Result<Opaque> {
        let config = Config::from_env()?;
        let values = config.values()?;
        if self.devices.is_empty() {
            self.discover(&config)?;
            let provider = self.devices[0].provider();
            if let Some(warning) = environment::warning(provider, scope) {
                logger::warn(warning);
            }
            let variables = launch_script::nccl_variables(&config, provider)?;
            for line in variables.iter().filter_map(NcclVariable::complaint) {
                logger::info(line);
            }
        }
        if self.contexts.is_empty() {
            self.counted = self.groups.len();
        }
        self.announce(values);
        ledger::configure(self.devices[0].provider(), values);

        let context = Arc::new(Context::new(config, scope));
        let name = Arc::as_ptr(&context).cast_mut().cast();
        match scope {
            Scope::Context => self.contexts.push(context),
            Scope::Thread => {
                if let Some(earlier) = self.shared_context.replace(context) {
                    earlier.forget_abandoned_connects();
                }
            }
        }
        Ok(name)
    }

    fn discover(&mut self, config: &Config) -> Result<()> {
        let values = config.values()?;
        (self.rail_count, self.ordered_writes) = (values.rails, values.ordered_writes);
        self.devices = Device::discover(config)?;
        self.groups = nic_groups(&self.devices, self.rail_count);
        // Leave room for as many fused devices.
        self.groups.truncate(MAX_NICS / 2);
        for (number, group) in self.groups.clone().into_iter().enumerate() {
            self.append(group, vec![number]);
        }
        if self.nics.iter().any(|nic| nic.offer.withheld) {
            logger::warn(format_args!(
                "GPUDirect is off: provider {} is not known to write 128 bytes in order, which \
                 NCCL's LL and LL128 protocols need. Set NCCL_PROTO=Simple on all ranks to turn it \
                 on, or FABWIRE_ORDERED_WRITES=on if you know that it does",
                self.devices[0].provider()
            ));
        }
        Ok(())
    }

    fn append(&mut self, group: NicGroup, members: Vec<usize>) {
        let nic = Nic::new(group, members, &self.nics, self.ordered_writes);
        self.nics.push(Box::leak(Box::new(nic)));
    }

    /// Logs the start-up line, unless an earlier communicator logged the same.
    fn announce(&mut self, values: &Values) {
        let (major, minor) = crate::libfabric_version();
        let names: Vec<_> = (self.groups.iter())
            .map(|group| Vec::from_iter(group.members.iter().map(Device::name)).join("+"))
            .collect();
        let gpu_direct = self
            .nics
            .iter()
            .any(|nic| nic.offer.ptr_support != PTR_HOST);
        let line = format!(
            "version {}, provider {}, libfabric {major}.{minor}, device {}, \
             eager max size {}{}, GPUDirect {}",
            env!("CARGO_PKG_VERSION"),
            self.devices[0].provider(),
            names.join(","),
            values.eager_max_size,
            if values.eager_max_size == 0 {
                " (off)"
            } else {
                ""
            },
            if gpu_direct { "on" } else { "off" },
        );
        if line != self.start_up_line {
            logger::info(&line);
            self.start_up_line = line;
        }
    }

    /// The context that NCCL calls `name`, or with `None` that of the older versions.
    pub fn context(&self, name: Option<Opaque>) -> Result<Arc<Context>> {
        let found = match name {
            Some(name) => self.position(name).map(|index| &self.contexts[index]),
            None => self.shared_context.as_ref(),
        };
        (found.cloned()).ok_or_else(|| misuse("a call came before init, or after finalize"))
    }

    pub fn remove_context(&mut self, name: Opaque) -> Option<Arc<Context>> {
        self.position(name)
            .map(|index| self.contexts.swap_remove(index))
    }

    fn position(&self, name: Opaque) -> Option<usize> {
        (self.contexts.iter()).position(|context| Arc::as_ptr(context).addr() == name.addr())
    }

    pub fn nic_count(&self) -> c_int {
        self.counted as c_int
    }

    pub fn nic(&self, number: c_int) -> Result<&'static Nic> {
        let found = usize::try_from(number).ok().and_then(|n| self.nics.get(n));
        let count = self.counted;
        (found.copied()).ok_or_else(|| misuse(format!("there is no device {number}, of {count}")))
    }

    /// Gives the number of the device that is made of these physical ones.
    pub fn fuse(&mut self, numbers: &[c_int]) -> Result<c_int> {
        let physical = self.groups.len();
        let refuse = |why: String| {
            let message = format!("cannot fuse the devices {numbers:?}: {why}");
            Err(Error::new(ErrorKind::Config, message))
        };
        let members: Vec<_> = numbers.iter().map(|&number| number as usize).collect();
        if members.iter().any(|&member| member >= physical) {
            return refuse(format!("there are {physical} physical devices"));
        }
        let nics = members
            .iter()
            .flat_map(|&member| &self.groups[member].members);
        let nics: Vec<_> = nics.cloned().collect();
        if let Some(why) = NicGroup::objection(&nics) {
            return refuse(why + ". Each stays usable on its own");
        }

        let candidates = physical..self.nics.len().min(self.counted + 1);
        let known = candidates
            .into_iter()
            .find(|&n| self.nics[n].members == members);
        let number = known.unwrap_or(self.counted);
        if number >= MAX_NICS {
            return refuse(format!("NCCL takes at most {MAX_NICS} devices"));
        }
        if known.is_none() {
            self.nics.truncate(number);
            self.append(NicGroup::new(&self.devices, nics, self.rail_count), members);
        }
        self.counted = self.counted.max(number + 1);
        Ok(number as c_int)
    }
}
