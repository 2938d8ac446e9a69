//! What `links` found, as tables and as JSON.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use super::Options;
use super::diagnosis::{self, Cause, Finding, Way};
use super::matrix::{BENEFIT_OF_DOUBT, Direction, Figures, Matrix, Symptom};
use super::rails::Rails;
use crate::harness::report::table::{Column, table};
use crate::harness::report::{self, Subject, units};
use crate::harness::statistics::median;
use crate::harness::team::{Host, Team};

/// Larger matrices do not fit 100 columns, and more of them are not read.
pub const MOST_RANKS_IN_FULL: usize = 12;
const MOST_RAILS_IN_FULL: usize = 4;
const MOST_FINDINGS_SHOWN: usize = 20;

pub struct Report {
    pub setup: Setup,
    pub hosts: Vec<Host>,
    pub rails: Vec<RailReport>,
    pub findings: Vec<Finding>,
}

#[derive(Serialize)]
pub struct Setup {
    #[serde(flatten)]
    pub subject: Subject,
    ranks: usize,
    same_host: bool,
    shares_cpu: bool,
    size: usize,
}

pub struct RailReport {
    pub name: String,
    speed_mbps: Option<u64>,
    pub matrix: Matrix,
}

pub fn gigabits(bytes_per_second: f32) -> String {
    units::figure(f64::from(bytes_per_second) * 8e-9)
}

fn micros(figures: Figures) -> String {
    units::figure(figures.latency_us.into())
}

impl Report {
    pub fn new(team: &Team, rails: &Rails, options: &Options, matrices: Vec<Matrix>) -> Self {
        let shares_cpu = matrices.iter().any(Matrix::lacked_cpu);
        let findings = diagnosis::diagnose(&matrices);
        let all = rails.list.iter().zip(matrices);
        let all = all.map(|(rail, matrix)| RailReport {
            name: rail.name.clone(),
            speed_mbps: rail.speed_mbps,
            matrix,
        });
        Self {
            setup: Setup {
                subject: Subject::new(&rails.site),
                ranks: team.size(),
                same_host: team.is_local(),
                shares_cpu,
                size: options.size,
            },
            hosts: team.hosts.clone(),
            rails: all.collect(),
            findings,
        }
    }

    pub fn json(&self) -> Result<String> {
        let findings = self.findings.iter().map(|finding| {
            let mut fields = json!(finding.cause);
            fields["symptom"] = json!(finding.symptom);
            fields["rails"] = json!(self.rails_of(finding));
            fields["text"] = json!(self.describe(finding));
            fields
        });
        let slow_ranks = BTreeSet::from_iter(self.findings.iter().flat_map(|it| it.cause.ranks()));
        let fields = json!({
            "setup": self.setup,
            "hosts": Vec::from_iter(self.hosts.iter().map(|it| &it.name)),
            "slow_ranks": slow_ranks,
            "findings": Vec::from_iter(findings),
            "rails": Vec::from_iter(self.rails.iter().map(RailReport::json)),
        });
        report::json("links", &fields)
    }

    pub fn tables(&self) -> String {
        let (setup, ranks) = (&self.setup, self.hosts.len());
        let place = match BTreeSet::from_iter(self.hosts.iter().map(|it| &it.id)).len() {
            1 => "one host".to_owned(),
            hosts => format!("{hosts} hosts"),
        };
        let mut text = format!(
            "{}, {ranks} ranks on {place}\n\
             The best of several bursts of {} messages, and half of the fastest round trip.\n",
            setup.subject.heading(),
            units::size(setup.size)
        );
        if setup.shares_cpu {
            text += "Some ranks had to wait for a CPU, so only links that are far slower can be named.\n";
        }
        text += &setup.subject.caveats();
        if ranks <= MOST_RANKS_IN_FULL && self.rails.len() <= MOST_RAILS_IN_FULL {
            text.extend(self.rails.iter().map(|rail| self.matrices(rail)));
        } else {
            text += &format!("\n{}", self.summary());
        }

        let leeway = if setup.shares_cpu {
            BENEFIT_OF_DOUBT
        } else {
            1.0
        };
        let percent = (100.0 * self.rails[0].matrix.slow_below / leeway).round();
        text += &match self.findings.len() {
            0 => format!(
                "\nNothing is slow: every direction has at least {percent}% of the usual bandwidth.\n"
            ),
            _ => "\n".to_owned(),
        };
        for finding in self.findings.iter().take(MOST_FINDINGS_SHOWN) {
            text += &format!("SLOW: {}\n", self.describe(finding));
        }
        if let more @ 1.. = self.findings.len().saturating_sub(MOST_FINDINGS_SHOWN) {
            text += &format!("And {more} more, which --json lists.\n");
        }
        text
    }

