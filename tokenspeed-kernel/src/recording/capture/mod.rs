//! Shape capture: which kernel ran on which dtype and shape.

mod calls;
mod record;
mod store;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

pub use calls::read_partial_capture;
pub use record::CapturedShape;
use store::Store;
pub use store::ThreadCapture;

use super::{
    bootstrap::{choice, path_setting, setting},
    lane::{self, Lane},
    process,
    signature::Signature,
    switches, warn,
};
use crate::{
    DType, Result, Shape,
    call::Call,
    fork::{PerProcess, is_forked},
    output,
    sync::lock,
};

const DEFAULT_NAME: &str = "shapes.json";
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

choice! {
    /// What a capture's records stand for.
    CaptureMode "capture mode" {
        /// One record per call, in order.
        Calls = "calls",
        /// One record per distinct call, with a `count`.
        Counts = "counts",
    }
}

/// Serialises starting, stopping and saving.
#[derive(Default)]
struct Control {
    /// The records since the last successful stop.
    store: Option<Arc<Store>>,
    /// Captures whose write failed, and after which one with another file started.
    unsaved: Vec<Arc<Store>>,
    last_save: Option<Instant>,
}

static CONTROL: PerProcess<Mutex<Control>> = PerProcess::new(Mutex::default);
/// The store while capture is on. Threads take this lock with their lane locked.
static RECORDING: PerProcess<Mutex<Option<Arc<Store>>>> = PerProcess::new(Mutex::default);

#[inline]
pub(super) fn record(lane: &mut Lane, signature: &'static Signature) {
    if lane.capture.is_none() {
        lane.capture = lock(RECORDING.get())
            .clone()
            .map(|store| ThreadCapture::new(store, lane.thread));
    }
    if let Some(capture) = &mut lane.capture {
        capture.record(signature, &mut lane.numbers);
    }
}

/// Makes `store` the one that calls go to, and has every thread hand in to the one before.
fn record_into(store: Option<Arc<Store>>) {
    switches::set(switches::CAPTURE, store.is_some());
    let Some(before) = std::mem::replace(&mut *lock(RECORDING.get()), store) else {
        return;
    };
    lane::for_each(|lane| drop(lane.capture.take_if(|capture| capture.feeds(&before))));
}

fn collect() {
    lane::for_each(|lane| lane.capture.iter_mut().for_each(ThreadCapture::hand_in));
}

pub(super) fn own_path(path: &Path) -> PathBuf {
    output::path_for_process(&output::or_file_in_it(path, DEFAULT_NAME), is_forked())
}

pub(super) fn default_output() -> PathBuf {
    output::or_file_in_it(
        &path_setting("TOKENSPEED_KERNEL_CAPTURE_SHAPES_OUTPUT").unwrap_or_default(),
        DEFAULT_NAME,
    )
}

/// Returns the store if this call turned capture on.
pub(super) fn start(output: Option<&Path>, mode: Option<CaptureMode>) -> Option<Arc<Store>> {
    let mut control = lock(CONTROL.get());
    if lock(RECORDING.get()).is_some() {
        return None;
    }
    let earlier = control.store.take();
    let output = output
        .map(own_path)
        .or_else(|| Some(earlier.as_ref()?.output().to_owned()));
    let output = output.unwrap_or_else(|| own_path(&default_output()));
    control.unsaved.extend(earlier);
    // What a failed write left goes on in the next capture of its file, so that neither replaces the other.
    let kept = control
        .unsaved
        .extract_if(.., |kept| kept.output() == output)
        .next();
    let store = control.store.insert(kept.unwrap_or_else(|| {
        let mode = mode
            .or_else(|| setting("TOKENSPEED_KERNEL_CAPTURE_SHAPES_MODE"))
            .unwrap_or(CaptureMode::Calls);
        Arc::new(Store::new(output, mode))
    }));
    record_into(Some(store.clone()));
    process::keep_files_safe();
    Some(store.clone())
}

fn stop(control: &mut Control, path: &Path) -> Result<()> {
    record_into(None);
    control.store = control.store.take().or_else(|| control.unsaved.pop());
    if let Some(store) = &control.store {
        store.write(path)?;
        store.clear();
    }
    control.store = None;
    Ok(())
}

/// Turns shape capture on, unless it is. Until it stops, what a kill would lose is kept in
/// `<TOKENSPEED_KERNEL_CAPTURE_SHAPES_OUTPUT>.partial`; if it never stops, that file is written at exit.
pub fn start_shape_capture() {
    switches::current();
    start(None, None);
}

