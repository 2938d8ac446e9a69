//! Ping-pongs and streams between two ranks.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use hdrhistogram::Histogram;

use super::{Job, Outcome, Spin, Times};
use crate::harness::link::Link;
use crate::harness::memory::{Memory, STARTS};
use crate::harness::workload::{Metric, Shape, Step, WINDOW, Workload, receive_capacity};

/// The two ends of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Sends first, and keeps the time.
    Initiator,
    Responder,
}

/// A message, by which both ends know its bytes.
#[derive(Clone, Copy)]
struct Message {
    serial: u64,
    step: Step,
}

/// The messages of one pass, in order.
#[derive(Clone)]
struct Messages<'a> {
    steps: &'a [Step],
    position: usize,
    serials: Range<u64>,
}

impl Messages<'_> {
    /// How many of the messages still to come need a receive, if `ahead` are posted ahead.
    #[inline]
    fn next_few(&self, ahead: usize) -> usize {
        (self.serials.end - self.serials.start).min(ahead as u64) as usize
    }

    #[inline]
    fn next_lateness(&self) -> Duration {
        self.steps[self.position].lateness
    }
}

impl Iterator for Messages<'_> {
    type Item = Message;

    #[inline]
    fn next(&mut self) -> Option<Message> {
        let serial = self.serials.next()?;
        let step = self.steps[self.position];
        self.position += 1;
        if self.position == self.steps.len() {
            self.position = 0;
        }
        Some(Message { serial, step })
    }
}

impl Message {
    fn stream_slot(self) -> usize {
        self.serial as usize % WINDOW
    }
}

/// Runs one end of each job.
pub struct Pair<L> {
    link: L,
    memory: Memory,
    pub spin: Spin,
    next_serial: u64,
    /// The size of the receives of this job.
    capacity: usize,
    /// How many receives a ping-pong keeps posted. They take that many slots in turn.
    ahead: usize,
    /// How many receives of a ping-pong are open, and the slot of the oldest.
    open_receives: usize,
    oldest_slot: usize,
    /// The lengths that occur in this job.
    lengths: Vec<usize>,
    /// Whether payloads are checked as they arrive, which is too slow to be timed.
    checks_each: bool,
    /// The message that each slot holds, until it is checked or the slot is posted again.
    unchecked: [Option<Message>; WINDOW],
    /// In nanoseconds.
    samples: Histogram<u64>,
}

impl<L: Link> Pair<L> {
    pub fn new(link: L, memory: Memory, spin: Spin) -> Result<Self> {
        let hour = Duration::from_secs(3600).as_nanos() as u64;
        Ok(Self {
            link,
            memory,
            spin,
            next_serial: 0,
            capacity: 0,
            ahead: 1,
            open_receives: 0,
            oldest_slot: 0,
            lengths: Vec::new(),
            checks_each: false,
            unchecked: [None; WINDOW],
            samples: Histogram::new_with_max(hour, 3)?,
        })
    }

    pub fn run(&mut self, job: &Job, side: Side) -> Result<Outcome> {
        let (workload, steps) = (&job.workload, job.workload.steps());
        self.capacity = receive_capacity(workload.largest());
        (self.ahead, self.oldest_slot) = (workload.receives_ahead, 0);
        self.lengths = workload.mix.iter().map(|(step, _)| step.len).collect();
        self.checks_each = job.checks_each;
        // The warm-up ends with a message from the responder, which brings the ends into step.
        self.pass(workload, &steps, job.warm_up, side)?;
        self.samples.reset();

        let before = self.link.counters();
        let start = Instant::now();
        self.pass(workload, &steps, job.iterations, side)?;
        let elapsed = start.elapsed();
        let after = self.link.counters();

        (0..WINDOW).try_for_each(|slot| self.check(slot))?;
        let quantile = |share| Duration::from_nanos(self.samples.value_at_quantile(share));
        Ok(Outcome {
            elapsed,
            times: (!self.samples.is_empty()).then(|| Times {
                least: Duration::from_nanos(self.samples.min()),
                median: quantile(0.5),
                p99: quantile(0.99),
            }),
            counters: after.zip(before).map(|(after, before)| after.since(before)),
        })
    }

