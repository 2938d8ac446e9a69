//! What the server knows about one job. No I/O, and the caller tells the time.
//!
//! A worker first waits in the lobby. Once every rank is there, they all move into a new
//! group, where barriers and all-gathers happen. A group that loses a worker, or whose list of
//! members changes, has failed for good, and its workers go through the lobby again.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::time::Instant;

use super::members::{Change, Membership, abridge};
use super::refusal;
use super::wire::{Identity, MAX_GATHERED, MAX_WORKERS, Reply, Request, Seat};
use crate::{Error, ErrorKind, Result};

/// A connection to the server. Ids rise, and are never used again.
pub type ClientId = u64;

/// Replies to send, each with the clients that get it.
pub type Outbox = Vec<(Vec<ClientId>, Reply)>;

pub struct Registry {
    job: String,
    membership: Membership,
    /// The workers that wait to join, by rank. All of them agree on the world size.
    lobby: BTreeMap<usize, Waiter>,
    /// The latest group. An earlier one lives on only in `dismissed`.
    group: Option<Group>,
    /// The workers of failed groups, each with the error that answers all its requests.
    dismissed: HashMap<ClientId, Error>,
}

struct Waiter {
    client: ClientId,
    identity: Identity,
    /// `None` if the deadline is too far off for the clock.
    deadline: Option<Instant>,
}

struct Group {
    /// By rank.
    clients: Vec<ClientId>,
    ranks: HashMap<ClientId, usize>,
    /// The workers that wait, by rank: with a value in an all-gather, with none in a barrier.
    arrived: BTreeMap<usize, Option<Vec<u8>>>,
    gathered_bytes: usize,
}

impl Registry {
    pub fn new(job: &str) -> Self {
        Self {
            job: job.to_owned(),
            membership: Membership::default(),
            lobby: BTreeMap::new(),
            group: None,
            dismissed: HashMap::new(),
        }
    }

    /// Whether `client` has joined or waits to, and so may be silent for any time.
    pub fn has_worker(&self, client: ClientId) -> bool {
        self.rank_in_group(client).is_some()
            || self.dismissed.contains_key(&client)
            || self.lobby.values().any(|waiter| waiter.client == client)
    }

    /// Whether the job has no workers and no members, so that it can be forgotten.
    pub fn is_vacant(&self) -> bool {
        self.membership.members.is_empty()
            && self.lobby.is_empty()
            && self.group.is_none()
            && self.dismissed.is_empty()
    }

    pub fn handle_request(
        &mut self,
        client: ClientId,
        request: Request,
        now: Instant,
        outbox: &mut Outbox,
    ) {
        let outcome = match request {
            Request::Join { .. } if self.has_worker(client) => {
                Err(refusal("this connection has joined already"))
            }
            Request::Join { identity, timeout } => {
                let deadline = now.checked_add(timeout);
                let waiter = Waiter {
                    client,
                    identity,
                    deadline,
                };
                self.admit(waiter, outbox).map(|()| None)
            }
            Request::Barrier => self.arrive(client, None, outbox).map(|()| None),
            Request::Gather(value) => self.arrive(client, Some(value), outbox).map(|()| None),
            Request::Check => self.rank_of(client).map(|_| Some(Reply::Done)),
            Request::Change(change) => self
                .change(change, outbox)
                .map(|()| Some(Reply::Members(self.membership.clone()))),
            Request::Members => Ok(Some(Reply::Members(self.membership.clone()))),
            Request::Hello { .. } | Request::OtherVersion(_) => Err(refusal("greeted twice")),
        };
        if let Some(reply) = outcome.unwrap_or_else(|error| Some(self.failure(&error))) {
            outbox.push((vec![client], reply));
        }
    }

    /// The connection has ended. `peer` says where it came from.
    pub fn handle_departure(&mut self, client: ClientId, peer: &str, outbox: &mut Outbox) {
        self.lobby.retain(|_, waiter| waiter.client != client);
        if let Some(rank) = self.rank_in_group(client) {
            let message = format!("rank {} at {peer} has left or died", self.describe(rank));
            self.dismiss(Error::new(ErrorKind::PeerLost, message), outbox);
        }
        self.dismissed.remove(&client);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.lobby.values().filter_map(|w| w.deadline).min()
    }

