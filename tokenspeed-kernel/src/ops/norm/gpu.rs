//! `norm.rmsnorm` on a GPU.

use super::RmsNorm;
use crate::{
    Device, Result,
    cuda::{Module, embed_ptx},
    kernel,
    launch::{Matrix, block_per_row, cuda_struct, launch, pack_width},
};

static CONTIGUOUS: Module = embed_ptx!("rmsnorm", sm_80, sm_90);
static STRIDED: Module = embed_ptx!("rmsnorm_strided", sm_80, sm_90);

cuda_struct! {
    /// `Params` of gpu.cu.
    struct Params {
        x: u64,
        out: u64,
        residual: u64,
        weight: u64,
        n: u32,
        eps: f32,
        x_pitch: u64,
        out_pitch: u64,
        residual_pitch: u64,
    }
}

#[kernel(
    family = "norm",
    mode = "rmsnorm",
    solution = "cuda",
    tags = ["portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16),
    supports = ["residual", "strided"],
)]
fn cuda_rmsnorm(device: &Device, op: RmsNorm<'_>) -> Result<()> {
    let m = op.x().dims()[0];
    let n = op.weight().len();
    let x = Matrix::new(device, op.x())?;
    let out = Matrix::new(device, op.out())?;
    let residual = match op.residual() {
        Some(residual) => Matrix::new(device, residual)?,
        None => Matrix::default(),
    };
    let weight = op.weight().cuda_address(device)?;

    let is_contiguous = op.x().is_contiguous()
        && op.out().is_contiguous()
        && op
            .residual()
            .is_none_or(|residual| residual.is_contiguous());
    let module = if is_contiguous { &CONTIGUOUS } else { &STRIDED };
    let width = pack_width(
        &[
            n,
            x.pitch as usize,
            out.pitch as usize,
            residual.pitch as usize,
        ],
        &[x.data, out.data, residual.data, weight],
    );
    let prefix = if op.residual().is_some() { "add_" } else { "" };
    let name = format!("{prefix}rmsnorm_{}_{width}", op.x().dtype());

    let grid = block_per_row(device, m, n / width);
    let params = Params {
        x: x.data,
        out: out.data,
        residual: residual.data,
        weight,
        n: n as u32,
        eps: op.eps(),
        x_pitch: x.pitch,
        out_pitch: out.pitch,
        residual_pitch: residual.pitch,
    };
    // SAFETY: `RmsNorm` checked the sizes, and the module and the width suit the addresses and pitches.
    unsafe { launch(device, module, &name, grid, &[&params]) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        check_struct::<Params>(&source("norm/gpu.cu"))
    }
}
