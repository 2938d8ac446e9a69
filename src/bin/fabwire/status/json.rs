//! The report as JSON. docs/status.md describes the fields.

use fabwire::internal::OpenRequest;
use serde::Serialize;
use serde_json::{Value, json};

use super::job::{Job, Totals};
use super::waits::Blocker;
use crate::harness::report::VERSION;

/// A file may claim any size for its job.
const MOST_MISSING_RANKS: usize = 1 << 16;

#[derive(Serialize)]
pub struct Report<'a> {
    format: &'a str,
    version: u32,
    totals: Totals,
    chain_ends: Vec<End<'a>>,
    cycles: Vec<Cycle<'a>>,
    missing_ranks: Vec<u64>,
    skipped: &'a [String],
    processes: Vec<Value>,
    waits: Vec<Wait<'a>>,
}

#[derive(Serialize)]
struct Name<'a> {
    rank: Option<u64>,
    host: &'a str,
    pid: u32,
}

#[derive(Serialize)]
struct End<'a> {
    #[serde(flatten)]
    name: Name<'a>,
    state: Option<&'a str>,
    is_silent: bool,
    waiters: usize,
}

#[derive(Serialize)]
struct Cycle<'a> {
    members: Vec<Name<'a>>,
    waiters: usize,
}

#[derive(Serialize)]
struct Wait<'a> {
    from: Name<'a>,
    to: Name<'a>,
    age_millis: u64,
    request: Option<&'a OpenRequest>,
}

pub fn report(job: &Job) -> Report<'_> {
    let name = |&node: &usize| {
        let node = &job.waits.nodes[node];
        Name {
            rank: node.rank,
            host: &node.host,
            pid: node.pid,
        }
    };
    let processes = job.processes.iter().map(|process| {
        let file = &process.file;
        json!({
            "file": process.path,
            "rank": file.rank,
            "host": file.host,
            "pid": file.pid,
            "state": process.state(),
            "age_millis": job.age_millis(process),
            "provider": file.provider,
            "eager_max_size": file.eager_max_size,
            "totals": Totals::of([process]),
            "rails": file.rails,
        })
    });
    let waits = job.waits.waits.iter().map(|wait| Wait {
        from: name(&wait.from),
        to: name(&wait.to),
        age_millis: wait.age_millis,
        request: wait.request.as_ref(),
    });
    let (cycles, ends): (Vec<&Blocker>, _) = job.waits.blockers.iter().partition(|it| it.is_cycle);
    let ends = ends.into_iter().map(|Blocker { nodes, waiters, .. }| End {
        name: name(&nodes[0]),
        state: job.processes.get(nodes[0]).map(|it| it.state()),
        is_silent: job.waits.nodes[nodes[0]].is_silent,
        waiters: *waiters,
    });
    let cycles = cycles.into_iter().map(|cycle| Cycle {
        members: cycle.nodes.iter().map(name).collect(),
        waiters: cycle.waiters,
    });
    Report {
        format: "fabwire-status",
        version: VERSION,
        totals: Totals::of(&job.processes),
        chain_ends: ends.collect(),
        cycles: cycles.collect(),
        missing_ranks: job.missing_ranks(MOST_MISSING_RANKS).0,
        skipped: &job.skipped,
        processes: processes.collect(),
        waits: waits.collect(),
    }
}
