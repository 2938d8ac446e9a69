//! The stats file's format, and its reader. docs/status.md describes the fields.

use std::cmp::Reverse;
use std::io::Read;
use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, process};

use serde::{Deserialize, Serialize};

use super::open::{OpenRequest, millis};
use super::snapshot::{PeerStats, RailStats, Snapshot};
use super::{EngineStats, SizeClass, SizeClasses, Traffic};
use crate::error::{Error, ErrorKind, Result};

const FORMAT: &str = "fabwire-stats";
const VERSION: u64 = 1;

/// Far more than any process writes. A reader stops here, whatever it was pointed at.
const MAX_LEN: u64 = 16 << 20;

/// A file is stale after this many intervals, plus [`LEEWAY_MILLIS`] for the disk and the clocks.
const MISSED_WRITES: u64 = 2;
const LEEWAY_MILLIS: u64 = 2000;

/// What one process has carried, and is waiting for. Fields with a default are not in every file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StatsFile {
    format: String,
    version: u64,
    /// The name of the host.
    pub host: String,
    /// The id of the process.
    pub pid: u32,
    /// The name under which its peers' files list the process.
    #[serde(default)]
    pub process: String,
    /// A random id, which tells the writer's own file from any other.
    #[serde(default)]
    pub writer: String,
    /// The rank that a launcher gave the process.
    pub rank: Option<u64>,
    /// How many ranks that launcher started.
    pub world_size: Option<u64>,
    /// Whether the file will be written again.
    #[serde(default)]
    pub state: State,
    /// When the process started, since 1970.
    #[serde(default)]
    pub started_at_millis: u64,
    /// When the file was written, since 1970.
    #[serde(default)]
    pub written_at_millis: u64,
    /// The time between two writes.
    #[serde(default)]
    pub interval_millis: u64,
    /// The libfabric provider.
    pub provider: String,
    /// The eager limit that the process was set to.
    pub eager_max_size: u64,
    /// The sum over all its engines, closed ones included.
    pub counters: EngineStats,
    /// The traffic of about the last interval.
    #[serde(default)]
    pub recent: Recent,
    /// The classes that saw traffic, smallest first.
    pub size_classes: Vec<SizeRange>,
    /// Engines that have the same device as the same rail share an entry.
    #[serde(default)]
    pub rails: Vec<RailStats>,
    /// One entry for each peer process.
    #[serde(default)]
    pub peers: Vec<PeerStats>,
    /// The oldest open requests, oldest first.
    #[serde(default)]
    pub open_requests: Vec<OpenRequest>,
    /// The time and the totals from which the next `recent` counts.
    #[serde(skip)]
    baseline: Recent,
}

/// What a process was doing when it wrote its file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// The process has an engine or a communicator, and writes at every interval.
    Running,
    /// The process is in `exit`.
    Exited,
    /// The process has closed its last engine and communicator, and may open another.
    #[default]
    #[serde(other)]
    Closed,
}

/// The traffic of a span of time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Recent {
    /// The length of the span. 0 until half an interval has passed.
    pub millis: u64,
    /// To all peers.
    pub sent: Traffic,
    /// From all peers.
    pub received: Traffic,
}

/// The traffic in one range of message sizes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SizeRange {
    /// The largest size of the range. It starts just above half of that.
    pub max_size: u64,
    /// What was counted.
    #[serde(flatten)]
    pub counts: SizeClass,
}

impl StatsFile {
    /// Says who this process is, and has no counts yet.
    pub(super) fn of_this_process() -> Result<Self> {
        let (rank, world_size) = crate::bootstrap::launched_rank();
        let host = fs::read_to_string("/proc/sys/kernel/hostname");
        let age = age_of_this_process().unwrap_or_default();
        Ok(Self {
            format: FORMAT.into(),
            version: VERSION,
            host: host.map_or_else(|_| "unknown".into(), |name| name.trim().into()),
            pid: process::id(),
            process: crate::engine::identity::of_this_process().name().process,
            writer: format!("{:08x}", crate::fabric::random()? as u32),
            rank: rank.map(|rank| rank as u64),
            world_size: world_size.map(|size| size as u64),
            started_at_millis: now_millis().saturating_sub(millis(age)),
            ..Self::default()
        })
    }