    fn matrices(&self, rail: &RailReport) -> String {
        let (matrix, ranks) = (&rail.matrix, 0..self.hosts.len());
        let grid = |show: fn(Figures) -> String, marked: Symptom| {
            let cell = |direction @ [from, to]: Direction| match matrix.get(direction) {
                Some(figures) if matrix.symptom(direction) == Some(marked) => {
                    format!("*{}", show(figures))
                }
                Some(figures) => show(figures),
                None if from == to => "-".to_owned(),
                None => "*fail".to_owned(),
            };
            let mut columns = vec![
                Column::figures("from", ranks.clone().map(|rank| rank.to_string())),
                Column::words("", self.hosts.iter().map(|host| host.name.clone())),
            ];
            columns.extend(ranks.clone().map(|to| {
                Column::figures(
                    format!("to {to}"),
                    ranks.clone().map(|from| cell([from, to])),
                )
            }));
            table(&columns)
        };
        let nominal = rail
            .nominal_speed()
            .map(|it| format!(", of a nominal {it}"));
        format!(
            "\n== {0}: bandwidth in Gbit/s{1} (* is slow)\n\n{2}\n== {0}: one-way latency in µs\n\n{3}",
            rail.name,
            nominal.unwrap_or_default(),
            grid(|it| gigabits(it.bytes_per_second), Symptom::Bandwidth),
            grid(micros, Symptom::Latency),
        )
    }

    /// A line for each rail.
    fn summary(&self) -> String {
        let spread = |heading: &str, pick: fn(Figures) -> f32, of: fn(Vec<f64>) -> f64| {
            let cells = self.rails.iter().map(|RailReport { matrix, .. }| {
                let figures = matrix.judged().filter_map(|it| matrix.get(it));
                let values = Vec::from_iter(figures.map(|it| f64::from(pick(it))));
                (!values.is_empty()).then(|| units::figure(of(values)))
            });
            Column::figures(heading, cells.map(Option::unwrap_or_default))
        };
        let each = |cell: fn(&RailReport) -> String| self.rails.iter().map(cell);
        let bandwidth = |it: Figures| it.bytes_per_second * 8e-9;
        let least = |values: Vec<f64>| values.into_iter().fold(f64::MAX, f64::min);
        let most = |values: Vec<f64>| values.into_iter().fold(0.0, f64::max);
        table(&[
            Column::words("\nrail", each(|it| it.name.clone())),
            Column::figures(
                "Gbit/s\nnominal",
                each(|it| it.nominal_speed().unwrap_or_default()),
            ),
            spread("\nleast", bandwidth, least),
            spread("\nmedian", bandwidth, median),
            spread("\nmost", bandwidth, most),
            spread("latency µs\nleast", |it| it.latency_us, least),
            spread("\nmedian", |it| it.latency_us, median),
            spread("\nmost", |it| it.latency_us, most),
            Column::figures(
                "\ndirections",
                each(|it| it.matrix.judged().count().to_string()),
            ),
            Column::figures("\nslow", each(|it| it.matrix.slow().count().to_string())),
        ])
    }

    fn rails_of(&self, finding: &Finding) -> Vec<&str> {
        let rails = BTreeSet::from_iter(finding.evidence.iter().map(|&(rail, _)| rail));
        rails.into_iter().map(|it| &*self.rails[it].name).collect()
    }

    /// `ranks` share a host.
    fn name(&self, ranks: &[usize]) -> String {
        let numbers = Vec::from_iter(ranks.iter().map(usize::to_string)).join(", ");
        let plural = if ranks.len() > 1 { "s" } else { "" };
        format!("rank{plural} {numbers} on {}", self.hosts[ranks[0]].name)
    }