    /// Between jobs, passes a small number to the other end's [`Self::hear`]. It travels as the
    /// length of a message, since payloads are fixed.
    pub fn tell(&mut self, number: u8) -> Result<()> {
        let step = Step::on_time(number.into());
        self.send(Message { serial: 0, step })
    }

    pub fn hear(&mut self) -> Result<u8> {
        self.capacity = receive_capacity(0);
        self.spin.until(|| self.post_receive(0))?;
        let mut number = None;
        self.spin.until(|| {
            number = self.link.test_receive(0)?;
            Ok(number.is_some())
        })?;
        Ok(number.unwrap_or(0).try_into()?)
    }

    fn pass(
        &mut self,
        workload: &Workload,
        steps: &[Step],
        iterations: u64,
        side: Side,
    ) -> Result<()> {
        let first = self.next_serial;
        self.next_serial += iterations;
        let messages = Messages {
            steps,
            position: 0,
            serials: first..self.next_serial,
        };
        match (workload.shape, side) {
            (Shape::PingPong, Side::Initiator) => self.ping(messages, workload.metric),
            (Shape::PingPong, Side::Responder) => self.pong(messages),
            (Shape::Stream, Side::Initiator) => self.stream_out(messages),
            (Shape::Stream, Side::Responder) => self.stream_in(messages),
            (Shape::Collective(_), _) => bail!("a collective takes all ranks"),
        }
    }

    fn ping(&mut self, mut messages: Messages<'_>, metric: Metric) -> Result<()> {
        let mut start = Instant::now();
        while let Some(message) = messages.next() {
            let lateness = message.step.lateness;
            let receives = 1 + messages.next_few(self.ahead - 1);
            if lateness.is_zero() {
                self.keep_posted(receives)?;
            }
            self.send(message)?;
            if metric == Metric::SendTime {
                self.sample(start.elapsed());
            }
            if !lateness.is_zero() {
                self.spin.compute(lateness)?;
                self.keep_posted(receives)?;
            }
            self.receive(message)?;
            let end = Instant::now();
            if metric != Metric::SendTime {
                self.sample((end - start) / 2);
            }
            start = end;
        }
        Ok(())
    }

    fn pong(&mut self, mut messages: Messages<'_>) -> Result<()> {
        while let Some(message) = messages.next() {
            if self.open_receives == 0 {
                self.spin.compute(message.step.lateness)?;
                self.keep_posted(1 + messages.next_few(self.ahead - 1))?;
            }
            self.receive(message)?;
            if messages.next_lateness().is_zero() {
                self.keep_posted(messages.next_few(self.ahead))?;
            }
            self.send(message)?;
        }
        Ok(())
    }

    fn stream_out(&mut self, messages: Messages<'_>) -> Result<()> {
        self.windowed(
            messages,
            |pair, message| pair.post_send(message.stream_slot(), message),
            |pair, message| pair.link.test_send(message.stream_slot()),
        )?;
        self.keep_posted(1)?;
        self.receive(RECEIPT)
    }

    fn stream_in(&mut self, messages: Messages<'_>) -> Result<()> {
        self.windowed(
            messages,
            |pair, message| pair.post_receive(message.stream_slot()),
            |pair, message| pair.test_receive(message.stream_slot(), message),
        )?;
        self.send(RECEIPT)
    }

