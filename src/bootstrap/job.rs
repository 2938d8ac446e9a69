//! The description of a job, with which a worker joins it or a supervisor changes it.

use std::time::{Duration, Instant};
use std::{fmt, io};

use super::client::{Client, Fault};
use super::launcher::{self, Launch};
use super::members::Change;
use super::registry::check_rank;
use super::server::{self, Limits};
use super::settings::Settings;
use super::socket::{self, Deadline, after, earliest, has_passed};
use super::wire::{Identity, Reply, Request, Seat, check_name};
use super::{Member, Membership, Server, Worker, refusal};
use crate::config::variable;
use crate::{Config, Error, ErrorKind, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// How much longer than a join's timeout we wait for the server's answer, which names the missing
/// ranks.
const VERDICT_GRACE: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(5);
const SLOWEST_RETRY: Duration = Duration::from_millis(250);
/// The longest pause between look-ups of a name. Thousands of workers may ask one name server.
const SLOWEST_LOOKUP: Duration = Duration::from_secs(1);

/// A named job, and who this process is in it.
///
/// The number of workers is always stated: by [`Job::rank`], by a launcher, or by the job's
/// list of members. It is 1 otherwise.
#[derive(Clone)]
pub struct Job {
    name: String,
    /// A bad setting is reported by the first call that can fail.
    settings: Result<Settings>,
    identity: Identity,
    timeout: Duration,
    launch: Option<Launch>,
}

impl Job {
    /// The job of this name on the server at [`Config::bootstrap`].
    ///
    /// A job of one worker needs no server.
    pub fn new(name: &str, config: &Config) -> Self {
        Self {
            name: name.to_owned(),
            settings: Settings::new(config),
            identity: Identity::Ranked {
                rank: 0,
                world_size: 1,
            },
            timeout: DEFAULT_TIMEOUT,
            launch: None,
        }
    }

    /// The job that `torchrun`, `mpirun` or `srun` started this process in. Without a
    /// launcher, it is a job of one worker.
    ///
    /// The ranks meet at [`Config::bootstrap`]. Without it they meet on loopback if all are on
    /// this host, or else at `MASTER_ADDR` or the first node of the Slurm step, on a port that
    /// follows from the job's name. The first rank on that host runs the server, unless one is
    /// there already. Across hosts, all need the same [`Config::bootstrap_token`].
    pub fn from_launcher(config: &Config) -> Result<Self> {
        let mut job = Self::new("alone", config);
        let settings = job.settings.as_mut().map_err(|error| error.clone())?;
        let lookup = |name: &str| variable(name)?.into_string().ok();
        let launch = launcher::detect(&lookup, settings.address.as_deref())?;
        settings.address = launch.as_ref().map(|launch| launch.address.clone());
        if let Some(launch) = launch {
            job = job.named(&launch.job).rank(launch.rank, launch.world_size);
            job.launch = Some(launch);
        }
        Ok(job)
    }

    /// Replaces the name, such as the one made from a launcher's variables.
    pub fn named(mut self, name: &str) -> Self {
        name.clone_into(&mut self.name);
        self
    }

    /// Joins as this rank of this many workers. Every worker must state the same size.
    pub fn rank(mut self, rank: usize, world_size: usize) -> Self {
        self.identity = Identity::Ranked { rank, world_size };
        self
    }

    /// Joins as the member with this name, or as the only one on this host. Rank and world
    /// size then come from the job's list.
    pub fn member(mut self, name: &str) -> Self {
        let name = name.to_owned();
        self.identity = Identity::Member { name };
        self
    }

    /// How long a join waits for the server and the other workers. The default is 60 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// The world size that this worker will state, or `None` if the job's list decides it.
    pub fn world_size(&self) -> Option<usize> {
        match self.identity {
            Identity::Ranked { world_size, .. } => Some(world_size),
            Identity::Member { .. } => None,
        }
    }

    /// Waits until every worker of the job has joined. The server may start later, and its name
    /// may come to resolve later.
    ///
    /// # Errors
    /// [`ErrorKind::TimedOut`] names the missing ranks. [`ErrorKind::Bootstrap`] is a duplicate
    /// rank, a disagreeing world size, an unknown member or a refused token.
    pub fn join(&self) -> Result<Worker> {
        check_name("a job's name", &self.name)?;
        match &self.identity {
            Identity::Ranked { rank, world_size } => check_rank(*rank, *world_size)?,
            Identity::Member { name } => check_name("a member's name", name)?,
        }
        let mut job = self.clone();
        let deadline = self.deadline();
        let server = self.retry(deadline, || self.host())?;
        if let (Some(server), Ok(settings)) = (&server, &mut job.settings) {
            let address = &mut settings.address;
            address.get_or_insert_with(|| server.address().to_string());
        }
        let (client, seat) = job.take_seat(deadline)?;
        Ok(Worker::new(job, client, seat, server))
    }

    /// Replaces the list of members. Ranks follow its order.
    ///
    /// Like every change, this raises the rendezvous id, unless the list stays the same.
    pub fn set_members(&self, members: &[Member]) -> Result<Membership> {
        self.change(Change::Set(members.to_vec()))
    }

    /// Adds a member, with the last rank.
    pub fn add_member(&self, member: Member) -> Result<Membership> {
        self.change(Change::Add(member))
    }

    /// Removes the member with this name, or the only one on this host. Those after it move up.
    pub fn remove_member(&self, name: &str) -> Result<Membership> {
        self.change(Change::Remove(name.to_owned()))
    }

    /// The members and the rendezvous id as they are now.
    pub fn members(&self) -> Result<Membership> {
        self.ask_for_members(&Request::Members)
    }

    fn change(&self, change: Change) -> Result<Membership> {
        change.check()?;
        self.ask_for_members(&Request::Change(change))
    }

    /// Makes one attempt, since a change whose reply was lost must not be made twice.
    fn ask_for_members(&self, request: &Request) -> Result<Membership> {
        check_name("a job's name", &self.name)?;
        let (address, settings) = self.meeting_point()?;
        let deadline = after(self.timeout.max(VERDICT_GRACE));
        let membership = |reply| match reply {
            Reply::Members(membership) => Some(membership),
            _ => None,
        };
        Client::connect(address, settings, &self.name, deadline)
            .and_then(|mut client| client.ask(request, deadline, membership))
            .map_err(|fault| {
                let context = format!("cannot reach the bootstrap server at {address}");
                fault.into_error(ErrorKind::Bootstrap, &context)
            })
    }

    fn settings(&self) -> Result<&Settings> {
        self.settings.as_ref().map_err(Error::clone)
    }

    fn meeting_point(&self) -> Result<(&str, &Settings)> {
        let settings = self.settings()?;
        let address = settings.address.as_deref().ok_or_else(|| {
            refusal(format!(
                "job {:?} has no meeting point; set FABWIRE_BOOTSTRAP to the server's HOST:PORT",
                self.name
            ))
        })?;
        Ok((address, settings))
    }

    /// When a join that starts now times out.
    pub(super) fn deadline(&self) -> Deadline {
        after(self.timeout)
    }

    /// Starts the server if that falls to this worker.
    fn host(&self) -> Result<Option<Server>, Fault> {
        let settings = self.settings()?;
        let is_rank_zero = matches!(self.identity, Identity::Ranked { rank: 0, .. });
        let (address, may_exist) = match (&self.launch, &settings.address) {
            (Some(launch), _) if is_rank_zero || launch.is_on_any_host && launch.is_first_here => {
                (&*launch.address, launch.is_on_any_host)
            }
            (None, None) if self.world_size() == Some(1) => (server::ANY_LOCAL_PORT, false),
            _ => return Ok(None),
        };
        let is_elsewhere = |cause: &io::Error| {
            use io::ErrorKind::{AddrInUse, AddrNotAvailable};
            matches!(cause.kind(), AddrInUse | AddrNotAvailable)
        };
        match server::listen(address, settings)? {
            Ok(listeners) => {
                let server =
                    Server::serve(listeners, settings, Some(&self.name), Limits::default());
                Ok(Some(server?))
            }
            Err(cause) if may_exist && is_elsewhere(&cause) => Ok(None),
            Err(cause) => Err(server::cannot_listen(address, &cause).into()),
        }
    }

    /// Joins, and tries again while the server has yet to start, or is that of an earlier run and
    /// about to end.
    pub(super) fn take_seat(&self, deadline: Deadline) -> Result<(Client, Seat)> {
        let (address, settings) = self.meeting_point()?;
        let left = || deadline.map_or(Duration::MAX, |at| at - Instant::now());
        let patience = || after(left().saturating_add(VERDICT_GRACE));
        self.retry(deadline, || {
            let mut client = Client::connect(address, settings, &self.name, patience())?;
            let join = Request::Join {
                identity: self.identity.clone(),
                timeout: left(),
            };
            let seat = client.ask(&join, patience(), |reply| match reply {
                Reply::Joined(seat) if seat.rank < seat.world_size => Some(seat),
                _ => None,
            })?;
            Ok((client, seat))
        })
    }

    /// Repeats a step of a join until it works, fails for good or `deadline` has passed.
    fn retry<T>(&self, deadline: Deadline, attempt: impl Fn() -> Result<T, Fault>) -> Result<T> {
        let mut pause = FIRST_RETRY;
        loop {
            let slowest = match attempt() {
                Ok(outcome) => return Ok(outcome),
                Err(Fault::Final(error)) => return Err(error),
                Err(fault) if has_passed(deadline) => return Err(self.timed_out(fault)),
                Err(Fault::Unreachable(_)) => SLOWEST_RETRY,
                Err(Fault::Unresolved(_)) => SLOWEST_LOOKUP,
            };
            socket::poll(&mut [], earliest([deadline, after(pause)]));
            pause = slowest.min(pause * 2);
        }
    }

    fn timed_out(&self, last: Fault) -> Error {
        let hint = match (&self.launch, &last) {
            (None, _) | (_, Fault::Unresolved(_)) => "",
            (Some(launch), _) if launch.is_on_any_host => {
                " (missing rank: 0, or the first on that host, which hosts it)"
            }
            (Some(_), _) => " (missing rank: 0, which hosts it)",
        };
        let address = self.meeting_point().map_or("", |(address, _)| address);
        let context = format!(
            "job {:?}: the join timed out with no bootstrap server at {address}{hint}",
            self.name
        );
        last.into_error(ErrorKind::TimedOut, &context)
    }
}

// Written by hand to keep the token out of logs.
impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("name", &self.name)
            .field("identity", &self.identity)
            .finish_non_exhaustive()
    }
}