    /// A sentence that names the cause, and gives the median of its evidence.
    pub fn describe(&self, finding: &Finding) -> String {
        let rails = match self.rails_of(finding) {
            rails if rails.len() > 1 && rails.len() == self.rails.len() => "every rail".to_owned(),
            rails => rails.join(", "),
        };
        let subject = match &finding.cause {
            Cause::Rail => format!("{rails}, between nearly all ranks"),
            Cause::Host { ranks, way } => {
                let way = match way {
                    Way::Sending => "sending",
                    Way::Receiving => "receiving",
                    Way::Both => "sending and receiving",
                };
                format!("{}, {way} on {rails}", self.name(ranks))
            }
            Cause::Direction { from, to } => {
                format!("from {} to {}, on {rails}", self.name(from), self.name(to))
            }
        };
        let evidence = finding.evidence.iter();
        let evidence = evidence.map(|&(rail, direction)| (&self.rails[rail].matrix, direction));
        let evidence = evidence.filter(|(matrix, it)| matrix.symptom(*it) == Some(finding.symptom));
        let compare = |pick: fn(Figures) -> f32, unit: &str| {
            let both = evidence
                .clone()
                .filter_map(|(matrix, it)| matrix.get(it).zip(matrix.usual));
            let (own, usual): (Vec<f64>, Vec<f64>) = both
                .map(|(a, b)| (f64::from(pick(a)), f64::from(pick(b))))
                .unzip();
            let [own, usual] = [own, usual].map(|values| units::figure(median(values)));
            format!("{own} {unit}, where {usual} is usual")
        };
        let symptom = match finding.symptom {
            Symptom::Bandwidth => compare(|it| it.bytes_per_second * 8e-9, "Gbit/s"),
            Symptom::Latency => compare(|it| it.latency_us, "µs of latency"),
            Symptom::Failure => {
                let errors = evidence
                    .clone()
                    .filter_map(|(matrix, it)| matrix.errors.get(&it));
                // A rank that was given up has a real error too.
                let error = errors.min_by_key(|it| it.starts_with(super::survey::NOT_TRIED));
                format!("no traffic: {}", error.map_or("", String::as_str))
            }
        };
        format!("{subject}: {symptom}")
    }
}

impl RailReport {
    /// In Gbit/s.
    fn nominal_speed(&self) -> Option<String> {
        self.speed_mbps.map(|mbps| (mbps as f64 / 1e3).to_string())
    }

    fn json(&self) -> serde_json::Value {
        let (matrix, ranks) = (&self.matrix, 0..self.matrix.ranks());
        let grid = |pick: fn(Figures) -> f64| {
            let cell = |from, to| matrix.get([from, to]).map(pick);
            let row = |from| Vec::from_iter(ranks.clone().map(|to| cell(from, to)));
            Vec::from_iter(ranks.clone().map(row))
        };
        let bandwidth = |it: Figures| f64::from(it.bytes_per_second).round();
        let latency = |it: Figures| f64::from(it.latency_us * 1e3).round() / 1e3;
        let slow = matrix.slow().map(|direction @ [from, to]| {
            let (symptom, error) = (matrix.symptom(direction), matrix.errors.get(&direction));
            json!({ "from": from, "to": to, "symptom": symptom, "error": error })
        });
        json!({
            "name": self.name,
            "speed_mbps": self.speed_mbps,
            "usual_bytes_per_second": matrix.usual.map(bandwidth),
            "usual_latency_us": matrix.usual.map(latency),
            "bytes_per_second": grid(bandwidth),
            "latency_us": grid(latency),
            "slow": Vec::from_iter(slow),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::links::diagnosis::tests::{hosts, rail};
    use crate::links::heat_map;

    /// Two rails, on the second of which the last host sends slowly.
    fn report(ranks: usize) -> Report {
        let mut hosts = hosts(ranks, 2);
        hosts[ranks - 2].name = "<last>".into();
        let matrices = [0, 2].map(|slow| rail(&hosts, |from, _| from >= ranks - slow));
        let subject = r#"{"fabwire": "", "optimized": true, "libfabric": "", "provider": ""}"#;
        let rail = |(matrix, number)| RailReport {
            name: format!("nic{number}"),
            speed_mbps: Some(100_000),
            matrix,
        };
        Report {
            setup: Setup {
                subject: serde_json::from_str(subject).unwrap(),
                ranks,
                same_host: false,
                shares_cpu: false,
                size: 1024,
            },
            findings: diagnosis::diagnose(&matrices),
            rails: matrices.into_iter().zip(0..).map(rail).collect(),
            hosts,
        }
    }

    #[test]
    fn few_ranks_get_matrices_and_many_a_summary_and_both_fit_100_columns() {
        for (ranks, has_matrix) in [(MOST_RANKS_IN_FULL, true), (200, false)] {
            let text = report(ranks).tables();
            assert_eq!(text.contains("to 11"), has_matrix, "{text}");
            assert_eq!(text.contains("directions"), !has_matrix, "{text}");
            let last = format!(
                "SLOW: ranks {}, {} on <last>, sending on nic1",
                ranks - 2,
                ranks - 1
            );
            assert!(text.lines().last().unwrap().starts_with(&last), "{text}");
            assert!(text.lines().all(|it| it.chars().count() <= 100), "{text}");
        }
    }

    #[test]
    fn the_heat_map_stays_small_and_keeps_names_as_text() {
        let svg = heat_map::render(&report(500)).unwrap();
        assert!(svg.len() < 2 << 20 && svg.contains("on &lt;last&gt;, sending"));
    }
}