/// Turns shape capture off and writes its records. Does nothing if there is no capture.
///
/// If the write fails the records are kept, and this can be called again with another path, also after
/// a [`shape_capture`] of another file has come and gone.
pub fn stop_shape_capture(path: impl AsRef<Path>) -> Result<()> {
    switches::current();
    stop(&mut lock(CONTROL.get()), &own_path(path.as_ref()))
}

/// Captures shapes until the guard is dropped, then writes them to `path`.
///
/// Inside another capture the guard does nothing: the outer one goes on and keeps the records.
///
/// ```
/// #[tokenspeed_kernel::kernel(family = "norm", mode = "rms")]
/// fn rms(rows: usize) {}
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("shapes.json");
/// let capture = tokenspeed_kernel::shape_capture(&path);
/// rms(16);
/// drop(capture);
/// assert!(std::fs::read_to_string(path)?.contains(r#""rows": 16"#));
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn shape_capture(path: impl AsRef<Path>) -> ShapeCaptureGuard {
    ShapeCapture::get().guard(path.as_ref(), None)
}

/// Ends the capture that it started. Dropping it warns of a failed write.
#[must_use = "the capture ends when this is dropped"]
pub struct ShapeCaptureGuard {
    started: Option<Arc<Store>>,
    path: PathBuf,
}

impl ShapeCaptureGuard {
    /// Ends the capture, and returns a failed write as an error.
    pub fn finish(mut self) -> Result<()> {
        self.end()
    }

    fn end(&mut self) -> Result<()> {
        let mut control = lock(CONTROL.get());
        match (self.started.take(), &control.store) {
            (Some(ours), Some(current)) if Arc::ptr_eq(&ours, current) => {
                stop(&mut control, &self.path)
            }
            _ => Ok(()),
        }
    }
}

impl Drop for ShapeCaptureGuard {
    fn drop(&mut self) {
        self.end().unwrap_or_else(|error| {
            warn(format_args!(
                "the shape capture is kept for a retry: {error}"
            ))
        });
    }
}

/// The process's shape capture.
#[derive(Clone, Copy, Debug)]
pub struct ShapeCapture(());

impl ShapeCapture {
    /// The one instance.
    pub fn get() -> Self {
        switches::current();
        Self(())
    }

    /// Whether calls are being recorded.
    pub fn enabled(&self) -> bool {
        switches::current() & switches::CAPTURE != 0
    }

    /// As [`shape_capture`], in `mode` whatever the environment says.
    pub fn start_in_mode(&self, path: impl AsRef<Path>, mode: CaptureMode) -> ShapeCaptureGuard {
        self.guard(path.as_ref(), Some(mode))
    }

    fn guard(&self, path: &Path, mode: Option<CaptureMode>) -> ShapeCaptureGuard {
        ShapeCaptureGuard {
            started: start(Some(path), mode),
            path: own_path(path),
        }
    }

    /// Records one call, if capture is on. `#[kernel]` does this by itself.
    pub fn record(&self, family: &str, mode: &str, kernel_name: &str, dtype: DType, shape: &Shape) {
        if self.enabled() {
            let call = Call {
                dtype: Some(dtype),
                shape: shape.clone(),
                is_op: false,
            };
            lane::with_own(|lane| {
                let site = lane.signatures.site(family, mode, kernel_name);
                let signature = lane.signatures.of_call(site, &call, &mut lane.numbers);
                record(lane, signature);
            });
        }
    }

    /// Writes the records so far, and keeps them.
    pub fn dump(&self, path: impl AsRef<Path>) -> Result<()> {
        let (control, path) = (lock(CONTROL.get()), own_path(path.as_ref()));
        collect();
        control.store.as_ref().map_or_else(
            || record::write_all(&path, |_| Ok(())),
            |store| store.write(&path),
        )
    }

    /// Forgets the records so far.
    pub fn clear(&self) {
        let mut control = lock(CONTROL.get());
        collect();
        control.store.iter().for_each(|store| store.clear());
        control.store.take_if(|_| !self.enabled());
    }
}

pub(super) fn tick() {
    let mut control = lock(CONTROL.get());
    let Some(store) = lock(RECORDING.get()).clone() else {
        return;
    };
    if control
        .last_save
        .is_none_or(|last| last.elapsed() >= SAVE_INTERVAL)
    {
        collect();
        store.save_partial();
        control.last_save = Some(Instant::now());
    }
}

pub(super) fn finish_at_exit() {
    let mut control = lock(CONTROL.get());
    while let Some(path) = control
        .store
        .as_ref()
        .or(control.unsaved.last())
        .map(|store| store.output().to_owned())
    {
        if let Err(error) = stop(&mut control, &path) {
            process::rescue("the shape capture", &path, &error, |path| {
                stop(&mut control, path)
            });
            control.store = None;
        }
    }
}
