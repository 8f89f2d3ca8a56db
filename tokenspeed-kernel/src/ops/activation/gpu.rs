//! `activation.silu_and_mul` on a GPU.

use super::SiluAndMul;
use crate::{
    Device, Result,
    cuda::{Launch, Module, embed_ptx},
    kernel,
    launch::{Matrix, WARP_SIZE, cuda_struct, launch, pack_width},
};

static MODULE: Module = embed_ptx!("silu_and_mul", sm_80, sm_90);

const MAX_THREADS: usize = 256;

cuda_struct! {
    /// `Params` of gpu.cu.
    struct Params {
        x: Matrix,
        out: Matrix,
        n: u32,
        blocks_per_row: u32,
    }
}

#[kernel(
    family = "activation",
    mode = "silu_and_mul",
    solution = "cuda",
    tags = ["portability", "determinism"],
    min_arch = 80,
    dtypes(fp16, bf16),
    supports = ["strided"],
)]
fn cuda_silu_and_mul(device: &Device, op: SiluAndMul<'_>) -> Result<()> {
    let x = Matrix::new(device, op.x())?;
    let out = Matrix::new(device, op.out())?;
    let m = op.out().dims()[0];
    let n = op.out().dims()[1];

    let width = pack_width(
        &[n, x.pitch as usize, out.pitch as usize],
        &[x.data, out.data],
    );
    let packs = n / width;
    let blocks_per_row = packs.div_ceil(MAX_THREADS);
    let threads = packs.div_ceil(blocks_per_row).next_multiple_of(WARP_SIZE);
    let grid = Launch::new(m * blocks_per_row, threads as u32);

    let name = format!("silu_and_mul_{}_{width}", op.x().dtype());
    let params = Params {
        x,
        out,
        n: n as u32,
        blocks_per_row: blocks_per_row as u32,
    };
    // SAFETY: `SiluAndMul` checked the sizes, and the width suits the addresses and pitches.
    unsafe { launch(device, &MODULE, &name, grid, &[&params]) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{launch::check_struct, ops::launch::source};

    #[test]
    #[ignore = "needs NVRTC, which `cargo xtask ci` fetches"]
    fn the_structs_match_the_cuda_source() -> Result<()> {
        check_struct::<Params>(&source("activation/gpu.cu"))
    }
}
