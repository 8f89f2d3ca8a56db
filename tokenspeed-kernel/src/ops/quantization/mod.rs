//! Conversion to narrow dtypes.

#[cfg(feature = "builtin")]
mod cpu;
mod fp8_with_scale;
#[cfg(feature = "builtin")]
mod gpu;
mod regimes;
#[cfg(feature = "builtin")]
mod resident;

pub use fp8_with_scale::{Fp8WithScale, Granularity, fp8_with_scale};
