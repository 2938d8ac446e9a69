//! Rank 0 gives orders, and each rank that takes part passes them to its workers.
//!
//! After each order the ranks trade their status until all have answered. They do so at least
//! twice a second, which is how a dead rank, a dead worker and a hang all come to light, even
//! with a contender that would wait for ever.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::contender::Contender;
use super::cores::Placement;
use super::site::Site;
use super::team::Team;
use super::traffic::{Job, Outcome};
use super::worker::{Assignment, Connected, Reply, Request, Worker};
use super::workload::Needs;

const STATUS_INTERVAL: Duration = Duration::from_millis(500);

/// A failure spreads from rank to rank, so more errors than this are only its echoes.
const MOST_ERRORS: usize = 4;

/// Which ranks take part. The others only keep step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The first and the last. Ranks are dealt out host by host, so these are likeliest apart.
    Pair,
    All,
}

#[derive(Serialize, Deserialize)]
enum Order {
    /// End any workers, and choose the device of those that follow.
    Survey {
        provider: Option<String>,
    },
    /// Start and connect the next worker.
    Start {
        contender: Contender,
        placement: Placement,
        needs: Needs,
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

impl Status {
    fn failed(error: anyhow::Error) -> Self {
        Self::Replied(Reply::Failed(format!("{error:#}")))
    }

    fn error(&self) -> Option<&str> {
        match self {
            Self::Replied(Reply::Failed(error)) => Some(error),
            _ => None,
        }
    }
}

/// One rank's part in a run. On rank 0 it is also the hold on every worker of every contender.
pub struct Session<'a> {
    pub team: &'a Team,
    /// The ranks that take part.
    pub members: Vec<usize>,
    /// How long one step may take.
    timeout: Duration,
    site: Option<Site>,
    workers: Vec<Worker>,
}

impl<'a> Session<'a> {
    pub fn new(team: &'a Team, scope: Scope, timeout: Duration) -> Self {
        Self {
            team,
            members: match scope {
                Scope::Pair => vec![0, team.size() - 1],
                Scope::All => (0..team.size()).collect(),
            },
            timeout,
            site: None,
            workers: Vec::new(),
        }
    }

    /// Runs `work` on rank 0 while the other ranks serve it. All get its error.
    pub fn conduct(mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if self.team.rank() == 0 {
            let result = work(&mut self);
            let error = result.as_ref().err().map(|error| format!("{error:#}"));
            // A rank that is gone by now needs no release, and takes nothing from the result.
            let _ = self.team.broadcast(Some(Order::Finish(error)));
            return result;
        }
        loop {
            match self.team.broadcast(None)? {
                Order::Finish(None) => return Ok(()),
                Order::Finish(Some(error)) => bail!("rank 0 stopped: {error}"),
                order => self.obey(order)?,
            };
        }
    }

    /// Chooses each member's device, and ends the contenders that were started before.
    pub fn survey(&mut self, provider: Option<String>) -> Result<Vec<Site>> {
        self.order(Order::Survey { provider }, |status| match status {
            Status::Surveyed(site) => Some(site),
            _ => None,
        })
    }

    /// Starts and connects the next contender, and says what it runs on at rank 0.
    pub fn start(
        &mut self,
        contender: Contender,
        placement: Placement,
        needs: Needs,
    ) -> Result<Connected> {
        let order = Order::Start {
            contender,
            placement,
            needs,
        };
        let mut all = self.order(order, |status| match status {
            Status::Replied(Reply::Ready(connected)) => Some(connected),
            _ => None,
        })?;
        Ok(all.swap_remove(0))
    }

    /// Runs a job on the contender that was started as number `worker`.
    pub fn run(&mut self, worker: usize, job: Job) -> Result<Vec<Outcome>> {
        self.order(Order::Run { worker, job }, |status| match status {
            Status::Replied(Reply::Done(outcome)) => Some(outcome),
            _ => None,
        })
    }

