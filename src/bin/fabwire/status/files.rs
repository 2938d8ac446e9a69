//! Reads the stats files, many at a time, and says why any was skipped.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, thread};

use fabwire::internal::StatsFile;

use super::job::Process;
use crate::tune::files::files_in;

/// More than most hosts need for parsing: on a shared file system each read waits for a server.
const READERS: usize = 16;

/// The processes in the order of their ranks, each once however many names or copies its file has.
pub fn read(paths: &[PathBuf]) -> (Vec<Process>, Vec<String>) {
    let (mut files, mut skipped) = (Vec::new(), Vec::new());
    for path in paths {
        match path.is_dir().then(|| files_in(path)) {
            None => files.push(path.clone()),
            Some(Ok(found)) => files.extend(found),
            Some(Err(cause)) => {
                skipped.push(format!("{} cannot be listed: {cause}", path.display()))
            }
        }
    }
    let outcomes: Vec<_> = thread::scope(|scope| {
        let shares = files.chunks(files.len().div_ceil(READERS).max(1));
        let readers = Vec::from_iter(
            shares.map(|share| scope.spawn(|| Vec::from_iter(share.iter().map(|it| read_one(it))))),
        );
        let joined = readers.into_iter().map(|reader| reader.join());
        joined
            .flat_map(|it| it.expect("a reader has a bug"))
            .collect()
    });
    let mut found = Vec::new();
    for outcome in outcomes {
        match outcome {
            Ok(process) => found.push(process),
            Err(why) => skipped.push(why),
        }
    }
    found.sort_by_key(|(_, it)| std::cmp::Reverse(it.file.written_at_millis));
    let mut seen = HashSet::new();
    let found = found.into_iter();
    let mut processes =
        Vec::from_iter(found.filter_map(|(key, it)| seen.insert(key).then_some(it)));
    processes.sort_by_cached_key(|it| {
        (
            it.file.rank.is_none(),
            it.file.rank,
            it.file.host.clone(),
            it.file.pid,
        )
    });
    (processes, skipped)
}

/// Also gives what is the same for all names and copies of the file.
fn read_one(path: &Path) -> Result<(String, Process), String> {
    let found = fs::metadata(path);
    let found = found.map_err(|cause| format!("{} cannot be read: {cause}", path.display()))?;
    if !found.is_file() {
        // Reading a pipe could wait for ever.
        return Err(format!("{} is not a regular file", path.display()));
    }
    let file = StatsFile::read(path).map_err(|error| error.to_string())?;
    let key = match file.writer.is_empty() {
        true => format!("{} {}", found.dev(), found.ino()),
        false => format!("{} {}", file.process, file.writer),
    };
    Ok((key, Process::new(path.display().to_string(), file)))
}
