//! Cases in which rank 0 does what `ncclCommAbort` does, in the middle of a large transfer: it
//! deregisters the memory, frees it and closes the comm, and never tests the request again.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use fabwire::internal::abi::HANDLE_LEN;

use super::connection::use_alone;
use super::{MIB, sample};
use crate::check::flow::{Flow, singles, transfer};
use crate::check::rank::{End, Rank, Remark, connect_to_self, finish, stop, until, while_stopped};
use crate::harness::payload::Content;
use crate::plugin::CallError;

/// Long enough to be caught under way, and more than a socket's buffers hold.
const LEN: usize = 48 * MIB;
/// How long the peer keeps trying after the abort, unless its request ends sooner.
const AFTERMATH: Duration = Duration::from_millis(300);

/// What becomes of the peer once the transfer is under way.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Lives,
    /// It is stopped until the abort is over.
    Stops,
    Dies,
}

pub fn abort(rank: &Rank, aborter_sends: bool, fate: Fate) -> Result<()> {
    let net = rank.init()?;
    let end = rank.connect(&net, rank.is_first == aborter_sends)?;

    // A second communicator, with a service thread of its own.
    let other_net = rank.init()?;
    let bystanders = thread::scope(|scope| {
        let connect = || match fate {
            Fate::Dies => connect_to_self(&other_net, 0, &mut [0; HANDLE_LEN]).map(Vec::from),
            _ => rank.connect(&other_net, rank.is_first).map(|end| vec![end]),
        };
        scope
            .spawn(connect)
            .join()
            .map_err(|_| anyhow!("a thread panicked"))?
    })?;

    let peer = rank.swap_ids()?;
    if rank.is_first {
        abort_under_way(rank, end, fate, peer)?;
    } else {
        suffer(rank, end, fate)?;
    }

    transfer(&bystanders, &sample()).map_err(|it| it.context("in another communicator"))?;
    if fate == Fate::Dies {
        use_alone(&net, 0, &mut [0; HANDLE_LEN])?;
    } else {
        let fresh = rank.connect(&net, rank.is_first)?;
        transfer([&fresh], &sample()).map_err(|it| it.context("on a new connection"))?;
        fresh.close()?;
    }
    finish(other_net, bystanders)?;
    finish(net, [])
}

/// Returns once the receiver has seen the first byte arrive.
fn start<'a>(rank: &Rank, end: &'a End, fate: Fate) -> Result<Flow<'a>> {
    let mut flow = Flow::new(end, &singles([(LEN, LEN)]))?;
    until("starting a large transfer", || {
        let is_under_way = match end.sends {
            true => rank.has_heard()?,
            false => flow.memory.byte(0) != 0,
        };
        if !is_under_way {
            flow.advance()?;
        }
        Ok(is_under_way.then_some(()))
    })
    .or_else(|error| {
        // The receiver says that the transfer is under way, and then aborts or dies. Both can
        // happen between our look at the line and our call of `test`.
        let receiver_leaves = end.sends && (!rank.is_first || fate == Fate::Dies);
        match error.is::<CallError>() && receiver_leaves && rank.has_heard()? {
            true => Ok(()),
            false => Err(error),
        }
    })?;
    if !end.sends {
        rank.tell(&[0])?;
    }
    Ok(flow)
}

fn abort_under_way(rank: &Rank, end: End, fate: Fate, peer: i32) -> Result<()> {
    let flow = start(rank, &end, fate)?;
    let memory = flow.memory;
    let release = || {
        let began = Instant::now();
        flow.release().map(|()| began.elapsed().as_millis())
    };
    let millis = match fate {
        Fate::Lives => release(),
        Fate::Stops => while_stopped(peer, release),
        Fate::Dies => {
            rank.wait_for_other_to_end();
            release()
        }
    }?;
    end.close()?;
    Remark::Note.say(format_args!("deregMr took {millis} ms"));

    if fate != Fate::Dies {
        rank.tell(&[0])?;
        rank.hear::<1>()?;
    }
    match memory.first_difference(Content::Zeroes) {
        Some(offset) => bail!("the byte at offset {offset} was written after deregMr"),
        None => Ok(()),
    }
}

/// The peer's request may fail, stay open, or succeed with the right data.
fn suffer(rank: &Rank, end: End, fate: Fate) -> Result<()> {
    let mut flow = start(rank, &end, fate)?;
    match fate {
        Fate::Lives => {}
        Fate::Stops => stop(),
        Fate::Dies => rank.die(),
    }

    let (mut has_ended, mut aborted) = (false, None);
    until("carrying on while the peer aborts", || {
        has_ended = has_ended
            || (flow.advance()).or_else(|error| error.downcast().map(|_: CallError| true))?;
        if aborted.is_none() && rank.has_heard()? {
            aborted = Some(Instant::now());
        }
        Ok(aborted.filter(|time| has_ended || time.elapsed() > AFTERMATH))
    })?;
    rank.tell(&[0])?;
    flow.release()?;
    end.close()
}