    /// Gives an order, and takes each member's `answer` from its status.
    fn order<T>(&mut self, order: Order, answer: fn(Status) -> Option<T>) -> Result<Vec<T>> {
        let order = self.team.broadcast(Some(order))?;
        let statuses = self.obey(order)?;
        // One error may be only the echo of another, and nothing tells which.
        let mut errors: Vec<(usize, &str)> = Vec::new();
        for (&rank, status) in self.members.iter().zip(&statuses) {
            let is_new = |error: &&str| errors.iter().all(|(_, known)| known != error);
            errors.extend(status.error().filter(is_new).map(|error| (rank, error)));
        }
        let lines = errors.iter().take(MOST_ERRORS).map(|error| match error {
            (0, error) => error.to_string(),
            (rank, error) => format!("on rank {rank}: {error}"),
        });
        ensure!(errors.is_empty(), Vec::from_iter(lines).join("\n  and "));
        ensure!(
            !matches!(statuses[0], Status::Overdue),
            "no result after {}. If it is only slow, raise --timeout",
            humantime::format_duration(self.timeout)
        );
        let answers: Option<_> = statuses.into_iter().map(answer).collect();
        answers.context("the ranks are out of step")
    }

    /// Carries out an order, and returns when all members have an answer or one has failed.
    fn obey(&mut self, order: Order) -> Result<Vec<Status>> {
        let position = self.members.iter().position(|&it| it == self.team.rank());
        let begun = position.map(|position| self.begin(order, position));
        let (mut status, worker) = match begun.unwrap_or(Ok((Status::Busy, None))) {
            Ok(begun) => begun,
            Err(error) => (Status::failed(error), None),
        };
        let mut start = Instant::now();
        loop {
            if let (Status::Busy, Some(worker)) = (&status, worker) {
                status = match self.workers[worker].reply(STATUS_INTERVAL) {
                    Ok(reply) => reply.map_or(Status::Busy, Status::Replied),
                    Err(error) => Status::failed(error),
                };
            }
            let is_overdue = self.team.rank() == 0 && start.elapsed() > self.timeout;
            let ours = match is_overdue && status.error().is_none() {
                true => &Status::Overdue,
                false => &status,
            };
            let all = self.team.gather(ours)?;
            let all = Vec::from_iter(self.members.iter().map(|&rank| all[rank].clone()));
            if all.iter().any(|it| it.error().is_some()) || matches!(all[0], Status::Overdue) {
                return Ok(all);
            }
            if all.iter().any(|it| matches!(it, Status::Busy)) {
                continue;
            }
            let addresses = all.iter().map(|status| match status {
                Status::Replied(Reply::Address(address, _)) => Some(address),
                _ => None,
            });
            let Some(addresses) = addresses.collect::<Option<Vec<_>>>() else {
                return Ok(all);
            };
            start = Instant::now();
            if let (Status::Replied(Reply::Address(_, wanted)), Some(worker)) = (&status, worker) {
                let request = Request::PeerAddress(addresses[*wanted].clone());
                let asked = self.workers[worker].ask(&request);
                status = asked.map_or_else(Status::failed, |()| Status::Busy);
            }
        }
    }

    /// The status after the first step of an order, and the worker that has the rest to do.
    fn begin(&mut self, order: Order, position: usize) -> Result<(Status, Option<usize>)> {
        let (worker, request) = match order {
            Order::Survey { provider } => {
                self.end_workers();
                let site = Site::survey(provider.as_deref(), self.team.is_local())?;
                return Ok((Status::Surveyed(self.site.insert(site).clone()), None));
            }
            Order::Start {
                contender,
                placement,
                needs,
            } => {
                let site = self.site.as_ref().context("no device is chosen")?;
                let worker = Worker::start(&site.variables(&contender))?;
                self.workers.push(worker);
                let assignment = Assignment {
                    contender,
                    needs,
                    position,
                    workers: self.members.len(),
                    cpu: placement.cpus.map(|cpus| cpus[position]),
                    shares_cpu: placement.shares_cpu,
                    device: site.device.clone(),
                };
                (self.workers.len() - 1, Request::Open(assignment))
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
        self.workers.iter_mut().for_each(Worker::dismiss);
        self.workers.clear();
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.end_workers();
    }
}
