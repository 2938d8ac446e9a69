//! Who waits for whom, and where that ends: at a process that waits for nobody, or in a cycle.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use fabwire::internal::{OpenRequest, State};

use super::job::Process;

/// A process that stopped may have written its file this long after its last heartbeat.
const HEARTBEAT_GAP_MILLIS: u64 = 1000;

/// A process, with or without a file. Those with one have the same index in [`Waits::nodes`] as
/// in the job.
pub struct Node {
    pub host: String,
    pub pid: u32,
    pub rank: Option<u64>,
    /// Whether a peer misses its heartbeats, and it has written nothing since.
    pub is_silent: bool,
}

/// One process's open requests with another.
pub struct Wait {
    pub from: usize,
    pub to: usize,
    pub age_millis: u64,
    /// The oldest, if the file had room for it.
    pub request: Option<OpenRequest>,
}

/// What holds processes up.
pub struct Blocker {
    /// Otherwise it is the end of a chain.
    pub is_cycle: bool,
    /// The end alone, or the cycle in the order of its waits.
    pub nodes: Vec<usize>,
    /// How many others wait for it, directly or through further processes.
    pub waiters: usize,
    /// The waits that lead to it from the process which is furthest away.
    pub chain: Vec<usize>,
}

pub struct Waits {
    pub nodes: Vec<Node>,
    /// The oldest first.
    pub waits: Vec<Wait>,
    /// The one with most waiters first.
    pub blockers: Vec<Blocker>,
}

impl Waits {
    pub fn new(processes: &[Process], min_wait: Duration) -> Self {
        let files = Vec::from_iter(processes.iter().map(|process| &process.file));
        let mut nodes = Vec::from_iter(files.iter().map(|file| Node {
            host: file.host.clone(),
            pid: file.pid,
            rank: file.rank,
            is_silent: false,
        }));
        // A container that was restarted may have left an older file under the same name.
        let mut by_age = Vec::from_iter(0..files.len());
        by_age.sort_by_key(|&index| files[index].written_at_millis);
        let newest = by_age.last().map_or(0, |&it| files[it].written_at_millis);
        let mut index_of: HashMap<_, _> =
            by_age.iter().map(|&it| (&files[it].process, it)).collect();

        // Staleness counts from the newest file here, so a job that was killed shows its last waits.
        let current =
            (files.iter()).filter(|file| file.state == State::Running && !file.is_stale(newest));
        let mut waits = Vec::new();
        for file in current {
            let requests = file.open_requests.iter().rev();
            let oldest: HashMap<_, _> = requests
                .filter_map(|it| Some((&it.peer.as_ref()?.process, it)))
                .collect();
            for peer in &file.peers {
                let to = *index_of.entry(&peer.name.process).or_insert_with(|| {
                    nodes.push(Node {
                        host: peer.name.host.clone(),
                        pid: peer.name.pid,
                        rank: None,
                        is_silent: false,
                    });
                    nodes.len() - 1
                });
                let heard_at = file.written_at_millis.saturating_sub(peer.silent_millis);
                let written_at = files.get(to).map_or(0, |it| it.written_at_millis);
                nodes[to].is_silent |= peer.silent_millis > 0
                    && written_at.saturating_sub(heard_at) <= HEARTBEAT_GAP_MILLIS;
                if peer.open > 0 && Duration::from_millis(peer.oldest_millis) >= min_wait {
                    waits.push(Wait {
                        from: index_of[&file.process],
                        to,
                        age_millis: peer.oldest_millis,
                        request: oldest.get(&peer.name.process).copied().cloned(),
                    });
                }
            }
        }
        // What a frozen process last waited for is no longer why it stands still.
        waits.retain(|wait| !nodes[wait.from].is_silent);
        waits.sort_by_key(|wait| Reverse(wait.age_millis));
        let blockers = find_blockers(nodes.len(), &waits);
        Self {
            nodes,
            waits,
            blockers,
        }
    }
}

