//! Starting the driver, and turning its status codes into errors.

use std::{cell::Cell, sync::OnceLock};

use cudarc::driver::{DriverError, sys};

use crate::{Error, Result};

thread_local! {
    static IS_IN_DRIVER_START: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` for a caller that is inside the driver's `cuInit`, which must not be called again.
pub(crate) fn while_starting<R>(work: impl FnOnce() -> R) -> R {
    IS_IN_DRIVER_START.set(true);
    let outcome = work();
    IS_IN_DRIVER_START.set(false);
    outcome
}

/// Loads and starts the driver once. cudarc panics without one, so every path to it begins here.
pub(crate) fn init() -> Result<()> {
    static OUTCOME: OnceLock<Result<(), String>> = OnceLock::new();
    if IS_IN_DRIVER_START.get() {
        return Ok(());
    }
    let outcome = OUTCOME.get_or_init(|| {
        // SAFETY: the driver's initialisers have no preconditions.
        let driver = unsafe { libloading::Library::new("libcuda.so.1") };
        std::mem::forget(driver.map_err(|_| "no NVIDIA driver (libcuda.so.1) was found")?);
        // SAFETY: the library is present, and 0 is the only valid flag.
        check("cuInit", unsafe { sys::cuInit(0) }).map_err(|error| error.to_string())
    });
    outcome.clone().map_err(Error::Unavailable)
}

/// The number of CUDA devices, or why the driver cannot start.
pub fn device_count() -> Result<usize> {
    init()?;
    let mut count = 0;
    // SAFETY: the driver is started and the pointer is to a live integer.
    check("cuDeviceGetCount", unsafe {
        sys::cuDeviceGetCount(&mut count)
    })?;
    Ok(count as usize)
}

/// The newest CUDA version that the driver supports, as major and minor.
pub fn driver_version() -> Result<(u32, u32)> {
    init()?;
    let mut version = 0;
    // SAFETY: the driver is started and the pointer is to a live integer.
    check("cuDriverGetVersion", unsafe {
        sys::cuDriverGetVersion(&mut version)
    })?;
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// Turns the status of the driver function `call` into a result.
#[inline]
pub fn check(call: &'static str, status: sys::CUresult) -> Result<()> {
    status.result().map_err(|error| driver_error(call, error))
}

#[cold]
fn driver_error(call: &'static str, error: DriverError) -> Error {
    let text = error
        .error_string()
        .map(|text| text.to_string_lossy())
        .unwrap_or_default();
    Error::Vendor {
        call,
        code: error.0 as i32,
        message: format!("{text} ({:?})", error.0),
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        driver_error("a CUDA driver call", error)
    }
}

/// While it lives, this thread may allocate and load modules without breaking a graph capture.
pub(crate) struct RelaxedCapture(sys::CUstreamCaptureMode);

impl RelaxedCapture {
    pub(crate) fn enter() -> Self {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a live value; callers hold a context, so the driver is loaded.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        Self(mode)
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: as in `enter`.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}
