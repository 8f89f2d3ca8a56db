//! The portable tensor-core kernel.

use super::params::Params;
use crate::{
    DType, Device, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    ops::{
        gemm::{Bmm, Mm},
        launch::{config_numbers, launch},
    },
};

static MODULE: Module = embed_ptx!("mma", sm_80, sm_90);

#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cuda",
    priority = 8,
    tags = ["portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16, fp8),
    supports = ["bias", "alpha", "scales", "block_scales"],
    configs = ["64x64", "128x128"],
)]
fn mma_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    run(device, op.dtype(), Params::new(device, &op)?)
}

#[kernel(
    family = "gemm",
    mode = "bmm",
    solution = "cuda",
    priority = 8,
    tags = ["portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16),
    configs = ["64x64", "128x128"],
)]
fn mma_bmm(device: &Device, op: Bmm<'_>) -> Result<()> {
    run(device, op.a().dtype(), Params::batched(device, &op)?)
}

fn run(device: &Device, dtype: DType, params: Params) -> Result<()> {
    let [batch, m, n, _] = params.sizes();
    let blocks = |tile: usize| batch * m.div_ceil(tile) * n.div_ceil(tile);
    let fills_device = m > 64 && blocks(128) * 4 >= device.info().processors * 3;
    let [tile] = config_numbers(device).unwrap_or([if fills_device { 128 } else { 64 }]);
    // Block scales need a second set of sums, for which only the small tile has the registers.
    let (kind, tile) = if params.scales_by_block == 0 {
        (dtype.name(), tile)
    } else {
        ("block", 64)
    };
    // Three stages of both inputs, in rows of 128 bytes.
    let grid = Launch::new(blocks(tile), 256).shared_bytes(3 * 2 * 128 * tile as u32);
    // SAFETY: the op checked the sizes, and the kernel handles any alignment.
    unsafe {
        launch(
            device,
            &MODULE,
            &format!("mma_mm_{kind}_{tile}"),
            grid,
            &[&params],
        )
    }
}
