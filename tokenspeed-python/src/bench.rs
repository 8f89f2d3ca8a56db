//! The command `tokenspeed-bench`.

use std::{ffi::OsString, io::Write, path::PathBuf};

use pyo3::prelude::*;
use tokenspeed_bench::{App, DefaultPlugins, clap, plugins};

use crate::kernels;

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(restart_timeout, module)?)?;
    module.add_function(wrap_pyfunction!(run_bench, module)?)
}

// Only for `--help`. Python takes the flag out, since the kernels must be there before any command starts.
#[derive(clap::Args)]
#[group(id = "python")]
#[command(next_help_heading = "Python")]
struct Flags {
    /// Load the kernels of a Python file, in any command. May be repeated
    #[arg(long, value_name = "FILE.py")]
    with: Vec<PathBuf>,
}

/// Returns the exit status. `script` starts the command again in a shell, and `process_args` start a worker.
#[pyfunction]
fn run_bench(
    py: Python<'_>,
    script: OsString,
    args: Vec<OsString>,
    process_args: Vec<OsString>,
) -> u8 {
    py.detach(|| {
        let mut app = App::new();
        app.add_plugins(DefaultPlugins).add_flags::<Flags>();
        // A Python kernel names no stream when it launches, so it easily uses the wrong one.
        app.add_plugins(plugins::stream_order(kernels::is_in_python));
        let status = app.run_in_interpreter(script, &args, &process_args);
        // Only a Rust `main` flushes at its end.
        let _ = std::io::stdout().flush();
        status
    })
}

#[pyfunction]
fn restart_timeout() {
    tokenspeed_bench::restart_timeout();
}
