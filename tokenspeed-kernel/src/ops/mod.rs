//! The built-in ops, each with its kernels beside it.

pub mod gemm;
#[cfg(feature = "builtin")]
mod simd;
