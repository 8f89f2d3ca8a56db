//! The folder of one recording.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

use crate::{
    Error, Result,
    files::{
        self,
        profile::{Clock, Profile},
    },
    terminal,
    words::counted,
};

/// For the processes that used only the CPU, where others used a GPU. Their times cannot be added up.
const CPU_FOLDER: &str = "cpu";

pub struct Folder {
    path: PathBuf,
    /// As the user gave it.
    name: PathBuf,
    /// Every process can reach it, on other hosts too, since it must reach the folder.
    recorder: TempDir,
    _lock: File,
}

impl Folder {
    /// Creates it. The profiles of an earlier recording move to a folder inside it.
    pub fn claim(name: &Path) -> Result<Self> {
        let unusable =
            |error| Error::usage(format!("cannot record to {}: {error}", name.display()));
        fs::create_dir_all(name).map_err(unusable)?;
        let path = name.canonicalize().map_err(unusable)?;
        let lock = File::open(&path).map_err(unusable)?;
        // Some network file systems cannot lock a folder.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::in_file(
                name,
                "another `record` is writing here; give each its own folder, or put one `record` around the launcher",
            ));
        }
        let recorder = tempfile::Builder::new()
            .prefix(".record-")
            .tempdir_in(&path);
        let folder = Self {
            recorder: recorder.map_err(unusable)?,
            name: name.into(),
            path,
            _lock: lock,
        };
        folder.set_earlier_profiles_aside().map_err(unusable)?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// An empty folder, which goes when this does.
    pub fn recorder_path(&self) -> &Path {
        self.recorder.path()
    }

    fn set_earlier_profiles_aside(&self) -> io::Result<()> {
        let earlier = files::recorded_in(&self.path);
        if earlier.is_empty() {
            return Ok(());
        }
        let names = (1..).map(|number| self.name.join(format!("earlier-{number}")));
        let aside = names.into_iter().find(|name| !name.exists());
        let aside = aside.unwrap_or_default();
        move_into(&aside, &earlier)?;
        let earlier_on_cpu = files::recorded_in(&self.path.join(CPU_FOLDER));
        move_into(&aside.join(CPU_FOLDER), &earlier_on_cpu)?;
        let note = format!("the last recording is now in {}", aside.display());
        terminal::remark("note", note);
        Ok(())
    }

    /// Whether a process is still recording.
    pub fn has_writers(&self) -> bool {
        self.lock_files().iter().any(|lock| is_held(lock))
    }

    fn lock_files(&self) -> Vec<PathBuf> {
        files::named_in(&self.path, |name| {
            name.starts_with(".profile-") && name.ends_with(".hatchet.lock")
        })
    }

    /// Tidies up after the processes, and returns the profiles that belong together.
    pub fn collect(&self) -> Vec<PathBuf> {
        let mut on_gpu = Vec::new();
        let mut on_cpu = Vec::new();
        let mut unfinished = Vec::new();
        for file in files::recorded_in(&self.name) {
            match self.settle(&file) {
                Ok(Some((file, Clock::Host))) if file.extension() == Some("partial".as_ref()) => {
                    unfinished.push(file);
                }
                Ok(Some((file, Clock::Host))) => on_cpu.push(file),
                Ok(Some((file, _))) => on_gpu.push(file),
                Ok(None) => {}
                Err(error) => terminal::remark("warning", error),
            }
        }
        for lock in self.lock_files().iter().filter(|lock| !is_held(lock)) {
            let _ = fs::remove_file(lock);
        }

        if on_gpu.is_empty() {
            return [on_cpu, unfinished].concat();
        }
        if !on_cpu.is_empty() {
            let aside = self.name.join(CPU_FOLDER);
            let count = counted(on_cpu.len() as u64, "profile");
            match move_into(&aside, &on_cpu) {
                Ok(()) => {
                    let note = format!("{} has {count} with no GPU work", aside.display());
                    terminal::remark("note", note);
                }
                Err(error) => terminal::remark("warning", Error::in_file(&aside, error)),
            }
        }
        on_gpu
    }

    /// Removes a profile that has nothing, and finishes that of a process that was killed.
    fn settle(&self, file: &Path) -> Result<Option<(PathBuf, Clock)>> {
        let profile = Profile::of_files(&[file])?;
        let is_empty = profile.usage.is_empty() && profile.scopes.children.is_empty();
        let finished = match file.extension() == Some("partial".as_ref()) {
            true => file.with_extension(""),
            false => file.to_owned(),
        };
        let name = finished.file_name().unwrap_or_default().display();
        let is_running = finished != file && is_held(&self.path.join(format!(".{name}.lock")));

        if is_empty {
            if !is_running {
                fs::remove_file(file).map_err(|error| Error::in_file(file, error))?;
            }
            return Ok(None);
        }
        if is_running {
            let cause = "its process is still running, and will finish the file when it ends";
            terminal::remark("warning", Error::in_file(file, cause));
            return Ok(Some((file.into(), profile.clock)));
        }
        if finished != file {
            fs::rename(file, &finished).map_err(|error| Error::in_file(file, error))?;
            let cause = "its process was killed or crashed, so up to its last 5 s are missing";
            terminal::remark("warning", Error::in_file(&finished, cause));
        }
        Ok(Some((finished, profile.clock)))
    }
}

fn is_held(lock_file: &Path) -> bool {
    let attempt = File::open(lock_file).map(|file| file.try_lock_shared());
    matches!(attempt, Ok(Err(TryLockError::WouldBlock)))
}

fn move_into(folder: &Path, files: &[PathBuf]) -> io::Result<()> {
    for file in files {
        fs::create_dir_all(folder)?;
        fs::rename(file, folder.join(file.file_name().unwrap_or_default()))?;
    }
    Ok(())
}
