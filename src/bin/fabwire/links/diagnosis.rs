//! Explains the slow directions by as few causes as it can: a rail, a host, or one direction.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::matrix::{Direction, Matrix, Symptom};

/// What is to blame.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Cause {
    Rail,
    /// These ranks of one host.
    Host {
        ranks: Vec<usize>,
        way: Way,
    },
    /// From some ranks of one host to some of another, which no other host bears out.
    Direction {
        from: Vec<usize>,
        to: Vec<usize>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Way {
    Sending,
    Receiving,
    Both,
}

/// One cause, and the directions that show it on each rail.
#[derive(Debug)]
pub struct Finding {
    pub cause: Cause,
    pub symptom: Symptom,
    pub evidence: Vec<(usize, Direction)>,
}

impl Cause {
    /// The ranks to keep out of a job. For a direction, the fault may be at either end.
    pub fn ranks(&self) -> Vec<usize> {
        match self {
            Self::Rail => Vec::new(),
            Self::Host { ranks, .. } => ranks.clone(),
            Self::Direction { from, to } => [&from[..], to].concat(),
        }
    }
}

/// The widest causes first. One that shows on several rails in the same way is listed once.
pub fn diagnose(rails: &[Matrix]) -> Vec<Finding> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for (rail, matrix) in rails.iter().enumerate() {
        for (cause, directions) in causes(matrix) {
            let symptom = commonest(directions.iter().filter_map(|&it| matrix.symptom(it)));
            let evidence = found.entry((cause, symptom)).or_default();
            evidence.extend(directions.into_iter().map(|it| (rail, it)));
        }
    }
    let finding = |((cause, symptom), evidence)| Finding {
        cause,
        symptom,
        evidence,
    };
    found.into_iter().map(finding).collect()
}

fn commonest(symptoms: impl Iterator<Item = Symptom>) -> Symptom {
    let mut symptoms: Vec<_> = symptoms.collect();
    symptoms.sort();
    let runs = symptoms.chunk_by(PartialEq::eq);
    (runs.max_by_key(|run| run.len())).map_or(Symptom::Failure, |run| run[0])
}

fn causes(matrix: &Matrix) -> Vec<(Cause, Vec<Direction>)> {
    let mut unexplained: BTreeSet<Direction> = matrix.slow().collect();
    if 4 * unexplained.len() > 3 * matrix.judged().count() {
        return vec![(Cause::Rail, Vec::from_iter(unexplained))];
    }

    let mut hosts = BTreeMap::<(usize, Way), (Vec<usize>, Vec<Direction>)>::new();
    let mut held = BTreeSet::new();
    for (rank, way) in suspects(matrix) {
        let mut own = directions(matrix, rank, way);
        // A direction that is held against a worse rank says nothing about this one.
        own.retain(|it| matrix.symptom(*it).is_some() && !held.contains(it));
        if partner_hosts(matrix, rank, &own) >= 2 && own.iter().any(|it| unexplained.contains(it)) {
            held.extend(own.iter().copied());
            for direction in directions(matrix, rank, Way::Both) {
                unexplained.remove(&direction);
            }
            let (ranks, evidence) = hosts.entry((matrix.groups[rank], way)).or_default();
            ranks.push(rank);
            evidence.extend(own);
        }
    }
    let hosts = hosts.into_iter().map(|((_, way), (mut ranks, evidence))| {
        ranks.sort_unstable();
        (Cause::Host { ranks, way }, evidence)
    });

    let mut paths = BTreeMap::<_, Vec<Direction>>::new();
    for direction in unexplained {
        let groups = direction.map(|rank| matrix.groups[rank]);
        paths.entry(groups).or_default().push(direction);
    }
    let paths = paths.into_values().map(|evidence| {
        let ends = |end: usize| BTreeSet::from_iter(evidence.iter().map(|it| it[end]));
        let [from, to] = [0, 1].map(|end| Vec::from_iter(ends(end)));
        (Cause::Direction { from, to }, evidence)
    });
    hosts.chain(paths).collect()
}

