//! Shape capture. Whatever may wait for the disk releases the GIL.

use std::path::PathBuf;

use pyo3::{prelude::*, types::PyDict};
use tokenspeed_kernel::{__private, ShapeCapture, ShapeCaptureGuard};

use crate::{describe, error::exception};

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<CaptureGuard>()?;
    module.add_function(wrap_pyfunction!(is_capturing, module)?)?;
    module.add_function(wrap_pyfunction!(start_capture, module)?)?;
    module.add_function(wrap_pyfunction!(stop_capture, module)?)?;
    module.add_function(wrap_pyfunction!(dump_capture, module)?)?;
    module.add_function(wrap_pyfunction!(clear_capture, module)?)?;
    module.add_function(wrap_pyfunction!(record_call, module)?)
}

#[pyfunction]
fn is_capturing() -> bool {
    ShapeCapture::get().enabled()
}

#[pyfunction]
fn start_capture(py: Python<'_>) {
    py.detach(tokenspeed_kernel::start_shape_capture);
}

#[pyfunction]
fn stop_capture(py: Python<'_>, path: PathBuf) -> PyResult<()> {
    let stopped = py.detach(|| tokenspeed_kernel::stop_shape_capture(path));
    stopped.map_err(exception)
}

#[pyfunction]
fn dump_capture(py: Python<'_>, path: PathBuf) -> PyResult<()> {
    let dumped = py.detach(|| ShapeCapture::get().dump(path));
    dumped.map_err(exception)
}

#[pyfunction]
fn clear_capture(py: Python<'_>) {
    py.detach(|| ShapeCapture::get().clear());
}

#[pyfunction]
fn record_call(
    family: &str,
    mode: &str,
    kernel_name: &str,
    dtype: &Bound<'_, PyAny>,
    shape: &Bound<'_, PyDict>,
) -> PyResult<()> {
    let call = describe::for_capture(dtype, shape)?;
    let site = __private::named_site(family, mode, kernel_name);
    drop(__private::record_call(site, &call));
    Ok(())
}

/// A capture that knows its file from the start, so that a signal's files go there too.
#[pyclass(module = "tokenspeed_rs._native")]
struct CaptureGuard(Option<ShapeCaptureGuard>);

#[pymethods]
impl CaptureGuard {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> Self {
        Self(Some(py.detach(|| tokenspeed_kernel::shape_capture(path))))
    }

    fn finish(&mut self, py: Python<'_>) -> PyResult<()> {
        let guard = self.0.take();
        let finished = py.detach(|| guard.map_or(Ok(()), ShapeCaptureGuard::finish));
        finished.map_err(exception)
    }
}
