//! `norm.rmsnorm` on a GPU.

use super::RmsNorm;
use crate::{
    Device, Result,
    cuda::{Module, embed_ptx},
    kernel,
    ops::{
        define::addresses,
        launch::{block_per_row, launch, pack_width},
    },
};

static MODULE: Module = embed_ptx!("rmsnorm", sm_80, sm_90);

/// `Params` of gpu.cu.
#[repr(C)]
#[derive(Clone, Copy)]
struct Params {
    tensors: [u64; 4],
    n: u32,
    eps: f32,
}

#[kernel(
    family = "norm",
    mode = "rmsnorm",
    solution = "cuda",
    tags = ["portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16),
    supports = ["residual"],
)]
fn cuda_rmsnorm(device: &Device, op: RmsNorm<'_>) -> Result<()> {
    let tensors = addresses(
        device,
        [
            op.x(),
            op.weight(),
            op.out(),
            op.residual().unwrap_or(op.out()),
        ],
    )?;
    let (m, n) = (op.x().dims()[0], op.weight().len());
    let (width, prefix) = (
        pack_width(n, &tensors),
        if op.residual().is_some() { "add_" } else { "" },
    );
    let (name, params) = (
        format!("{prefix}rmsnorm_{}_{width}", op.x().dtype()),
        Params {
            tensors,
            n: n as u32,
            eps: op.eps(),
        },
    );
    // SAFETY: `RmsNorm` checked the sizes, and the width suits the addresses.
    unsafe {
        launch(
            device,
            &MODULE,
            &name,
            block_per_row(device, m, n / width),
            &[&params],
        )
    }
}
