//! Our CUDA kernels, each a `.cu` file and the Rust that launches it.

mod decode;
mod prefill;

use super::Heads;
use crate::ops::define::MAX_SIZE;

/// `Heads` of softmax.cuh.
#[repr(C)]
#[derive(Clone, Copy)]
struct HeadParams {
    q: i32,
    kv: i32,
    window: i32,
    scale_log2: f32,
}

impl From<Heads> for HeadParams {
    fn from(
        Heads {
            q,
            kv,
            scale,
            window,
            ..
        }: Heads,
    ) -> Self {
        let window = window.unwrap_or(MAX_SIZE).min(MAX_SIZE);
        Self {
            q: q as i32,
            kv: kv as i32,
            window: window as i32,
            scale_log2: scale * std::f32::consts::LOG2_E,
        }
    }
}
