//! The loops against links that can be made to lie.

use std::collections::VecDeque;

use super::*;

fn deliver(memory: &Memory, from: Range<usize>, to: usize, flips_last_byte: bool) {
    // SAFETY: no other reference to the mapping lives during a call of a link.
    let all = unsafe { memory.area.bytes() };
    all.copy_within(from.clone(), to);
    all[to + from.len() - 1] ^= u8::from(flips_last_byte);
}

/// The other end of a ping-pong, whose next message is always there already.
struct Echo<'a> {
    memory: &'a Memory,
    len: usize,
    posted: VecDeque<Range<usize>>,
    /// How many receives were posted at each send.
    posted_at_send: Vec<usize>,
    delivered: u64,
    /// What happens to the message with this serial number.
    fault: Option<(u64, Fault)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    FlipsLastByte,
    WritesNothing,
    ReportsShort,
}

impl Link for &mut Echo<'_> {
    fn description(&self) -> String {
        "echo".to_owned()
    }

    fn post_send(&mut self, _: usize, _: Range<usize>) -> Result<bool> {
        self.posted_at_send.push(self.posted.len());
        Ok(true)
    }

    fn post_receive(&mut self, _: usize, buffer: Range<usize>) -> Result<bool> {
        assert!(buffer.len() >= 128 << 10 && !self.posted.contains(&buffer));
        self.posted.push_back(buffer);
        Ok(true)
    }

    fn test_send(&mut self, _: usize) -> Result<bool> {
        Ok(true)
    }

    fn test_receive(&mut self, _: usize) -> Result<Option<usize>> {
        let from = self.memory.payload(self.delivered, self.len);
        let to = self.posted.pop_front().unwrap();
        let has = |fault| self.fault == Some((self.delivered, fault));
        if !has(Fault::WritesNothing) {
            deliver(
                self.memory,
                from.clone(),
                to.start,
                has(Fault::FlipsLastByte),
            );
        }
        let len = from.len() - usize::from(has(Fault::ReportsShort));
        self.delivered += 1;
        Ok(Some(len))
    }
}

/// Runs 2 + 8 round trips, and tells how many receives were posted at each send.
fn run(
    side: Side,
    workload: Workload,
    checks_each: bool,
    fault: Option<(u64, Fault)>,
) -> Result<Vec<usize>> {
    let memory = Memory::new(workload.largest(), workload.needs(2).room)?;
    let mut echo = Echo {
        memory: &memory,
        len: workload.largest(),
        posted: VecDeque::new(),
        posted_at_send: Vec::new(),
        delivered: 0,
        fault,
    };
    let job = Job {
        workload,
        warm_up: 2,
        iterations: 8,
        checks_each,
    };
    Pair::new(&mut echo, memory, Spin::new(false))?.run(&job, side)?;
    assert_eq!(echo.delivered, 10);
    assert!(echo.posted.is_empty());
    Ok(echo.posted_at_send)
}

#[test]
fn each_receive_is_posted_before_the_send_that_provokes_it_unless_it_is_late() {
    let posted = |side, workload| run(side, workload, true, None).unwrap();
    assert_eq!(posted(Side::Initiator, Workload::ping_pong(100)), [1; 10]);
    assert_eq!(
        posted(Side::Responder, Workload::ping_pong(100)),
        [1, 0, 1, 1, 1, 1, 1, 1, 1, 0]
    );
    for side in [Side::Initiator, Side::Responder] {
        let late = Workload::late(100, Duration::from_micros(1));
        assert_eq!(posted(side, late), [0; 10]);
    }
}

#[test]
fn receives_are_posted_ahead_as_far_as_messages_are_left() {
    let posted = |side| run(side, Workload::ping_pong(100).ahead(3), true, None).unwrap();
    assert_eq!(posted(Side::Initiator), [2, 1, 3, 3, 3, 3, 3, 3, 2, 1]);
    assert_eq!(posted(Side::Responder), [1, 0, 3, 3, 3, 3, 3, 2, 1, 0]);
}

#[test]
fn a_wrong_byte_a_stale_buffer_and_a_wrong_length_are_caught() {
    let faults = [
        (Fault::FlipsLastByte, "is corrupt: byte 99 is"),
        (Fault::WritesNothing, "is corrupt: byte 0 is"),
        (Fault::ReportsShort, "of 100 bytes arrived as 99"),
    ];
    for (fault, complaint) in faults {
        // Any message of a checked pass, and the last of a timed one.
        for (checks_each, serial) in [(true, 4), (false, 9)] {
            let (workload, fault) = (Workload::ping_pong(100), Some((serial, fault)));
            let result = run(Side::Initiator, workload, checks_each, fault);
            let error = result.unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }
}

/// The sending end of a stream, whose messages arrive with each two neighbours swapped.
struct Swapping<'a, const KEEPS_ORDER: bool> {
    memory: &'a Memory,
    steps: Vec<Step>,
    posted: VecDeque<Range<usize>>,
    arrived: usize,
}

impl<const KEEPS_ORDER: bool> Link for Swapping<'_, KEEPS_ORDER> {
    const KEEPS_ORDER: bool = KEEPS_ORDER;

    fn description(&self) -> String {
        "swapping".to_owned()
    }

    fn post_send(&mut self, _: usize, _: Range<usize>) -> Result<bool> {
        Ok(true)
    }

    fn post_receive(&mut self, _: usize, buffer: Range<usize>) -> Result<bool> {
        self.posted.push_back(buffer);
        assert!(self.posted.len() <= WINDOW);
        Ok(true)
    }

    fn test_send(&mut self, _: usize) -> Result<bool> {
        Ok(true)
    }

    fn test_receive(&mut self, _: usize) -> Result<Option<usize>> {
        let serial = self.arrived ^ 1;
        self.arrived += 1;
        let len = self.steps[serial].len;
        let from = self.memory.payload(serial as u64, len);
        let to = self.posted.pop_front().unwrap();
        deliver(self.memory, from, to.start, false);
        Ok(Some(len))
    }
}

#[test]
fn only_a_link_that_promises_no_order_may_reorder_a_stream() {
    fn receive<const KEEPS_ORDER: bool>(workload: Workload) -> Result<Outcome> {
        let memory = Memory::new(workload.largest(), workload.needs(2).room)?;
        let link = Swapping::<KEEPS_ORDER> {
            memory: &memory,
            steps: workload.steps().repeat(16),
            posted: VecDeque::new(),
            arrived: 0,
        };
        let job = Job {
            workload,
            warm_up: 0,
            iterations: 16,
            checks_each: true,
        };
        Pair::new(link, memory, Spin::new(false))?.run(&job, Side::Responder)
    }
    for workload in [Workload::stream(100), Workload::mixed(Shape::Stream, 100)] {
        assert!(receive::<true>(workload.clone()).is_err());
        receive::<false>(workload).unwrap();
    }
}