    /// Fills the window, retires what has finished, oldest first, and starts over.
    #[inline]
    fn windowed(
        &mut self,
        mut messages: Messages<'_>,
        post: impl Fn(&mut Self, Message) -> Result<bool>,
        test: impl Fn(&mut Self, Message) -> Result<bool>,
    ) -> Result<()> {
        let mut unfinished = messages.clone();
        let (mut next, mut oldest) = (messages.next(), unfinished.next());
        let mut open = 0;
        let mut spin = self.spin;
        while oldest.is_some() {
            while let Some(message) = next
                && open < WINDOW
                && post(self, message)?
            {
                open += 1;
                next = messages.next();
            }
            let open_before = open;
            while let Some(message) = oldest
                && open > 0
                && test(self, message)?
            {
                open -= 1;
                oldest = unfinished.next();
            }
            if open == open_before {
                spin.idle()?;
            } else {
                spin = self.spin;
            }
        }
        Ok(())
    }

    /// Sends one message, with no other open.
    #[inline]
    fn send(&mut self, message: Message) -> Result<()> {
        if message.step.is_never_eager {
            self.link.allow_eager(false)?;
        }
        self.spin.until(|| self.post_send(0, message))?;
        self.spin.until(|| self.link.test_send(0))?;
        if message.step.is_never_eager {
            self.link.allow_eager(true)?;
        }
        Ok(())
    }

    /// Posts receives until `count` are open.
    #[inline]
    fn keep_posted(&mut self, count: usize) -> Result<()> {
        while self.open_receives < count {
            let slot = self.slot_after_oldest(self.open_receives);
            self.spin.until(|| self.post_receive(slot))?;
            self.open_receives += 1;
        }
        Ok(())
    }

    /// Waits for the oldest receive of [`Self::keep_posted`].
    #[inline]
    fn receive(&mut self, message: Message) -> Result<()> {
        let slot = self.oldest_slot;
        self.spin.until(|| self.test_receive(slot, message))?;
        self.oldest_slot = self.slot_after_oldest(1);
        self.open_receives -= 1;
        Ok(())
    }

    /// It wraps without a division, which would show in the latency of shm.
    #[inline]
    fn slot_after_oldest(&self, distance: usize) -> usize {
        let slot = self.oldest_slot + distance;
        slot.checked_sub(self.ahead).unwrap_or(slot)
    }

    #[inline]
    fn post_send(&mut self, slot: usize, message: Message) -> Result<bool> {
        let payload = self.memory.payload(message.serial, message.step.len);
        self.link.post_send(slot, payload)
    }

    #[inline]
    fn post_receive(&mut self, slot: usize) -> Result<bool> {
        self.unchecked[slot] = None;
        let buffer = self.memory.slot(slot, self.capacity);
        self.link.post_receive(slot, buffer)
    }

    #[inline]
    fn test_receive(&mut self, slot: usize, message: Message) -> Result<bool> {
        let Some(len) = self.link.test_receive(slot)? else {
            return Ok(false);
        };
        let sent = message.step.len;
        ensure!(
            len == sent || !L::KEEPS_ORDER && self.lengths.contains(&len),
            "a message of {sent} bytes arrived as {len}"
        );
        let step = Step::on_time(len);
        self.unchecked[slot] = Some(Message { step, ..message });
        if self.checks_each {
            self.check(slot)?;
        }
        Ok(true)
    }

    #[cold]
    fn check(&mut self, slot: usize) -> Result<()> {
        let Some(message) = self.unchecked[slot].take() else {
            return Ok(());
        };
        let check = |serial| {
            let payload = self.memory.payload(serial, message.step.len);
            // Posting a receive on the slot would have cleared its entry.
            (self.memory).check(self.memory.slot(slot, self.capacity), payload)
        };
        match check(message.serial) {
            Err(_) if !L::KEEPS_ORDER && (0..STARTS).any(|other| check(other).is_ok()) => Ok(()),
            result => result,
        }
    }

    #[inline]
    fn sample(&mut self, time: Duration) {
        self.samples.saturating_record(time.as_nanos() as u64);
    }
}

/// Ends a stream, so that its time includes the delivery of the last message.
const RECEIPT: Message = Message {
    serial: 0,
    step: Step::on_time(1),
};

#[cfg(test)]
mod tests;
