//! The fp32 kernel.

use super::params::Params;
use crate::{
    Device, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    ops::gemm::Mm,
};

static MODULE: Module = embed_ptx!("simt", sm_80);

#[kernel(
    family = "gemm",
    mode = "mm",
    solution = "cuda",
    priority = 8,
    tags = ["portability", "determinism"],
    min_arch = 80,
    dtypes(fp32),
    supports = ["bias", "alpha"],
    configs = ["tiled", "dots"],
)]
fn simt_mm(device: &Device, op: Mm<'_>) -> Result<()> {
    let (params, stream) = (Params::new(device, &op)?, device.stream()?);
    let use_dots = device
        .config()
        .map_or(op.m() <= 32, |config| config == "dots");
    let (name, tile) = if use_dots {
        ("simt_mm_dots", 4)
    } else {
        ("simt_mm_tiled", 128)
    };
    let launch = Launch::new(op.m().div_ceil(tile) * op.n().div_ceil(tile), 256);
    // SAFETY: `Mm` checked the sizes, and the kernel handles any alignment.
    unsafe {
        MODULE
            .function(stream, name)?
            .launch(stream, launch, &[&params])
    }
}
