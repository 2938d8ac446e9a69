//! Where a process's stats file goes, and what may be replaced there.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use super::file::{State, StatsFile};
use crate::error::{Error, ErrorKind, Result};

/// How far off a process's start time may be: `/proc` gives that start, and the time now, in steps
/// of 10 ms.
const START_ERROR_MILLIS: u64 = 20;

pub(super) struct Destination {
    /// The path that the setting names.
    wanted: PathBuf,
    /// The path that is written. It differs from `wanted` once that was found to be taken.
    path: PathBuf,
}

/// What lies at a path.
enum Occupant {
    Replaceable,
    /// A file that must not be replaced, with a clause that says whose it is.
    Kept(String),
}

impl Destination {
    pub fn new(pattern: &Path, file: &StatsFile) -> Self {
        let path = expand(pattern, file);
        // The program may change its working directory later.
        let path = std::path::absolute(&path).unwrap_or(path);
        let wanted = path.clone();
        Self { wanted, path }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Replaces the file, so that a reader sees all of it or none. A full disk gives
    /// [`ErrorKind::Exhausted`], and leaves the last file as it was.
    pub fn write(&mut self, file: &StatsFile) -> Result<()> {
        let mut draft = self.wanted.clone().into_os_string();
        draft.push(format!(".{}.tmp", file.writer));
        self.replace(draft.as_ref(), file).map_err(|cause| {
            drop(fs::remove_file(&draft));
            let kind = match cause.kind() {
                io::ErrorKind::StorageFull
                | io::ErrorKind::QuotaExceeded
                | io::ErrorKind::FileTooLarge => ErrorKind::Exhausted,
                _ => ErrorKind::Config,
            };
            let path = self.path.display();
            let message = format!("cannot write FABWIRE_STATS_FILE {path}: {cause}");
            Error::new(kind, message)
        })
    }

    fn replace(&mut self, draft: &Path, file: &StatsFile) -> io::Result<()> {
        let exists = is_regular_file(&self.path)?;
        let mut output = fs::File::create_new(draft)?;
        output.write_all((serde_json::to_string(file)? + "\n").as_bytes())?;
        output.sync_data()?;
        // Of ranks that start together, exactly one can make the link.
        if !exists && fs::hard_link(draft, &self.path).is_ok() {
            return fs::remove_file(draft);
        }
        // This check comes last, to leave another rank little time before the rename. Should a rank
        // still slip in, the rank whose file was replaced finds that out at its next write, and
        // loses no count.
        if let Occupant::Kept(whose) = occupant(&self.path, file)? {
            let aside = set_aside(&self.wanted, file);
            log::warn!(
                "FABWIRE_STATS_FILE {} {whose}, so this process writes {}. Put `%r`, or `%h` and \
                 `%p`, in the name, and give each job its own folder",
                self.path.display(),
                aside.display()
            );
            self.path = aside;
        }
        fs::rename(draft, &self.path)
    }
}

/// False if nothing is at `path`. Anything but a regular file is an error, since a rename would
/// destroy it.
fn is_regular_file(path: &Path) -> io::Result<bool> {
    let what = match fs::symlink_metadata(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(false),
        Err(cause) => return Err(cause),
        Ok(found) if found.is_file() => return Ok(true),
        Ok(found) if found.is_dir() => "a folder; name a file in it, such as `%h-%p.json`",
        Ok(found) if found.is_symlink() => "a symbolic link, which is not replaced; name a file",
        Ok(_) => "a device, pipe or socket, which is not replaced; name a file",
    };
    Err(io::Error::other(format!("it is {what}")))
}

fn occupant(path: &Path, ours: &StatsFile) -> io::Result<Occupant> {
    if !is_regular_file(path)? || fs::metadata(path)?.len() == 0 {
        return Ok(Occupant::Replaceable);
    }
    let Ok(theirs) = StatsFile::read(path) else {
        return Ok(Occupant::Kept("holds something else".into()));
    };
    let name = format!("{:?} (pid {})", theirs.host, theirs.pid);
    if theirs.writer == ours.writer {
        Ok(Occupant::Replaceable)
    } else if is_of_an_earlier_run(&theirs, ours) {
        log::info!("replacing {}, of an earlier run on {name}", path.display());
        Ok(Occupant::Replaceable)
    } else {
        Ok(Occupant::Kept(format!("belongs to the process on {name}")))
    }
}

/// Whether the file's process had our rank, and had stopped writing before ours started.
fn is_of_an_earlier_run(theirs: &StatsFile, ours: &StatsFile) -> bool {
    let has_stopped = match theirs.state {
        State::Exited => true,
        _ if theirs.shares_pids_with(ours) => {
            theirs.pid == ours.pid || !Path::new(&format!("/proc/{}", theirs.pid)).exists()
        }
        State::Running => theirs.is_stale(ours.written_at_millis),
        _ => true,
    };
    let has_another_rank = theirs.rank.zip(ours.rank).is_some_and(|(a, b)| a != b);
    let is_older = theirs.written_at_millis < ours.started_at_millis + START_ERROR_MILLIS;
    has_stopped && is_older && !has_another_rank
}

/// `job.json` becomes `job.HOST.PID.WRITER.json`.
fn set_aside(path: &Path, file: &StatsFile) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!(".{}.{}.{}", file.host, file.pid, file.writer));
    if let Some(extension) = path.extension() {
        name.extend([".".as_ref(), extension]);
    }
    path.with_file_name(name)
}

