//! Which pairs are measured at the same time.

use std::collections::HashSet;
use std::hash::Hash;

/// Two ranks, the lower first.
pub type Ends = [usize; 2];

/// Every pair once, in `ranks` - 1 rounds, or `ranks` if that is odd. No rank is twice in a round.
///
/// In round r two ranks meet if they add up to r, modulo an odd number. The one rank that would
/// meet itself gets the last rank, or rests.
pub fn all_pairs(ranks: usize) -> impl ExactSizeIterator<Item = Vec<Ends>> {
    let odd = (ranks - 1) | 1;
    (0..odd).map(move |round| {
        let partner = |rank: usize| match (round + odd - rank) % odd {
            partner if partner == rank => odd,
            partner => partner,
        };
        let pairs = (0..odd).map(|rank| [rank, partner(rank)]);
        pairs.filter(|&[a, b]| a < b && b < ranks).collect()
    })
}

/// Takes as many of `waiting` as can run while no two pairs share a machine.
pub fn take_apart<M: Eq + Hash>(
    waiting: &mut Vec<Ends>,
    machine: impl Fn(usize) -> M,
) -> Vec<Ends> {
    let mut busy = HashSet::new();
    let fits = |ends: &mut Ends| {
        let machines = ends.map(&machine);
        let fits = !machines.iter().any(|it| busy.contains(it));
        if fits {
            busy.extend(machines);
        }
        fits
    };
    waiting.extract_if(.., fits).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_meets_once_in_the_fewest_rounds() {
        for ranks in 2..40 {
            assert_eq!(all_pairs(ranks).len(), ranks - 1 + ranks % 2);
            let mut met = HashSet::new();
            for round in all_pairs(ranks) {
                let busy: HashSet<_> = round.iter().flatten().collect();
                assert_eq!(busy.len(), 2 * round.len());
                assert!(round.iter().all(|&ends| met.insert(ends)));
            }
            assert_eq!(met.len(), ranks * (ranks - 1) / 2);
        }
    }

    #[test]
    fn pairs_that_share_a_machine_wait_for_each_other() {
        let mut waiting = vec![[0, 2], [1, 4], [4, 5], [3, 7]];
        assert_eq!(take_apart(&mut waiting, |rank| rank / 2), [[0, 2], [4, 5]]);
        assert_eq!(waiting, [[1, 4], [3, 7]]);
    }
}
