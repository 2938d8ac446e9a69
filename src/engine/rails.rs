//! An engine's endpoints, one for each rail, and what all of them can do.

use arrayvec::ArrayVec;

use crate::error::{Error, Result};
use crate::fabric::{Capabilities, Fabric, MemoryKind, Registration, Rights};
use crate::protocol::limits::MAX_RAILS;

/// A registration on each rail.
pub(super) type Registrations = ArrayVec<Registration, MAX_RAILS>;

pub(super) struct Rails<F> {
    /// Empty once closed.
    pub endpoints: Vec<F>,
    pub capabilities: Capabilities,
}

impl<F: Fabric> Rails<F> {
    /// Takes from 1 to [`MAX_RAILS`] endpoints of one provider.
    pub fn new(endpoints: Vec<F>) -> Self {
        let mut all = endpoints[0].capabilities().clone();
        for rail in endpoints.iter().map(F::capabilities) {
            all.inject_size = all.inject_size.min(rail.inject_size);
            all.packet_size = all.packet_size.min(rail.packet_size);
            all.max_write_size = all.max_write_size.min(rail.max_write_size);
            all.write_parts = all.write_parts.min(rail.write_parts);
            all.receive_depth = all.receive_depth.min(rail.receive_depth);
            all.transmit_depth = all.transmit_depth.min(rail.transmit_depth);
            all.write_data &= rail.write_data;
            all.deregistration_fences &= rail.deregistration_fences;
            all.cuda &= rail.cuda;
            all.dmabuf &= rail.dmabuf;
        }
        Self {
            endpoints,
            capabilities: all,
        }
    }

    pub fn are_closed(&self) -> bool {
        self.endpoints.is_empty()
    }

    /// Registers on every rail or on none.
    ///
    /// # Safety
    /// As for [`Fabric::register`].
    pub unsafe fn register(
        &mut self,
        (address, len): (usize, usize),
        kind: MemoryKind,
        rights: Rights,
    ) -> Result<Registrations> {
        let mut registrations = Registrations::new();
        for rail in 0..self.endpoints.len() {
            // SAFETY: the caller's promise.
            match unsafe { self.endpoints[rail].register(address, len, kind, rights) } {
                Ok(registration) => registrations.push(registration),
                Err(error) => {
                    // The first error is the one that says what to do.
                    drop(self.deregister(&registrations));
                    return Err(error);
                }
            }
        }
        Ok(registrations)
    }

    /// Ends a registration on each rail. Once the endpoints are closed this does nothing, because
    /// their registrations ended with them.
    pub fn deregister(&mut self, registrations: &[Registration]) -> Result<()> {
        let pairs = self.endpoints.iter_mut().zip(registrations);
        let outcomes = pairs.map(|(endpoint, &registration)| endpoint.deregister(registration));
        outcomes.fold(Ok(()), Result::and)
    }

    /// Closes the endpoints. After an error, everything that was posted or advertised must be
    /// leaked.
    pub fn close(&mut self) -> Result<(), Error> {
        let endpoints = std::mem::take(&mut self.endpoints).into_iter();
        endpoints.map(|mut it| it.close()).fold(Ok(()), Result::and)
    }
}
