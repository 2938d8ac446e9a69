//! A worker that has joined its job.

use std::fmt;

use parking_lot::Mutex;

use super::client::{Client, done};
use super::wire::{MAX_VALUE, Reply, Request, Seat};
use super::{Job, Server, refusal};
use crate::{ErrorKind, Handle, Result};

/// This process's place in a job. Dropping the worker leaves the job. If this process hosts the
/// server, the drop waits for a paused worker which has yet to read the result of its last call.
///
/// All workers must make the same barriers and all-gathers, in the same order. These calls sleep
/// for as long as the others take, and fail with
/// - [`ErrorKind::PeerLost`] once a worker or the server has left or died, or its host has been
///   silent for [`Config::peer_timeout`](crate::Config::peer_timeout);
/// - [`ErrorKind::MembershipChanged`] once this worker's rendezvous id is old.
///
/// After either, every call fails until [`Worker::rejoin`].
pub struct Worker {
    job: Job,
    seat: Seat,
    // Declared before the server, so that the others hear which rank left before the server stops.
    client: Mutex<Client>,
    _hosted: Option<Server>,
}

impl Worker {
    pub(super) fn new(job: Job, client: Client, seat: Seat, hosted: Option<Server>) -> Self {
        Self {
            job,
            seat,
            client: Mutex::new(client),
            _hosted: hosted,
        }
    }

    /// This worker's number, from 0.
    pub fn rank(&self) -> usize {
        self.seat.rank
    }

    /// The number of workers.
    pub fn world_size(&self) -> usize {
        self.seat.world_size
    }

    /// Which membership this worker joined: 1 for the first, and one more for each change.
    pub fn rendezvous_id(&self) -> u64 {
        self.seat.rendezvous_id
    }

    /// Waits until every worker has called `barrier`.
    pub fn barrier(&self) -> Result<()> {
        self.ask(&Request::Barrier, done)
    }

    /// Gives every worker the values of all, in the order of their ranks.
    ///
    /// A value has at most 1 MiB, and all together at most 64 MiB. Their lengths may differ.
    pub fn all_gather(&self, value: &[u8]) -> Result<Vec<Vec<u8>>> {
        if value.len() > MAX_VALUE {
            return Err(refusal(format!(
                "an all-gather takes values of at most {MAX_VALUE} bytes, not {}",
                value.len()
            )));
        }
        self.ask(&Request::Gather(value.to_vec()), |reply| match reply {
            Reply::Gathered(values) if values.len() == self.world_size() => Some(values),
            _ => None,
        })
    }

    /// Gives every worker the handles of all, in the order of their ranks.
    pub fn exchange_handles(&self, handle: &Handle) -> Result<Vec<Handle>> {
        let all = self.all_gather(&handle.to_bytes())?;
        all.iter().map(|bytes| Handle::from_bytes(bytes)).collect()
    }

    /// Fails if a barrier would, without waiting for the other workers. This is how a busy
    /// worker notices a change of membership.
    pub fn check(&self) -> Result<()> {
        self.ask(&Request::Check, done)
    }

    /// Leaves, and [joins](Job::join) the job as it is now. Rank, world size and rendezvous id
    /// may all change, so exchange handles and connect again.
    ///
    /// If a member has died, this waits until it is back or has been removed from the list.
    pub fn rejoin(&mut self) -> Result<()> {
        let client = self.client.get_mut();
        // This fails only on a connection that has ended already, which frees the rank too.
        client.leave().ok();
        (*client, self.seat) = self.job.take_seat(self.job.deadline())?;
        Ok(())
    }

    fn ask<T>(&self, request: &Request, expect: impl FnOnce(Reply) -> Option<T>) -> Result<T> {
        let mut client = self.client.lock();
        client.ask(request, None, expect).map_err(|fault| {
            let context = format!(
                "lost the bootstrap server at {} (if a rank hosted it, as rank 0 does under a \
                 launcher, that rank has left or died)",
                client.address
            );
            fault.into_error(ErrorKind::PeerLost, &context)
        })
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("job", &self.job)
            .field("seat", &self.seat)
            .finish_non_exhaustive()
    }
}
