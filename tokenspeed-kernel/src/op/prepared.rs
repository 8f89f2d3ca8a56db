//! Weights in the layout of one kernel.

use std::{any::Any, fmt, panic::AssertUnwindSafe, sync::Arc};

use super::Args;
use crate::{DType, DeviceId, Error, Result};

/// What a kernel's `prepare` returned.
pub type PreparedValue = dyn Any + Send + Sync;

/// The result of a kernel's `prepare`, and what it was made from.
pub(crate) struct PreparedWeights {
    pub(crate) kernel: &'static str,
    pub(crate) config: Option<&'static str>,
    /// Nothing changes the value once it is made, so a panic cannot leave it half changed.
    value: AssertUnwindSafe<Arc<PreparedValue>>,
    sources: Vec<Source>,
}

/// What a weight was like. A kernel trusts its prepared copy to have the sizes of the call.
#[derive(Clone, Debug, PartialEq)]
struct Source {
    role: &'static str,
    dtype: DType,
    dims: Vec<usize>,
    device: DeviceId,
}

impl PreparedWeights {
    pub(crate) fn make(
        kernel: &'static str,
        config: Option<&'static str>,
        weights: Args<'_>,
        prepare: impl FnOnce(Args<'_>) -> Result<Arc<PreparedValue>>,
    ) -> Result<Self> {
        let source = |(role, layout): (_, &crate::Layout)| Source {
            role,
            dtype: layout.dtype(),
            dims: layout.dims().into(),
            device: layout.device(),
        };
        let sources = weights.layouts().map(source).collect();
        Ok(Self {
            kernel,
            config,
            value: AssertUnwindSafe(prepare(weights)?),
            sources,
        })
    }

    pub(crate) fn value(&self) -> &Arc<PreparedValue> {
        &self.value
    }

    pub(super) fn has_role(&self, role: &str) -> bool {
        self.sources.iter().any(|source| source.role == role)
    }

    /// An error unless `weights` are like those that were prepared.
    pub(crate) fn check_fits(&self, weights: &Args<'_>) -> Result<()> {
        let kernel = self.kernel;
        if let Some((role, _)) = weights.layouts().find(|(role, _)| !self.has_role(role)) {
            return Err(Error::invalid(format!(
                "{kernel} was prepared without {role}"
            )));
        }
        for Source {
            role,
            dtype,
            dims,
            device,
        } in &self.sources
        {
            let fits = |layout: &crate::Layout| {
                layout.dtype() == *dtype && layout.dims() == dims && layout.device() == *device
            };
            if !weights.layout(role).is_some_and(fits) {
                return Err(Error::invalid(format!(
                    "{kernel} was prepared for {role} of {dtype} {dims:?} on {device}, which this call lacks"
                )));
            }
        }
        Ok(())
    }
}

impl fmt::Debug for PreparedWeights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PreparedWeights({}, {:?})", self.kernel, self.sources)
    }
}
