//! `kernel_scope`, which sits in a model's hot path.
//!
//! Collecting its keywords into a dict costs more than all the rest of a call. So Python calls a bare C
//! function, which reads them where they lie.

use std::ffi::CStr;

use pyo3::{
    ffi,
    prelude::*,
    sync::PyOnceLock,
    types::{IntoPyDict, PyDict, PyNone, PyString, PyTuple},
};
use tokenspeed_kernel::{__private::Call, nvtx_enabled};

use crate::{
    describe::{self, Entries},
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
        // SAFETY: there is a value for each position and each keyword, and the keywords are null or a tuple.
        let (values, keywords) = unsafe {
            let keywords = Borrowed::from_ptr_or_opt(py, keywords);
            let value = move |index| Bound::from_borrowed_ptr(py, *values.add(index));
            (value, keywords.map(|it| it.cast_unchecked::<PyTuple>()))
        };
        let keywords = keywords.map_or_else(|| PyTuple::empty(py), Borrowed::to_owned);
        let with_value = |(index, keyword)| (keyword, values(positional as usize + index));
        let named = keywords.into_iter().enumerate().map(with_value);
        match positional {
            POSITIONAL_ARGUMENTS => scope_of([values(0), values(1), values(2)], named),
            _ => call_checked(py, (0..positional as usize).map(values), named),
        }
    };
    scope.map(Bound::into_ptr).unwrap_or_else(|error| {
        error.restore(py);
        std::ptr::null_mut()
    })
}

/// The usual call, with the family, the mode and the dtype by position.
fn scope_of<'py>(
    [family, mode, dtype]: [Bound<'py, PyAny>; 3],
    named: impl Entries<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let is_name =
        |key: &Bound<'py, PyAny>| key.cast::<PyString>().is_ok_and(|key| key == "kernel_name");
    let mut kernel_name = None;
    let shape = named.into_iter().filter(|(key, value)| {
        let is_kernel_name = kernel_name.is_none() && is_name(key);
        if is_kernel_name {
            kernel_name = Some(value.clone());
        }
        !is_kernel_name
    });
    let call = describe::for_profile(&dtype, shape)?;
    region(&family, &mode, kernel_name.as_ref(), call, None)
}

/// Any other call goes through Python, which checks the arguments.
fn call_checked<'py>(
    py: Python<'py>,
    positional: impl ExactSizeIterator<Item = Bound<'py, PyAny>>,
    named: impl Entries<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let args = PyTuple::new(py, positional)?;
    wrap_pyfunction!(kernel_scope, py)?.call(args, Some(&named.into_py_dict(py)?))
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
    let entries = || shape.into_iter().flatten();
    let captured = captures.then(|| describe::for_capture(dtype, entries()));
    let call = describe::for_profile(dtype, entries())?;
    region(family, mode, kernel_name, call, captured.transpose()?)
}

fn region<'py>(
    family: &Bound<'py, PyAny>,
    mode: &Bound<'py, PyAny>,
    kernel_name: Option<&Bound<'py, PyAny>>,
    call: Box<Call>,
    captured: Option<Box<Call>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = family.py();
    let unnamed = PyNone::get(py);
    let site = describe::site_of([family, mode, kernel_name.unwrap_or(&unnamed)])?;
    let region = Region::new(Subject::Kernel {
        site,
        call,
        captured,
    });
    Ok(Bound::new(py, region)?.into_any())
}
