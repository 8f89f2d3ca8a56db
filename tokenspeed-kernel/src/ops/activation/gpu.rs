//! `activation.silu_and_mul` on a GPU.

use super::SiluAndMul;
use crate::{
    Device, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    ops::{
        define::addresses,
        launch::{launch, pack_width},
    },
};

static MODULE: Module = embed_ptx!("silu_and_mul", sm_80, sm_90);

/// `Params` of gpu.cu.
#[repr(C)]
#[derive(Clone, Copy)]
struct Params {
    tensors: [u64; 2],
    n: u32,
    blocks_per_row: u32,
}

#[kernel(
    family = "activation",
    mode = "silu_and_mul",
    solution = "cuda",
    tags = ["portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16),
)]
fn cuda_silu_and_mul(device: &Device, op: SiluAndMul<'_>) -> Result<()> {
    let (tensors, m, n) = (
        addresses(device, [op.x(), op.out()])?,
        op.out().dims()[0],
        op.out().dims()[1],
    );
    let width = pack_width(n, &tensors);
    let blocks_per_row = n.div_ceil(256 * width);
    let threads = n.div_ceil(blocks_per_row * width).next_multiple_of(32);
    let (name, grid) = (
        format!("silu_and_mul_{}_{width}", op.x().dtype()),
        Launch::new(m * blocks_per_row, threads as u32),
    );
    let params = Params {
        tensors,
        n: n as u32,
        blocks_per_row: blocks_per_row as u32,
    };
    // SAFETY: `SiluAndMul` checked the sizes, and the width suits the addresses.
    unsafe { launch(device, &MODULE, &name, grid, &[&params]) }
}