    pub fn handle_time(&mut self, now: Instant, outbox: &mut Outbox) {
        if self.next_deadline().is_none_or(|deadline| deadline > now) {
            return;
        }
        let world_size = self.world_size().unwrap_or(0);
        let missing = (0..world_size).filter(|rank| !self.lobby.contains_key(rank));
        let message = format!(
            "the join timed out with {} of {world_size} workers; missing ranks: {}",
            self.lobby.len(),
            abridge(missing.map(|rank| self.describe(rank))),
        );
        // Without a list, nothing can make up for a rank that gives up. The others hear the
        // cause now, before a server that rank 0 hosts is gone.
        let everyone = self.membership.members.is_empty();
        let mut expired = Vec::new();
        self.lobby.retain(|_, waiter| {
            let stays = !everyone && waiter.deadline.is_none_or(|deadline| deadline > now);
            expired.extend((!stays).then_some(waiter.client));
            stays
        });
        let error = Error::new(ErrorKind::TimedOut, message);
        outbox.push((expired, self.failure(&error)));
    }

    fn failure(&self, error: &Error) -> Reply {
        let message = format!("job {:?}: {error}", self.job);
        Reply::Failed(Error::new(error.kind(), message))
    }

    fn describe(&self, rank: usize) -> String {
        match self.membership.members.get(rank) {
            Some(member) => format!("{rank} ({member})"),
            None => rank.to_string(),
        }
    }

    /// The size of the list of members, or else the size that the first workers to join have
    /// stated.
    fn world_size(&self) -> Option<usize> {
        if !self.membership.members.is_empty() {
            return Some(self.membership.members.len());
        }
        match self.lobby.values().next().map(|waiter| &waiter.identity) {
            Some(Identity::Ranked { world_size, .. }) => Some(*world_size),
            _ => self.group.as_ref().map(|group| group.clients.len()),
        }
    }

    fn rank_in_group(&self, client: ClientId) -> Option<usize> {
        self.group.as_ref()?.ranks.get(&client).copied()
    }

    fn rank_of(&self, client: ClientId) -> Result<usize> {
        self.rank_in_group(client).ok_or_else(|| {
            let dismissal = self.dismissed.get(&client).cloned();
            dismissal.unwrap_or_else(|| refusal("this connection has not joined"))
        })
    }

    fn admit(&mut self, waiter: Waiter, outbox: &mut Outbox) -> Result<()> {
        let (rank, world_size) = match &waiter.identity {
            Identity::Ranked { rank, world_size } => {
                check_rank(*rank, *world_size)?;
                (*rank, *world_size)
            }
            Identity::Member { name } => {
                let rank = self.membership.rank_of(name)?;
                (rank, self.membership.members.len())
            }
        };
        if let Some(stated) = self.world_size().filter(|&stated| stated != world_size) {
            return Err(refusal(format!(
                "rank {rank} states a world size of {world_size}, but the job has {stated} workers"
            )));
        }
        // While a group stands, all of its ranks are taken.
        if self.group.is_some() || self.lobby.contains_key(&rank) {
            return Err(refusal(format!(
                "duplicate rank {}: another worker holds it; if that one belongs to another \
                 job, give the jobs different names",
                self.describe(rank)
            )));
        }
        self.lobby.insert(rank, waiter);
        if self.lobby.len() == world_size {
            self.form_group(outbox);
        }
        Ok(())
    }

    fn form_group(&mut self, outbox: &mut Outbox) {
        let lobby = mem::take(&mut self.lobby);
        let clients: Vec<_> = lobby.into_values().map(|waiter| waiter.client).collect();
        outbox.extend(clients.iter().enumerate().map(|(rank, &client)| {
            let seat = Seat {
                rank,
                world_size: clients.len(),
                rendezvous_id: self.membership.rendezvous_id.max(1),
            };
            (vec![client], Reply::Joined(seat))
        }));
        self.group = Some(Group {
            ranks: clients.iter().copied().zip(0..).collect(),
            clients,
            arrived: BTreeMap::new(),
            gathered_bytes: 0,
        });
    }

