//! The built-in ops, each with its kernels beside it.
//!
//! An op is a struct whose constructor checks its operands. The function of the same name runs it by
//! the kernel that [`selection`](crate::selection) picks.

pub mod activation;
pub mod attention;
#[cfg(feature = "builtin")]
mod clusters;
mod define;
#[cfg(feature = "builtin")]
mod divisor;
#[cfg(feature = "builtin")]
mod dots;
mod doubles;
pub mod embedding;
pub mod gemm;
mod hard_values;
#[cfg(feature = "builtin")]
mod host;
mod kv_cache;
#[cfg(feature = "builtin")]
mod launch;
pub mod mlp;
pub mod moe;
pub mod norm;
pub mod quantization;
pub mod sampling;
#[cfg(feature = "builtin")]
mod simd;
#[cfg(feature = "builtin")]
pub mod step;
