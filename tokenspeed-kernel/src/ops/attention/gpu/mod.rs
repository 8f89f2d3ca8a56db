//! Our CUDA kernels, each a `.cu` file and the Rust that launches it.

mod decode;
mod prefill;

use super::Heads;
use crate::{launch::cuda_struct, ops::define::MAX_SIZE};

/// `NO_WINDOW` of softmax.cuh.
const NO_WINDOW: usize = MAX_SIZE;

cuda_struct! {
    /// `HeadParams` of softmax.cuh.
    struct HeadParams {
        q: i32,
        kv: i32,
        window: i32,
        scale_log2: f32,
    }
}

impl From<Heads> for HeadParams {
    fn from(heads: Heads) -> Self {
        Self {
            q: heads.q as i32,
            kv: heads.kv as i32,
            window: heads.window.unwrap_or(NO_WINDOW).min(NO_WINDOW) as i32,
            scale_log2: heads.scale * std::f32::consts::LOG2_E,
        }
    }
}