    fn arrive(
        &mut self,
        client: ClientId,
        value: Option<Vec<u8>>,
        outbox: &mut Outbox,
    ) -> Result<()> {
        let rank = self.rank_of(client)?;
        if let Some(group) = &mut self.group
            && let Err(error) = group.arrive(rank, value, outbox)
        {
            self.dismiss(error, outbox);
        }
        Ok(())
    }

    /// Fails the group: at once for those that wait, and at their next call for the rest.
    fn dismiss(&mut self, error: Error, outbox: &mut Outbox) {
        let Some(group) = self.group.take() else {
            return;
        };
        let waiting = group.arrived.keys().map(|&rank| group.clients[rank]);
        outbox.push((waiting.collect(), self.failure(&error)));
        let workers = group.clients.into_iter();
        self.dismissed
            .extend(workers.map(|client| (client, error.clone())));
    }

    fn change(&mut self, change: Change, outbox: &mut Outbox) -> Result<()> {
        if self.membership.members.is_empty() && self.world_size().is_some() {
            return Err(refusal(
                "its workers state their own ranks, so it cannot be given members",
            ));
        }
        if !self.membership.apply(change)? {
            return Ok(());
        }
        let message = format!(
            "the members have changed and this worker's rendezvous id is old; the id is now {}, \
             with {} workers: join again",
            self.membership.rendezvous_id,
            self.membership.members.len()
        );
        let error = Error::new(ErrorKind::MembershipChanged, message);
        self.dismiss(error.clone(), outbox);
        self.dismissed
            .values_mut()
            .for_each(|dismissal| *dismissal = error.clone());

        // Those in the lobby have no id yet, so they go on waiting under the new list.
        for waiter in mem::take(&mut self.lobby).into_values() {
            let client = waiter.client;
            if let Err(error) = self.admit(waiter, outbox) {
                outbox.push((vec![client], self.failure(&error)));
            }
        }
        Ok(())
    }
}

impl Group {
    fn arrive(&mut self, rank: usize, value: Option<Vec<u8>>, outbox: &mut Outbox) -> Result<()> {
        let gathers = value.is_some();
        let first = self.arrived.first_key_value();
        let dissenter = first.filter(|(_, value)| value.is_some() != gathers);
        let dissenter = dissenter.map(|(&other, _)| other);
        self.gathered_bytes += value.as_ref().map_or(0, Vec::len);
        self.arrived.insert(rank, value);

        if let Some(other) = dissenter {
            let (gather, barrier) = if gathers {
                (rank, other)
            } else {
                (other, rank)
            };
            return Err(refusal(format!(
                "rank {gather} is in an all-gather while rank {barrier} is in a barrier"
            )));
        }
        if self.gathered_bytes > MAX_GATHERED {
            return Err(refusal(format!(
                "the values of an all-gather add up to more than {MAX_GATHERED} bytes"
            )));
        }
        if self.arrived.len() == self.clients.len() {
            self.gathered_bytes = 0;
            let values: Option<_> = mem::take(&mut self.arrived).into_values().collect();
            let reply = values.map_or(Reply::Done, Reply::Gathered);
            outbox.push((self.clients.clone(), reply));
        }
        Ok(())
    }
}

pub fn check_rank(rank: usize, world_size: usize) -> Result<()> {
    if !(1..=MAX_WORKERS).contains(&world_size) {
        return Err(refusal(format!(
            "the world size must be 1 to {MAX_WORKERS}, not {world_size}"
        )));
    }
    if rank >= world_size {
        return Err(refusal(format!(
            "there is no rank {rank} in a world size of {world_size}; ranks start at 0"
        )));
    }
    Ok(())
}
