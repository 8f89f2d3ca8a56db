//! Starting and stopping profiles. Whatever may wait for the disk or a GPU releases the GIL.

use std::{path::PathBuf, str::FromStr};

use pyo3::{prelude::*, types::PyDict};
use tokenspeed_kernel::{
    __private, Backend, Error, Hook, Mode, OutputFormat, ProfilingConfig, ProfilingState,
};

use crate::{
    error::{UnavailableError, exception},
    open_regions,
};

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    module.add("UnavailableError", py.get_type::<UnavailableError>())?;
    module.add_function(wrap_pyfunction!(bootstrap, module)?)?;
    module.add_function(wrap_pyfunction!(asked_for_by_env, module)?)?;
    module.add_function(wrap_pyfunction!(finish_files, module)?)?;
    module.add_function(wrap_pyfunction!(config_from_env, module)?)?;
    module.add_function(wrap_pyfunction!(is_recording, module)?)?;
    module.add_function(wrap_pyfunction!(is_profiling, module)?)?;
    module.add_function(wrap_pyfunction!(start_profiling, module)?)?;
    module.add_function(wrap_pyfunction!(stop_profiling, module)?)
}

/// The attributes of Python's `ProfilingConfig`.
#[derive(FromPyObject)]
struct Config {
    output: PathBuf,
    data: String,
    backend: Option<String>,
    mode: Option<String>,
    hook: Option<String>,
    output_format: Option<String>,
}

impl Config {
    /// What Python's class has no field for, such as the flush interval, comes from the variables.
    fn parse(self) -> Result<ProfilingConfig, Error> {
        let mut config = ProfilingConfig::from_env();
        config.output = self.output;
        config.data = self.data.parse()?;
        config.backend = choice(self.backend)?;
        config.mode = choice(self.mode)?;
        config.hook = choice(self.hook)?.unwrap_or(Hook::None);
        config.output_format = choice(self.output_format)?;
        Ok(config)
    }
}

fn choice<T: FromStr<Err = Error>>(name: Option<String>) -> Result<Option<T>, Error> {
    let name = name.filter(|name| !name.is_empty());
    name.map(|name| name.parse()).transpose()
}

#[pyfunction]
fn bootstrap(py: Python<'_>) {
    py.detach(tokenspeed_kernel::bootstrap_profiling_from_env);
}

/// Whether the variables now ask for a profile, and for a capture.
#[pyfunction]
fn asked_for_by_env() -> (bool, bool) {
    let profile = __private::profile_file_from_env();
    let capture = __private::capture_file_from_env();
    (profile.is_some(), capture.is_some())
}

#[pyfunction]
fn finish_files(py: Python<'_>) {
    py.detach(__private::finish_files);
}

#[pyfunction]
fn config_from_env(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let config = ProfilingConfig::from_env();
    let format = config.output_format.map_or("", OutputFormat::name);

    let fields = PyDict::new(py);
    fields.set_item("output", config.output.as_os_str())?;
    fields.set_item("data", config.data.name())?;
    fields.set_item("backend", config.backend.map(Backend::name))?;
    fields.set_item("mode", config.mode.map(Mode::name))?;
    fields.set_item("hook", config.hook.name())?;
    fields.set_item("output_format", format)?;
    Ok(fields)
}

/// Whether a profile, a capture or NVTX may be on.
#[pyfunction]
fn is_recording() -> bool {
    __private::is_recording()
}

#[pyfunction]
pub fn is_profiling() -> bool {
    ProfilingState::get().active()
}

#[pyfunction]
fn start_profiling(py: Python<'_>, config: Config) -> PyResult<u64> {
    let config = config.parse().map_err(exception)?;
    let session = py.detach(|| tokenspeed_kernel::start_profiling(config));
    let session = session.map_err(exception)?;
    open_regions::note_session(session);
    Ok(session)
}

#[pyfunction]
fn stop_profiling(py: Python<'_>) -> PyResult<()> {
    let stopped = py.detach(tokenspeed_kernel::stop_profiling);
    stopped.map(drop).map_err(exception)
}
