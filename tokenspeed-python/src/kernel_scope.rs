//! `kernel_scope`, which sits in a model's hot path.
//!
//! Collecting its keywords into a dict costs more than all the rest of a call that nothing records. So
//! Python calls a bare C function, which passes the arguments on only if they are needed.

use std::ffi::CStr;

use pyo3::{
    ffi,
    prelude::*,
    sync::PyOnceLock,
    types::{PyDict, PyString, PyTuple},
};
use tokenspeed_kernel::nvtx_enabled;

use crate::{
    describe,
    profile::is_profiling,
    region::{Region, Subject},
};

/// The family, the mode and the dtype.
const POSITIONAL_ARGUMENTS: ffi::Py_ssize_t = 3;

const DOC: &CStr = c"kernel_scope(family, mode, dtype, *, kernel_name='', **metrics)\n--\n\n\
    A context manager for the profile scope `family.mode[kernel_name]`, whose shape is `metrics`.";

static NOOP: PyOnceLock<Py<NoopScope>> = PyOnceLock::new();

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    module.add_class::<NoopScope>()?;
    module.add_function(wrap_pyfunction!(call_scope, module)?)?;
    module.add("NOOP_SCOPE", noop(py)?)?;

    let definition = Box::leak(Box::new(ffi::PyMethodDef {
        ml_name: c"kernel_scope".as_ptr(),
        ml_meth: ffi::PyMethodDefPointer {
            PyCFunctionFastWithKeywords: entry,
        },
        ml_flags: ffi::METH_FASTCALL | ffi::METH_KEYWORDS,
        ml_doc: DOC.as_ptr(),
    }));
    let name = module.name()?;
    // SAFETY: the definition is never freed, its flags match `entry`, and the result is a new reference.
    let function = unsafe {
        let function = ffi::PyCFunction_NewEx(definition, module.as_ptr(), name.as_ptr());
        Bound::from_owned_ptr_or_err(py, function)?
    };
    module.add("kernel_scope", function)
}

/// The scope of a call that nothing records.
#[pyclass(frozen, module = "tokenspeed_rs._native")]
struct NoopScope;

#[pymethods]
impl NoopScope {
    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (_kind, _error, _traceback, /))]
    fn __exit__(
        &self,
        _kind: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) {
    }
}

fn noop(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    let noop = NOOP.get_or_try_init(py, || Py::new(py, NoopScope))?;
    Ok(noop.bind(py).clone().into_any())
}

fn is_recorded() -> bool {
    is_profiling() || nvtx_enabled()
}

/// # Safety
///
/// The arguments are those that Python gives a `METH_FASTCALL | METH_KEYWORDS` function.
unsafe extern "C" fn entry(
    _module: *mut ffi::PyObject,
    values: *const *mut ffi::PyObject,
    positional: ffi::Py_ssize_t,
    keywords: *mut ffi::PyObject,
) -> *mut ffi::PyObject {
    // SAFETY: Python calls its functions from an attached thread.
    let py = unsafe { Python::assume_attached() };
    let scope = if positional == POSITIONAL_ARGUMENTS && !is_recorded() {
        noop(py)
    } else {
        // SAFETY: they are passed on as they came.
        unsafe { pass_on(py, values, positional as usize, keywords) }
    };
    scope.map(Bound::into_ptr).unwrap_or_else(|error| {
        error.restore(py);
        std::ptr::null_mut()
    })
}

/// Calls [`kernel_scope`] through Python, which checks the arguments.
///
/// # Safety
///
/// `keywords` is null or a tuple. `values` has `positional` objects, and then one for each keyword.
unsafe fn pass_on(
    py: Python<'_>,
    values: *const *mut ffi::PyObject,
    positional: usize,
    keywords: *mut ffi::PyObject,
) -> PyResult<Bound<'_, PyAny>> {
    static CHECKED: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let checked = CHECKED.get_or_try_init(py, || {
        wrap_pyfunction!(kernel_scope, py).map(|function| function.into_any().unbind())
    })?;

    // SAFETY: the indices below are those that the caller vouches for.
    let value = |index| unsafe { Bound::from_borrowed_ptr(py, *values.add(index)) };
    let args = PyTuple::new(py, (0..positional).map(value))?;
    let kwargs = PyDict::new(py);
    // SAFETY: it is null or a live object.
    if let Some(keywords) = unsafe { Bound::from_borrowed_ptr_or_opt(py, keywords) } {
        for (index, keyword) in keywords.cast::<PyTuple>()?.iter().enumerate() {
            kwargs.set_item(keyword, value(positional + index))?;
        }
    }
    checked.bind(py).call(args, Some(&kwargs))
}

#[pyfunction]
#[pyo3(signature = (family, mode, dtype, *, kernel_name = None, **metrics))]
fn kernel_scope<'py>(
    family: &Bound<'py, PyAny>,
    mode: &Bound<'py, PyAny>,
    dtype: &Bound<'py, PyAny>,
    kernel_name: Option<&Bound<'py, PyAny>>,
    metrics: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    call_scope(family, mode, kernel_name, dtype, metrics, false)
}

/// As `kernel_scope`, for a shape whose keys may be any text. It can also capture the call, as the
/// caller of those inside.
#[pyfunction]
fn call_scope<'py>(
    family: &Bound<'py, PyAny>,
    mode: &Bound<'py, PyAny>,
    kernel_name: Option<&Bound<'py, PyAny>>,
    dtype: &Bound<'py, PyAny>,
    shape: Option<&Bound<'py, PyDict>>,
    captures: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let py = dtype.py();
    if !is_recorded() && !captures {
        return noop(py);
    }
    let captured = captures.then(|| describe::for_capture(dtype, shape));
    // A call that ran while nothing was recorded must not fail now, so any value stands for its text.
    let name = kernel_name.map(|name| name.str()).transpose()?;
    let region = Region::new(Subject::Kernel {
        family: family.str()?.unbind(),
        mode: mode.str()?.unbind(),
        name: name.unwrap_or_else(|| PyString::new(py, "")).unbind(),
        call: Box::new(describe::for_profile(dtype, shape)?),
        captured: captured.transpose()?.map(Box::new),
    });
    Ok(Bound::new(py, region)?.into_any())
}
