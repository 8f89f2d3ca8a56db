//! The portable tensor-core kernel.

use super::{config_numbers, params::Params};
use crate::{
    Device, Result,
    cuda::{Launch, Module},
    kernel,
    ops::gemm::Mm,
};

static MODULE: Module = Module::new(include_str!("ptx/mma.ptx"));

#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cuda",
    priority = 8,
    tags = ["portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16, fp8),
    supports = ["bias", "alpha", "scales"],
    configs = ["64x64", "128x128"],
)]
fn mma_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    let (params, stream) = (Params::new(device, &op)?, device.stream()?);
    let blocks = |tile: usize| op.m().div_ceil(tile) * op.n().div_ceil(tile);
    let [tile] =
        config_numbers(device).unwrap_or([if blocks(128) * 4 >= device.info().processors * 3 { 128 } else { 64 }]);
    // Three stages of both inputs, in rows of 128 bytes.
    let launch = Launch::new(blocks(tile), 256).shared_bytes(3 * 2 * 128 * tile as u32);
    let function = MODULE.function(stream, &format!("mma_mm_{}_{tile}", op.dtype()))?;
    // SAFETY: `Mm` checked the sizes, and the kernel handles any alignment.
    unsafe { function.launch(stream, launch, &[&params]) }
}
