//! Cases in which the plugin must report an error, instead of hanging or overrunning a buffer.

use anyhow::{Context, Result, bail, ensure};
use fabwire::internal::abi::Code;

use super::connection::fail_to_connect;
use super::{MIB, sample};
use crate::check::flow::{Flow, singles, transfer};
use crate::check::rank::{Rank, Remark, finish, skip, stop, until, while_stopped};
use crate::harness::payload::Content;
use crate::plugin::{CallError, warnings};

/// Runs `flow` to its end, and returns the plugin's error if that is how it ended.
fn outcome(flow: &mut Flow) -> Result<Option<CallError>> {
    flow.complete()
        .map(|()| None)
        .or_else(|error| error.downcast().map(Some))
}

pub fn oversize(rank: &Rank) -> Result<()> {
    const CAPACITY: usize = 16;
    let net = rank.init()?;
    for len in [CAPACITY + 1, 100_000] {
        for sender_starts in [true, false] {
            let end = rank.connect(&net, rank.is_first)?;
            let mut flow = Flow::new(&end, &singles([(len, CAPACITY)]))?;
            let early = (sender_starts == end.sends).then(|| flow.advance());
            rank.meet()?;
            // A small send may be done before anyone knows. The receiver must always be told.
            let error = match early {
                Some(Err(error)) => Some(error.downcast()?),
                _ => outcome(&mut flow)?,
            };
            rank.meet()?;
            if !end.sends {
                let beyond = flow.memory.part(CAPACITY, flow.memory.len - CAPACITY);
                let touched = beyond.first_difference(Content::Zeroes).is_some();
                ensure!(
                    !touched,
                    "{len} bytes into {CAPACITY} were written past the buffer"
                );
                error
                    .filter(|_| sender_starts)
                    .inspect(|it| Remark::Note.say(it));
            }
            flow.release()?;
            end.close()?;
        }
    }
    finish(net, [])
}

pub fn repeated(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    let end = rank.connect(&net, !rank.is_first)?;
    let mut flow = Flow::new(&end, &singles([(100_000, 16)]))?;
    let before = warnings().count;
    if rank.is_first {
        flow.advance()?;
    }
    rank.meet()?;
    let error = outcome(&mut flow)?;
    if rank.is_first {
        let Some((first, (request, _))) = error.zip(flow.open.front_mut()) else {
            skip("no request failed in test");
        };
        for _ in 0..1000 {
            match request.test() {
                Err(again) if again.code == first.code => {}
                other => bail!("at first {first}, and later {other:?}"),
            }
        }
        let logged = warnings().count - before;
        ensure!(logged == 1, "the failure was logged {logged} times");
    }
    rank.meet()?;
    flow.release()?;
    finish(net, [end])
}

fn expect_remote_error(error: &CallError) -> Result<()> {
    ensure!(
        error.code == Code::REMOTE_ERROR,
        "not ncclRemoteError: {error}"
    );
    ensure!(!error.warning.is_empty(), "{error}, and nothing was logged");
    Remark::Note.say(error);
    Ok(())
}

pub fn killed_peer(rank: &Rank, survivor_sends: bool) -> Result<()> {
    let net = rank.init()?;
    let end = rank.connect(&net, rank.is_first == survivor_sends)?;
    transfer([&end], &sample())?;
    rank.meet()?;
    if !rank.is_first {
        rank.die();
    }
    rank.wait_for_other_to_end();

    // More than any buffer on the way could swallow.
    let mut flow = Flow::new(&end, &singles([(2 * MIB, 2 * MIB); 64]))?;
    let Some(error) = outcome(&mut flow)? else {
        bail!("128 MiB were moved with a dead peer");
    };
    expect_remote_error(&error)?;
    flow.release()?;

    let mut later = Flow::new(&end, &singles([(2 * MIB, 2 * MIB)]))?;
    until("waiting for a later request to fail", || {
        match later.advance() {
            Ok(true) => bail!("it succeeded"),
            result => Ok(result.err()),
        }
    })?;
    later.release()?;
    finish(net, [end])
}

/// A stopped process is as silent as one on a host that was cut off. Only a timeout can tell.
pub fn stopped_peer(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    let end = rank.connect(&net, !rank.is_first)?;
    let peer = rank.swap_ids()?;
    if !rank.is_first {
        stop();
        return finish(net, [end]);
    }
    while_stopped(peer, || {
        let mut flow = Flow::new(&end, &sample())?;
        let error = outcome(&mut flow)?.context("messages came that were never sent")?;
        expect_remote_error(&error)?;
        flow.release()?;
        finish(net, [end])
    })
}

pub fn killed_listener(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    if !rank.is_first {
        let listener = net.listen(0)?;
        rank.tell(&listener.handle)?;
        rank.die();
    }
    let handle = rank.hear()?;
    rank.wait_for_other_to_end();
    expect_remote_error(&fail_to_connect(&net, handle)?)?;
    finish(net, [])
}
