//! Starting, flushing and stopping the process's profile, and keeping what could not be written.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard},
};

use super::{
    backend,
    config::{ProfilingConfig, own_output},
    format::Finished,
    session::Session,
};
use crate::{
    Error, Result,
    fork::PerProcess,
    output,
    recording::core::{
        claim::Claim,
        process::{self, Duty, Recorder},
        spool::Spool,
        warning::warn,
    },
    sync::lock,
};

static CONTROL: PerProcess<Mutex<Control>> = PerProcess::new(Mutex::default);

static RECORDER: Recorder = Recorder {
    tick: || control().tick(),
    finish: || control().finish_for_good(),
};

pub fn control() -> MutexGuard<'static, Control> {
    lock(CONTROL.get())
}

#[derive(Default)]
pub struct Control {
    session: Option<Session>,
    sessions_started: u64,
    /// Profiles and parts whose write failed.
    unsaved: Vec<Finished>,
    /// Holds the records of all unsaved traces but the first, so that each keeps no descriptor of its own.
    backlog: Option<Spool>,
    duty: Option<Duty>,
}

impl Control {
    /// The number of the running session.
    pub fn running(&self) -> Option<u64> {
        Some(self.session.as_ref()?.recording.id)
    }

    pub fn config(&self) -> Option<ProfilingConfig> {
        Some(self.session.as_ref()?.config.clone())
    }

    /// Returns the number of the session, which may be one that was running.
    pub fn start(&mut self, config: ProfilingConfig) -> Result<u64> {
        self.start_with(config, &backend::start)
    }

    pub fn start_with(&mut self, config: ProfilingConfig, backend: backend::Start) -> Result<u64> {
        if let Some(running) = self.running() {
            return Ok(running);
        }
        // The process's id keeps a guard that was inherited through a fork from matching.
        let id = u64::from(std::process::id()) << 32 | (self.sessions_started + 1);
        self.session = Some(Session::start(id, config, backend)?);
        self.sessions_started += 1;
        self.duty = Some(process::look_after(&RECORDER));
        Ok(id)
    }

    pub fn stop(&mut self) -> Result<Option<PathBuf>> {
        let Some(mut session) = self.session.take() else {
            return Ok(None);
        };
        let profile = session.finish();
        let saved = self.save(profile, &mut session);
        if session.config.detach
            && let Err(error) = session.tracer.detach()
        {
            warn(format_args!("the backend stays attached: {error}"));
        }
        self.release_what_is_saved();
        saved.map(Some)
    }

    /// Waits for the device, and writes the next part.
    pub fn flush(&mut self) -> Result<PathBuf> {
        let Some(session) = self.session.as_ref().filter(|own| own.is_periodic()) else {
            return Err(no_periodic_profile());
        };
        session.wait_for_devices();
        session.collect();
        self.save_part()
    }

    fn save_part(&mut self) -> Result<PathBuf> {
        let mut session = self.session.take().ok_or_else(no_periodic_profile)?;
        let part = session.cut();
        let saved = self.save(part, &mut session);
        self.session = Some(session);
        saved
    }

    fn save(&mut self, mut profile: Finished, session: &mut Session) -> Result<PathBuf> {
        let path = profile.path();
        if let Err(error) = profile.write(&path) {
            if !self.unsaved.is_empty() {
                let new = || Spool::unnamed_in(session.recording.spool_folder.clone());
                let backlog = self.backlog.get_or_insert_with(new);
                backlog.house(&mut profile.part.spool);
            }
            self.unsaved.push(profile);
            return Err(error);
        }
        session.partial.remove();
        Ok(path)
    }

    /// Writes the unsaved profiles to their own paths, or with `output` in place of the config's.
    pub fn write_unsaved(&mut self, output: Option<&Path>) -> Result<Vec<PathBuf>> {
        let mut written = Vec::new();
        while let Some(profile) = self.unsaved.first() {
            let output = output.map_or_else(|| profile.output.clone(), own_output);
            let mut path = output::with_suffix(&output, &profile.suffix);
            if written.contains(&path) {
                let suffix = format!("-{}{}", written.len(), profile.suffix);
                path = output::with_suffix(&output, &suffix);
            }
            let file = Claim::take(&path);
            profile.write(file.path())?;
            written.push(file.path().to_owned());
            self.unsaved.remove(0);
        }
        self.release_what_is_saved();
        Ok(written)
    }

    fn release_what_is_saved(&mut self) {
        if self.unsaved.is_empty() {
            self.backlog = None;
            self.duty.take_if(|_| self.session.is_none());
        }
    }

    fn tick(&mut self) {
        if self
            .session
            .as_mut()
            .is_some_and(Session::take_turn_for_part)
        {
            self.save_due_part();
        }
        if let Some(session) = &mut self.session {
            session.keep_partial();
        }
    }

    /// While a part cannot be written no other is cut, so failed parts do not pile up.
    fn save_due_part(&mut self) {
        let running = self.running();
        let is_own = |part: &Finished| Some(part.session) == running;
        self.unsaved
            .retain(|part| !is_own(part) || part.write(&part.path()).is_err());
        self.release_what_is_saved();
        if self.unsaved.iter().any(is_own) {
            return;
        }
        let has_records = self.session.as_ref().is_some_and(|own| own.collect() > 0);
        if has_records && let Err(error) = self.save_part() {
            warn(format_args!(
                "parts of the profile are kept for a retry: {error}"
            ));
        }
    }

    /// The process is ending, so what cannot be written goes to the temporary folder.
    fn finish_for_good(&mut self) {
        if let Some(session) = &mut self.session {
            // Other threads may still be in CUDA calls, and nothing is left to gain.
            session.config.detach = false;
        }
        let failed_earlier = self.unsaved.len();
        let _ = self.stop();
        for (index, profile) in self.unsaved.drain(..).enumerate() {
            let path = profile.path();
            // A later profile may have been written there since.
            let retried = match index < failed_earlier && path.is_file() {
                true => Err(Error::io(&path, io::ErrorKind::AlreadyExists.into())),
                false => profile.write(&path),
            };
            if let Err(error) = retried {
                process::rescue("the profile", &path, &error, |path| profile.write(path));
            }
        }
        self.release_what_is_saved();
    }
}

fn no_periodic_profile() -> Error {
    Error::invalid("no profile is running in the mode periodic_flushing")
}
