//! The CUDA kernels. All read one layout of the weights, at every M.

mod mma;
mod model;
mod params;
mod plan;
mod skinny;
mod weights;
mod wgmma;

#[cfg(test)]
mod tests;
