//! Profiling from code.

use std::path::{Path, PathBuf};

use super::bootstrap::current_switches;
use crate::{
    Result,
    recording::{
        core::{switches, warning::warn},
        profiling::{config::ProfilingConfig, control::control},
    },
};

/// Starts profiling, and returns the session's number. If a profile is running it goes on
/// unchanged, and its number is returned. One that is never stopped is written at exit.
///
/// An error if the backend's library is missing or held by another tool.
pub fn start_profiling(config: ProfilingConfig) -> Result<u64> {
    current_switches();
    control().start(config)
}

/// Waits for the device work that was launched, stops profiling and writes the file.
/// Returns its path, or `None` if no profile was running.
///
/// If the write fails, profiling is off all the same, and [`write_unsaved_profiles`] can retry.
pub fn stop_profiling() -> Result<Option<PathBuf>> {
    current_switches();
    control().stop()
}

/// Under [`Mode::PeriodicFlushing`](crate::Mode), waits for the device and writes the next part now.
pub fn flush_profile() -> Result<PathBuf> {
    current_switches();
    control().flush()
}

/// Writes the profiles whose write failed: to their own paths, or with `output` in place of the
/// config's. Returns the paths. Those that fail again are kept, and tried once more at exit.
pub fn write_unsaved_profiles(output: Option<&Path>) -> Result<Vec<PathBuf>> {
    control().write_unsaved(output)
}

/// Profiles until the guard is dropped. Inside another profile the guard does nothing.
///
/// ```
/// # let folder = tempfile::tempdir().unwrap();
/// # let output = folder.path().join("run");
/// use tokenspeed_kernel::{Backend, ProfilingConfig, profiling, scope};
/// let profile = profiling(ProfilingConfig::new(output).backend(Backend::Host))?;
/// drop(scope("work"));
/// assert!(profile.finish()?.is_some_and(|path| path.ends_with("run.hatchet")));
/// # Ok::<(), tokenspeed_kernel::Error>(())
/// ```
pub fn profiling(config: ProfilingConfig) -> Result<ProfilingGuard> {
    current_switches();
    let mut control = control();
    let is_owner = control.running().is_none();
    let session = control.start(config)?;
    Ok(ProfilingGuard { session, is_owner })
}

/// Stops the profile that it started. Dropping it warns of a failed write.
#[must_use = "the profile stops when this is dropped"]
#[derive(Debug)]
pub struct ProfilingGuard {
    session: u64,
    is_owner: bool,
}

impl ProfilingGuard {
    /// The number of the session that is being recorded.
    pub fn session(&self) -> u64 {
        self.session
    }

    /// As [`stop_profiling`]; `None` if the profile is not this guard's to stop.
    pub fn finish(mut self) -> Result<Option<PathBuf>> {
        self.end()
    }

    fn end(&mut self) -> Result<Option<PathBuf>> {
        let mut control = control();
        let is_running = control.running() == Some(self.session);
        if std::mem::take(&mut self.is_owner) && is_running {
            control.stop()
        } else {
            Ok(None)
        }
    }
}

impl Drop for ProfilingGuard {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            warn(format_args!("the profile is kept for a retry: {error}"));
        }
    }
}

/// The process's profiler.
#[derive(Clone, Copy, Debug)]
pub struct ProfilingState(());

impl ProfilingState {
    /// The one instance.
    pub fn get() -> Self {
        current_switches();
        Self(())
    }

    /// Whether a profile is running.
    pub fn active(&self) -> bool {
        current_switches() & switches::PROFILE != 0
    }

    /// The running profile's settings.
    pub fn config(&self) -> Option<ProfilingConfig> {
        control().config()
    }
}