    /// Fills in the time now, and `sum`, the sum over the process's engines.
    pub(super) fn update(&mut self, sum: Snapshot, interval: Duration) {
        (self.written_at_millis, self.interval_millis) = (now_millis(), millis(interval));
        self.counters = sum.counters;
        self.update_recent();
        self.size_classes = (sum.sizes.classes.into_iter().enumerate())
            .filter(|(_, counts)| *counts != SizeClass::default())
            .map(|(class, counts)| SizeRange {
                max_size: SizeClasses::upper_bound(class),
                counts,
            })
            .collect();
        self.rails = (sum.rails.into_iter())
            .map(|((device, rail), counts)| RailStats {
                rail,
                device,
                counts,
            })
            .collect();
        self.peers = sum.peers.into_values().collect();
        self.open_requests = sum.open.into_iter().map(|(_, request)| request).collect();
        (self.open_requests).sort_by_key(|request| Reverse(request.age_millis));
    }

    fn update_recent(&mut self) {
        let (before, now) = (self.baseline, self.written_at_millis);
        let (sent, received) = (self.counters.sent.into(), self.counters.received.into());
        // A write that comes soon after the last would give a rate over too short a time.
        if now.abs_diff(before.millis) < self.interval_millis / 2 {
            return;
        }
        let gain = |now: Traffic, before: Traffic| Traffic {
            messages: now.messages.saturating_sub(before.messages),
            eager_messages: now.eager_messages.saturating_sub(before.eager_messages),
            bytes: now.bytes.saturating_sub(before.bytes),
        };
        if (1..now).contains(&before.millis) {
            self.recent = Recent {
                millis: now - before.millis,
                sent: gain(sent, before.sent),
                received: gain(received, before.received),
            };
        }
        self.baseline = Recent {
            millis: now,
            sent,
            received,
        };
    }

    /// Whether the process should have written again by `now_millis`.
    pub fn is_stale(&self, now_millis: u64) -> bool {
        let age = now_millis.saturating_sub(self.written_at_millis.saturating_add(LEEWAY_MILLIS));
        self.state == State::Running && age > self.interval_millis.saturating_mul(MISSED_WRITES)
    }

    /// Whether a process id means the same to the writers of both files.
    pub(super) fn shares_pids_with(&self, other: &Self) -> bool {
        self.process.split('-').next() == other.process.split('-').next()
    }

    /// Reads a file. An error names it and says what is wrong with it.
    pub fn read(path: &Path) -> Result<Self> {
        let refuse = |why| Error::new(ErrorKind::InvalidInput, format!("{} {why}", path.display()));
        let unreadable = |cause| refuse(format!("cannot be read: {cause}"));
        let file = fs::File::open(path).map_err(unreadable)?;
        // A pipe has no length, so the read is bounded too.
        let (mut bytes, mut len) = (Vec::new(), file.metadata().map_err(unreadable)?.len());
        if len <= MAX_LEN {
            bytes.reserve(len as usize + 1);
            let read = file.take(MAX_LEN + 1).read_to_end(&mut bytes);
            len = read.map_err(unreadable)? as u64;
        }
        match len <= MAX_LEN {
            true => Self::parse(&bytes).map_err(refuse),
            false => Err(refuse(foreign(&format!(
                "it is larger than {} MiB",
                MAX_LEN >> 20
            )))),
        }
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        /// What a file of any version starts with.
        #[derive(Deserialize)]
        struct Label {
            #[serde(default)]
            format: serde_json::Value,
            #[serde(default)]
            version: serde_json::Value,
        }
        let damaged = |cause: serde_json::Error| format!("is damaged: {cause}");

        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        match text.trim_ascii_start().first() {
            None => return Err("is damaged: it is empty".into()),
            Some(b'{') => {}
            Some(_) => return Err(foreign("it is not a JSON object")),
        }
        let file = serde_json::from_slice::<Self>(text);
        let label = match &file {
            Ok(file) => Label {
                format: file.format.clone().into(),
                version: file.version.into(),
            },
            Err(_) => serde_json::from_slice(text).map_err(damaged)?,
        };
        match label.format.as_str() {
            Some(FORMAT) => {}
            Some(other) => return Err(foreign(&format!("its format is {other:?}"))),
            None => return Err(foreign("it has no \"format\" field")),
        }
        match label.version.as_u64() {
            Some(VERSION) => {}
            Some(newer) if newer > VERSION => {
                return Err(format!(
                    "has format version {newer}, and this fabwire reads version {VERSION}. \
                     Use a newer fabwire"
                ));
            }
            _ => return Err(format!("is damaged: its version is {}", label.version)),
        }
        let file = file.map_err(damaged)?;
        match file.size_classes.iter().find(|range| !range.is_possible()) {
            None => Ok(file),
            Some(SizeRange { max_size, .. }) => Err(format!(
                "is damaged: the class up to {max_size} bytes has more bytes than its sends hold"
            )),
        }
    }
}

