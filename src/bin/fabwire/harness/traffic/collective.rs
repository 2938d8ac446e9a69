//! The ring all-reduce and the all-to-all, and what each must yield.

use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, bail};

use super::slicing::{self, PAIR_RECEIVE, RING_RECEIVE, SLICES_PER_CHUNK, share};
use super::staging::{DEPTH, Staging};
use super::{Job, Outcome, Spin};
use crate::harness::link::Link;
use crate::harness::memory::{Memory, stride};
use crate::harness::workload::{Collective, Needs, Shape};

impl Collective {
    /// How many links each rank uses, and the size of their buffers.
    fn layout(self, ranks: usize) -> (usize, usize) {
        match self {
            Self::AllReduce => (1, RING_RECEIVE),
            Self::AllToAll => (ranks - 1, PAIR_RECEIVE),
        }
    }

    pub fn needs(self, ranks: usize) -> Needs {
        let (reach, capacity) = self.layout(ranks);
        Needs {
            is_collective: true,
            reach,
            largest: capacity,
            room: 2 * DEPTH * reach * stride(capacity),
        }
    }
}

/// One rank's input and output. An all-reduce yields the sum of all inputs, byte by byte and
/// modulo 256. An all-to-all yields this rank's share of each input, in the order of the ranks.
struct Data {
    input: Vec<u8>,
    output: Vec<u8>,
    expected: Vec<u8>,
}

impl Data {
    /// All ranks make the same random bytes from `seed`, and rank r's input starts at byte r
    /// of them. So each can work out its result alone, at a cost that ranks add nothing to.
    fn new(collective: Collective, len: usize, rank: usize, ranks: usize, seed: u64) -> Self {
        let mut random = vec![0_u8; len + ranks];
        fastrand::Rng::with_seed(seed).fill(&mut random);
        let expected: Vec<u8> = match collective {
            Collective::AllReduce => {
                let first = random[..ranks].iter().copied().fold(0, u8::wrapping_add);
                let slide = |sum: &mut u8, (&leaving, &entering): (&u8, &u8)| {
                    let next = sum.wrapping_sub(leaving).wrapping_add(entering);
                    Some(std::mem::replace(sum, next))
                };
                let edges = random.iter().zip(&random[ranks..]);
                edges.scan(first, slide).collect()
            }
            Collective::AllToAll => {
                let ours = share(&(0..len), rank, ranks);
                let shares = (0..ranks).map(|peer| &random[peer..][ours.clone()]);
                shares.collect::<Vec<_>>().concat()
            }
        };
        Self {
            input: random[rank..][..len].to_vec(),
            output: expected.iter().map(|byte| !byte).collect(),
            expected,
        }
    }

    /// Compares every byte of the output, and spoils it for the next operation.
    fn check(&mut self) -> Result<()> {
        if self.output != self.expected {
            let pairs = self.output.iter().zip(&self.expected);
            let wrong = pairs.enumerate().filter(|(_, (got, due))| got != due);
            let wrong: Vec<usize> = wrong.map(|(offset, _)| offset).collect();
            let (count, first) = (wrong.len(), wrong[0]);
            bail!("wrong result: {count} bytes differ, from offset {first}");
        }
        self.output.iter_mut().for_each(|byte| *byte = !*byte);
        Ok(())
    }
}

/// Runs one rank of each job.
pub struct Communicator<L> {
    staging: Staging<L>,
    rank: usize,
    ranks: usize,
    /// Changes with every job, so that bytes left in a buffer cannot pass for a result.
    seed: u64,
}

impl<L: Link> Communicator<L> {
    /// `links` lead to the ranks 1, 2 and so on places after `rank`.
    pub fn new(links: Vec<L>, memory: Memory, spin: Spin, rank: usize, ranks: usize) -> Self {
        Self {
            staging: Staging::new(links, memory, spin),
            rank,
            ranks,
            seed: 0,
        }
    }

    /// Runs one operation to warm up, then the job's on the clock, and checks the first and the
    /// last.
    pub fn run(&mut self, job: &Job) -> Result<Outcome> {
        let Shape::Collective(collective) = job.workload.shape else {
            bail!("this pattern takes two ranks");
        };
        let (reach, capacity) = collective.layout(self.ranks);
        self.staging.arrange(reach, capacity);
        self.seed += 1;
        let len = job.workload.largest();
        let mut data = Data::new(collective, len, self.rank, self.ranks, self.seed);
        self.operate(collective, &mut data)?;
        data.check()?;

        self.barrier(reach)?;
        let before = self.staging.counters();
        let start = Instant::now();
        (0..job.iterations).try_for_each(|_| self.operate(collective, &mut data))?;
        let elapsed = start.elapsed();
        let after = self.staging.counters();
        // A rank that checked at once would take CPU time from one that is still timed.
        self.barrier(reach)?;
        data.check()?;
        Ok(Outcome {
            elapsed,
            times: None,
            counters: after.zip(before).map(|(after, before)| after.since(before)),
        })
    }

