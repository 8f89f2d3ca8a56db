//! Matrix multiplication.

mod mm;
mod reference;

#[cfg(feature = "builtin")]
mod cpu;
#[cfg(feature = "builtin")]
mod cublas;
#[cfg(feature = "builtin")]
mod gpu;

pub use mm::{Mm, Scales};
