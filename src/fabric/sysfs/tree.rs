//! A sysfs tree that a test makes.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use tempfile::TempDir;

/// Dropping it deletes the files.
pub struct Tree(TempDir);

impl Tree {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(path)
    }

    /// Makes a folder with files of one line each.
    pub fn write(&self, folder: &str, files: &[(&str, &str)]) {
        let folder = self.path(folder);
        fs::create_dir_all(&folder).unwrap();
        for (file, text) in files {
            fs::create_dir_all(folder.join(file).parent().unwrap()).unwrap();
            fs::write(folder.join(file), format!("{text}\n")).unwrap();
        }
    }

    /// Adds a device such as `net/eth0`, with its hardware at `device` unless that is empty.
    pub fn add(&self, class_and_name: &str, device: &str, files: &[(&str, &str)]) {
        let folder = format!("class/{class_and_name}");
        self.write(&folder, files);
        if !device.is_empty() {
            self.write(device, &[]);
            self.link(&format!("{folder}/device"), device);
        }
    }

    pub fn link(&self, link: &str, target: &str) {
        symlink(self.path(target), self.path(link)).unwrap();
    }
}
