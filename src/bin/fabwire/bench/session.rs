//! Rank 0 gives orders; it and the last rank pass them to their workers.
//!
//! After each order the ranks trade their status until both ends have answered. They do so at
//! least twice a second, which is how a dead rank, a dead worker and a hang all come to light,
//! even with a contender that would wait for ever.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::contender::Contender;
use super::cores::Placement;
use super::process::Process;
use super::site::Site;
use super::worker::{Assignment, Connected, Job, Outcome, Reply, Request, Side};
use crate::launch::Team;

const STATUS_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
enum Order {
    /// End any workers, and choose the device of those that follow.
    Survey {
        provider: Option<String>,
    },
    /// Start the next worker.
    Start {
        contender: Contender,
        placement: Placement,
        largest: usize,
    },
    /// Give a worker the other side's address.
    Introduce {
        worker: usize,
        addresses: [Vec<u8>; 2],
    },
    Run {
        worker: usize,
        job: Job,
    },
    /// The end, and the error that brought it about.
    Finish(Option<String>),
}

#[derive(Clone, Serialize, Deserialize)]
enum Status {
    Busy,
    /// Rank 0 has run out of patience.
    Overdue,
    Surveyed(Site),
    Replied(Reply),
}

/// One rank's part in a run.
struct Rank<'a> {
    team: &'a Team,
    /// `None` for the ranks between the first and the last, which only keep step.
    side: Option<Side>,
    site: Option<Site>,
    workers: Vec<Process>,
}

impl<'a> Rank<'a> {
    fn new(team: &'a Team) -> Result<Self> {
        // Ranks are dealt out host by host, so these two are the likeliest to be apart.
        let side = match team.rank() {
            0 => Some(Side::Initiator),
            rank => (rank == team.size() - 1).then_some(Side::Responder),
        };
        let rank = Self {
            team,
            side,
            site: None,
            workers: Vec::new(),
        };
        ensure!(
            team.size() >= 2,
            "measuring takes two ranks, and there is one"
        );
        let [ours, theirs]: [String; 2] = rank.trade(&env!("CARGO_PKG_VERSION"))?;
        ensure!(ours == theirs, "the ranks run fabwire {ours} and {theirs}");
        Ok(rank)
    }

    /// The values of the two ends.
    fn trade<T: DeserializeOwned>(&self, value: &impl Serialize) -> Result<[T; 2]> {
        let values = self.team.all_gather(&serde_json::to_vec(value)?);
        let values = values.context("the other rank is lost")?;
        let read = |bytes: &[u8]| {
            serde_json::from_slice(bytes).context("another rank runs a different command")
        };
        Ok([read(&values[0])?, read(&values[values.len() - 1])?])
    }

    /// Carries out an order, and returns when both ends have an answer or one has failed.
    fn obey(&mut self, order: Order, deadline: Option<Instant>) -> Result<[Status; 2]> {
        let failed = |error| Status::Replied(Reply::Failed(format!("{error:#}")));
        let (mut status, worker) = match self.side {
            Some(side) => self
                .begin(order, side)
                .unwrap_or_else(|e| (failed(e), None)),
            None => (Status::Busy, None),
        };
        loop {
            if let (Status::Busy, Some(worker)) =
                (&status, worker.and_then(|at| self.workers.get_mut(at)))
            {
                let reply = worker.reply(STATUS_INTERVAL);
                status = reply.map_or_else(failed, |r| r.map_or(Status::Busy, Status::Replied));
            }
            let is_overdue = deadline.is_some_and(|deadline| Instant::now() > deadline);
            let both = self.trade(if is_overdue {
                &Status::Overdue
            } else {
                &status
            })?;
            let is_final = |s: &_| matches!(s, Status::Overdue | Status::Replied(Reply::Failed(_)));
            if both.iter().any(is_final) || !both.iter().any(|s| matches!(s, Status::Busy)) {
                return Ok(both);
            }
        }
    }

    /// The status after the first step of an order, and the worker that has the rest to do.
    fn begin(&mut self, order: Order, side: Side) -> Result<(Status, Option<usize>)> {
        let (worker, request) = match order {
            Order::Survey { provider } => {
                self.end_workers();
                let site = Site::survey(provider.as_deref(), self.team.is_local())?;
                return Ok((Status::Surveyed(self.site.insert(site).clone()), None));
            }
            Order::Start {
                contender,
                placement,
                largest,
            } => {
                let site = self.site.as_ref().context("no device is chosen")?;
                let process = Process::start(&site.variables(&contender))?;
                self.workers.push(process);
                let assignment = Assignment {
                    contender,
                    side,
                    placement,
                    device: site.device.clone(),
                    largest,
                };
                (self.workers.len() - 1, Request::Open(assignment))
            }
            Order::Introduce { worker, addresses } => {
                let theirs = addresses[1 - side as usize].clone();
                (worker, Request::PeerAddress(theirs))
            }
            Order::Run { worker, job } => (worker, Request::Run(job)),
            Order::Finish(_) => bail!("the run has ended"),
        };
        let process = self.workers.get_mut(worker).context("no such worker")?;
        process.ask(&request)?;
        Ok((Status::Busy, Some(worker)))
    }

