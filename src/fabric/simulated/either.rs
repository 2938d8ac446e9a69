//! A real or a simulated endpoint, so that unit tests can run the public API and the plugin on
//! both.

use std::sync::Arc;

use super::Simulated;
use crate::error::{Error, Result};
use crate::fabric::{
    Capabilities, Completion, Endpoint, Fabric, Found, MemoryKind, Operation, PeerAddress, Posted,
    Registrar, Registration, Rights, Sleep, Suspect,
};

pub(crate) struct Either(Box<dyn Fabric>);

impl From<Endpoint> for Either {
    fn from(endpoint: Endpoint) -> Self {
        Self(Box::new(endpoint))
    }
}

impl From<Simulated> for Either {
    fn from(endpoint: Simulated) -> Self {
        Self(Box::new(endpoint))
    }
}

impl Fabric for Either {
    fn capabilities(&self) -> &Capabilities {
        self.0.capabilities()
    }

    fn address(&self) -> &[u8] {
        self.0.address()
    }

    fn describe(&self, address: &[u8]) -> String {
        self.0.describe(address)
    }

    fn insert(&mut self, address: &[u8]) -> Result<PeerAddress> {
        self.0.insert(address)
    }

    fn remove(&mut self, peer: PeerAddress) -> Result<()> {
        self.0.remove(peer)
    }

    fn is_gone(&mut self, suspect: Suspect) -> bool {
        self.0.is_gone(suspect)
    }

    unsafe fn register(
        &mut self,
        address: usize,
        len: usize,
        kind: MemoryKind,
        rights: Rights,
    ) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.0.register(address, len, kind, rights) }
    }

    fn registrar(&self) -> Option<Arc<dyn Registrar>> {
        self.0.registrar()
    }

    fn deregister(&mut self, registration: Registration) -> Result<()> {
        self.0.deregister(registration)
    }

    unsafe fn post(&mut self, operation: Operation<'_>) -> Result<Posted> {
        // SAFETY: the caller's promise.
        unsafe { self.0.post(operation) }
    }

    fn read_queue(&mut self) -> Found {
        self.0.read_queue()
    }

    fn count_entries(&mut self, found: Found) -> usize {
        self.0.count_entries(found)
    }

    fn completion(&mut self, index: usize) -> Option<Completion> {
        self.0.completion(index)
    }

    fn prepare_sleep(&mut self) -> Sleep {
        self.0.prepare_sleep()
    }

    fn poll_events(&mut self, completions: &mut Vec<Completion>) {
        self.0.poll_events(completions);
    }

    fn diagnose(&self) -> Option<Error> {
        self.0.diagnose()
    }

    fn close(&mut self) -> Result<()> {
        self.0.close()
    }
}
