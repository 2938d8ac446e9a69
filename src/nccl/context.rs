//! One communicator's engines, and the listeners, half-made connections and comms on them.
//!
//! When a peer does not confirm that it has stopped writing, `deregMr` closes the whole engine. So
//! two communicators never share an engine, and a closed engine is replaced on the next use.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::{mem, ptr};

use parking_lot::Mutex;

use super::abi::{HANDLE_LEN, Opaque};
use super::comm::{Channel, Comm};
use super::failure::{Logged, Reporter};
use super::nic::Nic;
use crate::engine::raw::Caller;
use crate::fabric::TrafficClass;
use crate::stats::recorder::Recording;
use crate::{Config, Connecting, Engine, Handle, Result};

thread_local! {
    /// A `Weak` of this names the thread, and tells whether it has ended.
    static THREAD: Arc<()> = Arc::new(());
}

/// What stands for a communicator.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    /// The context, from version 11. Its engines stay open until `finalize`.
    Context,
    /// The thread that calls `listen` or `connect`: NCCL has one service thread for each
    /// communicator. An engine closes with its last comm or listener.
    Thread,
}

pub(super) struct Context {
    config: Config,
    scope: Scope,
    traffic_class: Option<TrafficClass>,
    engines: Mutex<Vec<Opened>>,
    /// The connections under way, by the address of the handle, which NCCL keeps for all retries.
    connects: Mutex<HashMap<usize, Connect>>,
    /// Owns the listeners and comms that NCCL has pointers to, by those pointers.
    objects: Mutex<HashMap<usize, Arc<dyn Send + Sync>>>,
    /// Keeps the stats file live from `init` on, also while there is no engine.
    _recording: Option<Recording>,
}

/// Dropping this closes the engine, whatever else still refers to the engine.
pub(super) struct OwnedEngine(Engine);

impl Deref for OwnedEngine {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl Drop for OwnedEngine {
    fn drop(&mut self) {
        self.0.close();
    }
}

struct Opened {
    nic: &'static Nic,
    /// The thread whose engine this is, under [`Scope::Thread`].
    thread: Option<Weak<()>>,
    engine: Weak<OwnedEngine>,
    /// Keeps the engine open until `finalize`, under [`Scope::Context`].
    _kept: Option<Arc<OwnedEngine>>,
}

/// Where a listener or a comm belongs.
#[derive(Clone)]
pub(super) struct Home {
    pub engine: Arc<OwnedEngine>,
    pub nic: &'static Nic,
    pub context: Arc<Context>,
}

struct Connect {
    /// The handle's bytes. They tell a retry from a new connection whose handle lies at the address
    /// of one that NCCL gave up.
    handle: [u8; HANDLE_LEN],
    connecting: Connecting,
    thread: Option<Weak<()>>,
    engine: Arc<OwnedEngine>,
    nic: &'static Nic,
}

pub(super) struct Listener {
    listener: crate::Listener,
    reporter: Reporter,
    pub home: Home,
}

impl Context {
    pub fn new(
        config: Config,
        scope: Scope,
        traffic_class: Option<TrafficClass>,
        recording: Option<Recording>,
    ) -> Self {
        Self {
            config,
            scope,
            traffic_class,
            engines: Mutex::default(),
            connects: Mutex::default(),
            objects: Mutex::default(),
            _recording: recording,
        }
    }

    fn thread(&self) -> Option<Weak<()>> {
        (self.scope == Scope::Thread).then(|| THREAD.with(Arc::downgrade))
    }

    /// The calling communicator's engine on `nic`, which is opened if need be.
    fn engine(&self, nic: &'static Nic) -> Result<Arc<OwnedEngine>> {
        let thread = self.thread();
        let name = |thread: &Option<Weak<()>>| thread.as_ref().map(Weak::as_ptr);
        let mut engines = self.engines.lock();
        engines.retain(|opened| opened.engine.upgrade().is_some_and(|it| it.raw.is_open()));
        let found = (engines.iter())
            .filter(|opened| ptr::eq(opened.nic, nic) && name(&opened.thread) == name(&thread))
            .find_map(|opened| opened.engine.upgrade());
        if let Some(engine) = found {
            return Ok(engine);
        }
        let config = self.config.clone().rails(nic.rails.len());
        let engine = Engine::open_for(Caller::Nccl, &nic.rails_in(self.traffic_class)?, &config)?;
        let engine = Arc::new(OwnedEngine(engine));
        engines.push(Opened {
            nic,
            thread,
            engine: Arc::downgrade(&engine),
            _kept: (self.scope == Scope::Context).then(|| engine.clone()),
        });
        drop(engines);
        // A new communicator is a good time to look for what earlier ones left.
        self.forget_abandoned_connects();
        Ok(engine)
    }

