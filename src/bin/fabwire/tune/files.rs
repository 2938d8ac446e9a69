//! Finds the stats files that `--profile` stands for.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fabwire::internal::StatsFile;

/// Passes each file of `paths`, and of the folders among them, to `take`. A file counts once,
/// however many names lead to it.
pub fn read_each(paths: &[PathBuf], mut take: impl FnMut(StatsFile)) -> Result<()> {
    let mut seen = HashSet::new();
    let mut read = |path: &Path| -> Result<()> {
        let file = StatsFile::read(path)?;
        if seen.insert(fs::metadata(path).map(|it| (it.dev(), it.ino()))?) {
            take(file);
        }
        Ok(())
    };
    for path in paths {
        if !path.is_dir() {
            read(path)?;
            continue;
        }
        let mut found = false;
        for file in files_in(path).with_context(|| format!("cannot list {}", path.display()))? {
            // A stats file may have any name, but its folder may hold logs too.
            let is_json = (file.extension()).is_some_and(|it| it.eq_ignore_ascii_case("json"));
            match read(&file) {
                Err(error) if !is_json => log::warn!("skipping a file: {error}"),
                outcome => found = outcome.map(|()| true)?,
            }
        }
        ensure!(found, "the folder {} holds no stats file", path.display());
    }
    Ok(())
}

/// In the order of their names. Leaves out hidden files, and the drafts of a running job.
pub fn files_in(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let (name, path) = (entry.file_name().into_encoded_bytes(), entry.path());
        if !name.starts_with(b".") && !name.ends_with(b".tmp") && path.is_file() {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
