//! The context manager behind `kernel_scope`, `scope` and `nvtx_range`.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pyo3::{
    prelude::*,
    sync::PyOnceLock,
    types::{PyDict, PyString},
};
use tokenspeed_kernel::{
    __private::{Call, Site, call_scope, record_call},
    NvtxGuard, NvtxRange, Scope, nvtx_enabled, scope_with_metrics,
};

use crate::{describe::intern, open_regions};

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Region>()?;
    module.add_function(wrap_pyfunction!(scope, module)?)?;
    module.add_function(wrap_pyfunction!(nvtx_range, module)?)?;
    module.add_function(wrap_pyfunction!(set_nvtx_enabled, module)?)
}

pub enum Subject {
    Kernel {
        site: &'static Site,
        call: Box<Call>,
        /// The same call, if entering is to capture it.
        captured: Option<Box<Call>>,
    },
    Scope {
        name: Py<PyString>,
        metrics: Vec<(&'static str, f64)>,
    },
    Range {
        name: Py<PyString>,
        color: Option<Py<PyString>>,
        category: Option<Py<PyString>>,
    },
}

/// What is open while a region is entered. It stays on its thread, and is only ever dropped.
pub enum Guard {
    /// A capture's mark of the caller, and the profile's scope.
    Call(Option<Scope>, Scope),
    Scope(Scope),
    Range(Option<NvtxGuard>),
}

/// A scope or a range: a context manager and a decorator.
// It only describes one, so any number of threads and tasks can be in it at once.
#[pyclass(frozen, module = "tokenspeed_rs._native")]
pub struct Region {
    subject: Subject,
    /// How many blocks have entered it and not left, on all threads.
    blocks: AtomicUsize,
}

impl Region {
    pub fn new(subject: Subject) -> Self {
        Self {
            subject,
            blocks: AtomicUsize::new(0),
        }
    }

    pub fn is_range(&self) -> bool {
        matches!(self.subject, Subject::Range { .. })
    }

    pub fn is_entered(&self) -> bool {
        self.blocks.load(Relaxed) > 0
    }

    pub fn open(&self, py: Python<'_>) -> Guard {
        match &self.subject {
            Subject::Kernel {
                site,
                call,
                captured,
            } => {
                let caller = captured.as_ref().map(|call| record_call(site, call));
                Guard::Call(caller, call_scope(site, call))
            }
            Subject::Scope { name, metrics } => {
                let name = name.bind(py).to_string_lossy();
                Guard::Scope(scope_with_metrics(&name, metrics))
            }
            Subject::Range { .. } if !nvtx_enabled() => Guard::Range(None),
            Subject::Range {
                name,
                color,
                category,
            } => {
                let name = name.bind(py).to_string_lossy();
                let [color, category] = [color, category]
                    .map(|text| text.as_ref().map(|text| text.bind(py).to_string_lossy()));
                let mut range = NvtxRange::new(&name);
                if let Some(color) = &color {
                    range = range.color(color);
                }
                if let Some(category) = &category {
                    range = range.category(category);
                }
                Guard::Range(Some(range.enter()))
            }
        }
    }
}

#[pymethods]
impl Region {
    fn __enter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        open_regions::enter(&this)?;
        this.get().blocks.fetch_add(1, Relaxed);
        Ok(this)
    }

    #[pyo3(signature = (_kind, _error, _traceback, /))]
    fn __exit__(
        this: &Bound<'_, Self>,
        _kind: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let left = open_regions::leave(this);
        // The GIL keeps the two steps together.
        if this.get().is_entered() {
            this.get().blocks.fetch_sub(1, Relaxed);
        }
        left
    }

    fn __call__<'py>(
        this: &Bound<'py, Self>,
        func: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        static DECORATE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let decorate = DECORATE.import(this.py(), "tokenspeed_rs._decorate", "decorate")?;
        decorate.call1((func, this, this.get().is_range()))
    }
}

/// A profile scope of your own, such as a layer or a request. A tree sums its `metrics`.
#[pyfunction]
#[pyo3(signature = (name, metrics = None))]
fn scope(name: Py<PyString>, metrics: Option<&Bound<'_, PyDict>>) -> PyResult<Region> {
    let mut numbers = Vec::new();
    for (key, value) in metrics.into_iter().flatten() {
        numbers.push((intern(key.cast::<PyString>()?.to_str()?), value.extract()?));
    }
    Ok(Region::new(Subject::Scope {
        name,
        metrics: numbers,
    }))
}

/// An NVTX range, as a context manager or a decorator. An unknown color is blue.
#[pyfunction]
#[pyo3(
    signature = (name, *, color = None, category = None),
    text_signature = "(name, *, color='blue', category=None)"
)]
fn nvtx_range(
    name: &Bound<'_, PyAny>,
    color: Option<&Bound<'_, PyAny>>,
    category: Option<&Bound<'_, PyAny>>,
) -> PyResult<Region> {
    let text = |value: &Bound<'_, PyAny>| value.str().map(Bound::unbind);
    Ok(Region::new(Subject::Range {
        name: text(name)?,
        color: color.map(text).transpose()?,
        category: category.map(text).transpose()?,
    }))
}

/// Turns NVTX ranges on or off. Ranges that are open still close.
#[pyfunction]
fn set_nvtx_enabled(enabled: &Bound<'_, PyAny>) -> PyResult<()> {
    tokenspeed_kernel::set_nvtx_enabled(enabled.is_truthy()?);
    Ok(())
}
