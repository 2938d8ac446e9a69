//! Cases about loading, finalising, forking and exiting.

use std::time::{Duration, Instant};
use std::{fs, io, mem};

use anyhow::{Result, ensure};
use fabwire::internal::abi::HANDLE_LEN;

use super::connection::to_self;
use super::{CHUNK, sample};
use crate::check::flow::{Flow, complete_all, singles, transfer};
use crate::check::rank::{Rank, Remark, connect_to_self, finish, skip, until};

pub fn init(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    let (plugin, device) = (net.plugin(), net.properties(0)?.name.unwrap_or_default());
    let (name, abi) = (plugin.name(), plugin.version());
    let path = plugin.path().map(|path| path.to_string_lossy());
    let identity = serde_json::json!({ "name": name, "abi": abi, "device": device, "path": path });
    Remark::Identity.say(identity);
    // Tearing down is for other cases to judge.
    mem::forget(net);
    Ok(())
}

/// How many threads and descriptors this process has.
fn resources() -> io::Result<[usize; 2]> {
    let count = |folder| fs::read_dir(folder).map(Iterator::count);
    Ok([count("/proc/self/task")?, count("/proc/self/fd")?])
}

/// Runs `round` after a plain life cycle, which may set up what lasts as long as the process.
fn leaves_nothing(rank: &Rank, round: impl FnOnce() -> Result<()>) -> Result<()> {
    to_self(rank)?;
    let before = resources()?;
    round()?;
    // A thread stays listed for a moment after it was joined.
    let patience = Instant::now() + Duration::from_secs(2);
    let after = until("counting threads and descriptors", || {
        let now = resources()?;
        Ok((now[0] <= before[0] || Instant::now() > patience).then_some(now))
    })?;
    let [threads, descriptors] = [0, 1].map(|kind| after[kind].saturating_sub(before[kind]));
    ensure!(
        threads + descriptors == 0,
        "{threads} threads and {descriptors} descriptors were left behind"
    );
    Ok(())
}

pub fn reload(rank: &Rank) -> Result<()> {
    leaves_nothing(rank, || (0..10).try_for_each(|_| to_self(rank)))
}

pub fn finalize(rank: &Rank) -> Result<()> {
    if rank.load()?.version() < 11 {
        skip("there is no finalize before ABI v11");
    }
    leaves_nothing(rank, || {
        let net = rank.init()?;
        let ends = connect_to_self(&net, 0, &mut [0; HANDLE_LEN])?;
        Flow::new(&ends[1], &sample())?.advance()?;
        for end in ends {
            mem::ManuallyDrop::into_inner(end.comm).abandon();
        }

        net.listen(0)?.abandon();
        let listener = net.listen(0)?;
        let mut handle = listener.handle;
        if let Some(comm) = net.connect(0, &mut handle)? {
            comm.abandon();
        }
        listener.abandon();
        finish(net, [])
    })
}

pub fn exit_after_send(rank: &Rank, len: usize) -> Result<()> {
    let net = rank.init()?;
    let end = rank.connect(&net, !rank.is_first)?;
    let mut flow = Flow::new(&end, &singles([(len, len.max(CHUNK)); 3]))?;
    if end.sends {
        // If the sends are done with no receive posted, the receiver waits until we are gone.
        let patience = Instant::now() + Duration::from_millis(200);
        let done_alone = until("sending with no receive posted", || {
            let done = flow.advance()?;
            Ok((done || Instant::now() > patience).then_some(done))
        })?;
        rank.tell(&[done_alone.into()])?;
    } else if rank.hear()? == [1] {
        rank.wait_for_other_to_end();
        Remark::Note.say("received after the sender had exited");
    }
    complete_all(vec![flow])?;
    finish(net, [end])
}

pub fn exit_unfinalized(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    let ends = [
        rank.connect(&net, rank.is_first)?,
        rank.connect(&net, !rank.is_first)?,
    ];
    transfer(&ends, &sample())?;
    rank.meet()?;
    // Rank 0 leaves requests open in both directions, and rank 1 leaves after it.
    if rank.is_first {
        for end in &ends {
            Flow::new(end, &sample())?.advance()?;
        }
    } else {
        rank.wait_for_other_to_end();
    }
    mem::forget(net);
    Ok(())
}

pub fn fork(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    let end = rank.connect(&net, rank.is_first)?;
    let mut flow = Flow::new(&end, &singles([(100, CHUNK), (CHUNK, CHUNK)].repeat(20)))?;
    flow.advance()?;
    Remark::Step.say("waiting for a forked child to exit");
    let mut status = -1;
    // SAFETY: the child only runs the exit hooks, which is what is being tested.
    unsafe {
        match libc::fork() {
            0 => libc::exit(0),
            child => ensure!(child > 0 && libc::waitpid(child, &mut status, 0) == child),
        }
    }
    ensure!(status == 0, "the child ended with wait status {status}");
    complete_all(vec![flow])?;
    // A connection that starts after the child's exit works too.
    let later = rank.connect(&net, !rank.is_first)?;
    transfer([&later], &sample())?;
    finish(net, [end, later])
}