    /// Passes empty messages on until word from every rank has arrived.
    fn barrier(&mut self, reach: usize) -> Result<()> {
        let staging = &mut self.staging;
        for _ in 0..(self.ranks - 1).div_ceil(reach) {
            (0..reach).try_for_each(|lane| staging.expect(lane, 1))?;
            (0..reach).try_for_each(|lane| staging.send(lane, &[]))?;
            (0..reach).try_for_each(|lane| staging.receive(lane, 0, |_| {}))?;
        }
        staging.drain()
    }

    fn operate(&mut self, collective: Collective, data: &mut Data) -> Result<()> {
        match collective {
            Collective::AllReduce => self.all_reduce(&data.input, &mut data.output),
            Collective::AllToAll => self.all_to_all(&data.input, &mut data.output),
        }?;
        self.staging.drain()
    }

    /// Each chunk goes round once to be summed, and once more to be handed out.
    fn all_reduce(&mut self, input: &[u8], output: &mut [u8]) -> Result<()> {
        let (rank, ranks, ring) = (self.rank, self.ranks, &mut self.staging);
        let hops = 2 * (ranks - 1);
        let laps = slicing::laps(input.len(), ranks);
        ring.expect(0, laps.len() * hops * SLICES_PER_CHUNK)?;
        for lap in laps {
            // The chunk that reaches this rank on hop `hop`; on hop 0 it starts here.
            let slices = |hop: usize| {
                let owner = (rank + 2 * ranks - 1 - hop) % ranks;
                slicing::ring_slices(share(&lap, owner, ranks))
            };
            for slice in slices(0) {
                ring.send(0, &input[slice])?;
            }
            for hop in 1..=hops {
                for slice in slices(hop) {
                    let (ours, result) = (&input[slice.clone()], &mut output[slice]);
                    ring.receive(0, ours.len(), |theirs| match hop < ranks {
                        true => add(result, ours, theirs),
                        false => result.copy_from_slice(theirs),
                    })?;
                    if hop < hops {
                        ring.send(0, result)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// All pairs advance together, slice by slice, with the sends a few slices ahead.
    fn all_to_all(&mut self, input: &[u8], output: &mut [u8]) -> Result<()> {
        let (rank, ranks, staging) = (self.rank, self.ranks, &mut self.staging);
        let share_of = |rank| share(&(0..input.len()), rank, ranks);
        let ours = share_of(rank);
        let place_of = |peer: usize| -> Range<usize> { peer * ours.len()..(peer + 1) * ours.len() };
        let mut lanes = Vec::with_capacity(ranks - 1);
        for distance in 1..ranks {
            let sends = slicing::pair_slices(share_of((rank + distance) % ranks));
            let receives = slicing::pair_slices(place_of((rank + ranks - distance) % ranks));
            staging.expect(lanes.len(), receives.len())?;
            lanes.push((sends, receives));
        }
        output[place_of(rank)].copy_from_slice(&input[ours.clone()]);

        let mut lead = DEPTH;
        while (lanes.iter()).any(|(sends, receives)| sends.len() + receives.len() > 0) {
            for (lane, (sends, _)) in lanes.iter_mut().enumerate() {
                (sends.take(lead)).try_for_each(|slice| staging.send(lane, &input[slice]))?;
            }
            for (lane, (_, receives)) in lanes.iter_mut().enumerate() {
                if let Some(slice) = receives.next() {
                    let place = &mut output[slice];
                    staging.receive(lane, place.len(), |theirs| place.copy_from_slice(theirs))?;
                }
            }
            lead = 1;
        }
        Ok(())
    }
}

fn add(sum: &mut [u8], ours: &[u8], theirs: &[u8]) {
    for ((sum, ours), theirs) in sum.iter_mut().zip(ours).zip(theirs) {
        *sum = ours.wrapping_add(*theirs);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn everyone(collective: Collective) -> Vec<Data> {
        let data = |rank| Data::new(collective, 40, rank, 3, 7);
        (0..3).map(data).collect()
    }

    #[test]
    fn the_expected_results_are_the_sum_and_the_shares() {
        let all = everyone(Collective::AllReduce);
        let sum_at = |at: usize| all.iter().map(|it| it.input[at]).fold(0, u8::wrapping_add);
        let sums: Vec<u8> = (0..40).map(sum_at).collect();
        assert!(all.iter().all(|data| data.expected == sums));

        let all = everyone(Collective::AllToAll);
        let last_shares: Vec<&[u8]> = all.iter().map(|data| &data.input[32..]).collect();
        assert_eq!(all[2].expected, last_shares.concat());
    }

    #[test]
    fn the_check_finds_one_wrong_byte_and_a_result_left_from_before() {
        let mut data = everyone(Collective::AllReduce).remove(0);
        let complaint = |data: &mut Data| data.check().unwrap_err().to_string();
        data.output.clone_from(&data.expected);
        data.check().unwrap();
        assert!(complaint(&mut data).contains("40 bytes differ"));
        data.output.clone_from(&data.expected);
        data.output[39] ^= 1;
        assert!(complaint(&mut data).contains("1 bytes differ, from offset 39"));
    }
}