    fn end_workers(&mut self) {
        // All at once, before the first is waited for.
        self.workers.iter_mut().for_each(Process::dismiss);
        self.workers.clear();
    }
}

impl Drop for Rank<'_> {
    fn drop(&mut self) {
        self.end_workers();
    }
}

/// Serves rank 0 until it has finished. Gives its error, if it had one.
pub fn follow(team: &Team) -> Result<Option<String>> {
    let mut rank = Rank::new(team)?;
    loop {
        match rank.trade(&None::<Order>)? {
            [Some(Order::Finish(error)), _] => return Ok(error),
            [Some(order), _] => rank.obey(order, None)?,
            [None, _] => bail!("rank 0 runs a different command"),
        };
    }
}

/// Rank 0's hold on both ends of every contender.
pub struct Session<'a> {
    rank: Rank<'a>,
    timeout: Duration,
}

/// Runs `work` on rank 0, and then releases the other ranks.
pub fn lead<T>(
    team: &Team,
    timeout: Duration,
    work: impl FnOnce(&mut Session<'_>) -> Result<T>,
) -> Result<T> {
    let rank = Rank::new(team)?;
    let mut session = Session { rank, timeout };
    let result = work(&mut session);
    let error = result.as_ref().err().map(|error| format!("{error:#}"));
    // A rank that is gone by now needs no release, and takes nothing from the result.
    let _ = session.announce(&Order::Finish(error));
    result
}

impl Session<'_> {
    fn announce(&self, order: &Order) -> Result<[Option<Order>; 2]> {
        self.rank.trade(&Some(order))
    }

    fn order(&mut self, order: Order) -> Result<[Status; 2]> {
        self.announce(&order)?;
        let deadline = Instant::now().checked_add(self.timeout);
        let last = self.rank.team.size() - 1;
        match self.rank.obey(order, deadline)? {
            // One may be only the echo of the other, and nothing tells which.
            [
                Status::Replied(Reply::Failed(ours)),
                Status::Replied(Reply::Failed(theirs)),
            ] if ours != theirs => bail!("{ours}\n  and on rank {last}: {theirs}"),
            [Status::Replied(Reply::Failed(error)), _] => bail!(error),
            [_, Status::Replied(Reply::Failed(error))] => bail!("on rank {last}: {error}"),
            [Status::Overdue, _] => bail!(
                "no result after {}. If it is only slow, raise --timeout",
                humantime::format_duration(self.timeout)
            ),
            both => Ok(both),
        }
    }

    fn ask(&mut self, order: Order) -> Result<[Reply; 2]> {
        match self.order(order)? {
            [Status::Replied(ours), Status::Replied(theirs)] => Ok([ours, theirs]),
            _ => bail!("the ranks are out of step"),
        }
    }

    /// Chooses the device of each end, and ends the contenders that were started before.
    pub fn survey(&mut self, provider: Option<String>) -> Result<[Site; 2]> {
        match self.order(Order::Survey { provider })? {
            [Status::Surveyed(ours), Status::Surveyed(theirs)] => Ok([ours, theirs]),
            _ => bail!("the ranks are out of step"),
        }
    }

    /// Starts and connects the next contender, and says what it runs on.
    pub fn start(
        &mut self,
        contender: Contender,
        placement: Placement,
        largest: usize,
    ) -> Result<Connected> {
        let worker = self.rank.workers.len();
        let mut order = Order::Start {
            contender,
            placement,
            largest,
        };
        loop {
            order = match self.ask(order)? {
                [Reply::Ready(connected), Reply::Ready(_)] => return Ok(connected),
                [Reply::Address(ours), Reply::Address(theirs)] => Order::Introduce {
                    worker,
                    addresses: [ours, theirs],
                },
                _ => bail!("the workers are out of step"),
            };
        }
    }

    /// Runs a job on the contender that was started as number `worker`.
    pub fn run(&mut self, worker: usize, job: Job) -> Result<[Outcome; 2]> {
        match self.ask(Order::Run { worker, job })? {
            [Reply::Done(ours), Reply::Done(theirs)] => Ok([ours, theirs]),
            _ => bail!("the workers are out of step"),
        }
    }
}
