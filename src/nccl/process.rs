//! What all communicators of a process share: the list of devices, and the live contexts.
//!
//! The library is linked `-z nodelete`, so this outlives NCCL's unloading and reloading.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::Mutex;

use super::abi::Opaque;
use super::context::{Context, Scope};
use super::failure::misuse;
use super::gpu_direct::{GpuDirect, Rules};
use super::nic::Nic;
use super::{environment, launch_script, logger};
use crate::config::Values;
use crate::fabric::{NicGroup, TrafficClass, nic_groups};
use crate::stats::recorder::Recording;
use crate::{Config, Device, Error, ErrorKind, Result};

/// The most devices that NCCL takes, fused ones included.
const MAX_NICS: usize = 128;

pub(super) static PROCESS: Mutex<Process> = Mutex::new(Process {
    devices: Vec::new(),
    groups: Vec::new(),
    rail_count: None,
    rules: Rules::DEFAULT,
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
    rules: Rules,
    /// One for each group, then the fused ones. They are leaked: NCCL keeps their strings.
    nics: Vec<&'static Nic>,
    /// How many of `nics` the `devices` call reports. When NCCL starts over it takes all that are
    /// reported for physical devices, so fused ones then stop being counted. They stay usable, for
    /// an NCCL that did not unload us and remembers them.
    counted: usize,
    /// The contexts of versions 11 and later, until they are finalised.
    contexts: Vec<Arc<Context>>,
    /// The one context for all communicators of the versions without contexts.
    shared_context: Option<Arc<Context>>,
    start_up_line: String,
}

impl Process {
    /// Reads the settings and makes a context with them. Returns the pointer by which NCCL names
    /// the context.
    pub fn init(&mut self, scope: Scope, traffic_class: Option<c_int>) -> Result<Opaque> {
        let config = Config::from_env()?;
        let values = config.values()?;
        if self.devices.is_empty() {
            self.discover(&config)?;
            let provider = self.devices[0].provider();
            if let Some(warning) = environment::warning(provider, scope) {
                logger::warn(warning);
            }
            for variable in launch_script::nccl_variables(&config, provider)? {
                match variable.complaint() {
                    Some(line) if variable.is_missed_on(provider) => logger::warn(line),
                    Some(line) => logger::info(line),
                    None => {}
                }
            }
        }
        if self.contexts.is_empty() {
            self.counted = self.groups.len();
        }
        self.announce(values);
        let recording = Recording::start(self.devices[0].provider(), values)?;
        // A stats file that cannot be written is only a warning: the job is worth more.
        let recording = recording.map(|(recording, first_write)| {
            first_write.unwrap_or_else(logger::warn);
            recording
        });

        let context = Arc::new(Context::new(
            config,
            scope,
            self.traffic_class(traffic_class),
            recording,
        ));
        let name = Arc::as_ptr(&context).cast_mut().cast();
        match scope {
            Scope::Context => self.contexts.push(context),
            Scope::Thread => {
                if let Some(earlier) = self.shared_context.replace(context) {
                    earlier.forget_abandoned_connects();
                }
            }
        }
        self.prepare_communicator();
        Ok(name)
    }

    /// Makes a context, and a device on which it has `engine`.
    #[cfg(test)]
    pub fn init_simulated(&mut self, engine: crate::Engine) -> (Opaque, c_int) {
        let nic = Box::leak(Box::new(Nic::simulated()));
        self.nics.push(nic);
        let context = Arc::new(Context::new(Config::default(), Scope::Context, None, None));
        context.adopt(nic, engine);
        let name = Arc::as_ptr(&context).cast_mut().cast();
        self.contexts.push(context);
        (name, self.nics.len() as c_int - 1)
    }

    fn discover(&mut self, config: &Config) -> Result<()> {
        let values = config.values()?;
        (self.rail_count, self.rules) = (values.rails, Rules::new(values));
        let devices = Device::discover(config)?;
        self.groups = nic_groups(&devices, self.rail_count);
        // Leave room for as many fused devices.
        self.groups.truncate(MAX_NICS / 2);
        self.nics.clear();
        for (number, group) in self.groups.clone().into_iter().enumerate() {
            self.append(group, vec![number])?;
        }
        self.rules.warnings(&devices).for_each(logger::warn);
        self.devices = devices;
        Ok(())
    }

    fn append(&mut self, group: NicGroup, members: Vec<usize>) -> Result<()> {
        let nic = Nic::new(group, members, &self.nics, self.rules)?;
        self.nics.push(Box::leak(Box::new(nic)));
        Ok(())
    }

    /// Makes the calls to the GPU's driver that a new communicator's engines need. NCCL starts a
    /// communicator at a time when such calls are safe, and connects it later, while kernels run.
    pub fn prepare_communicator(&self) {
        for nic in &self.nics[..self.groups.len()] {
            // What fails here fails again if the device is used, and is reported then.
            if let Err(error) = nic.prepare(self.contexts.len()) {
                log::debug!("{error}");
            }
        }
    }

    /// The traffic class that a communicator asks for, if the provider has it.
    fn traffic_class(&self, number: Option<c_int>) -> Option<TrafficClass> {
        let number = number?;
        let class = TrafficClass::new(self.devices[0].provider(), number);
        match &class {
            Ok(class) => logger::info(format_args!("traffic class {number}: {}", class.name())),
            Err(why) => ignore_traffic_class(number, why),
        }
        class.ok()
    }

    /// Logs the start-up line, unless an earlier communicator logged the same.
    fn announce(&mut self, values: &Values) {
        let (major, minor) = crate::libfabric_version();
        let names: Vec<_> = (self.groups.iter())
            .map(|group| Vec::from_iter(group.members.iter().map(Device::name)).join("+"))
            .collect();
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
            GpuDirect::under(self.rules, &self.devices),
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
            self.append(NicGroup::new(&self.devices, nics, self.rail_count), members)?;
        }
        self.counted = self.counted.max(number + 1);
        Ok(number as c_int)
    }
}

/// Warns, once for each number, that a communicator's traffic class has no effect.
pub(super) fn ignore_traffic_class(number: c_int, why: &str) {
    static WARNED: Mutex<BTreeSet<c_int>> = Mutex::new(BTreeSet::new());
    if WARNED.lock().insert(number) {
        logger::warn(format_args!("traffic class {number} is ignored: {why}"));
    }
}
