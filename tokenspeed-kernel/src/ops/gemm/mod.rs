//! Matrix multiplication.

mod bmm;
mod epilogue;
mod mm;
mod reference;
mod regimes;
mod scales;
mod w4;

#[cfg(feature = "builtin")]
mod cpu;
#[cfg(feature = "builtin")]
mod cublas;
#[cfg(feature = "builtin")]
mod gpu;

pub use bmm::{Bmm, bmm};
pub use mm::{Mm, mm};
pub use scales::Scales;
pub use w4::{MmW4, mm_w4};
