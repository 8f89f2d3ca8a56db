//! `tokenspeed_rs._native`: the recorders and the bench, for the Python package in `../python`.
//!
//! A process has one CUPTI client and one registry, so everything that Python uses is in this one library.

#![cfg(feature = "module")]

mod bench;
mod capture;
mod declared_ops;
mod describe;
mod dlpack;
mod error;
mod kernel_scope;
mod kernels;
mod megakernel;
mod open_regions;
mod ops;
mod profile;
mod record;
mod region;
mod streams;

use pyo3::prelude::*;

// The texts that `describe` interns are behind a lock that only the GIL keeps free at a fork.
#[pymodule(name = "_native", gil_used = true)]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    record::provide();
    bench::add_to(module)?;
    capture::add_to(module)?;
    declared_ops::add_to(module)?;
    kernel_scope::add_to(module)?;
    kernels::add_to(module)?;
    megakernel::add_to(module)?;
    ops::add_to(module)?;
    profile::add_to(module)?;
    region::add_to(module)
}
