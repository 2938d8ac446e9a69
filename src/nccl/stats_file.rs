//! The profile of a job that `FABWIRE_STATS_FILE` asks for: its format, writer and reader.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{fs, io, process};

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result};
use crate::stats::{EngineStats, Profile, SizeClass};

const FORMAT: &str = "fabwire-stats";
const VERSION: u64 = 1;

/// Far more than any process writes. A reader stops here, whatever it was pointed at.
const MAX_LEN: u64 = 16 << 20;

/// What one process carried.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StatsFile {
    format: String,
    version: u64,
    /// The name of the host.
    pub host: String,
    /// The id of the process.
    pub pid: u32,
    /// The libfabric provider.
    pub provider: String,
    /// The eager limit that the process was set to.
    pub eager_max_size: u64,
    /// The sum over all its engines, closed ones included.
    pub counters: EngineStats,
    /// The classes that saw traffic, smallest first.
    pub size_classes: Vec<SizeRange>,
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
    /// Describes this process.
    pub(crate) fn new(
        provider: &str,
        eager_max_size: usize,
        counters: EngineStats,
        profile: &Profile,
    ) -> Self {
        let size_classes = (profile.classes.iter().enumerate())
            .filter(|(_, counts)| **counts != SizeClass::default())
            .map(|(class, &counts)| SizeRange {
                max_size: Profile::upper_bound(class),
                counts,
            })
            .collect();
        Self {
            format: FORMAT.into(),
            version: VERSION,
            host: host_name(),
            pid: process::id(),
            provider: provider.into(),
            eager_max_size: eager_max_size as u64,
            counters,
            size_classes,
        }
    }

    /// Writes the file that `pattern` names, so that a reader sees all of it or none.
    pub(crate) fn write(&self, pattern: &Path) -> Result<PathBuf> {
        let path = expand(pattern, &self.host, self.pid);
        // Ranks on a shared file system may have been given the same name.
        let mut draft = path.clone().into_os_string();
        draft.push(format!(".{}.{}.tmp", self.host, self.pid));
        let written = self
            .write_to(draft.as_ref())
            .and_then(|()| fs::rename(&draft, &path));
        if let Err(cause) = written {
            let _ = fs::remove_file(&draft);
            let message = format!(
                "cannot write FABWIRE_STATS_FILE {}: {cause}",
                path.display()
            );
            return Err(Error::new(ErrorKind::System, message));
        }
        Ok(path)
    }

    fn write_to(&self, path: &Path) -> io::Result<()> {
        let mut file = fs::File::create(path)?;
        file.write_all((serde_json::to_string_pretty(self)? + "\n").as_bytes())?;
        file.sync_data()
    }

    /// Reads a file. An error names it and says what is wrong with it.
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        fs::File::open(path)
            .and_then(|file| file.take(MAX_LEN + 1).read_to_end(&mut bytes))
            .map_err(|cause| format!("cannot be read: {cause}"))
            .and_then(|_| Self::parse(&bytes))
            .map_err(|why| Error::new(ErrorKind::InvalidInput, format!("{} {why}", path.display())))
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        let foreign = |why: &str| {
            format!("is not a fabwire stats file: {why}. FABWIRE_STATS_FILE makes a job write one")
        };
        let damaged = |cause: serde_json::Error| format!("is damaged: {cause}");

        if bytes.len() as u64 > MAX_LEN {
            return Err(foreign(&format!("it is larger than {} MiB", MAX_LEN >> 20)));
        }
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        match text.trim_ascii_start().first() {
            None => return Err("is damaged: it is empty".into()),
            Some(b'{') => {}
            Some(_) => return Err(foreign("it is not a JSON object")),
        }
        let value: serde_json::Value = serde_json::from_slice(text).map_err(damaged)?;
        match value["format"].as_str() {
            Some(FORMAT) => {}
            Some(other) => return Err(foreign(&format!("its format is {other:?}"))),
            None => return Err(foreign("it has no \"format\" field")),
        }
        match value["version"].as_u64() {
            Some(VERSION) => {}
            Some(newer) if newer > VERSION => {
                return Err(format!(
                    "has format version {newer}, and this fabwire reads version {VERSION}. \
                     Use a newer fabwire"
                ));
            }
            _ => return Err(format!("is damaged: its version is {}", value["version"])),
        }
        // From the text again, so that an error has a line number.
        let file: Self = serde_json::from_slice(text).map_err(damaged)?;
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

/// Replaces `%h` with the host, `%p` with the process id and `%%` with `%`.
fn expand(pattern: &Path, host: &str, pid: u32) -> PathBuf {
    let pid = pid.to_string();
    let mut path = Vec::new();
    let mut rest = pattern.as_os_str().as_bytes();
    while !rest.is_empty() {
        let (text, used) = match rest {
            [b'%', b'h', ..] => (host.as_bytes(), 2),
            [b'%', b'p', ..] => (pid.as_bytes(), 2),
            [b'%', b'%', ..] => (&rest[..1], 2),
            _ => (&rest[..1], 1),
        };
        path.extend_from_slice(text);
        rest = &rest[used..];
    }
    OsString::from_vec(path).into()
}

fn host_name() -> String {
    fs::read_to_string("/proc/sys/kernel/hostname")
        .map_or_else(|_| "unknown".into(), |name| name.trim().into())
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
    fn a_written_file_reads_back_and_leaves_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let mut profile = Profile::default();
        profile.count_send(100);
        let file = StatsFile::new("shm", 0, EngineStats::default(), &profile);
        let path = file.write(&folder.path().join("%h-%p-%%p-%x%")).unwrap();
        let name = format!("{}-{}-%p-%x%", file.host, file.pid);
        assert_eq!(path, folder.path().join(name));
        assert_eq!(StatsFile::read(&path).unwrap(), file);
        assert_eq!(file.size_classes[0].max_size, 128);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);

        let error = file.write(&folder.path().join("absent/x")).unwrap_err();
        assert!(error.to_string().contains("absent/x"), "{error}");
    }
}
