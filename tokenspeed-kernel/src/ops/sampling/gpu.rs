//! `sampling.argmax` on a GPU.

use super::Argmax;
use crate::{
    CudaScratch, Device, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    ops::{define::addresses, launch::launch},
};

static MODULE: Module = embed_ptx!("argmax", sm_80, sm_90);

/// What a block loads at once.
const BLOCK_BYTES: usize = 16 << 10;
/// One warp joins them.
const MAX_SPLITS: usize = 32;

/// `Params` of gpu.cu.
#[repr(C)]
#[derive(Clone, Copy)]
struct Params {
    tensors: [u64; 2],
    partials: u64,
    counters: u64,
    n: u32,
    splits: u32,
}

#[kernel(family = "sampling", mode = "argmax", solution = "cuda", tags = ["portability", "determinism"], min_arch = 80)]
fn cuda_argmax(device: &Device, op: Argmax<'_>) -> Result<()> {
    let (tensors, dtype) = (
        addresses(device, [op.logits(), op.out()])?,
        op.logits().dtype(),
    );
    let (m, n) = (op.out().len(), op.logits().dims()[1]);
    let resident = (8 * device.info().processors).min(CudaScratch::COUNTERS);
    let splits = (n * dtype.size())
        .div_ceil(BLOCK_BYTES)
        .min(resident / m)
        .clamp(1, MAX_SPLITS);
    let scratch = device.cuda_scratch(resident * size_of::<u64>())?;
    let params = Params {
        tensors,
        partials: scratch.address(),
        counters: scratch.counters(),
        n: n as u32,
        splits: splits as u32,
    };
    // SAFETY: `Argmax` checked the sizes. Split rows have at most `resident` blocks, each with its partial.
    unsafe {
        launch(
            device,
            &MODULE,
            &format!("argmax_{dtype}"),
            Launch::new(m * splits, 256),
            &[&params],
        )
    }
}
