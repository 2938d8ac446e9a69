//! The report for a person.

use std::collections::HashSet;

use fabwire::internal::rounded;

use super::job::{Job, Process, STATES, Totals, share};
use super::waits::{Blocker, Wait};
use crate::harness::report::table::{Column, table};
use crate::harness::report::units::figure;

pub const NO_FILES: &str =
    "found no stats file. A job writes them if FABWIRE_STATS_FILE is set, as in `job/%r.json`";

/// How many processes, and how many lines of each other list, are shown without `--all`.
const MOST_ROWS: usize = 16;
const MOST_LINES: usize = 8;

/// The longest host name that Linux allows, and the longest complaint about a file.
const LONGEST_NAME: usize = 64;
const LONGEST_TEXT: usize = 1000;

/// `text` with nothing in it that a terminal would act on.
pub fn printable(text: &str) -> String {
    escaped(text, LONGEST_TEXT)
}

fn escaped(text: &str, most: usize) -> String {
    let (mut shown, mut rest) = (String::new(), text.chars());
    for letter in rest.by_ref().take(most) {
        match letter {
            '"' | '\'' | '\\' => shown.push(letter),
            _ => shown.extend(letter.escape_debug()),
        }
    }
    shown + rest.next().map_or("", |_| "...")
}

/// One screen of `--watch`, which has the skipped files too.
pub fn frame(job: &Job, shows_all: bool) -> String {
    let report = match job.processes.is_empty() {
        true => format!("So far, {NO_FILES}\n"),
        false => report(job, shows_all),
    };
    let skipped = job.skipped.iter().map(|why| printable(why));
    report + &section("Skipped", skipped, shows_all)
}

pub fn report(job: &Job, shows_all: bool) -> String {
    let stale = Vec::from_iter((0..job.processes.len()).filter(|&it| job.processes[it].is_stale));
    let stale = stale.into_iter().map(|node| {
        let process = &job.processes[node];
        let age = rounded(job.age_millis(process).unwrap_or(0));
        let (name, path) = (name(job, node), printable(&process.path));
        format!("{name} last wrote {path} {age} ago")
    });
    let waits = job.waits.waits.iter().map(|wait| describe_wait(job, wait));
    let mut text = summary(job) + "\n" + &processes(job, shows_all);
    let title = "Stale, so killed, frozen or held up by a disk";
    text += &section(title, stale, shows_all);
    text += &match job.processes.iter().any(Process::is_running) {
        true => section("Who waits for whom", waits, shows_all),
        false => section("Who waited for whom at the last write", waits, shows_all),
    };
    let blockers = &job.waits.blockers;
    let shown = if shows_all { usize::MAX } else { MOST_LINES };
    text.extend(
        blockers
            .iter()
            .take(shown)
            .map(|it| describe_blocker(job, it, shows_all)),
    );
    text += &left_out(blockers.len(), shown);
    if blockers.is_empty() {
        let min_wait = job.min_wait;
        text += &format!("\nNo rank has waited for another for {min_wait:?} or more.\n");
    }
    text
}

fn section(title: &str, lines: impl ExactSizeIterator<Item = String>, shows_all: bool) -> String {
    let (count, most) = (lines.len(), if shows_all { usize::MAX } else { MOST_LINES });
    let lines: String = lines.take(most).map(|line| format!("  {line}\n")).collect();
    match count {
        0 => String::new(),
        _ => format!("\n{title}:\n{lines}{}", left_out(count, most)),
    }
}

fn left_out(count: usize, shown: usize) -> String {
    match count.saturating_sub(shown) {
        0 => String::new(),
        more => format!("  and {more} more, which --all lists\n"),
    }
}

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

fn summary(job: &Job) -> String {
    let hosts: HashSet<_> = job.processes.iter().map(|it| &it.file.host).collect();
    let states = STATES.into_iter().filter_map(|state| {
        let count = job
            .processes
            .iter()
            .filter(|it| it.state() == state)
            .count();
        (count > 0).then(|| format!("{count} {state}"))
    });
    let mut text = format!(
        "{} on {}: {}\n",
        counted(job.processes.len(), "process", "processes"),
        counted(hosts.len(), "host", "hosts"),
        Vec::from_iter(states).join(", ")
    );
    let (missing, count) = job.missing_ranks(MOST_LINES);
    if count > 0 {
        let ranks = Vec::from_iter(missing.iter().map(u64::to_string)).join(", ");
        text += &match count - missing.len() as u64 {
            0 => format!("No file from rank {ranks}\n"),
            more => format!("No file from rank {ranks} and {more} more\n"),
        };
    }
    let totals = Totals::of(&job.processes);
    if let Some(rates) = totals.rates {
        let bytes = figure(rates.sent_bytes_per_second / 1e6);
        let messages = figure(rates.sent_messages_per_second);
        text += &format!("Sending {bytes} MB/s in {messages} messages/s\n");
    }
    let (megabytes, messages) = (figure(totals.sent.bytes as f64 / 1e6), totals.sent.messages);
    let eager = totals
        .eager_share
        .map(|it| format!(", {} of them eager", percent(Some(it))));
    text + &format!(
        "Sent {megabytes} MB in {messages} messages{}\n",
        eager.unwrap_or_default()
    )
}

