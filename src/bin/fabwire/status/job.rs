//! The figures of each process and of the whole job, which all three outputs show.

use std::collections::HashSet;
use std::time::Duration;

use fabwire::internal::{State, StatsFile, Traffic};
use serde::Serialize;

use super::waits::Waits;

pub struct Process {
    pub path: String,
    /// Of its peers, only those with an open request or an overdue heartbeat.
    pub file: StatsFile,
    pub is_stale: bool,
}

/// Traffic in each second.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Rates {
    pub sent_bytes_per_second: f64,
    pub sent_messages_per_second: f64,
    pub received_bytes_per_second: f64,
    pub received_messages_per_second: f64,
}

/// The figures of one process or of several.
#[derive(Default, Serialize)]
pub struct Totals {
    pub sent: Traffic,
    pub received: Traffic,
    pub gpu_sent_bytes: u64,
    /// Of the messages that were sent.
    pub eager_share: Option<f64>,
    /// Over the last interval, of the processes that still run.
    pub rates: Option<Rates>,
    pub open_requests: u64,
    pub oldest_request_millis: u64,
}

impl Totals {
    pub fn of<'a>(processes: impl IntoIterator<Item = &'a Process>) -> Self {
        let mut all = Self::default();
        for process @ Process { file, .. } in processes {
            all.sent += file.counters.sent.into();
            all.received += file.counters.received.into();
            let gpu_bytes = file.size_classes.iter().map(|it| it.counts.gpu_bytes);
            all.gpu_sent_bytes = gpu_bytes.fold(all.gpu_sent_bytes, u64::saturating_add);
            let open = file.peers.iter().map(|peer| peer.open);
            all.open_requests = open.fold(all.open_requests, u64::saturating_add);
            let ages = file.open_requests.iter().map(|request| request.age_millis);
            all.oldest_request_millis = ages.fold(all.oldest_request_millis, u64::max);
            if process.is_running() && file.recent.millis > 0 {
                let rate = |count: u64| count as f64 * 1000.0 / file.recent.millis as f64;
                let rates = all.rates.get_or_insert_default();
                rates.sent_bytes_per_second += rate(file.recent.sent.bytes);
                rates.sent_messages_per_second += rate(file.recent.sent.messages);
                rates.received_bytes_per_second += rate(file.recent.received.bytes);
                rates.received_messages_per_second += rate(file.recent.received.messages);
            }
        }
        all.eager_share = share(all.sent.eager_messages, all.sent.messages);
        all
    }
}

pub fn share(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| (part as f64 / whole as f64).min(1.0))
}

impl Process {
    pub fn new(path: String, mut file: StatsFile) -> Self {
        // The others would take gigabytes in a large job.
        (file.peers).retain(|peer| peer.open > 0 || peer.silent_millis > 0);
        file.peers.shrink_to_fit();
        let is_stale = false;
        Self {
            path,
            file,
            is_stale,
        }
    }

    pub fn is_running(&self) -> bool {
        self.file.state == State::Running && !self.is_stale
    }

    /// One of [`STATES`].
    pub fn state(&self) -> &'static str {
        match self.file.state {
            State::Running if self.is_stale => "stale",
            State::Running => "running",
            State::Closed => "closed",
            State::Exited => "exited",
        }
    }
}

pub const STATES: [&str; 4] = ["running", "stale", "closed", "exited"];

pub struct Job {
    pub processes: Vec<Process>,
    /// For each file that was skipped, a sentence that names it.
    pub skipped: Vec<String>,
    pub waits: Waits,
    pub min_wait: Duration,
    pub now_millis: u64,
}

impl Job {
    pub fn new(
        mut processes: Vec<Process>,
        skipped: Vec<String>,
        now_millis: u64,
        min_wait: Duration,
    ) -> Self {
        for process in &mut processes {
            process.is_stale = process.file.is_stale(now_millis);
        }
        Self {
            waits: Waits::new(&processes, min_wait),
            processes,
            skipped,
            min_wait,
            now_millis,
        }
    }

    /// The time since the file was written, if it says when that was.
    pub fn age_millis(&self, process: &Process) -> Option<u64> {
        let written_at = process.file.written_at_millis;
        (written_at > 0).then(|| self.now_millis.saturating_sub(written_at))
    }

    /// The first `most` of the launcher's ranks that have no file, and how many there are.
    pub fn missing_ranks(&self, most: usize) -> (Vec<u64>, u64) {
        let files = self.processes.iter().map(|process| &process.file);
        let newest = files.clone().max_by_key(|file| file.written_at_millis);
        let size = newest.and_then(|file| file.world_size).unwrap_or(0);
        let ranks = files.filter_map(|file| file.rank.filter(|&rank| rank < size));
        let present: HashSet<_> = ranks.collect();
        let missing = (0..size).filter(|rank| !present.contains(rank));
        (missing.take(most).collect(), size - present.len() as u64)
    }
}
