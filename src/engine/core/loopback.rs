//! RDMA operations on our own memory, which is how the engine reaches device memory: writes
//! that place eager messages, and reads that flush.

use std::collections::VecDeque;

use arrayvec::ArrayVec;

use super::Core;
use super::copy::LINE;
use super::memory::Range;
use super::operations::Purpose;
use super::packets::Packet;
use super::resources::Resources;
use crate::error::{Error, Result};
use crate::fabric::{Access, Fabric, Operation, PeerAddress, Posted, Remote, Signal};
use crate::protocol::{Host, Id, MAX_RAILS, RequestId, SlotId, Span, Table};

pub(super) type StepId = Id<Step>;

#[derive(Clone, Copy)]
enum Goal {
    Place(SlotId),
    Flush(RequestId),
}

struct Job {
    goal: Goal,
    steps: usize,
    failure: Option<Error>,
}

/// One operation between a packet buffer and device memory.
pub(crate) struct Step {
    job: Id<Job>,
    rail: usize,
    /// Held until the step ends.
    device: Span,
    /// The error if there was no buffer to be had.
    packet: Result<Packet>,
}

#[derive(Default)]
pub(super) struct Loopback {
    /// Our own address on each rail, once needed.
    addresses: ArrayVec<PeerAddress, MAX_RAILS>,
    jobs: Table<Job>,
    steps: Table<Step>,
    unposted: VecDeque<StepId>,
}

impl Loopback {
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        !self.unposted.is_empty()
    }

    fn add_job(&mut self, goal: Goal) -> Id<Job> {
        self.jobs.insert(Job {
            goal,
            steps: 0,
            failure: None,
        })
    }
}

impl<F: Fabric> Resources<F> {
    fn add_step(&mut self, job: Id<Job>, rail: usize, device: Span, bytes: &[u8]) {
        self.memory.hold(device);
        let step = self.loopback.steps.insert(Step {
            job,
            rail,
            device,
            packet: self.packets.take_filled(&mut self.rails, bytes),
        });
        self.loopback.jobs[job].steps += 1;
        self.loopback.unposted.push_back(step);
    }

    pub(super) fn queue_placement(&mut self, slot: SlotId, span: Span, bytes: &[u8]) {
        let job = self.loopback.add_job(Goal::Place(slot));
        let longest = self.packets.size().min(self.capabilities.max_write_size);
        let mut address = span.address;
        for chunk in bytes.chunks((longest - longest % LINE).max(1)) {
            let len = chunk.len();
            self.add_step(
                job,
                0,
                Span {
                    address,
                    len,
                    ..span
                },
                chunk,
            );
            address += len;
        }
    }
}

impl<F: Fabric> Core<F> {
    /// Reads a byte of each range of device memory through every rail. On PCIe a read returns
    /// only after the writes before it have landed. None if there is nothing to read.
    pub fn flush(
        &mut self,
        ranges: impl Iterator<Item = Result<Range>> + Clone,
    ) -> Result<Option<RequestId>> {
        self.protocol.check_open()?;
        let check =
            |core: &Self, range| core.resources.memory.check(range?, Access::SendAndReceive);
        for range in ranges.clone() {
            check(self, range)?;
        }
        let mut started = None;
        for range in ranges {
            let span = check(self, range)?;
            if span.len == 0 || self.resources.memory.of(span).is_host() {
                continue;
            }
            let (_, job) = *started.get_or_insert_with(|| {
                let request = self.protocol.start_local();
                (
                    request,
                    self.resources.loopback.add_job(Goal::Flush(request)),
                )
            });
            for rail in 0..self.resources.rails.len() {
                self.resources
                    .add_step(job, rail, Span { len: 1, ..span }, &[]);
            }
        }
        self.post_loopback();
        Ok(started.map(|(request, _)| request))
    }

    pub(super) fn post_loopback(&mut self) {
        while let Some(id) = self.resources.loopback.unposted.pop_front() {
            match self.post_step(id) {
                Ok(Posted::Yes) => self.effort += 1,
                Ok(Posted::Later) => return self.resources.loopback.unposted.push_front(id),
                Err(error) => self.handle_step_end(id, Some(error)),
            }
        }
    }

    fn post_step(&mut self, id: StepId) -> Result<Posted> {
        let resources = &mut self.resources;
        while let Some(rail) = resources.rails.get_mut(resources.loopback.addresses.len()) {
            let address = rail.address().to_vec();
            resources.loopback.addresses.push(rail.insert(&address)?);
        }
        let step = &resources.loopback.steps[id];
        let local = (resources.packets).local(step.packet.clone()?, step.device.len, step.rail);
        let target = resources.target(step.device, step.rail);
        let remote = Remote {
            address: target.address.get(),
            key: target.key.get(),
        };
        let (ourselves, goal) = (
            resources.loopback.addresses[step.rail],
            resources.loopback.jobs[step.job].goal,
        );
        let fabric = &mut resources.rails[step.rail];
        self.operations.post(Purpose::Loopback(id), |context| {
            let operation = match goal {
                Goal::Place(_) => Operation::Write {
                    to: ourselves,
                    parts: &[(local, remote)],
                    signal: Signal::Delivery,
                    context,
                },
                Goal::Flush(_) => Operation::Read {
                    from: ourselves,
                    source: remote,
                    into: local,
                    context,
                },
            };
            // SAFETY: the step keeps its packet and holds the device memory until it ends.
            unsafe { fabric.post(operation) }
        })
    }

    pub(super) fn handle_step_end(&mut self, id: StepId, failure: Option<Error>) {
        let resources = &mut self.resources;
        let Some(step) = resources.loopback.steps.remove(id) else {
            return;
        };
        resources.release(step.device);
        if let Ok(packet) = step.packet {
            resources.packets.give_back(packet);
        }
        let job = &mut resources.loopback.jobs[step.job];
        job.steps -= 1;
        job.failure = job.failure.take().or(failure);
        if job.steps == 0
            && let Some(Job { goal, failure, .. }) = resources.loopback.jobs.remove(step.job)
        {
            match goal {
                Goal::Place(slot) => self
                    .protocol
                    .handle_placed(resources, slot, failure.as_ref()),
                Goal::Flush(request) => self.protocol.handle_local_end(request, failure.as_ref()),
            }
        }
    }

    /// Ends every step, once the endpoints are closed.
    pub(super) fn abandon_loopback(&mut self, error: &Error) {
        self.resources.loopback.unposted.clear();
        for id in self.resources.loopback.steps.select(|_| true) {
            self.handle_step_end(id, Some(error.clone()));
        }
    }
}
