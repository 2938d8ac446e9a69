//! The ring all-reduce and the all-to-all, and what each must yield.

use std::ops::Range;

use anyhow::bail;
use fabwire::Engine;
use serde::Serialize;

use super::link::{self, DEPTH, Inlet, Outlet, Watch};
use super::slicing::{self, PAIR_RECEIVE, RING_RECEIVE, SLICES_PER_CHUNK, share};
use crate::launch::Team;

/// A workload in which all ranks take part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
#[value(rename_all = "lower")]
pub enum Collective {
    /// A ring all-reduce on all ranks, sliced as NCCL slices it
    #[value(alias = "all-reduce")]
    AllReduce,
    /// An all-to-all on all ranks, likewise
    #[value(alias = "all-to-all")]
    AllToAll,
}

impl Collective {
    /// The bytes that each rank must send for each byte of input. Bus bandwidth counts these,
    /// as nccl-tests does, so that it can be held against a link's speed.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::AllToAll => others,
        }
    }
}

impl std::fmt::Display for Collective {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// One rank's input and output. An all-reduce yields the sum of all inputs, byte by byte and
/// modulo 256. An all-to-all yields this rank's share of each input, in the order of the ranks.
pub struct Data {
    input: Vec<u8>,
    output: Vec<u8>,
    expected: Vec<u8>,
}

impl Data {
    /// All ranks make the same random bytes from `seed`, and rank r's input starts at byte r
    /// of them. So each can work out its result alone, at a cost that ranks add nothing to.
    pub fn new(collective: Collective, len: usize, rank: usize, ranks: usize, seed: u64) -> Self {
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
    pub fn check(&mut self) -> anyhow::Result<()> {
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

/// This rank's connections for one collective, on one engine.
pub struct Communicator<'a> {
    collective: Collective,
    team: &'a Team,
    links: Vec<(Outlet<'a>, Inlet<'a>)>,
}

impl<'a> Communicator<'a> {
    pub fn new(collective: Collective, watch: Watch<'a>, engine: &Engine) -> anyhow::Result<Self> {
        let team = watch.team;
        let links = match collective {
            Collective::AllReduce => link::connect(watch, engine, 1, RING_RECEIVE),
            Collective::AllToAll => link::connect(watch, engine, team.size() - 1, PAIR_RECEIVE),
        }?;
        Ok(Self {
            collective,
            team,
            links,
        })
    }

    /// Runs one operation to its end.
    pub fn run(&mut self, data: &mut Data) -> anyhow::Result<()> {
        match self.collective {
            Collective::AllReduce => self.all_reduce(&data.input, &mut data.output),
            Collective::AllToAll => self.all_to_all(&data.input, &mut data.output),
        }?;
        self.links.iter_mut().try_for_each(|link| link.0.drain())
    }

    /// Each chunk goes round once to be summed, and once more to be handed out.
    fn all_reduce(&mut self, input: &[u8], output: &mut [u8]) -> anyhow::Result<()> {
        let (rank, ranks) = (self.team.rank(), self.team.size());
        let (outlet, inlet) = &mut self.links[0];
        let hops = 2 * (ranks - 1);
        let laps = slicing::laps(input.len(), ranks);
        inlet.expect(laps.len() * hops * SLICES_PER_CHUNK)?;
        for lap in laps {
            // The chunk that reaches this rank on hop `hop`; on hop 0 it starts here.
            let slices = |hop: usize| {
                let owner = (rank + 2 * ranks - 1 - hop) % ranks;
                slicing::ring_slices(share(&lap, owner, ranks))
            };
            for slice in slices(0) {
                outlet.send(&input[slice])?;
            }
            for hop in 1..=hops {
                for slice in slices(hop) {
                    let (ours, result) = (&input[slice.clone()], &mut output[slice]);
                    inlet.receive(ours.len(), |theirs| match hop < ranks {
                        true => add(result, ours, theirs),
                        false => result.copy_from_slice(theirs),
                    })?;
                    if hop < hops {
                        outlet.send(result)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// All pairs advance together, slice by slice, with the sends a few slices ahead.
    fn all_to_all(&mut self, input: &[u8], output: &mut [u8]) -> anyhow::Result<()> {
        let (rank, ranks) = (self.team.rank(), self.team.size());
        let share_of = |rank| share(&(0..input.len()), rank, ranks);
        let ours = share_of(rank);
        let place_of = |peer: usize| -> Range<usize> { peer * ours.len()..(peer + 1) * ours.len() };
        let mut pairs = Vec::with_capacity(self.links.len());
        for (outlet, inlet) in &mut self.links {
            let sends = slicing::pair_slices(share_of(outlet.peer));
            let receives = slicing::pair_slices(place_of(inlet.peer));
            inlet.expect(receives.len())?;
            pairs.push((outlet, sends, inlet, receives));
        }
        output[place_of(rank)].copy_from_slice(&input[ours.clone()]);

        let mut lead = DEPTH;
        while (pairs.iter()).any(|(_, sends, _, receives)| sends.len() + receives.len() > 0) {
            for (outlet, sends, ..) in &mut pairs {
                (sends.take(lead)).try_for_each(|slice| outlet.send(&input[slice]))?;
            }
            for (.., inlet, receives) in &mut pairs {
                if let Some(slice) = receives.next() {
                    inlet.receive(slice.len(), |theirs| output[slice].copy_from_slice(theirs))?;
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

    #[test]
    fn bus_bandwidth_counts_what_crosses_each_link() {
        assert_eq!(Collective::AllReduce.bus_factor(8), 1.75);
        assert_eq!(Collective::AllToAll.bus_factor(8), 0.875);
    }
}
