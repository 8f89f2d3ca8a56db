//! Whole MLP blocks, which a megakernel runs in one launch.

#[cfg(feature = "builtin")]
mod cpu;
mod decode;
#[cfg(feature = "builtin")]
mod gpu;
mod reference;
mod regimes;
#[cfg(feature = "builtin")]
mod separate;
#[cfg(feature = "builtin")]
mod tasks;

pub use decode::{Decode, decode};