    /// Drops the connections under way whose thread has ended. Without `finalize`, that is the only
    /// sign that NCCL has given a connection up.
    pub fn forget_abandoned_connects(&self) {
        let has_ended = |thread: &Weak<()>| thread.strong_count() == 0;
        let abandoned: Vec<_> = (self.connects.lock())
            .extract_if(|_, connect| connect.thread.as_ref().is_some_and(has_ended))
            .collect();
        drop(abandoned);
    }

    /// Uses `engine` for `nic`, instead of opening one.
    #[cfg(test)]
    pub fn adopt(&self, nic: &'static Nic, engine: Engine) {
        let engine = Arc::new(OwnedEngine(engine));
        self.engines.lock().push(Opened {
            nic,
            thread: None,
            engine: Arc::downgrade(&engine),
            _kept: Some(engine),
        });
    }

    fn home(self: &Arc<Self>, engine: Arc<OwnedEngine>, nic: &'static Nic) -> Home {
        let context = self.clone();
        Home {
            engine,
            nic,
            context,
        }
    }

    /// Returns a pointer to a [`Listener`], and its handle.
    pub fn listen(self: &Arc<Self>, nic: &'static Nic) -> Result<(Opaque, Handle)> {
        let engine = self.engine(nic)?;
        let listener = engine.listen()?;
        let handle = listener.handle();
        let listener = Listener {
            listener,
            reporter: Reporter::default(),
            home: self.home(engine, nic),
        };
        Ok((self.keep(listener), handle))
    }

    /// Starts or continues a connection. Returns a pointer to a [`Comm`], or null for not yet.
    pub fn connect(
        self: &Arc<Self>,
        nic: &'static Nic,
        handle: &[u8; HANDLE_LEN],
    ) -> Result<Opaque, Logged> {
        let address = ptr::from_ref(handle).addr();
        let earlier = self.connects.lock().remove(&address);
        let mut connect = match earlier.filter(|it| it.handle == *handle && ptr::eq(it.nic, nic)) {
            Some(retried) => retried,
            None => {
                let parsed = Handle::from_bytes(handle)?;
                let engine = self.engine(nic)?;
                Connect {
                    handle: *handle,
                    connecting: engine.connect(&parsed)?,
                    thread: self.thread(),
                    engine,
                    nic,
                }
            }
        };
        match connect.connecting.test() {
            Ok(Some(sender)) => {
                let home = self.home(connect.engine, nic);
                Ok(self.keep(Comm::new(Channel::Send(sender.0), home)))
            }
            Ok(None) => {
                self.connects.lock().insert(address, connect);
                Ok(ptr::null_mut())
            }
            Err(error) => Err(Reporter::default().report(error)),
        }
    }

    fn keep(&self, object: impl Send + Sync + 'static) -> Opaque {
        let object = Arc::new(object);
        let pointer = Arc::as_ptr(&object).cast_mut();
        self.objects.lock().insert(pointer.addr(), object);
        pointer.cast()
    }

    /// Closes and frees a listener or a comm.
    pub fn release(&self, object: Opaque) {
        // Closing may wait for the peer, so it happens outside the lock.
        let object = self.objects.lock().remove(&object.addr());
        drop(object);
    }

    /// Closes and frees everything, also what NCCL never closed.
    pub fn finalize(&self) {
        // Engines first: each waits for all its peers at once, where comms would wait in turn.
        let engines = mem::take(&mut *self.engines.lock());
        for engine in engines.iter().filter_map(|opened| opened.engine.upgrade()) {
            engine.close();
        }
        let connects = mem::take(&mut *self.connects.lock());
        let objects = mem::take(&mut *self.objects.lock());
        drop((connects, objects, engines));
    }
}

impl Listener {
    /// Returns a pointer to a [`Comm`], or null for not yet.
    pub fn accept(&self) -> Result<Opaque, Logged> {
        let accepted = (self.listener.accept()).map_err(|error| self.reporter.report(error))?;
        Ok(accepted.map_or(ptr::null_mut(), |receiver| {
            let comm = Comm::new(Channel::Receive(receiver.0), self.home.clone());
            self.home.context.keep(comm)
        }))
    }
}
