//! Keeping the files of two writers apart.
//!
//! A writer holds a lock on `.<name>.lock` beside its file. That reaches whoever shares the folder:
//! another process, another container, or another copy of this library in the same process.

use std::{
    ffi::OsString,
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::warning::warn;
use crate::output::{self, before_extension};

/// The right to write one file, until this is dropped.
pub struct Claim {
    path: PathBuf,
    _lock: Option<LockFile>,
}

impl Claim {
    /// Claims the absolute `path`. If another writer has it, claims a name like it, with a warning.
    pub fn take(path: &Path) -> Self {
        if let Some(claim) = Self::try_take(path.to_owned()) {
            return claim;
        }
        let pid = std::process::id();
        let mut suffix = format!("-pid{pid}");
        let mut attempts = 1;
        loop {
            // Containers repeat one another's process ids, so a finished file may have this name.
            let claim = Self::try_take(before_extension(path.to_owned(), &suffix));
            if let Some(claim) = claim.filter(|claim| !claim.path.exists()) {
                warn(format_args!(
                    "another process records to {}, or another copy of this library does, \
                     so this one adds {suffix} to that name",
                    path.display()
                ));
                return claim;
            }
            attempts += 1;
            suffix = format!("-pid{pid}-{attempts}");
        }
    }

    /// `None` if another writer has it.
    fn try_take(path: PathBuf) -> Option<Self> {
        if output::is_stream(&path) {
            return Some(Self { path, _lock: None });
        }
        match LockFile::take(&path) {
            Err(TryLockError::WouldBlock) => None,
            // Where no lock can be made, writing the file reports the cause, if it fails too.
            outcome => Some(Self {
                path,
                _lock: outcome.ok(),
            }),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

struct LockFile {
    path: PathBuf,
    _file: File,
    owner: u32,
}

impl LockFile {
    fn take(guarded: &Path) -> Result<Self, TryLockError> {
        // A write goes through a link, so the lock does too.
        let guarded = fs::canonicalize(guarded).unwrap_or_else(|_| guarded.to_owned());
        let mut name = OsString::from(".");
        name.push(guarded.file_name().unwrap_or_default());
        name.push(".lock");
        let path = guarded.with_file_name(name);
        loop {
            let file = open_or_create(&path).map_err(TryLockError::Error)?;
            file.try_lock()?;
            // The last holder may have removed the file since we opened it.
            let locked = file.metadata().map_err(TryLockError::Error)?;
            if fs::metadata(&path).is_ok_and(|named| named.ino() == locked.ino()) {
                return Ok(Self {
                    path,
                    _file: file,
                    owner: std::process::id(),
                });
            }
        }
    }
}

fn open_or_create(path: &Path) -> io::Result<File> {
    output::create_folder_of(path)?;
    // Another user's lock file can only be read, which is enough to lock it on a local disk.
    let writable = File::options().append(true).create(true).open(path);
    writable.or_else(|_| File::open(path))
}

impl Drop for LockFile {
    fn drop(&mut self) {
        // A forked child only has a copy of its parent's claim.
        if self.owner == std::process::id() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name_of(claim: &Claim) -> String {
        let name = claim.path().file_name().unwrap().to_string_lossy();
        name.replace(&std::process::id().to_string(), "N")
    }

    #[test]
    fn writers_with_one_process_id_get_names_of_their_own() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("p.json");
        let [first, second, third] = [(); 3].map(|()| Claim::take(&path));
        assert_eq!(
            [&first, &second, &third].map(name_of),
            ["p.json", "p-pidN.json", "p-pidN-2.json"]
        );

        fs::write(second.path(), "finished").unwrap();
        drop(second);
        assert_eq!(name_of(&Claim::take(&path)), "p-pidN-3.json");

        drop((first, third));
        assert_eq!(name_of(&Claim::take(&path)), "p.json");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn one_folder_under_two_paths_is_one_folder() {
        let folder = tempfile::tempdir().unwrap();
        let mount = folder.path().join("mount");
        std::os::unix::fs::symlink(folder.path(), &mount).unwrap();
        let _first = Claim::take(&folder.path().join("p.json"));
        assert_eq!(name_of(&Claim::take(&mount.join("p.json"))), "p-pidN.json");
    }
}
