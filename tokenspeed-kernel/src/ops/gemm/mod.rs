//! Matrix multiplication.

mod bmm;
mod mm;
mod reference;

#[cfg(feature = "builtin")]
mod cpu;
#[cfg(feature = "builtin")]
mod cublas;
#[cfg(feature = "builtin")]
mod gpu;

pub use bmm::{Bmm, bmm};
pub use mm::{Mm, Scales, mm};
