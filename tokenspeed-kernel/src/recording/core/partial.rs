//! `<file>.partial`: what a recorder has so far, in case the process is killed.

use std::{
    fmt::Display,
    fs,
    path::{Path, PathBuf},
};

use super::warning::warn;
use crate::output::{self, with_suffix};

pub struct PartialFile {
    /// `None` for a pipe or a device, which has nothing beside it.
    path: Option<PathBuf>,
    is_ours: bool,
    has_warned: bool,
}

impl PartialFile {
    pub fn beside(file: &Path) -> Self {
        Self {
            path: (!output::is_stream(file)).then(|| with_suffix(file, ".partial")),
            is_ours: false,
            has_warned: false,
        }
    }

    /// Where to write it. The first call moves aside what a killed run left, which may be its only copy.
    pub fn claim(&mut self) -> Option<&Path> {
        let path = self.path.as_deref()?;
        if !self.is_ours && path.is_file() {
            move_aside(path);
        }
        self.is_ours = true;
        Some(path)
    }

    /// One warning is enough for a disk that stays full.
    pub fn warn_of_failure(&mut self, what: &str, cause: impl Display) {
        if !self.has_warned {
            warn(format_args!("a kill would lose {what}: {cause}"));
        }
        self.has_warned = true;
    }

    /// Call it once the records are in a finished file.
    pub fn remove(&mut self) {
        if let Some(path) = self.path.as_ref().filter(|_| self.is_ours) {
            let _ = fs::remove_file(path);
        }
        self.is_ours = false;
    }
}

fn move_aside(path: &Path) {
    let mut numbered = (1..).map(|number| with_suffix(path, &format!(".{number}")));
    if let Some(free) = numbered.find(|candidate| !candidate.exists())
        && fs::rename(path, &free).is_ok()
    {
        warn(format_args!(
            "an earlier run left {}; it is now {}",
            path.display(),
            free.display()
        ));
    }
}
