//! Cases about moving data.

use std::thread;

use anyhow::{Result, anyhow};
use fabwire::Config;
use fabwire::internal::abi::{HANDLE_LEN, MAX_GROUP};
use fabwire::internal::config_values;

use super::connection::use_alone;
use super::{CHUNK, KIB, MIB, sample};
use crate::check::flow::{Flow, Message, Plan, complete_all, singles, transfer};
use crate::check::rank::{End, Rank, finish, skip};
use crate::harness::memory::Area;
use crate::plugin::Net;

/// Moves `plan` twice: once with the sender posting first, and once with the receiver.
fn in_both_orders(rank: &Rank, net: Net, plan: &Plan, null_when_empty: bool) -> Result<()> {
    let end = rank.connect(&net, rank.is_first)?;
    for starts in [end.sends, !end.sends] {
        let mut flow = Flow::new(&end, plan)?;
        flow.null_when_empty = null_when_empty && starts == end.sends;
        if starts {
            (0..100).try_for_each(|_| flow.advance().map(drop))?;
        }
        rank.meet()?;
        complete_all(vec![flow])?;
    }
    finish(net, [end])
}

pub fn sizes(rank: &Rank) -> Result<()> {
    let limit = config_values(&Config::from_env()?)?.eager_max_size;
    let lens = [
        limit.saturating_sub(1),
        limit,
        limit + 1,
        0,
        1,
        8,
        8 * KIB + 1,
    ];
    let mut sizes = Vec::new();
    // LL, point to point, Simple, LL128 and ring Simple.
    for capacity in [64 * KIB, CHUNK, 512 * KIB, 600 * KIB, MIB] {
        let lens = lens.into_iter().chain([capacity - 1, capacity]);
        sizes.extend(lens.map(|len| (len, capacity.max(len))));
    }
    sizes.extend(lens.map(|len| (len, len)));
    in_both_orders(rank, rank.init()?, &singles(sizes), false)
}

pub fn empty(rank: &Rank) -> Result<()> {
    let sizes = [(0, 0), (0, CHUNK), (5, 5), (0, 1), (0, 0), (CHUNK, CHUNK)];
    in_both_orders(rank, rank.init()?, &singles(sizes.repeat(4)), true)
}

pub fn groups(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    let largest = (net.properties(0)?.max_recvs as usize).min(MAX_GROUP);
    if largest < 2 {
        skip("the plugin's maxRecvs is 1");
    }
    let message = |tag: usize, number: usize| Message {
        len: [8, CHUNK, 0, 3000, 20 * KIB][number % 5],
        capacity: CHUNK,
        tag: tag as i32,
        number,
    };
    // The second send is for the second receive, and comes before the first group is full.
    let mut plan = vec![vec![message(0, 0), message(1, 2)], vec![message(0, 1)]];
    let mut sent = 3;
    for count in 1..=largest {
        // The tags are sent backwards, starting in the middle.
        let place = |tag| (count + count / 2 - tag) % count;
        plan.push(
            (0..count)
                .map(|tag| message(tag, sent + place(tag)))
                .collect(),
        );
        plan.push(vec![message(count - 1, sent + count)]);
        sent += count + 1;
    }
    in_both_orders(rank, net, &plan, false)
}

pub fn exchange(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    let mut ends = [
        rank.connect(&net, rank.is_first)?,
        rank.connect(&net, !rank.is_first)?,
    ];
    ends.sort_by_key(|end| !end.sends);
    transfer(&ends, &singles([8, 0, MIB, 4 * KIB].map(|len| (len, MIB))))?;
    finish(net, ends)
}

/// Runs of small and of large messages, and then a mix.
fn mixed(count: usize) -> Plan {
    let len = |number: usize| match number * 4 / count {
        1 => 32 * KIB + number,
        0 | 2 => number % 200,
        _ => [1, 40 * KIB, 0, 9 * KIB, 700][number * number / 3 % 5],
    };
    singles((0..count).map(|number| (len(number), 64 * KIB)))
}

pub fn stream(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    let end = rank.connect(&net, rank.is_first)?;
    transfer([&end], &mixed(4000))?;
    finish(net, [end])
}

pub fn registrations(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    let end = rank.connect(&net, rank.is_first)?;
    let memory = Area::new(MIB)?;
    for _ in 0..3 {
        let mut others = Vec::new();
        for (offset, len) in [(0, MIB), (0, 100), (100, 100), (4 * KIB, CHUNK), (0, MIB)] {
            let part = memory.part(offset, len);
            // SAFETY: the memory is never unmapped.
            others.push(unsafe { end.comm.register(part.data, part.len) }?);
        }
        // The flow's own registration must outlive the others, and sees new pages each round.
        let flow = Flow::within(memory, &end, &sample())?;
        others
            .into_iter()
            .try_for_each(|other| end.comm.deregister(other))?;
        complete_all(vec![flow])?;
    }
    finish(net, [end])
}

pub fn threads(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    let ends = [
        rank.connect(&net, rank.is_first)?,
        rank.connect(&net, !rank.is_first)?,
    ];
    let other_net = rank.init()?;
    thread::scope(|scope| {
        let progress = scope.spawn(|| transfer(&ends, &mixed(1000)));
        let other_communicator = scope.spawn(|| use_alone(&other_net, 0, &mut [0; HANDLE_LEN]));
        let memory = Area::new(64 * KIB)?;
        while !progress.is_finished() {
            for End { comm, .. } in &ends {
                // SAFETY: the memory is never unmapped.
                comm.deregister(unsafe { comm.register(memory.data, memory.len) }?)?;
            }
            use_alone(&net, 0, &mut [0; HANDLE_LEN])?;
        }
        [progress, other_communicator]
            .into_iter()
            .try_for_each(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?)
    })?;
    finish(other_net, [])?;
    finish(net, ends)
}