/// Replaces `%h` with the host, `%p` with the process id, `%r` with the rank and `%%` with `%`.
fn expand(pattern: &Path, file: &StatsFile) -> PathBuf {
    let text = |value: &dyn fmt::Display| value.to_string().into_bytes();
    let mut path = Vec::new();
    let mut rest = pattern.as_os_str().as_bytes();
    while !rest.is_empty() {
        let (text, used) = match (rest, file.rank) {
            ([b'%', b'h', ..], _) => (text(&file.host), 2),
            ([b'%', b'p', ..], _) => (text(&file.pid), 2),
            ([b'%', b'r', ..], Some(rank)) => (text(&rank), 2),
            ([b'%', b'r', ..], None) => (text(&format!("{}-{}", file.host, file.pid)), 2),
            ([b'%', b'%', ..], _) => (text(&'%'), 2),
            _ => (rest[..1].into(), 1),
        };
        path.extend(text);
        rest = &rest[used..];
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: u64 = 1_000_000;

    /// The file of a process that started at [`START`] on `host`, a second later.
    fn file_on(host: &str, rank: u64) -> StatsFile {
        let mut file = StatsFile::of_this_process().unwrap();
        (file.host, file.pid, file.rank) = (host.into(), 7, Some(rank));
        (file.process, file.interval_millis) = (format!("{host}-7"), 5000);
        (file.started_at_millis, file.written_at_millis) = (START, START + 1000);
        file
    }

    fn write(pattern: &Path, file: &StatsFile) -> Result<PathBuf> {
        let mut destination = Destination::new(pattern, file);
        destination.write(file).map(|()| destination.path)
    }

    #[test]
    fn a_written_file_has_its_name_reads_back_and_leaves_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let mut file = file_on("a", 3);
        let path = write(&folder.path().join("%h-%p-%r-%%p-%x%"), &file).unwrap();
        assert_eq!(path, folder.path().join("a-7-3-%p-%x%"));
        assert_eq!(StatsFile::read(&path).unwrap(), file);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        file.rank = None;
        assert_eq!(expand("%r.json".as_ref(), &file), Path::new("a-7.json"));
    }

    #[test]
    fn only_the_file_of_an_earlier_run_is_replaced() {
        for (state, rank, written_at, is_replaced) in [
            (State::Exited, 0, START - 1, true),
            (State::Running, 0, START - 60_000, true),
            (State::Running, 0, START - 1, false),
            (State::Exited, 0, START + 500, false),
            (State::Exited, 1, START - 60_000, false),
        ] {
            let folder = tempfile::tempdir().unwrap();
            let (path, ours) = (folder.path().join("job.json"), file_on("a", 0));
            let mut theirs = file_on("b", rank);
            (theirs.state, theirs.written_at_millis) = (state, written_at);
            write(&path, &theirs).unwrap();
            let written = write(&path, &ours).unwrap();
            assert_eq!(written == path, is_replaced, "{theirs:?}");
            assert_eq!(StatsFile::read(&written).unwrap(), ours);
            assert_eq!(StatsFile::read(&path).unwrap() == theirs, !is_replaced);
        }
    }

    #[test]
    fn a_rank_whose_file_was_replaced_moves_aside_and_stays_there() {
        let folder = tempfile::tempdir().unwrap();
        let (path, ours, theirs) = (folder.path().join("j"), file_on("a", 0), file_on("b", 1));
        let mut destination = Destination::new(&path, &ours);
        destination.write(&ours).unwrap();
        fs::write(&path, serde_json::to_string(&theirs).unwrap()).unwrap();
        (0..2).for_each(|_| destination.write(&ours).unwrap());
        assert_eq!(StatsFile::read(&path).unwrap(), theirs);
        assert_eq!(StatsFile::read(destination.path()).unwrap(), ours);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }

    #[test]
    fn nothing_but_a_stats_file_or_an_empty_file_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let (at, file) = (|name| folder.path().join(name), file_on("a", 0));
        fs::write(at("notes"), "mine").unwrap();
        fs::write(at("empty"), "").unwrap();
        fs::create_dir(at("folder")).unwrap();
        std::os::unix::fs::symlink(at("notes"), at("link")).unwrap();
        std::os::unix::net::UnixListener::bind(at("socket")).unwrap();
        for (name, cause) in [
            ("link", "a symbolic link"),
            ("socket", "a device, pipe or socket"),
            ("folder", "a folder"),
            ("absent/x", "No such file"),
        ] {
            let error = write(&at(name), &file).unwrap_err().to_string();
            assert!(error.contains(name) && error.contains(cause), "{error}");
        }
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 5);
        assert_eq!(write(&at("empty"), &file).unwrap(), at("empty"));
        assert_ne!(write(&at("notes"), &file).unwrap(), at("notes"));
        assert_eq!(fs::read_to_string(at("link")).unwrap(), "mine");
    }
}
