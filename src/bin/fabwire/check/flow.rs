//! Moves a planned list of messages over one comm as NCCL's progress thread would, and checks
//! every size and byte. Both ends follow the same plan.

use std::collections::VecDeque;

use anyhow::{Result, bail, ensure};

use super::rank::{End, Remark, until};
use crate::harness::memory::Area;
use crate::harness::payload::Content;
use crate::plugin::{Registration, Request, Span};

/// The most requests that NCCL has open on one connection.
const WINDOW: usize = 8;
/// Bytes after each buffer that must stay untouched.
const GUARD: usize = 128;

#[derive(Clone, Copy)]
pub struct Message {
    pub len: usize,
    pub capacity: usize,
    pub tag: i32,
    /// Its place in the order of sending, which also chooses its payload.
    pub number: usize,
}

/// The receives in the order of posting, each with the messages that it is to get.
pub type Plan = Vec<Vec<Message>>;

/// A plan of single receives, from each message's length and its buffer's capacity.
pub fn singles(sizes: impl IntoIterator<Item = (usize, usize)>) -> Plan {
    let single = |(number, (len, capacity))| Message {
        len,
        capacity,
        tag: 1,
        number,
    };
    sizes
        .into_iter()
        .enumerate()
        .map(|each| vec![single(each)])
        .collect()
}

/// One request's messages, and their place in the flow's memory.
pub struct Step {
    messages: Vec<Message>,
    area: Area,
    is_prepared: bool,
}

pub struct Flow<'a> {
    end: &'a End,
    pub memory: Area,
    registration: Registration,
    planned: VecDeque<Vec<Message>>,
    free_areas: Vec<Area>,
    unposted: Vec<Step>,
    pub open: VecDeque<(Request, Step)>,
    /// Whether an empty buffer is passed as a null pointer.
    pub null_when_empty: bool,
}

impl<'a> Flow<'a> {
    pub fn new(end: &'a End, plan: &Plan) -> Result<Self> {
        let memory = Area::new(Self::area_len(plan) * Self::area_count(end, plan))?;
        Self::within(memory, end, plan)
    }

    /// Registers `memory`, which is at least as large as [`Self::new`] would make it.
    pub fn within(memory: Area, end: &'a End, plan: &Plan) -> Result<Self> {
        let mut planned = plan.clone();
        if end.sends {
            planned = plan.concat().into_iter().map(|each| vec![each]).collect();
            planned.sort_by_key(|send| send[0].number);
        }
        let area_len = Self::area_len(plan);
        let area = |index| memory.part(index * area_len, area_len);
        Remark::Step.say("in regMr");
        Ok(Self {
            end,
            memory,
            // SAFETY: the memory is never unmapped.
            registration: unsafe { end.comm.register(memory.data, memory.len) }?,
            planned: planned.into(),
            free_areas: (0..Self::area_count(end, plan)).rev().map(area).collect(),
            unposted: Vec::new(),
            open: VecDeque::new(),
            null_when_empty: false,
        })
    }

    fn area_len(plan: &Plan) -> usize {
        let len = |group: &Vec<Message>| group.iter().map(Message::room).sum();
        plan.iter().map(len).max().unwrap_or(GUARD)
    }

    fn area_count(end: &End, plan: &Plan) -> usize {
        let requests = |group: &Vec<_>| if end.sends { group.len() } else { 1 };
        plan.iter().map(requests).sum::<usize>().clamp(1, WINDOW)
    }

    /// Posts what the plugin takes, and tests the oldest request. Returns whether all is done.
    pub fn advance(&mut self) -> Result<bool> {
        while !self.planned.is_empty()
            && let Some(area) = self.free_areas.pop()
        {
            self.unposted
                .extend(self.planned.pop_front().map(|messages| Step {
                    messages,
                    area,
                    is_prepared: false,
                }));
        }
        self.post()?;
        if let Some((request, _)) = self.open.front_mut()
            && request.test()?
            && let Some((request, step)) = self.open.pop_front()
        {
            step.verify(&request, self.end.sends)?;
            self.free_areas.push(step.area);
        }
        Ok(self.planned.is_empty() && self.unposted.is_empty() && self.open.is_empty())
    }

