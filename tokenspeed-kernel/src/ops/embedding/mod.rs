//! Position embeddings.

#[cfg(feature = "builtin")]
mod cpu;
#[cfg(feature = "builtin")]
mod gpu;
mod reference;
mod regimes;
mod rope;

pub use rope::{CacheWrite, QkNorm, Rope, rope};
