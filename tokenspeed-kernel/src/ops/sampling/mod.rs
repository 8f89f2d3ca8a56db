//! Choosing tokens from logits.

mod argmax;
#[cfg(feature = "builtin")]
mod cpu;
#[cfg(feature = "builtin")]
mod gpu;
mod regimes;

pub use argmax::{Argmax, argmax};