    /// A declined receive holds up all later ones, and a declined send those with its tag.
    fn post(&mut self) -> Result<()> {
        let mut declined = Vec::new();
        for mut step in std::mem::take(&mut self.unposted) {
            let lane = self.end.sends.then_some(step.messages[0].tag);
            let request = match declined.contains(&lane) {
                true => None,
                false => self.post_one(&mut step)?,
            };
            if let Some(request) = request {
                self.open.push_back((request, step));
            } else {
                declined.push(lane);
                self.unposted.push(step);
            }
        }
        Ok(())
    }

    fn post_one(&self, step: &mut Step) -> Result<Option<Request>> {
        let sends = self.end.sends;
        let mut spans = Vec::new();
        for (message, room) in step.buffers() {
            match (step.is_prepared, sends) {
                (true, _) => {}
                (false, true) => room
                    .part(0, message.len)
                    .fill(Content::message(message.number)),
                (false, false) => room.fill(Content::Zeroes),
            }
            let len = if sends { message.len } else { message.capacity };
            let is_null = len == 0 && self.null_when_empty;
            spans.push(Span {
                data: if is_null {
                    std::ptr::null_mut()
                } else {
                    room.data
                },
                len,
                tag: message.tag,
                registration: self.registration,
            });
        }
        step.is_prepared = true;
        // SAFETY: the call suits the end, a flow stays on its thread and borrows its comm, and the
        // area is registered and is this step's until its request is done.
        Ok(unsafe {
            match sends {
                true => self.end.comm.isend(spans[0]),
                false => self.end.comm.irecv(&spans),
            }
        }?)
    }

    pub fn complete(&mut self) -> Result<()> {
        let step = if self.end.sends {
            "sending"
        } else {
            "receiving"
        };
        until(step, || Ok(self.advance()?.then_some(())))
    }

    /// Deregisters the memory, abandons any open request, and frees the pages as NCCL does.
    pub fn release(self) -> Result<()> {
        Remark::Step.say("in deregMr");
        self.end.comm.deregister(self.registration)?;
        self.memory.replace()
    }
}

/// Moves all of `plan` over each of `ends`, from this one thread.
pub fn transfer<'a>(ends: impl IntoIterator<Item = &'a End>, plan: &Plan) -> Result<()> {
    let flows = ends.into_iter().map(|end| Flow::new(end, plan));
    complete_all(flows.collect::<Result<_>>()?)
}

pub fn complete_all(mut flows: Vec<Flow>) -> Result<()> {
    until("moving messages", || {
        let advance = |all, flow: &mut Flow| flow.advance().map(|done| all && done);
        Ok(flows.iter_mut().try_fold(true, advance)?.then_some(()))
    })?;
    flows.into_iter().try_for_each(Flow::release)
}

impl Message {
    fn room(&self) -> usize {
        self.len.max(self.capacity) + GUARD
    }
}

impl Step {
    fn buffers(&self) -> impl Iterator<Item = (Message, Area)> {
        self.messages.iter().scan(0, |offset, message| {
            let room = self.area.part(*offset, message.room());
            *offset += room.len;
            Some((*message, room))
        })
    }

    fn verify(&self, request: &Request, sends: bool) -> Result<()> {
        for (index, (message, room)) in self.buffers().enumerate() {
            let Message { len, capacity, .. } = message;
            let which = || format!("message {} ({len} bytes into {capacity})", message.number);
            let size = request.size(index);
            ensure!(
                size == len as i32,
                "{} was reported as {size} bytes",
                which()
            );
            if sends {
                // NCCL reuses the buffer at once.
                room.part(0, len).fill(Content::Zeroes);
                continue;
            }
            ensure!(len <= capacity, "{} was reported as received", which());
            let payload = Content::message(message.number);
            if let Some(offset) = room.part(0, len).first_difference(payload) {
                bail!("{} has a wrong byte at offset {offset}", which());
            }
            let rest = room.part(len, room.len - len);
            if let Some(offset) = rest.first_difference(Content::Zeroes) {
                bail!(
                    "{} also changed the byte at offset {}",
                    which(),
                    len + offset
                );
            }
        }
        Ok(())
    }
}
