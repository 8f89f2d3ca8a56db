//! Our CUDA kernels, each a `.cu` file and the Rust that launches it.

mod mma;
pub(super) mod params;
mod simt;
mod skinny;
mod staging;
mod swapped;
pub(super) mod wgmma;
