//! Cases about devices, and the making of connections.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use fabwire::internal::abi::{HANDLE_LEN, PTR_HOST};

use super::sample;
use crate::check::flow::transfer;
use crate::check::rank::{End, Rank, Remark, connect_to_self, finish, skip, until};
use crate::plugin::{CallError, Handle, Net};

pub fn properties(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    check_properties(&net)?;
    finish(net, [])
}

fn check_properties(net: &Net) -> Result<()> {
    let count = net.devices()?;
    ensure!(count <= 128, "{count} devices are more than NCCL takes");
    let mut names = HashSet::new();
    for device in 0..count {
        let properties = net.properties(device)?;
        let name = (properties.name).with_context(|| format!("device {device} has no name"))?;
        ensure!(name.len() <= 255, "the name {name} is over 255 bytes");
        ensure!(
            properties.ptr_support & PTR_HOST != 0,
            "{name} lacks NCCL_PTR_HOST"
        );
        ensure!(properties.max_recvs >= 1, "{name} has a maxRecvs below 1");
        if let Some(path) = properties.pci_path {
            let bus_id = path.rsplit('/').next().unwrap_or("");
            ensure!(
                bus_id.len() < 16,
                "the end of {path} overflows NCCL's bus id"
            );
        }
        ensure!(
            names.insert(name),
            "device {device} has the name of another"
        );
    }
    Ok(())
}

pub fn order(rank: &Rank) -> Result<()> {
    const AT_ONCE: usize = 8;
    let net = rank.init()?;
    for poll_first in [false, true] {
        let mut unused = net.listen(0)?;
        ensure!(
            !poll_first || unused.accept()?.is_none(),
            "accept made up a peer"
        );
        unused.close()?;
    }

    // Each rank both listens and connects. In each round one of them has a head start.
    for starts in [rank.is_first, !rank.is_first] {
        let mut pending = Vec::new();
        for _ in 0..AT_ONCE {
            let listener = net.listen(0)?;
            rank.tell(&listener.handle)?;
            pending.push((Some(listener), Some(rank.hear::<HANDLE_LEN>()?)));
        }
        let mut ends = Vec::new();
        let mut poll_all = || -> Result<Option<()>> {
            for (listener, handle) in &mut pending {
                if let Some(comm) = listener.as_mut().map_or(Ok(None), |it| it.accept())? {
                    ends.push(End::new(comm, false));
                    listener.take().map_or(Ok(()), |it| it.close())?;
                }
                if let Some(comm) = handle.as_mut().map_or(Ok(None), |it| net.connect(0, it))? {
                    ends.push(End::new(comm, true));
                    *handle = None;
                }
            }
            Ok((ends.len() == 2 * AT_ONCE).then_some(()))
        };
        if starts {
            Remark::Step.say("in a connect or an accept that must not block");
            (0..100).try_for_each(|_| poll_all().map(drop))?;
        }
        rank.meet()?;
        until("making many connections", poll_all)?;
        rank.meet()?;
        transfer(&ends, &sample())?;
        rank.meet()?;
        ends.into_iter().try_for_each(End::close)?;
    }
    finish(net, [])
}

/// Makes a connection within this process, uses it and closes it.
pub fn use_alone(net: &Net, device: i32, handle: &mut Handle) -> Result<()> {
    let ends = connect_to_self(net, device, handle)?;
    transfer(&ends, &sample())?;
    ends.into_iter().try_for_each(End::close)
}

pub fn to_self(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    use_alone(&net, 0, &mut [0; HANDLE_LEN])?;
    finish(net, [])
}

pub fn fused(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    let physical = net.devices()?;
    // A plugin may refuse any pair, as fabwire does two devices without PCI paths.
    let pair = net.fuse(&[0, 1][..physical.min(2) as usize]);
    let Some(fused) = pair.or_else(|_| net.fuse(&[0]))? else {
        skip("the plugin has no makeVDevice");
    };
    let count = net.devices()?;
    ensure!(
        (physical..count).contains(&fused),
        "makeVDevice gave device {fused}, and the count went from {physical} to {count}"
    );
    check_properties(&net)?;
    use_alone(&net, fused, &mut [0; HANDLE_LEN])?;
    finish(net, [])
}

pub fn abandoned(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    let listener = net.listen(0)?;
    let mut handle = listener.handle;
    let early = net.connect(0, &mut handle)?;
    use_alone(&net, 0, &mut handle)?;
    listener.abandon();
    finish(net, early.map(|comm| End::new(comm, true)))
}

/// Connects, and returns the error that must come of it.
pub fn fail_to_connect(net: &Net, mut handle: Handle) -> Result<CallError> {
    until("connecting, which should fail", || {
        match net.connect(0, &mut handle) {
            Ok(Some(_)) => bail!("connect gave a comm"),
            result => Ok(result.err()),
        }
    })
}

pub fn stale(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    // This keeps the peer's endpoint open, so that only the listener is gone.
    let end = rank.connect(&net, rank.is_first)?;
    if rank.is_first {
        Remark::Note.say(fail_to_connect(&net, rank.hear()?)?);
    } else {
        let listener = net.listen(0)?;
        let handle = listener.handle;
        listener.close()?;
        rank.tell(&handle)?;
    }
    transfer([&end], &sample())?;
    finish(net, [end])
}

pub fn damaged(rank: &Rank) -> Result<()> {
    let net = rank.init()?;
    if net.plugin().name() != "fabwire" {
        skip("a plugin that does not check its handles would connect to an arbitrary address");
    }
    let listener = net.listen(0)?;
    Remark::Note.say(fail_to_connect(&net, [0; HANDLE_LEN])?);
    for index in 0..HANDLE_LEN {
        let mut handle = listener.handle;
        handle[index] ^= 0x10;
        fail_to_connect(&net, handle).with_context(|| format!("with byte {index} altered"))?;
    }
    listener.close()?;
    use_alone(&net, 0, &mut [0; HANDLE_LEN])?;
    finish(net, [])
}