/// Processes that wait for each other, and also for an end, count as that end's waiters: in a
/// tree, parent and child do so whenever any rank is missing.
fn find_blockers(nodes: usize, waits: &[Wait]) -> Vec<Blocker> {
    let mut search = Search {
        waiters_of: vec![Vec::new(); nodes],
        reached: vec![None; nodes],
        round: 0,
    };
    let mut longest_wait_of = vec![None; nodes];
    for wait in waits {
        search.waiters_of[wait.to].push(wait.from);
        longest_wait_of[wait.from].get_or_insert(wait.to);
    }
    let mut blockers = Vec::new();
    for (node, wait) in longest_wait_of.iter().enumerate() {
        if wait.is_none() && !search.waiters_of[node].is_empty() {
            blockers.push(search.behind(vec![node], false));
        }
    }
    // Whoever reaches no end has only waits that reach none, so following them must come round.
    let mut place_in_path = vec![None; nodes];
    for start in 0..nodes {
        let (mut path, mut next) = (Vec::new(), Some(start));
        while let Some(node) = next.filter(|&node| search.reached[node].is_none()) {
            if let Some(place) = place_in_path[node].replace(path.len()) {
                blockers.push(search.behind(path.split_off(place), true));
                break;
            }
            path.push(node);
            next = longest_wait_of[node];
        }
    }
    blockers.sort_by_key(|it| Reverse(it.waiters + it.nodes.len()));
    blockers
}

struct Search {
    waiters_of: Vec<Vec<usize>>,
    /// The last round that reached each node, and the node that it waits for on the way.
    reached: Vec<Option<(usize, usize)>>,
    round: usize,
}

impl Search {
    /// Finds all that wait for `nodes`, nearest first.
    fn behind(&mut self, nodes: Vec<usize>, is_cycle: bool) -> Blocker {
        self.round += 1;
        let (round, mut found, mut done) = (self.round, nodes.clone(), 0);
        (nodes.iter()).for_each(|&node| self.reached[node] = Some((round, node)));
        while let Some(&node) = found.get(done) {
            for &waiter in &self.waiters_of[node] {
                if self.reached[waiter].is_none_or(|(when, _)| when != round) {
                    self.reached[waiter] = Some((round, node));
                    found.push(waiter);
                }
            }
            done += 1;
        }
        let towards = |&node: &usize| Some(self.reached[node]?.1).filter(|&next| next != node);
        Blocker {
            is_cycle,
            waiters: found.len() - nodes.len(),
            chain: std::iter::successors(found.last().copied(), towards).collect(),
            nodes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each blocker: whether it is a cycle, its nodes, and how many wait for it.
    fn blockers(nodes: usize, pairs: &[(usize, usize)]) -> Vec<(bool, Vec<usize>, usize)> {
        let waits = pairs.iter().map(|&(from, to)| Wait {
            from,
            to,
            age_millis: 0,
            request: None,
        });
        let found = find_blockers(nodes, &Vec::from_iter(waits)).into_iter();
        found
            .map(|it| (it.is_cycle, it.nodes, it.waiters))
            .collect()
    }

    #[test]
    fn chains_trees_and_cycles_are_told_apart() {
        assert_eq!(blockers(3, &[]), []);
        assert_eq!(blockers(4, &[(0, 1), (1, 2)]), [(false, vec![2], 2)]);
        let tree = [(0, 1), (1, 0), (0, 2), (2, 0), (2, 3)];
        assert_eq!(blockers(4, &tree), [(false, vec![3], 3)]);
        let lasso = [(0, 1), (1, 2), (2, 3), (3, 1), (4, 5), (6, 6)];
        let expected = [
            (true, vec![1, 2, 3], 1),
            (false, vec![5], 1),
            (true, vec![6], 0),
        ];
        assert_eq!(blockers(7, &lasso), expected);
    }

    #[test]
    fn a_ring_of_any_length_needs_no_recursion() {
        const RANKS: usize = 200_000;
        let ring = Vec::from_iter((0..RANKS).map(|rank| (rank, (rank + 1) % RANKS)));
        assert_eq!(blockers(RANKS, &ring)[0].1.len(), RANKS);
        assert_eq!(blockers(RANKS, &ring[1..]), [(false, vec![0], RANKS - 1)]);
    }
}
