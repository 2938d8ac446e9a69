//! The report in Prometheus's text format. docs/status.md lists the metrics.

use std::collections::BTreeMap;
use std::fmt::Display;

use super::job::{Job, STATES, Totals};
use super::text::printable;

/// The samples of each metric, under its name and its help. The format wants them together.
#[derive(Default)]
struct Metrics(BTreeMap<(&'static str, &'static str), BTreeMap<String, String>>);

impl Metrics {
    /// Two samples with the same labels would make a collector refuse the whole text.
    fn add(&mut self, metric: (&'static str, &'static str), labels: &str, value: impl Display) {
        let samples = self.0.entry(metric).or_default();
        samples.insert(labels.into(), value.to_string());
    }

    fn text(self) -> String {
        let mut text = String::new();
        for ((name, help), samples) in self.0 {
            let kind = if name.ends_with("_total") {
                "counter"
            } else {
                "gauge"
            };
            text += &format!("# HELP fabwire_{name} {help}\n# TYPE fabwire_{name} {kind}\n");
            for (labels, value) in samples {
                text += &match labels.is_empty() {
                    true => format!("fabwire_{name} {value}\n"),
                    false => format!("fabwire_{name}{{{labels}}} {value}\n"),
                };
            }
        }
        text
    }
}

fn quoted(text: &str) -> String {
    let escaped = printable(text).replace('\\', r"\\").replace('"', "\\\"");
    format!("\"{escaped}\"")
}

fn labels(job: &Job, node: usize) -> String {
    let file = quoted(job.processes.get(node).map_or("", |it| &it.path));
    let node = &job.waits.nodes[node];
    let rank = node.rank.map(|rank| rank.to_string()).unwrap_or_default();
    let (host, pid) = (quoted(&node.host), node.pid);
    format!("host={host},pid=\"{pid}\",rank=\"{rank}\",file={file}")
}

fn seconds(millis: u64) -> f64 {
    millis as f64 / 1000.0
}

pub fn report(job: &Job) -> String {
    let mut metrics = Metrics::default();
    let skipped = ("skipped_files", "Files that could not be read.");
    metrics.add(skipped, "", job.skipped.len());
    for node in 0..job.processes.len() {
        add_process(&mut metrics, job, node);
    }
    for blocker in &job.waits.blockers {
        for &node in &blocker.nodes {
            let (metric, value) = match blocker.is_cycle {
                true => (
                    (
                        "cycle_length",
                        "The length of the cycle of waits that it is in.",
                    ),
                    blocker.nodes.len(),
                ),
                false => (
                    (
                        "chain_waiters",
                        "Processes whose chain of waits ends at it.",
                    ),
                    blocker.waiters,
                ),
            };
            metrics.add(metric, &labels(job, node), value);
        }
    }
    metrics.text()
}

fn add_process(metrics: &mut Metrics, job: &Job, node: usize) {
    let (process, own) = (&job.processes[node], labels(job, node));
    let (counters, totals) = (process.file.counters, Totals::of([process]));
    for state in STATES {
        let metric = ("process_state", "1 for the state that it is in.");
        let labels = format!("{own},state=\"{state}\"");
        metrics.add(metric, &labels, u8::from(state == process.state()));
    }
    if let Some(age) = job.age_millis(process) {
        let metric = ("file_age_seconds", "The time since it wrote its file.");
        metrics.add(metric, &own, seconds(age));
    }
    for (direction, it) in [("sent", counters.sent), ("received", counters.received)] {
        for (path, messages, bytes) in [
            ("eager", it.eager_messages, it.eager_bytes),
            ("rendezvous", it.rendezvous_messages, it.rendezvous_bytes),
        ] {
            let labels = format!("{own},direction=\"{direction}\",path=\"{path}\"");
            metrics.add(("messages_total", "Messages."), &labels, messages);
            metrics.add(("bytes_total", "Payload bytes."), &labels, bytes);
        }
    }
    for (metric, value) in [
        (
            (
                "gpu_sent_bytes_total",
                "Payload bytes sent from or to GPU memory.",
            ),
            totals.gpu_sent_bytes,
        ),
        (
            ("credit_stalls_total", "Small sends that found no credit."),
            counters.sent.credit_stalls,
        ),
        (
            ("open_requests", "Sends and receives that are open."),
            totals.open_requests,
        ),
    ] {
        metrics.add(metric, &own, value);
    }
    let oldest = (
        "oldest_request_seconds",
        "The age of its oldest open request.",
    );
    metrics.add(oldest, &own, seconds(totals.oldest_request_millis));
    for rail in &process.file.rails {
        let labels = format!(
            "{own},rail=\"{}\",device={}",
            rail.rail,
            quoted(&rail.device)
        );
        for (metric, value) in [
            (
                ("rail_bytes_total", "Bytes sent on a rail."),
                rail.counts.bytes,
            ),
            (
                ("rail_packets_total", "Packets sent on a rail."),
                rail.counts.packets,
            ),
            (
                ("rail_writes_total", "RDMA writes on a rail."),
                rail.counts.writes,
            ),
            (
                ("rail_refusals_total", "Posts that the provider put off."),
                rail.counts.refusals,
            ),
        ] {
            metrics.add(metric, &labels, value);
        }
    }
}