fn percent(share: Option<f64>) -> String {
    or_dash(share.map(|share| format!("{:.0}%", 100.0 * share)))
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// If there are too many, it shows those that hold others up, then the stale, then those that
/// have waited longest.
fn processes(job: &Job, shows_all: bool) -> String {
    let blockers = job.waits.blockers.iter();
    let blocking: HashSet<_> = blockers.flat_map(|blocker| &blocker.nodes).collect();
    let rows = job.processes.iter().enumerate();
    let mut rows = Vec::from_iter(rows.map(|(node, it)| (node, it, Totals::of([it]))));
    if !shows_all {
        rows.sort_by_key(|(node, it, totals)| {
            std::cmp::Reverse((
                blocking.contains(node),
                it.is_stale,
                totals.oldest_request_millis,
            ))
        });
        rows.truncate(MOST_ROWS);
        rows.sort_by_key(|(node, ..)| *node);
    }
    let (processes, totals) = (
        || rows.iter().map(|row| row.1),
        || rows.iter().map(|row| &row.2),
    );
    let rates = |heading, rate: fn(super::job::Rates) -> f64| {
        Column::figures(
            heading,
            totals().map(|it| or_dash(it.rates.map(rate).map(figure))),
        )
    };
    let oldest = |it: &Totals| {
        Some(it.oldest_request_millis)
            .filter(|&age| age > 0)
            .map(rounded)
    };
    let columns = [
        Column::figures("rank", processes().map(|it| or_dash(it.file.rank))),
        Column::words(
            "host",
            processes().map(|it| escaped(&it.file.host, LONGEST_NAME)),
        ),
        Column::figures("pid", processes().map(|it| it.file.pid.to_string())),
        Column::words("state", processes().map(|it| it.state().into())),
        rates("MB/s out", |it| it.sent_bytes_per_second / 1e6),
        rates("MB/s in", |it| it.received_bytes_per_second / 1e6),
        rates("sends/s", |it| it.sent_messages_per_second),
        Column::figures("eager", totals().map(|it| percent(it.eager_share))),
        Column::figures(
            "GPU",
            totals().map(|it| percent(share(it.gpu_sent_bytes, it.sent.bytes))),
        ),
        Column::figures("open", totals().map(|it| it.open_requests.to_string())),
        Column::figures("oldest", totals().map(|it| or_dash(oldest(it)))),
    ];
    table(&columns) + &left_out(job.processes.len(), rows.len())
}

fn name(job: &Job, node: usize) -> String {
    let node = &job.waits.nodes[node];
    let rank = node.rank.map(|rank| format!("rank {rank} on "));
    let host = escaped(&node.host, LONGEST_NAME);
    format!("{}{host} (pid {})", rank.unwrap_or_default(), node.pid)
}

fn describe_wait(job: &Job, wait: &Wait) -> String {
    let (from, to, age) = (
        name(job, wait.from),
        name(job, wait.to),
        rounded(wait.age_millis),
    );
    match &wait.request {
        Some(request) => {
            let (title, cause) = (request.title(), request.cause(to));
            format!("{from} has had {title} open for {age}:\n    {cause}")
        }
        None => format!("{from} has waited {age} for {to}"),
    }
}

/// The nodes with arrows between them. A long path loses its middle.
fn path(job: &Job, nodes: &[usize], shows_all: bool) -> String {
    let mut steps = Vec::from_iter(nodes.iter().map(|&node| name(job, node)));
    if steps.len() > MOST_LINES && !shows_all {
        let middle = MOST_LINES / 2..steps.len() - MOST_LINES / 2 + 1;
        steps.splice(middle.clone(), [format!("{} more", middle.len())]);
    }
    format!("     {}\n", steps.join("\n  -> "))
}

fn describe_blocker(job: &Job, blocker: &Blocker, shows_all: bool) -> String {
    let (first, waiters) = (blocker.nodes[0], blocker.waiters);
    if blocker.is_cycle {
        let members = counted(blocker.nodes.len(), "process waits", "processes wait");
        let behind = (waiters > 0).then(|| format!(", with {waiters} more behind"));
        let round = path(job, &[&blocker.nodes[..], &[first]].concat(), shows_all);
        let behind = behind.unwrap_or_default();
        return format!(
            "\nCycle: {members} in a circle{behind}. Compare the order and the tags of the calls.\n{round}"
        );
    }
    let advice = match job.processes.get(first) {
        _ if job.waits.nodes[first].is_silent => {
            "Its heartbeats have stopped: it is frozen or cut off"
        }
        None => "It has no file here, so it may be waiting for another in turn",
        Some(process) if process.is_running() => "It runs and waits for nobody: look at its stack",
        Some(process) if process.is_stale => "Its file is stale: look at its log and its host",
        Some(_) => "It has closed its engines or exited: look at its log",
    };
    format!(
        "\nEnd of the chain: {}, for which {}.\n{advice}.\n{}",
        name(job, first),
        counted(waiters, "process waits", "processes wait"),
        path(job, &blocker.chain, shows_all)
    )
}
