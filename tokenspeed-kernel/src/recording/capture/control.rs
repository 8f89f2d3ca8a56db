//! Starting, saving and stopping the process's capture, and keeping what could not be written.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use super::{
    record,
    store::{CaptureMode, Store},
    threads,
};
use crate::{
    Result,
    fork::{PerProcess, is_forked},
    output,
    recording::core::{
        claim::Claim,
        process::{self, Duty, Recorder},
        settings::{path_setting, setting},
    },
    sync::lock,
};

const DEFAULT_NAME: &str = "shapes.json";
const PARTIAL_INTERVAL: Duration = Duration::from_secs(1);

static CONTROL: PerProcess<Mutex<Control>> = PerProcess::new(Mutex::default);

static RECORDER: Recorder = Recorder {
    tick: || control().tick(),
    finish: || control().finish_for_good(),
};

pub fn control() -> MutexGuard<'static, Control> {
    lock(CONTROL.get())
}

/// The absolute path of this process's file.
pub fn own_path(path: &Path) -> PathBuf {
    output::path_for_process(&output::or_file_in_it(path, DEFAULT_NAME), is_forked())
}

/// The file that the variables ask for.
pub fn default_path() -> PathBuf {
    own_path(&path_setting("TOKENSPEED_KERNEL_CAPTURE_SHAPES_OUTPUT").unwrap_or_default())
}

/// Paths here are those that [`own_path`] gives.
#[derive(Default)]
pub struct Control {
    /// The records since the last successful stop.
    store: Option<Arc<Store>>,
    /// Captures whose write failed, and after which one with another file started.
    unsaved: Vec<Arc<Store>>,
    last_partial: Option<Instant>,
    duty: Option<Duty>,
}

impl Control {
    /// Returns the store if this call turned capture on.
    pub fn start(&mut self, path: Option<&Path>, mode: Option<CaptureMode>) -> Option<Arc<Store>> {
        if threads::running().is_some() {
            return None;
        }
        let earlier = self.store.take();
        let path = path.or(earlier.as_ref().map(|store| store.output()));
        let path = path.map_or_else(default_path, PathBuf::from);
        self.unsaved.extend(earlier);

        // What a failed write left goes on in the next capture of its file, so that neither replaces the other.
        let store = match self.unsaved.iter().position(|kept| kept.output() == path) {
            Some(kept) => self.unsaved.remove(kept),
            None => {
                let mode = mode.or_else(|| setting("TOKENSPEED_KERNEL_CAPTURE_SHAPES_MODE"));
                Arc::new(Store::new(path, mode.unwrap_or(CaptureMode::Calls)))
            }
        };
        self.store = Some(store.clone());
        threads::record_into(Some(store.clone()));
        self.duty = Some(process::look_after(&RECORDER));
        Some(store)
    }

    pub fn has(&self, store: &Arc<Store>) -> bool {
        (self.store.as_ref()).is_some_and(|current| Arc::ptr_eq(current, store))
    }

    pub fn stop(&mut self, path: &Path) -> Result<()> {
        threads::record_into(None);
        self.store = self.store.take().or_else(|| self.unsaved.pop());
        if let Some(store) = &self.store {
            store.save(path)?;
        }
        self.discard_store();
        Ok(())
    }

    pub fn dump(&self, path: &Path) -> Result<()> {
        threads::hand_in();
        match &self.store {
            Some(store) => store.save(path),
            None => record::write_all(Claim::take(path).path(), |_| Ok(())),
        }
    }

    pub fn clear(&mut self) {
        threads::hand_in();
        match threads::running() {
            Some(store) => store.clear(),
            None => self.discard_store(),
        }
    }

    fn discard_store(&mut self) {
        if let Some(store) = self.store.take() {
            store.close();
        }
        if self.unsaved.is_empty() {
            self.duty = None;
        }
    }

    fn tick(&mut self) {
        let is_recent = |last: Instant| last.elapsed() < PARTIAL_INTERVAL;
        if let Some(store) = threads::running()
            && !self.last_partial.is_some_and(is_recent)
        {
            threads::hand_in();
            store.save_partial();
            self.last_partial = Some(Instant::now());
        }
    }

    /// The process is ending, so what cannot be written goes to the temporary folder.
    fn finish_for_good(&mut self) {
        while let Some(store) = self.store.as_ref().or(self.unsaved.last()) {
            let path = store.output().to_owned();
            if let Err(error) = self.stop(&path) {
                process::rescue("the shape capture", &path, &error, |path| self.stop(path));
                self.store = None;
            }
        }
    }
}
