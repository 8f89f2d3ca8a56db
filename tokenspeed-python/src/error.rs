//! The library's errors as Python's exceptions, and back.

use pyo3::{
    create_exception,
    exceptions::{PyException, PyMemoryError, PyOSError, PyRuntimeError, PyValueError},
    prelude::*,
};
use tokenspeed_kernel::Error;

create_exception!(
    tokenspeed_rs._native,
    UnavailableError,
    PyRuntimeError,
    "A driver, library or device is missing, or held by another tool."
);

create_exception!(
    tokenspeed_rs,
    Unsupported,
    PyException,
    "A kernel raises it for a call that it does not take. The bench shows the case as skipped. An op raises it if no kernel takes the call."
);

pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Invalid(_) => PyValueError::new_err(message),
        Error::Unavailable(_) => UnavailableError::new_err(message),
        Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
        // Given a code, Python picks the subclass, such as `PermissionError`.
        Error::Io { source, .. } => match source.raw_os_error() {
            Some(code) => PyOSError::new_err((code, message)),
            None => PyOSError::new_err(message),
        },
        _ => PyRuntimeError::new_err(message),
    }
}

/// As [`exception`]. A kernel that calls one of our ops passes its refusal on.
pub fn op_exception(error: Error) -> PyErr {
    match error {
        Error::Unsupported(reason) => Unsupported::new_err(reason),
        error => exception(error),
    }
}

/// What a kernel raised, with its traceback.
pub fn kernel_error(py: Python<'_>, raised: PyErr) -> Error {
    if raised.is_instance_of::<Unsupported>(py) {
        return Error::unsupported(raised.value(py).to_string());
    }
    let summary = raised.to_string();
    let format = || -> PyResult<String> {
        py.import("tokenspeed_rs._bench")?
            .call_method1("users_traceback", (raised.into_value(py),))?
            .extract()
    };
    let traceback = format().unwrap_or_default();
    Error::Other(format!("{summary}\n{traceback}").trim_end().into())
}
