//! What measures time: the host's clock, or a device's tracing library.

mod cupti;
mod injected;
mod launches;
mod roctracer;

use std::sync::Arc;

pub use injected::Injected;

use super::{
    config::{Backend, Mode, ProfilingConfig},
    recording::Recording,
    tracer::Tracer,
};
use crate::{DeviceId, Error, Result};

/// How a profile gets its backend.
pub type Start<'a> = &'a dyn Fn(&ProfilingConfig, Arc<Recording>) -> Result<Arc<dyn Tracer>>;

struct Host;

impl Tracer for Host {
    fn backend(&self) -> Backend {
        Backend::Host
    }
}

/// A missing CUPTI is an error even by default: the host's clock says nothing about a GPU's kernels.
pub fn start(config: &ProfilingConfig, recording: Arc<Recording>) -> Result<Arc<dyn Tracer>> {
    let backend = config.backend.unwrap_or_else(|| {
        if DeviceId::auto().is_cuda() {
            Backend::Cupti
        } else {
            Backend::Host
        }
    });
    let samples = config.mode == Some(Mode::PcSampling);
    match backend {
        Backend::Cupti => Ok(Arc::new(cupti::Cupti::start(recording, samples, None)?)),
        _ if samples => Err(Error::Unavailable(format!(
            "pcsampling needs the cupti backend, not {}",
            backend.name()
        ))),
        Backend::Roctracer => Ok(Arc::new(roctracer::Roctracer::start(recording)?)),
        Backend::Host => Ok(Arc::new(Host)),
    }
}