/// The judged directions from or to `rank`.
fn directions(matrix: &Matrix, rank: usize, way: Way) -> Vec<Direction> {
    let others = (0..matrix.ranks()).filter(|&it| matrix.groups[it] != matrix.groups[rank]);
    let sending = others
        .clone()
        .map(|it| [rank, it])
        .filter(|_| way != Way::Receiving);
    let receiving = others.map(|it| [it, rank]).filter(|_| way != Way::Sending);
    sending.chain(receiving).collect()
}

/// On how many hosts the other ends of some directions of `rank` are.
fn partner_hosts(matrix: &Matrix, rank: usize, directions: &[Direction]) -> usize {
    BTreeSet::from_iter(directions.iter().map(|[a, b]| matrix.groups[a + b - rank])).len()
}

/// The ranks that are slow with most of their partners, on at least two other hosts. The one with
/// the greatest share comes first, and of equals a sender.
fn suspects(matrix: &Matrix) -> Vec<(usize, Way)> {
    let share = |rank: usize, way| {
        let all = directions(matrix, rank, way);
        let slow = Vec::from_iter(
            all.iter()
                .copied()
                .filter(|&it| matrix.symptom(it).is_some()),
        );
        (partner_hosts(matrix, rank, &slow) >= 2 && 2 * slow.len() > all.len())
            .then(|| slow.len() as f64 / all.len() as f64)
    };
    let suspect = |rank| match (share(rank, Way::Sending), share(rank, Way::Receiving)) {
        (Some(sending), Some(receiving)) => Some((sending + receiving, Way::Both, rank)),
        (Some(share), None) => Some((share, Way::Sending, rank)),
        (None, Some(share)) => Some((share, Way::Receiving, rank)),
        (None, None) => None,
    };
    let mut all: Vec<_> = (0..matrix.ranks()).filter_map(suspect).collect();
    all.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    all.into_iter().map(|(_, way, rank)| (rank, way)).collect()
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::harness::team::Host;
    use crate::links::matrix::Figures;

    pub fn hosts(ranks: usize, per_host: usize) -> Vec<Host> {
        let names = (0..ranks).map(|rank| format!("node{}", rank / per_host));
        names
            .map(|name| Host {
                id: name.clone(),
                name,
            })
            .collect()
    }

    /// A rail whose directions vary by a third, apart from those that are ten times too slow.
    pub fn rail(hosts: &[Host], is_slow: impl Fn(usize, usize) -> bool) -> Matrix {
        let mut matrix = Matrix::new(hosts, 0.5);
        let mut random = fastrand::Rng::with_seed(1);
        for [from, to] in Vec::from_iter(matrix.judged()) {
            let speed = if is_slow(from, to) { 1e9 } else { 1e10 };
            let figures = Figures {
                latency_us: 10.0 + 5.0 * random.f32(),
                bytes_per_second: speed * (1.0 - random.f32() / 3.0),
                lacked_cpu: false,
            };
            matrix.record([from, to], Ok(figures));
        }
        matrix.usual = matrix.quartiles();
        matrix
    }

    fn blamed(ranks: usize, per_host: usize, is_slow: fn(usize, usize) -> bool) -> Vec<Cause> {
        let findings = diagnose(&[rail(&hosts(ranks, per_host), is_slow)]);
        findings.into_iter().map(|it| it.cause).collect()
    }

    fn host(ranks: &[usize], way: Way) -> Cause {
        let ranks = ranks.to_vec();
        Cause::Host { ranks, way }
    }

    fn direction(from: &[usize], to: &[usize]) -> Cause {
        let (from, to) = (from.to_vec(), to.to_vec());
        Cause::Direction { from, to }
    }

    #[test]
    fn a_healthy_set_names_nobody() {
        assert_eq!(blamed(2, 1, |_, _| false), []);
        assert_eq!(blamed(64, 8, |_, _| false), []);
    }

    #[test]
    fn a_slow_host_is_named_and_its_partners_are_not() {
        assert_eq!(
            blamed(4, 1, |from, _| from == 2),
            [host(&[2], Way::Sending)]
        );
        assert_eq!(blamed(4, 4, |_, to| to == 0), [host(&[0], Way::Receiving)]);
        assert_eq!(
            blamed(3, 1, |from, to| from == 1 || to == 1),
            [host(&[1], Way::Both)]
        );
        assert_eq!(
            blamed(6, 2, |from, _| from >= 4),
            [host(&[4, 5], Way::Sending)]
        );
        for ranks in [3, 4] {
            let two = [host(&[0], Way::Sending), host(&[1], Way::Sending)];
            assert_eq!(blamed(ranks, 1, |from, _| from < 2), two);
        }
    }

    #[test]
    fn a_direction_is_named_where_no_third_host_tells_its_ends_apart() {
        assert_eq!(
            blamed(4, 1, |from, to| [from, to] == [3, 1]),
            [direction(&[3], &[1])]
        );
        assert_eq!(blamed(2, 1, |from, _| from == 1), [direction(&[1], &[0])]);
        assert_eq!(
            blamed(4, 2, |from, _| from < 2),
            [direction(&[0, 1], &[2, 3])]
        );
    }

    #[test]
    fn a_slow_rail_is_named_and_a_host_that_is_slow_on_two_is_named_once() {
        let hosts = hosts(4, 1);
        let mut rails = [(); 2].map(|()| rail(&hosts, |from, _| from == 3));
        let findings = diagnose(&rails);
        assert_eq!((findings.len(), findings[0].evidence.len()), (1, 6));

        rails[1] = rail(&hosts, |_, _| true);
        rails[1].usual = rails[0].usual;
        let causes = Vec::from_iter(diagnose(&rails).into_iter().map(|it| it.cause));
        assert_eq!(causes, [Cause::Rail, host(&[3], Way::Sending)]);
    }

    #[test]
    fn the_partner_of_a_slow_host_is_not_blamed_for_one_more_slow_direction() {
        assert_eq!(
            blamed(4, 1, |from, to| from == 3
                || to == 3
                || [from, to] == [0, 1]),
            [host(&[3], Way::Both), direction(&[0], &[1])]
        );
    }

    #[test]
    fn figures_that_lacked_a_cpu_name_only_a_link_that_is_far_slower() {
        for (bytes_per_second, lacked_cpu, is_named) in
            [(2e9, false, true), (2e9, true, false), (1e8, true, true)]
        {
            let mut matrix = Matrix::new(&hosts(2, 1), 0.5);
            let figures = |latency_us, bytes_per_second| {
                Ok(Figures {
                    latency_us,
                    bytes_per_second,
                    lacked_cpu,
                })
            };
            matrix.record([0, 1], figures(10.0, 1e10));
            matrix.record([1, 0], figures(400.0, bytes_per_second));
            matrix.usual = matrix.quartiles();
            assert_eq!(diagnose(&[matrix]).len(), usize::from(is_named));
        }
    }

    #[test]
    fn a_high_latency_alone_is_a_finding() {
        let mut matrix = Matrix::new(&hosts(4, 1), 0.5);
        for direction in Vec::from_iter(matrix.judged()) {
            let figures = Figures {
                latency_us: if direction.contains(&1) { 100.0 } else { 10.0 },
                bytes_per_second: 1e9,
                lacked_cpu: false,
            };
            matrix.record(direction, Ok(figures));
        }
        matrix.usual = matrix.quartiles();
        let [finding] = diagnose(&[matrix]).try_into().unwrap();
        assert_eq!(
            (finding.cause, finding.symptom),
            (host(&[1], Way::Both), Symptom::Latency)
        );
    }
}
