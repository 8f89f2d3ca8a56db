//! Matrix multiplication.

mod bmm;
mod mm;
mod reference;
mod regimes;
mod scales;

#[cfg(feature = "builtin")]
mod cpu;
#[cfg(feature = "builtin")]
mod cublas;
#[cfg(feature = "builtin")]
mod gpu;

pub use bmm::{Bmm, bmm};
pub use mm::{Mm, mm};
pub use scales::Scales;
