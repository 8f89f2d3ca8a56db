//! Capturing shapes from code.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{bootstrap::current_switches, scope::Scope};
use crate::{
    DType, Result, Shape,
    call::{Call, Site},
    recording::{
        capture::{
            control::{control, own_path},
            store::{CaptureMode, Store},
            threads,
        },
        core::{signature_cache, switches, warning::warn},
    },
};

/// Turns shape capture on, unless it is. Until it stops, what a kill would lose is kept in
/// `<TOKENSPEED_KERNEL_CAPTURE_SHAPES_OUTPUT>.partial`; if it never stops, that file is written at exit.
pub fn start_shape_capture() {
    current_switches();
    control().start(None, None);
}

/// Turns shape capture off and writes its records. Does nothing if there is no capture.
///
/// If the write fails the records are kept, and this can be called again with another path, also after
/// a [`shape_capture`] of another file has come and gone.
pub fn stop_shape_capture(path: impl AsRef<Path>) -> Result<()> {
    current_switches();
    control().stop(&own_path(path.as_ref()))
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

/// Captures a call as `#[kernel]` does. Until the result is dropped, the thread's further calls are
/// marked as made by this one.
pub fn record_call(site: &'static Site, call: &Call) -> Scope {
    signature_cache::split_call(site, call, |signature, numbers| {
        threads::with_own(|thread| thread.add(signature, numbers));
        Scope::of_caller(signature)
    })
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
        let mut control = control();
        match self.started.take() {
            Some(ours) if control.has(&ours) => control.stop(&self.path),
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
        current_switches();
        Self(())
    }

    /// Whether calls are being recorded.
    pub fn enabled(&self) -> bool {
        current_switches() & switches::CAPTURE != 0
    }

    /// As [`shape_capture`], in `mode` whatever the environment says.
    pub fn start_in_mode(&self, path: impl AsRef<Path>, mode: CaptureMode) -> ShapeCaptureGuard {
        self.guard(path.as_ref(), Some(mode))
    }

    fn guard(&self, path: &Path, mode: Option<CaptureMode>) -> ShapeCaptureGuard {
        let path = own_path(path);
        let started = control().start(Some(&path), mode);
        ShapeCaptureGuard { started, path }
    }

    /// Records one call, if capture is on. `#[kernel]` does this by itself.
    pub fn record(&self, family: &str, mode: &str, kernel_name: &str, dtype: DType, shape: &Shape) {
        if self.enabled() {
            let call = Call {
                dtype: Some(dtype),
                shape: shape.clone(),
                is_op: false,
            };
            let site = signature_cache::site(family, mode, kernel_name);
            signature_cache::split_call(site, &call, |signature, numbers| {
                threads::with_own(|thread| thread.record(signature, numbers));
            });
        }
    }

    /// Writes the records so far, and keeps them.
    pub fn dump(&self, path: impl AsRef<Path>) -> Result<()> {
        control().dump(&own_path(path.as_ref()))
    }

    /// Forgets the records so far.
    pub fn clear(&self) {
        control().clear();
    }
}