impl SizeRange {
    fn is_possible(&self) -> bool {
        self.counts.bytes <= self.counts.sends.saturating_mul(self.max_size)
    }
}

fn foreign(why: &str) -> String {
    format!("is not a fabwire stats file: {why}. FABWIRE_STATS_FILE makes a job write one")
}

/// The time since 1970.
pub fn now_millis() -> u64 {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

fn age_of_this_process() -> Option<Duration> {
    /// The unit of the times in `/proc`.
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    // Field 22, counted from the end of field 2. That is the program's name, which may hold spaces.
    let start = stat.rsplit_once(')')?.1.split_whitespace().nth(19)?;
    let uptime = fs::read_to_string("/proc/uptime").ok()?;
    let uptime: f64 = uptime.split_whitespace().next()?.parse().ok()?;
    Duration::try_from_secs_f64(uptime - start.parse::<f64>().ok()? / TICKS_PER_SECOND).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXTURE: &str = include_str!("../../tests/fixtures/stats-v1.json");

    fn read(text: &str) -> Result<StatsFile> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("job.json");
        fs::write(&path, text).unwrap();
        StatsFile::read(&path)
    }

    #[test]
    fn version_1_stays_readable_also_with_a_bom_and_crlf() {
        let file = read(FIXTURE).unwrap();
        assert_eq!((file.provider.as_str(), file.eager_max_size), ("tcp", 8192));
        assert_eq!(file.counters.sent.eager_messages, 1000);
        assert_eq!(file.size_classes[1].max_size, 1 << 20);
        assert_eq!(file.size_classes[1].counts.wait_nanos, 900_000);
        let from_windows = format!("\u{feff}{}", FIXTURE.replace('\n', "\r\n"));
        assert_eq!(read(&from_windows).unwrap(), file);
    }

    #[test]
    fn an_error_names_the_file_and_the_cause() {
        let edit = |from, to| FIXTURE.replace(from, to);
        for (text, cause) in [
            (String::new(), "damaged: it is empty"),
            (FIXTURE[..200].into(), "damaged: EOF"),
            (edit("\"pid\"", "\"pod\""), "missing field `pid`"),
            (edit("\"sends\": 20,", "\"sends\": 2,"), "more bytes than"),
            (edit("\"version\": 1", "\"version\": 0"), "its version is 0"),
            (edit("\"version\": 1", "\"version\": 2"), "format version 2"),
            (edit(FORMAT, "other"), "its format is \"other\""),
            ("{}".into(), "not a fabwire stats file"),
            ("size,latency\n".into(), "not a JSON object"),
        ] {
            let error = read(&text).unwrap_err().to_string();
            assert!(
                error.contains("job.json") && error.contains(cause),
                "{error}"
            );
        }
    }

    #[test]
    fn a_state_or_a_cause_of_a_later_release_is_no_damage() {
        let later = r#""state": "paused", "novelty": 1, "open_requests": [
            {"direction": "send", "age_millis": 1, "waits_for": "dawn"}], "pid""#;
        let file = read(&FIXTURE.replace("\"pid\"", later)).unwrap();
        assert_eq!((file.state, file.open_requests.len()), (State::Closed, 1));
    }

    #[test]
    fn recent_traffic_counts_from_the_last_write_in_turn() {
        let mut file = StatsFile::of_this_process().unwrap();
        file.interval_millis = 5000;
        let mut recent_at = |time, bytes| {
            (file.written_at_millis, file.counters.sent.eager_bytes) = (time, bytes);
            file.update_recent();
            (file.recent.millis, file.recent.sent.bytes)
        };
        assert_eq!(recent_at(100_000, 0), (0, 0));
        assert_eq!(recent_at(105_000, 70), (5000, 70));
        assert_eq!(recent_at(105_001, 80), (5000, 70));
        assert_eq!(recent_at(110_000, 100), (5000, 30));
    }
}
