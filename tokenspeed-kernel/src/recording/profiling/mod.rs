//! Profiles in the formats of Triton's Proton.

mod backend;
mod config;
mod format;
mod recording;
mod session;
#[cfg(test)]
mod tests;
mod thread;
mod tree;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

pub(super) use config::named_output;
pub use config::{Backend, Data, Hook, Mode, OutputFormat, ProfilingConfig};
use format::Finished;
use session::Session;
pub(super) use session::own_output;
pub use thread::ThreadProfile;

use super::{lane::Lane, process, signature::Signature, switches, warn};
use crate::{Error, Result, fork::PerProcess, output, sync::lock};

/// Serialises starting, flushing and stopping.
#[derive(Default)]
struct Control {
    session: Option<Session>,
    sessions_started: u64,
    /// Profiles and parts whose write failed.
    unsaved: Vec<Finished>,
}

type Destination = (Arc<recording::Recording>, Arc<dyn backend::Tracer>);

static CONTROL: PerProcess<Mutex<Control>> = PerProcess::new(Mutex::default);
/// Where scopes go while profiling is on. Threads take this lock with their lane locked.
static DESTINATION: PerProcess<Mutex<Option<Destination>>> = PerProcess::new(Mutex::default);

/// Returns the ticket that closes the scope, or 0 if profiling has just stopped.
#[inline(always)]
pub(super) fn open(lane: &mut Lane, signature: &'static Signature) -> u64 {
    #[cold]
    fn attach(lane: &mut Lane) {
        lane.profile = lock(DESTINATION.get())
            .clone()
            .map(|(recording, tracer)| ThreadProfile::new(recording, tracer, lane.thread));
    }
    if lane.profile.is_none() {
        attach(lane);
    }
    let Some(profile) = &mut lane.profile else {
        return 0;
    };
    profile.open(signature, &lane.numbers)
}

impl Control {
    /// The session's number, and whether this call started it.
    fn start(
        &mut self,
        config: ProfilingConfig,
        start_backend: backend::Start<'_>,
    ) -> Result<(u64, bool)> {
        if let Some(running) = &self.session {
            return Ok((running.id, false));
        }
        // The process's id keeps a guard that was inherited through a fork from matching.
        let id = u64::from(std::process::id()) << 32 | (self.sessions_started + 1);
        let session = Session::start(id, config, start_backend)?;
        self.sessions_started += 1;
        *lock(DESTINATION.get()) = Some((session.recording.clone(), session.tracer.clone()));
        self.session = Some(session);
        switches::set(switches::PROFILE, true);
        process::keep_files_safe();
        Ok((id, true))
    }

    fn stop(&mut self) -> Result<Option<PathBuf>> {
        switches::set(switches::PROFILE, false);
        *lock(DESTINATION.get()) = None;
        self.session
            .take()
            .map(|session| self.save(session.finish()))
            .transpose()
    }

    fn save(&mut self, profile: Finished) -> Result<PathBuf> {
        let path = profile.path();
        profile
            .write(&path)
            .inspect_err(|_| self.unsaved.push(profile))?;
        Ok(path)
    }
}

pub(super) fn start(config: ProfilingConfig) -> Result<(u64, bool)> {
    lock(CONTROL.get()).start(config, &backend::start)
}

/// Starts profiling, and returns the session's number. If a profile is running it goes on
/// unchanged, and its number is returned. One that is never stopped is written at exit.
///
/// An error if the backend's library is missing or held by another tool.
pub fn start_profiling(config: ProfilingConfig) -> Result<u64> {
    switches::current();
    Ok(start(config)?.0)
}

/// Waits for the device work that was launched, stops profiling and writes the file.
/// Returns its path, or `None` if no profile was running.
///
/// If the write fails, profiling is off all the same, and [`write_unsaved_profiles`] can retry.
pub fn stop_profiling() -> Result<Option<PathBuf>> {
    switches::current();
    lock(CONTROL.get()).stop()
}

/// Under [`Mode::PeriodicFlushing`], waits for the device and writes the next part now.
pub fn flush_profile() -> Result<PathBuf> {
    switches::current();
    let mut control = lock(CONTROL.get());
    let session = control
        .session
        .as_mut()
        .filter(|session| session.is_periodic());
    let session = session
        .ok_or_else(|| Error::invalid("no profile is running in the mode periodic_flushing"))?;
    session.collect(true);
    let part = session.cut();
    control.save(part)
}

/// Writes the profiles whose write failed: to their own paths, or with `output` in place of the
/// config's. Returns the paths. Those that fail again are kept, and tried once more at exit.
pub fn write_unsaved_profiles(output: Option<&Path>) -> Result<Vec<PathBuf>> {
    let (mut control, mut written) = (lock(CONTROL.get()), Vec::new());
    while let Some(profile) = control.unsaved.first() {
        let output = output.map_or_else(|| profile.output.clone(), own_output);
        let mut path = output::with_suffix(&output, &profile.suffix);
        if written.contains(&path) {
            path = output::with_suffix(&output, &format!("-{}{}", written.len(), profile.suffix));
        }
        profile.write(&path)?;
        control.unsaved.remove(0);
        written.push(path);
    }
    Ok(written)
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
    switches::current();
    let (session, is_owner) = start(config)?;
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
        let mut control = lock(CONTROL.get());
        let is_running = control
            .session
            .as_ref()
            .is_some_and(|session| session.id == self.session);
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
        switches::current();
        Self(())
    }

    /// Whether a profile is running.
    pub fn active(&self) -> bool {
        switches::current() & switches::PROFILE != 0
    }

    /// The running profile's settings.
    pub fn config(&self) -> Option<ProfilingConfig> {
        lock(CONTROL.get())
            .session
            .as_ref()
            .map(|session| session.config.clone())
    }
}

pub(super) fn tick() {
    let mut control = lock(CONTROL.get());
    let Some(session) = control.session.as_mut().filter(|session| session.is_due()) else {
        return;
    };
    if session.collect(false) {
        let part = session.cut();
        // One warning is enough for a disk that stays full.
        if let (Err(error), 1) = (control.save(part), control.unsaved.len()) {
            warn(format_args!(
                "parts of the profile are kept for a retry: {error}"
            ));
        }
    }
}

pub(super) fn finish_at_exit() {
    let mut control = lock(CONTROL.get());
    let failed_earlier = control.unsaved.len();
    let _ = control.stop();
    for (index, profile) in control.unsaved.drain(..).enumerate() {
        let path = profile.path();
        // A later profile may have been written there since.
        let retried = match index < failed_earlier && path.is_file() {
            true => Err(Error::io(&path, std::io::ErrorKind::AlreadyExists.into())),
            false => profile.write(&path),
        };
        if let Err(error) = retried {
            process::rescue("the profile", &path, &error, |path| profile.write(path));
        }
    }
}
