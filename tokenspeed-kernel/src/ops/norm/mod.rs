//! Normalisation.

#[cfg(feature = "builtin")]
mod cpu;
#[cfg(feature = "builtin")]
mod gpu;
mod regimes;
mod rmsnorm;

pub use rmsnorm::{RmsNorm, rmsnorm};
