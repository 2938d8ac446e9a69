//! Opens many comms between two processes, and passes messages on them.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use crate::plugin::{Comm, Handle, Net, Request, Span};
use crate::process::Line;

/// How many connections are under way at a time.
const BATCH: usize = 250;

const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `step` gives a result. It sleeps in between, as there are more processes than cores.
pub fn until<T>(mut step: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(result) = step()? {
            return Ok(result);
        }
        ensure!(Instant::now() < deadline, "no progress in {PATIENCE:?}");
        thread::sleep(Duration::from_micros(20));
    }
}

/// A receiving comm on each of `communicators`. The other process calls [`connect`].
pub fn accept(communicators: &[Net], line: &Line) -> Result<Vec<Comm>> {
    let mut comms = Vec::with_capacity(communicators.len());
    for batch in communicators.chunks(BATCH) {
        let listeners = batch.iter().map(|net| net.listen(0));
        let listeners = listeners.collect::<Result<Vec<_>, _>>()?;
        line.say(&Vec::from_iter(listeners.iter().map(|it| &it.handle[..])))?;
        for mut listener in listeners {
            comms.push(until(|| Ok(listener.accept()?))?);
        }
    }
    Ok(comms)
}

/// A sending comm on each of `communicators`. The other process calls [`accept`].
pub fn connect(communicators: &[Net], line: &Line) -> Result<Vec<Comm>> {
    let mut comms = Vec::with_capacity(communicators.len());
    for batch in communicators.chunks(BATCH) {
        let handles = line
            .hear::<Vec<Vec<u8>>>()?
            .into_iter()
            .map(Handle::try_from);
        let handles = handles.collect::<Result<Vec<_>, _>>();
        let mut handles = handles.map_err(|_| anyhow!("a handle has the wrong length"))?;
        // Start them all before waiting for any.
        let started = (batch.iter().zip(&mut handles)).map(|(net, handle)| net.connect(0, handle));
        let started = started.collect::<Result<Vec<_>, _>>()?;
        for ((net, handle), comm) in batch.iter().zip(&mut handles).zip(started) {
            comms.push(comm.map_or_else(|| until(|| Ok(net.connect(0, handle)?)), Ok)?);
        }
    }
    Ok(comms)
}

/// A comm with memory that is registered on it.
pub struct Channel {
    pub comm: Comm,
    span: Span,
}

impl Channel {
    /// Gives each comm `len` bytes of its own. They stay allocated until the process ends.
    pub fn register_all(comms: Vec<Comm>, len: usize) -> Result<Vec<Self>> {
        let memory = vec![1_u8; comms.len() * len].leak().chunks_mut(len);
        let register = |(comm, memory): (Comm, &mut [u8])| {
            let data = memory.as_mut_ptr();
            let span = Span {
                data,
                len,
                tag: 0,
                // SAFETY: the memory is never freed.
                registration: unsafe { comm.register(data, len) }?,
            };
            Ok(Self { comm, span })
        };
        comms.into_iter().zip(memory).map(register).collect()
    }

    /// Sends all of its memory. `None` means: try again.
    pub fn try_send(&self) -> Result<Option<Request>> {
        // SAFETY: one thread makes all calls, nothing writes to a sender's memory, and no
        // scenario tests a request of a comm that it has closed.
        Ok(unsafe { self.comm.isend(self.span) }?)
    }

    /// Posts a receive into one of `parts` equal parts of its memory.
    pub fn receive(&self, part: usize, parts: usize) -> Result<Request> {
        let len = self.span.len / parts;
        let data = self.span.data.wrapping_add(part * len);
        let span = Span {
            data,
            len,
            ..self.span
        };
        // SAFETY: as in `try_send`, and nothing reads a receiver's memory.
        until(|| Ok(unsafe { self.comm.irecv(&[span]) }?)).context("irecv")
    }
}

pub fn finish(mut request: Request) -> Result<()> {
    until(|| Ok(request.test()?.then_some(())))
}

/// Passes one message on each sender and each receiver. Both processes call it.
pub fn greet(senders: &[Channel], receivers: &[Channel]) -> Result<()> {
    let receives = receivers.iter().map(|channel| channel.receive(0, 1));
    let sends = senders.iter().map(|channel| until(|| channel.try_send()));
    let requests: Vec<Request> = receives.chain(sends).collect::<Result<_>>()?;
    requests.into_iter().try_for_each(finish)
}
